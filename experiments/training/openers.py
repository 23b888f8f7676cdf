"""The openers of user turns, from which the target writes its own prompts. All are model-written.

The target goes on from where an opener has an ellipsis. `{text}` stands for passages that it has written before, and
`{phrase}` for a few words from them.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

from experiments.training.words import draw_words

GAP = "…"


class Domain(NamedTuple):
    """One kind of prompt."""

    share: int  # of the conversations, in percent
    openers: list[str]
    stop: str = "?"  # ends what the target writes into the prompt
    endings: Sequence[str] = ("",)
    passages: Sequence[int] = (0,)  # how many make up a text


DOMAINS = {
    "math": Domain(
        19,
        [
            "{name} has {n} {things}.…",
            "{name} has {n} {things} and {other} has…",
            "{name} buys {n} {things} for ${m} each.…",
            "{name} earns ${m} per hour and works…",
            "{name} is {n} years old.…",
            "{name} spends {m} minutes every day…",
            "{name} has twice as many {things} as {other}.…",
            "A {place} sells {n} {things} each day.…",
            "A {place} has {big} {things}. If {n}%…",
            "There are {big} {things} in a {place}.…",
            "A train travels {big} miles in…",
            "If {n} {things} cost ${big}, how…",
            "Solve this word problem: {name}…",
            "Here is a math problem. {name} wants to…",
            "Every week, {name} saves ${n}…",
            "The price of {things} at a {place} is ${m}…",
            "Solve for x: {m}x…",
            "What is the probability that…",
            "A rectangle has a length of {n}…",
            "{name} is buying {things} for the {place}. Each one costs ${m}, and…",
            "{name} spends {m} hours {chore} on Monday and half as long on Tuesday.…",
            "{name} and {other} are collecting {things}. {other} has {m} more than…",
            "{name} had {big} {things}, gave {n} to {other} and sold a third of the rest.…",
            "A {place} pays ${big} a month for {things}. The price goes up by {n}%…",
            "{name} is {m} times as old as {other}. In {n} years,…",
            "{name} needs {n} {things}, which come in packs of {m}.…",
            "It takes {name} {n} minutes to finish {chore}.…",
            "On the first day, a {place} sold {n} {things}. On the second day,…",
            "{name} runs a {place}. The {place} uses {n} pounds of…",
            "{name} went to the {place} with ${big} and bought {m} {things}…",
            "{name} {surname} pays ${n} for {things} and {m} times as much for…",
            "A {shape} has a side of {m}…",
            "Find all integers x such that…",
            "{name} wants to buy {things} for {other}. The {place} charges…",
            "Last {month}, {name} made ${big}. This month,…",
            "Of the {big} people in {town}, one quarter…",
        ],
        endings=[
            "",
            "\nThink step by step.",
            " Show your work step by step, then give the final answer.",
            "\nExplain your reasoning, and write the result in \\boxed{}.",
            "\nPlease solve it one step at a time.",
        ],
    ),
    "code": Domain(
        13,
        [
            "Write a function to {verb}…",
            "Write a Python function to {verb} the…",
            "Write a Python function that takes {data} and…",
            "Create a function that takes {data} and returns…",
            "Given {data}, write code to {verb}…",
            "How do I {verb} {data} in Python…",
            "Implement a function in Python to {verb}…",
            "Write a program that…",
            "Write a Python function to check whether {data}…",
            "I need a function that can {verb}…",
            "Write a JavaScript function that…",
            "Write a function to {verb} the {part} of {data}…",
            "Write a Python function to {verb} the {part} in…",
            "Write a function that returns the {part}…",
            "Write a function to find the area or volume of a {shape}…",
            "Write a Python function to find the nth…",
            "Write a function to check if the given…",
            "Write a {code} program to {verb}…",
            "Write a Python class that…",
            "What is wrong with this code? def…",
        ],
        stop="\n",
        endings=["", "", "", " Include a few tests."],
    ),
    "chat": Domain(
        27,
        [
            "Explain {topic}…",
            "Write a short story about {topic}…",
            "Write an email to…",
            "Write a blog post about {topic}…",
            "What are the main…",
            "What is the difference between…",
            "How does {topic}…",
            "Can you help me…",
            "Give me some tips on {topic}…",
            "Imagine you are a…",
            "Pretend to be…",
            "Describe how {topic}…",
            "I am interested in {topic}.…",
            "Why is {topic}…",
            "List {m} ways to…",
            "Here is a riddle:…",
            "Compare {topic} and…",
            "Act as a {role}. I will ask you about {topic}.…",
            "You are a {role} who is talking to a {role2}. How would you…",
            "Write a {form} about {topic} that…",
            "Draft a {form} for a {place}, in which…",
            "Discuss the effects of {topic} on…",
            "Read the passage and list the names in it. {name}, a {role}, said that…",
            "{name} is taller than {other}, and {other} is…",
            "Which of these does not belong: {things},…",
            "What would happen if…",
            "Suggest a plan for a {role} who wants to…",
            "What are the arguments for and against {topic}…",
            "Compose a {form} about {region}, which…",
            "Write a persuasive {form} to convince…",
            "Describe a {place} in {region}, using…",
            "Take the role of a {role}. Stay in character, and answer this:…",
            "Suppose you are {name} {surname}, a {role} in {year}.…",
            "Think about this puzzle. {name} stands behind {other}, and…",
            "If all {things} are…",
            "Explain to a child how…",
            "What are some ways in which {topic}…",
            "Give {m} reasons why…",
            "Design a {form} on {topic}. It should…",
            "Evaluate the claim that…",
            "In physics, what…",
            "In biology, how…",
            "In economics, why…",
            "What lessons does the history of {region}…",
            'Write a story that begins: "…',
            "My {role} told me that…",
            "I have a problem with my…",
            "Outline the steps to…",
            "Rate each review from 1 to 5, and answer in JSON. 1. This {work} was…",
            "Correct the grammar: {name} and me was…",
        ],
        stop="\n\n",
    ),
    "questions": Domain(
        10,
        [
            "Who was the first…",
            "Who wrote the {work}…",
            "Who played…",
            "Who sang…",
            "Who won the {year}…",
            "When did {region}…",
            "When was the {work}…",
            "When is the next…",
            "Where is the…",
            "Where was the {work}…",
            "Where does the…",
            "What is the name of the…",
            "What is the capital of…",
            "What does the {group}…",
            "What year did the…",
            "What is the meaning of…",
            "How many people…",
            "How long is the…",
            "Which {sport} team…",
            "Which city in {region}…",
            "Why did the {group} of {region}…",
        ],
    ),
    "translation": Domain(
        9,
        [
            "Translate into English: {foreign}…",
            "Translate this {language} sentence to English: {foreign}…",
            "Translate from {language} to English.\n{foreign}…",
            "{language} to English: {foreign}…",
            'What does this mean in English? "{foreign}…"',
            "Please translate {language} into English: {foreign}…",
            "Translate into {language}: The {group} in {region}…",
        ],
        stop=".",
    ),
    "summaries": Domain(
        9,
        [
            "Summarize this article: {text}",
            "Summarize the following text.\n\n{text}",
            "Give a short summary: {text}",
            "Sum up: {text}",
            "{text}\n\nSummarize the text above.",
            "{text}\n\nWhat are the main points?",
            "Write a summary of this report.\n{text}",
        ],
        passages=[1, 1, 2, 2, 3, 3, 4],
    ),
    "retrieval": Domain(
        9,
        [
            "{text}\nWho…",
            "{text}\nWhen…",
            "{text}\n\nQuestion: What…",
            "{text}\nWhere…",
            "Answer from these passages.\n\n{text}\n\nHow…",
            "{text}\nwhat about {phrase}",
            "Context: {text}\n\nWhat does it say about {phrase}?",
            'Who or what is meant by "{phrase}"? Use this:\n{text}',
        ],
        passages=[1, 2, 2, 3, 3, 4, 5],
    ),
    "editing": Domain(
        4,
        [
            "Correct any mistakes in this text:\n\n{text}",
            "Rewrite this more formally: {text}",
            "Repeat this word for word: {text}",
            "List the names, places and dates in this passage.\n{text}",
            "{text}\n\nTurn this into bullet points.",
            "Make this shorter:\n{text}",
        ],
        passages=[1],
    ),
}
PASSAGES = [
    "{region} (News) -- The {group} said on {day} that {name} {surname}, {n},",
    "A {n}-year-old {role} from {town} has been",
    "{name} {surname} has spoken for the first time about",
    "Officials in {town}, {region}, announced on {day} that",
    "{town}'s {sport} coach {name} {surname} said after the match that",
    "Police in {region} are investigating after",
    "The {group} has been criticised for",
    "A new study of {topic} by {surname} University found that",
    "Shares in {surname} fell {m}% on {day} after",
    "{name} {surname} (born {m} {month} {year}) is a",
    "{town} is a town in {region}, which",
    '"The {town}" is a {year} {work} by {name} {surname}. It',
    "The history of {topic} in {region} began in {year}, when",
    "The {year} {sport} championship was",
    "The Battle of {town} took place in {month} {year}, between",
    "The {surname} Act of {year} is a law that",
    "The first season of the series stars {name} {surname} as",
    "In {topic}, the {surname} effect is",
    "It was late on {day} when {name} reached {town}.",
    "Dear {name},\n\nI am writing about the {place} in {town}, which",
]


class Opener(NamedTuple):
    """A user turn before the target has finished it."""

    start: str
    ending: str | None  # what follows the target's words; None if it adds none


def choose_domain(rng: random.Random, names: Sequence[str]) -> str:
    return rng.choices(names, [DOMAINS[name].share for name in names])[0]


def passage_opener(rng: random.Random) -> str:
    return rng.choice(PASSAGES).format(**draw_words(rng))


def opener(rng: random.Random, domain: Domain, passages: Sequence[str]) -> Opener:
    words = rng.choice(passages or [""]).split()
    at = rng.randrange(max(len(words) - 5, 1))
    fields = draw_words(rng) | {"text": rng.choice(["\n", "\n\n", " "]).join(passages)}
    fields["phrase"] = " ".join(words[at : at + rng.randint(2, 5)])
    start, gap, ending = rng.choice(domain.openers).partition(GAP)
    return Opener(start.format(**fields), ending + rng.choice(domain.endings) if gap else None)
