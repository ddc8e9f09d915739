"""What the model is asked, so that it writes its own training text."""

import itertools
from typing import Any

import jax
import numpy as np

from jaxdecode._core.stopping import FinishReason
from jaxdecode.text.tokenizer import Tokenizer
from jaxdecode.training.texts import writer

_LONGEST_QUESTION, _FEWEST_WORDS = 48, 4
_PLACE = "QUESTION-GOES-HERE"

_TASKS = """\
Explain {} to a beginner.
What is the history of {}?
Write a short story that involves {}.
List five facts about {}, with a sentence on each.
What are the advantages and disadvantages of {}?
Write an email to a colleague about {}.
How do I get started with {}?
Why does {} matter?
Write a Python program that has to do with {}.
Write a poem about {}.
Describe {} in detail.
What are some common mistakes with {}, and how can I avoid them?
Write the opening of an essay on {}.
I keep hearing about {}. Can you tell me how it works?
Make up a maths problem about {}, and solve it step by step.
Give me a plan for a lesson on {}.
How has {} changed over time?
Write a news report about {}.
Can you give me some advice about {}?
Write a conversation between two friends about {}.
What should I know about {} before I spend money on it?
How is {} different from its alternatives?
Write a JavaScript function for an app about {}.
What would happen if we had no {}?
What is meant by {}?
Who are some people known for {}, and what did they do?
Is it true that {} can be dangerous?
I am worried about {}. Please help.
Something went wrong with {} today. What should I do?
Give a short summary of {}.
Recommend some books, places or tools for {}.
Which is more important, {} or {other}?
Compare {} with {other}.
Is there a link between {} and {other}?
Come up with a few ideas for a project on {}.
Act as a guide, and welcome visitors to an exhibition on {}.
Write a letter of complaint that mentions {}.
Write a thank-you message to someone who taught me about {}.
Rewrite this more formally: honestly I think {} is way better than {other}.
Improve this sentence: We was talking about {} and {other} since many years.
How would you say "I am interested in {}" in German?
A course on {} costs ${a} a day and lasts {b} days. What is the total?
Of {a} students, {b} chose {}. What percentage is that?
Write a database query for a table of records on {}.
Write a small Java or C++ function to do with {}.
Say something amusing about {}.
Plan a two-day trip for a lover of {}.
When and where did {} begin?""".splitlines()

_TOPICS = """\
gardening, electric cars, the Roman Empire, machine learning, baking bread, chess, volcanoes,
public libraries, jazz, vaccines, the stock market, remote work, coral reefs, photography, sleep,
ancient Egypt, databases, running, the Moon, democracy, coffee, recycling, poetry, railways,
statistics, dogs, meditation, solar power, the Internet, farming, mountain climbing, inflation,
the human heart, video games, architecture, honey bees, learning Spanish, earthquakes, cinema,
cryptography, parenting, the Cold War, geometry, fishing, advertising, forests, the piano,
sorting algorithms, nutrition, air travel, black holes, friendship, taxes, football, painting,
evolution, web design, camping, bridges, journalism, the Renaissance, batteries, insurance,
philosophy, cats, the weather, online shopping, chemistry, theatre, time management, rivers,
robots, the law, cycling, mental health, maps, fashion, dinosaurs, small businesses, tea,
probability, hospitals, mythology, computer networks, swimming, city planning, antibiotics,
birthday parties, the printing press, deserts, customer service, genetics, sailing, museums,
electricity, volunteering, spreadsheets, world trade, school exams, home repairs, social media,
calculus, whales, moving house, elections, smartphones, cooking rice, Japan, teamwork,
radio, nuclear physics, opera, Greek drama, novels, Paris, India, Brazil, Canada, London, the Nile,
steam engines, gravity, light, magnets, metals, plastics, bacteria, trees, birds, horses, insects,
cheese, chocolate, soup, bicycles, tennis, yoga, weddings, renting a flat, saving money, loans,
job hunting, leadership, stress, first aid, dentists, passwords, printers, operating systems,
file formats, regular expressions, linked lists, fractions, algebra, logic, grammar, alphabets,
the Vikings, the Middle Ages, the Second World War, human rights, religion, magic tricks, comics"""


def questions(seed: int) -> list[str]:
    """Every task on every topic, shuffled."""
    topics = [topic.strip() for topic in _TOPICS.split(",")]
    rng = np.random.default_rng(seed)
    texts = [
        task.format(topic, other=rng.choice(topics), a=rng.integers(20, 200), b=rng.integers(2, 20))
        for task, topic in itertools.product(_TASKS, topics)
    ]
    return [texts[i] for i in rng.permutation(len(texts))]


def own_questions(seed: int, model: Any, tokenizer: Tokenizer, tries: int) -> list[str]:
    """What a chat model writes if it is sampled from the start of a user's turn (Xu et al., 2024).

    Only those that end soon are kept, and each once.
    """
    before, *_ = tokenizer._render_chat(_PLACE, None, False, {}).partition(_PLACE)
    start = tokenizer.encode(before.rstrip(" "), special=False)  # A word's token holds its space.
    options: Any = {"max_new_tokens": _LONGEST_QUESTION, "progress": False}
    answers = writer(model, tokenizer).generate(jax.random.key(seed), [start] * tries, **options)
    whole = (each.text.strip() for each in answers if each.finish_reason == FinishReason.EOS)
    return list(dict.fromkeys(text for text in whole if len(text.split()) >= _FEWEST_WORDS))
