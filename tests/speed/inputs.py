"""The table's texts. The documents come with Python, and the requests for JSON are model-written."""

import inspect
import textwrap
from dataclasses import replace
from itertools import cycle, islice
from pydoc_data.topics import topics

from experiments.tune.prompts import mixed
from spec.prompts.files import read_prompts
from spec.prompts.records import Job, Prompt, job_for

PAGES = "specialnames", "compound", "types", "typesseq", "string-methods", "formatstrings"
EDITED = textwrap.dedent, textwrap.indent, inspect.cleandoc, inspect.unwrap, inspect.getblock, inspect.getabsfile
FENCE = "```python\n"  # begins each reply, or a small model may explain the code in place of returning it
TEXT, COUNT, FLAG = {"type": "string", "maxLength": 80}, {"type": "integer", "minimum": 0}, {"type": "boolean"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def several(items):
    return {"type": "array", "items": items, "minItems": 2, "maxItems": 4}


QUESTIONS = {
    "Describe the city of Lisbon.": record(city=TEXT, country=TEXT, population=COUNT, landmarks=several(TEXT)),
    "Give a recipe for pancakes.": record(title=TEXT, ingredients=several(record(name=TEXT, grams=COUNT))),
    "List some planets.": record(planets=several(record(name=TEXT, moons=COUNT, has_rings=FLAG))),
    "Classify this review: The battery died in a day, and nobody answered my emails.": record(
        sentiment={"enum": ["positive", "neutral", "negative"]}, topics=several(TEXT), needs_reply=FLAG
    ),
    "Extract the order: two blue mugs and three tea towels, to arrive by 2027-03-04.": record(
        items=several(record(product=TEXT, quantity=COUNT)), deliver_by={"type": "string", "format": "date"}
    ),
    "Write a bug report: the export button does nothing in Firefox.": record(
        summary=TEXT, severity={"enum": ["low", "medium", "high"]}, steps_to_reproduce=several(TEXT)
    ),
    "Describe the element iron.": record(
        name=TEXT, symbol=TEXT, atomic_number=COUNT, is_metal=FLAG, uses=several(TEXT)
    ),
    "Plan a morning of exercise.": record(activities=several(record(activity=TEXT, duration_minutes=COUNT))),
    "Document a function that reverses a string.": record(
        function_name=TEXT, description=TEXT, parameters=several(record(name=TEXT, type=TEXT)), returns=TEXT
    ),
    "Write a quiz question about rivers.": record(question=TEXT, options=several(TEXT), correct_index=COUNT),
    "Translate some colours into French.": record(translations=several(record(english=TEXT, french=TEXT))),
    "Summarise how rain forms.": record(topic=TEXT, stages=several(record(stage=TEXT, explanation=TEXT))),
}


def document(engine):
    """Pages of Python's own help, as tokens."""
    return engine.tokenizer.encode("\n\n".join(topics[page] for page in PAGES), bare=True)


def excerpts(engine, sampling, tokens, count):
    """Jobs of exactly so many tokens, each from its own part of the document."""
    text = document(engine)
    step = (len(text) - tokens) // count
    return [Job(text[n * step :][:tokens], sampling, "document") for n in range(count)]


def questions_after(engine, sampling, tokens, asked, count):
    """Jobs that share a document of about so many tokens, and each ask about an excerpt of `asked` tokens from it."""
    words = engine.tokenizer
    text = document(engine)[: max(tokens - len(words.chat("Explain this part.")), count * asked)]
    parts = (words.decode(text[n * (len(text) // count) :][:asked]) for n in range(count))
    prompts = (Prompt(f"{words.decode(text)}\n\nExplain this part.\n\n{part}") for part in parts)
    return [job_for(prompt, engine, sampling, None) for prompt in prompts]


def from_file(engine, sampling, path, count):
    """The first turns of so many prompts, with each kind in turn. Each has its own seed."""
    prompts = islice(cycle(mixed(read_prompts(path))), count)
    return [job_for(prompt, engine, replace(sampling, seed=seed), None) for seed, prompt in enumerate(prompts)]


def for_json(engine, sampling, count):
    return [
        job_for(Prompt(f"{question} Answer in JSON."), engine, replace(sampling, json_schema=schema), None)
        for question, schema in islice(cycle(QUESTIONS.items()), count)
    ]


def edits(engine, sampling, count):
    """Requests to return a function of Python's library with its first argument renamed."""

    def request(function):
        name, source = next(iter(inspect.signature(function).parameters)), inspect.getsource(function)
        text = f"Here is a function:\n\n{FENCE}{source}```\n\nRename `{name}` to `given`, and return all of it."
        return engine.tokenizer.chat(text) + engine.tokenizer.encode(FENCE, bare=True)

    return [Job(request(function), sampling, "editing") for function in islice(cycle(EDITED), count)]
