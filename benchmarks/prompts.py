"""Prompts to measure speculation on. None is among those of training, or fits their templates."""

CHAT = [
    "Who was Marie Curie?",
    "My laptop will not turn on after I spilled water on it. What now?",
    "Translate into French: the shop closes at six, so please come early.",
    "If a train covers 180 km in 2.5 hours, what is its average speed?",
    "Suggest a name and a slogan for a shop that sells umbrellas.",
    "In SQL, how can I find the rows of one table that have no match in another?",
    "Summarize the plot of Hamlet.",
    "I feel nervous before speaking in public.",
    "Is a tomato a fruit or a vegetable?",
    "Pretend that you are a pirate and greet your new crew.",
    "Convert a temperature from Celsius to Fahrenheit in C.",
    "Where should I go for a weekend in Italy?",
    "Correct the grammar: me and him goes to the market every days.",
    "Which is heavier, a litre of oil or a litre of water?",
    "Draft a polite note asking my landlord to fix the heating.",
    "Tell me a joke, and then say why it is funny.",
]

EDIT = [
    "Fix the spelling in this text and repeat it in full: The comittee met on Tuesday to "
    "discuss the new libary. Most members agreed that the old bilding is too small, and that "
    "the town should start to raise money for a larger one before the end of next year.",
    "Rename the variable n to count in this code:\n\ndef total(items):\n    n = 0\n"
    "    for item in items:\n        if item.is_valid():\n            n += item.price\n"
    "    print('The total is', n)\n    return n",
    "Rewrite this text, changing Anna to Maria: Anna walks to the harbour every morning. She "
    "buys fresh fish from the first boat that comes in, and carries it up the hill to her "
    "restaurant, where Anna and her brother cook lunch for forty people.",
    "Repeat this list, but replace apples with pears: two kilos of apples, a loaf of brown "
    "bread, six eggs, a litre of milk, a bag of rice, three tins of tomatoes, a jar of honey, "
    "and a small piece of hard cheese.",
]
