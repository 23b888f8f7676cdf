"""Prompts, and the jobs that they become."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from spec.engine.loop import Loop, token_ids
from spec.engine.request import Request
from spec.prompts.chat import Chat
from spec.reply.format import ReplyFormat
from target.base.errors import TooLong, UserError, shown
from target.step.sampling import Sampling
from target.text.tokenizer import Messages, Tokenizer

log = logging.getLogger(__name__)

Content = str | Messages | Sequence[int]


@dataclass(frozen=True)
class Prompt:
    """Text, chat messages or token ids, with any later turns of the conversation."""

    content: Content
    domain: str = "all"
    origin: str = ""  # its file and line, for errors
    later: tuple[str, ...] = ()  # what the user says after each answer
    tools: Sequence[Mapping[str, Any]] = ()  # in OpenAI's form
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    json_schema: str | None = None  # as JSON text; this and `regex` constrain every turn's answer
    regex: str | None = None

    def ids(self, tokenizer: Tokenizer, thinking: bool | None, context: int | None = None) -> list[int]:
        return self.encode(tokenizer, thinking, context)[0]

    def encode(
        self, tokenizer: Tokenizer, thinking: bool | None, context: int | None = None
    ) -> tuple[list[int], ReplyFormat | None]:
        """Returns the prompt's tokens, and the format of the reply if it has tools."""
        content, offers = self.content, bool(self.tools) or self.tool_choice not in ("auto", "none")
        if isinstance(content, str) and not content.strip():
            raise UserError("The prompt is empty. Give some text.")
        if isinstance(content, Mapping) or not isinstance(content, Iterable):
            raise UserError(f"The prompt is {shown(content)}. Give text, a list of messages, or a list of token ids.")
        items: list[Any] = [{"role": "user", "content": content}] if isinstance(content, str) else list(content)
        if not (items and all(isinstance(item, Mapping) for item in items)):
            if offers:
                raise UserError("tools need a prompt of text or messages, and this one is token ids.")
            return token_ids(items), None
        variables = {} if thinking is None else {"enable_thinking": thinking}
        chat = Chat(items, self.tools or (), self.tool_choice, self.parallel_tool_calls, variables=variables)
        ids, format = chat.encode(tokenizer, context)
        return ids, format if offers else None

    def constrained(self, sampling: Sampling) -> Sampling:
        """Returns the run's sampling with this prompt's own schema or pattern."""
        if self.json_schema is None and self.regex is None:
            return sampling
        own = replace(sampling, json_schema=self.json_schema, regex=self.regex)
        if own != sampling and (sampling.json_schema is not None or sampling.regex is not None):
            raise UserError("It has its own json_schema or regex, and the run is given another. Drop one.")
        return own

    def answered(self, answer: str) -> "Prompt":
        """Returns the next turn's prompt, which follows this answer."""
        said = [{"role": "user", "content": self.content}] if isinstance(self.content, str) else self.content
        turn = [{"role": "assistant", "content": answer}, {"role": "user", "content": self.later[0]}]
        return replace(self, content=[*cast(Messages, said), *turn], later=self.later[1:])


class Job(NamedTuple):
    """One turn of a prompt, tokenized and with its sampling settings."""

    prompt_ids: list[int]
    sampling: Sampling
    domain: str
    turn: int = 0

    def request(self, loop: Loop) -> Request:
        """Returns a request for this job, without queueing it."""
        return Request(self.prompt_ids, self.sampling, loop.tokenizer, loop.context)


def job_for(prompt: Prompt, loop: Loop, sampling: Sampling, thinking: bool | None, turn: int = 0, room: int = 1) -> Job:
    """`room` is the number of tokens that must fit in the context after the prompt."""
    try:
        ids, format = prompt.encode(loop.tokenizer, thinking, loop.context)
        loop.check(ids, sampling := replace(prompt.constrained(sampling), reply=format), room)
    except UserError as error:
        raise type(error)(f"{prompt.origin}: {error}" if prompt.origin else str(error)) from error
    return Job(ids, sampling, prompt.domain, turn)


def fitting(
    prompts: Sequence[Prompt], loop: Loop, sampling: Sampling, thinking: bool | None, room: int = 1
) -> tuple[list[Prompt], list[Job]]:
    """Checks every prompt before any runs. Returns those that fit the context, and their first turns.

    A prompt's seed follows its place among all of them, so skipping one changes no other's text.
    """
    kept, firsts, skipped = [], [], []
    for number, prompt in enumerate(prompts):
        try:
            firsts.append(job_for(prompt, loop, sampling.derived(number), thinking, room=room))
            kept.append(prompt)
        except TooLong as error:
            skipped.append(str(error))
    if skipped and not kept:
        raise TooLong(f"None of the {len(prompts)} prompts fits. {skipped[0]}" if skipped[1:] else skipped[0])
    if skipped:
        log.warning("Skipped %d of %d prompts as too long. The first: %s", len(skipped), len(prompts), skipped[0])
    return kept, firsts


def converse(
    prompt: Prompt, job: Job, loop: Loop, thinking: bool | None, answer: Callable[[Job], str]
) -> Iterator[Job]:
    """Yields every turn's job, from the first. `answer` is called for each but the last, before the next is made."""
    sampling = job.sampling
    yield job
    while prompt.later:
        prompt = prompt.answered(answer(job))
        try:
            job = job_for(prompt, loop, sampling.derived(-1 - job.turn), thinking, job.turn + 1)
        except TooLong:
            log.warning("%s: turn %d does not fit the context, so the conversation ends.", prompt.origin, job.turn + 2)
            return
        yield job


def answer_of(job: Job, loop: Loop) -> str:
    request = loop.add(job.prompt_ids, job.sampling)
    try:
        while not request.finish_reason:
            loop.step(request)
    finally:
        loop.abort(request)
    return request.text


def every_turn(
    prompts: Sequence[Prompt], firsts: Sequence[Job], loop: Loop, thinking: bool | None, answer: Callable[[Job], str]
) -> list[Job]:
    """Returns every turn's job. Earlier turns are answered now, so that a benchmark's arms get the same prompts."""
    return [job for pair in zip(prompts, firsts, strict=True) for job in converse(*pair, loop, thinking, answer)]


def prepare(prompts: Sequence[Prompt], loop: Loop, sampling: Sampling, thinking: bool | None) -> list[Job]:
    return every_turn(*fitting(prompts, loop, sampling, thinking), loop, thinking, lambda job: answer_of(job, loop))
