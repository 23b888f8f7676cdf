"""Prompts: reading them from a file, and turning them into jobs for the loop."""

import codecs
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from spec.loop import Loop
from target.errors import UserError
from target.sampling import Sampling, Stream
from target.tokenizer import Messages, Tokenizer

Content = str | Messages | Sequence[int]
BUNDLED = Path(__file__).with_name("prompts.jsonl")  # model-written, and never trained on
KEYS = "'prompt', 'turns', 'messages' or 'prompt_ids'"


@dataclass(frozen=True)
class Prompt:
    content: Content
    domain: str = "all"
    origin: str = ""  # its file and line, for errors

    def ids(self, tokenizer: Tokenizer, thinking: bool | None) -> list[int]:
        content = self.content
        if isinstance(content, str) and not content.strip():
            raise UserError("The prompt is empty. Give some text.")
        if isinstance(content, str) or (len(content) and isinstance(content[0], Mapping)):
            return tokenizer.chat(cast(str | Messages, content), thinking)
        return list(cast(Sequence[int], content))


class Job(NamedTuple):
    prompt_ids: list[int]
    sampling: Sampling
    domain: str


def prepare(prompts: Sequence[Prompt], loop: Loop, sampling: Sampling, thinking: bool | None) -> list[Job]:
    """Checks every prompt before any runs. The first keeps the run's seed, and each other derives its own."""
    jobs = []
    for number, prompt in enumerate(prompts):
        try:
            ids = prompt.ids(loop.tokenizer, thinking)
            loop.check(ids, sampling)
        except UserError as error:
            raise UserError(f"{prompt.origin}: {error}" if prompt.origin else str(error)) from error
        seed = sampling.key(Stream.PROMPT, number) % 2**31 if number else sampling.seed
        jobs.append(Job(ids, replace(sampling, seed=seed), prompt.domain))
    return jobs


def read_prompts(path: Path) -> list[Prompt]:
    """JSON Lines, a JSON list, or a .txt file with a prompt on each line."""
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise UserError(f"prompts={path}: spreadsheets are not supported. Save it as JSON Lines or as a .txt file.")
    text = read_text(path)
    lines = [(f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if path.suffix.lower() == ".txt" and not text.lstrip().startswith('{"'):
        prompts = [Prompt(line.strip(), origin=origin) for origin, line in lines]
    elif text.lstrip().startswith("["):
        prompts = [parse(record, f"{path}, item {n}") for n, record in enumerate(load_json(text, str(path)), 1)]
    else:
        prompts = [parse(load_json(line, origin), origin) for origin, line in lines]
    if not prompts:
        raise UserError(f"prompts={path} holds no prompts. Put one on each line.")
    return prompts


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = file.read().decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read prompts={path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise UserError(f"prompts={path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise UserError(f"prompts={path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def load_json(text: str, origin: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin} is not valid JSON ({error}). Use one object a line, or a .txt file.") from error


def parse(record: Any, origin: str) -> Prompt:
    fields = (
        {key.strip().lower(): value for key, value in record.items()}
        if isinstance(record, dict)
        else {"prompt": record}
    )
    domain = str(fields.get("category") or fields.get("domain") or "all").strip().lower()
    match fields:
        case {"prompt": str(text)} | {"turns": [str(text), *_]}:
            return Prompt(text, domain, origin)
        case {"messages": [_, *_] as messages} if all(
            isinstance(m, dict) and {"role", "content"} <= set(m) for m in messages
        ):
            return Prompt(messages, domain, origin)
        case {"prompt_ids": [*ids]} if all(type(token) is int for token in ids):
            return Prompt(ids, domain, origin)
    raise UserError(f"{origin} has no usable prompt. Give each record {KEYS}.")
