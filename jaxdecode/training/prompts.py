"""What the model is asked, so that it writes its own training text."""

import itertools

import numpy as np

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
What would happen if we had no {}?""".splitlines()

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
calculus, whales, moving house, elections, smartphones, cooking rice, Japan, teamwork"""


def questions(seed: int) -> list[str]:
    """Every task on every topic, shuffled."""
    topics = [topic.strip() for topic in _TOPICS.split(",")]
    texts = [task.format(topic) for task, topic in itertools.product(_TASKS, topics)]
    return [texts[i] for i in np.random.default_rng(seed).permutation(len(texts))]
