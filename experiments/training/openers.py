"""The first words of user turns, which the target completes to write its own prompts. All are model-written."""

import random

NAMES = (
    "Maria Tom Aisha Ben Chloe Diego Emma Farid Grace Hiro Ivy Jack Kim Leo Nora Omar Priya Sam Tina Victor Adam Bella "
    "Carlos Dana Elliot Fiona Gordon Hannah Isaac Jasmine Kevin Lucia Martin Naomi Oscar Paula Quentin Rosa Steve "
    "Tanya Umar Vera Walter Ximena Yusuf Zoe Bridget Colin Denise Edgar Felicity Gustavo Heather Irving Joanna "
    "Lorenzo Mike"
).split()
THINGS = (
    "apples books pencils marbles cookies tickets stickers chairs bottles oranges cards shirts plants boxes coins "
    "stamps toys muffins balloons notebooks candles bricks sandwiches goats lemons helmets postcards seashells pizzas "
    "crayons bracelets tomatoes puppies towels batteries magazines tulips donuts backpacks carrots paintings socks "
    "lamps peaches kites envelopes cows pancakes bicycles trees dresses videos pumpkins spoons laptops"
).split()
PLACES = (
    "bakery school farm library shop factory garden restaurant theater company club market zoo hotel museum warehouse "
    "cafe stadium hospital bookstore village gym classroom orchard team charity"
).split()
CHORES = "reading running painting studying cleaning swimming driving baking sewing walking practicing typing".split()
DATA = [
    *("a list", "a string", "two lists", "a tuple", "a dictionary", "an array", "a number", "two numbers", "a matrix"),
    *("a list of tuples", "a sentence", "a given string", "a given list", "a nested list", "an integer", "a set"),
    *("a sorted array", "a list of words", "a binary tree", "two strings", "a range of numbers", "a list of integers"),
]
VERBS = (
    "find count check remove sort calculate convert reverse merge extract compute split replace get return filter "
    "rotate group multiply flatten match swap"
).split()
PARTS = [
    *("sum", "product", "largest element", "smallest value", "duplicates", "even numbers", "odd digits", "vowels"),
    *("average", "median", "prime factors", "first repeated character", "longest word", "negative numbers", "index"),
    *("frequency of each item", "common elements", "set bits", "divisors", "uppercase letters", "pairs", "last digit"),
]
SHAPES = "circle triangle cube cylinder sphere cone rectangle square trapezoid hexagon prism".split()
ROLES = (
    "teacher detective doctor chef pirate scientist journalist coach historian lawyer robot astronaut translator poet "
    "manager farmer programmer"
).split()
FORMS = ["poem", "letter", "speech", "product review", "dialogue", "headline", "summary", "paragraph", "lesson plan"]
TOPICS = [
    *("travel", "climate change", "music", "ancient history", "cooking", "space", "friendship", "machine learning"),
    *("exercise", "the economy", "education", "the ocean", "a job interview", "social media", "art", "medicine"),
    *("electricity", "a small business", "philosophy", "evolution", "films", "democracy", "chemistry", "sleep"),
    *("a city at night", "teamwork", "saving money", "the internet", "poetry", "statistics", "gardening", "sports"),
    *("vaccines", "volcanoes", "inflation", "architecture", "privacy", "remote work", "genetics", "mythology", "chess"),
    *("renewable energy", "psychology", "marketing", "gravity", "world trade", "ethics", "nutrition", "photography"),
    *("the human brain", "public transport", "a family holiday", "the legal system", "databases", "rainforests"),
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
        "{name} is buying {things} for the {place}. Each one costs ${m}, and",
        "{name} spends {m} hours {chore} on Monday and half as long on Tuesday.",
        "{name} and {other} are collecting {things}. {other} has {m} more than",
        "{name} had {big} {things}, gave {n} to {other} and sold a third of the rest.",
        "A {place} pays ${big} a month for {things}. The price goes up by {n}%",
        "{name} is {m} times as old as {other}. In {n} years,",
        "{name} needs {n} {things}, which come in packs of {m}.",
        "It takes {name} {n} minutes to finish {chore}.",
        "On the first day, a {place} sold {n} {things}. On the second day,",
        "{name} runs a {place}. The {place} uses {n} pounds of",
        "{name} went to the {place} with ${big} and bought {m} {things}",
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
        "Write a function to {verb} the {part} of {data}",
        "Write a Python function to {verb} the {part} in",
        "Write a function that returns the {part}",
        "Write a function to find the area or volume of a {shape}",
        "Write a Python function to find the nth",
        "Write a function to check if the given",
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
        "Act as a {role}. I will ask you about {topic}.",
        "You are a {role} who is talking to a {role2}. How would you",
        "Write a {form} about {topic} that",
        "Draft a {form} for a {place}, in which",
        "Discuss the effects of {topic} on",
        "Read the passage and list the names in it. {name}, a {role}, said that",
        "{name} is taller than {other}, and {other} is",
        "Which of these does not belong: {things},",
        "What would happen if",
        "Suggest a plan for a {role} who wants to",
        "What are the arguments for and against {topic}",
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
    """Returns a domain, the start of a user turn, and an instruction to put after the finished turn."""
    domain = rng.choice(list(OPENERS))
    name, other = rng.sample(NAMES, 2)
    lists = {"things": THINGS, "place": PLACES, "data": DATA, "verb": VERBS, "topic": TOPICS, "chore": CHORES}
    lists |= {"part": PARTS, "shape": SHAPES, "role": ROLES, "role2": ROLES, "form": FORMS}
    words = {key: rng.choice(choices) for key, choices in lists.items()}
    numbers = {"n": rng.randint(2, 60), "m": rng.randint(2, 15), "big": 10 * rng.randint(4, 60)}
    start = rng.choice(OPENERS[domain]).format(name=name, other=other, **words, **numbers)
    return domain, start, rng.choice(ENDINGS[domain])
