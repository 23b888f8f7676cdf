"""The first words of user turns, which the target completes to write its own prompts. All are model-written."""

import random

NAMES = "Maria Tom Aisha Ben Chloe Diego Emma Farid Grace Hiro Ivy Jack Kim Leo Nora Omar Priya Sam Tina Victor".split()
THINGS = (
    "apples books pencils marbles cookies tickets stickers chairs bottles oranges cards shirts plants boxes coins "
    "stamps toys muffins balloons notebooks"
).split()
PLACES = "bakery school farm library shop factory garden restaurant theater company club market zoo hotel".split()
DATA = [
    *("a list", "a string", "two lists", "a tuple", "a dictionary", "an array", "a number", "two numbers", "a matrix"),
    *("a list of tuples", "a sentence", "a given string", "a given list", "a nested list", "an integer", "a set"),
]
VERBS = "find count check remove sort calculate convert reverse merge extract compute split replace get return".split()
TOPICS = [
    *("travel", "climate change", "music", "ancient history", "cooking", "space", "friendship", "machine learning"),
    *("exercise", "the economy", "education", "the ocean", "a job interview", "social media", "art", "medicine"),
    *("electricity", "a small business", "philosophy", "evolution", "films", "democracy", "chemistry", "sleep"),
    *("a city at night", "teamwork", "saving money", "the internet", "poetry", "statistics", "gardening", "sports"),
]

OPENERS = {
    "math": [
        "{name} has {n} {things}.",
        "{name} has {n} {things} and {other} has",
        "{name} buys {n} {things} for ${m} each.",
        "{name} earns ${m} per hour and works",
        "{name} is {n} years old.",
        "{name} spends {m} minutes every day",
        "{name} has twice as many {things} as {other}.",
        "A {place} sells {n} {things} each day.",
        "A {place} has {big} {things}. If {n}%",
        "There are {big} {things} in a {place}.",
        "A train travels {big} miles in",
        "If {n} {things} cost ${big}, how",
        "Solve this word problem: {name}",
        "Here is a math problem. {name} wants to",
        "Every week, {name} saves ${n}",
        "The price of {things} at a {place} is ${m}",
        "Solve for x: {m}x",
        "What is the probability that",
        "A rectangle has a length of {n}",
    ],
    "code": [
        "Write a function to {verb}",
        "Write a Python function to {verb} the",
        "Write a Python function that takes {data} and",
        "Create a function that takes {data} and returns",
        "Given {data}, write code to {verb}",
        "How do I {verb} {data} in Python",
        "Implement a function in Python to {verb}",
        "Write a program that",
        "Write a Python function to check whether {data}",
        "I need a function that can {verb}",
        "Write a JavaScript function that",
    ],
    "chat": [
        "Explain {topic}",
        "Write a short story about {topic}",
        "Write an email to",
        "Write a blog post about {topic}",
        "What are the main",
        "What is the difference between",
        "How does {topic}",
        "Can you help me",
        "Give me some tips on {topic}",
        "Imagine you are a",
        "Pretend to be",
        "Describe how {topic}",
        "I am interested in {topic}.",
        "Summarize the following text:",
        "Rewrite this paragraph:",
        "Why is {topic}",
        "List {m} ways to",
        "Here is a riddle:",
        "Compare {topic} and",
    ],
}
ENDINGS = {
    "math": [
        "",
        "\nThink step by step.",
        " Show your work step by step, then give the final answer.",
        "\nExplain your reasoning, and write the result in \\boxed{}.",
        "\nPlease solve it one step at a time.",
    ],
    "code": ["", "", "", " Include a few tests."],
    "chat": [""],
}


def opener(rng: random.Random) -> tuple[str, str, str]:
    """A domain, the start of a user turn, and an instruction to put after the finished turn."""
    domain = rng.choice(list(OPENERS))
    name, other = rng.sample(NAMES, 2)
    lists = {"things": THINGS, "place": PLACES, "data": DATA, "verb": VERBS, "topic": TOPICS}
    words = {key: rng.choice(choices) for key, choices in lists.items()}
    numbers = {"n": rng.randint(2, 60), "m": rng.randint(2, 15), "big": 10 * rng.randint(4, 60)}
    start = rng.choice(OPENERS[domain]).format(name=name, other=other, **words, **numbers)
    return domain, start, rng.choice(ENDINGS[domain])
