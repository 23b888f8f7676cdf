"""task=chat: a conversation in the terminal, which keeps its cache from turn to turn."""

import importlib
import os
import signal
import sys
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cache
from itertools import chain
from threading import Event
from typing import Any

from spec.api import Engine
from spec.cli.settings import Settings
from spec.engine.request import Request
from spec.engine.round import Round
from spec.prompts.records import Job, Prompt, job_for
from spec.results import folder as results
from spec.results.format import GENERATIONS
from spec.tasks.common import about, decode_figures, load_engine, out_folder, say
from target.base.errors import TooLong, UserError, printable
from target.base.files import append_line
from target.parallel.group import ProcessGroup

GREEN, PLAIN = "\x1b[32m", "\x1b[0m"
HELP = (
    "Ctrl-C stops an answer. /reset starts again, and /exit or Ctrl-D leaves. End a line with \\ to go on to another."
)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def typed() -> Iterator[str]:
    """Yields each message, until the input ends. Ctrl-C drops the one that is being typed."""
    with suppress(ImportError):
        importlib.import_module("readline")  # which gives `input` editing and a history
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else "> ") if sys.stdin.isatty() else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            lines = []
            note("\n/exit or Ctrl-D leaves.")
            continue
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            message, lines = "\n".join(lines), []
            yield message


@contextmanager
def interruptible() -> Iterator[Event]:
    """Makes Ctrl-C set an event, so that the step ends whole and the cache stays."""
    stopped = Event()
    before = signal.signal(signal.SIGINT, lambda *_: stopped.set())
    try:
        yield stopped
    finally:
        signal.signal(signal.SIGINT, before)


class Conversation:
    """The messages so far. Each turn's prompt shares the cache pages of the last one's text."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine, self.settings, self.turns = engine, settings, 0
        self.system = [{"role": "system", "content": settings.chat.system}] if settings.chat.system else []
        self.messages: list[dict[str, Any]] = []
        self.sampling = replace(settings.sampling(), max_new_tokens=settings.max_new_tokens or engine.context)
        usual = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        self.colours = usual if settings.chat.colour is None else settings.chat.colour

    def start(self, asked: dict[str, Any]) -> Request:
        """Queues the answer. It forgets the oldest turns if the context has no room for them and some answer.

        Forgetting loses the cache of all that follows, so it frees half of the turns' space at once.
        """
        engine, sampling, turns = self.engine, self.sampling.derived(self.turns), len(self.messages) // 2

        @cache
        def job(forgotten: int) -> Job:
            messages = [*self.system, *self.messages[2 * forgotten :], asked]
            return job_for(Prompt(messages), engine, sampling, self.settings.thinking)

        def fits(forgotten: int, most: int) -> bool:
            with suppress(TooLong):
                return len(job(forgotten).prompt_ids) <= most
            return False

        forgotten, most = 0, engine.context - min(sampling.max_new_tokens, engine.context // 4)
        if turns and not fits(0, most):
            halfway = (len(job(turns).prompt_ids) + most) // 2
            forgotten = bisect_left(range(turns), True, key=lambda count: fits(count, halfway))
            note(f"The context is full, so the first {forgotten} of the turns are forgotten.")
        request = engine.add(job(forgotten).prompt_ids, job(forgotten).sampling)
        self.messages, self.turns = self.messages[2 * forgotten :], self.turns + 1
        return request

    def answer(self, text: str) -> Request:
        engine, shown = self.engine, 0
        request = self.start(asked := {"role": "user", "content": text})
        try:
            with interruptible() as stopped:
                while not (request.finish_reason or stopped.is_set()):
                    engine.step()
                    self.show(request, request.text[shown:])
                    shown = len(request.text)
            if not request.finish_reason:
                engine.store.publish(request)
        finally:
            engine.abort(request)
        say(request.text[shown:])
        self.messages += [asked, request.message | {"content": request.message["content"] or ""}]
        return request

    def show(self, request: Request, piece: str) -> None:
        """Prints a step's text. All of it was drafted, but for the target's own last token."""
        if not (self.colours and request.rounds and (round := request.rounds[-1]).accepted):
            return say(piece, end="")
        cut = request.finish_reason and request.tokens[-1] in round.draft[: round.accepted]
        own = self.engine.tokenizer.bytes_of(request.tokens[-1]).decode(errors="ignore")
        drafted = piece if cut else piece.removesuffix(own)
        print(f"{GREEN}{printable(drafted)}{PLAIN}{printable(piece[len(drafted) :])}", end="", flush=True)


def report(request: Request, engine: Engine) -> str:
    facts = [f"{len(request.token_ids)} tokens"]
    figures = decode_figures(engine, request.rounds, len(request.token_ids) - 1)
    if speed := figures["decode_tps"]:
        facts.append(f"{speed:.0f} t/s")
        if engine.drafter:
            facts.append(f"accepted length {figures['accepted_length']:.2f}")
    facts.append(f"{request.shared} of {len(request.prompt_ids)} prompt tokens cached")
    ending = {"abort": ["stopped"], "length": ["out of tokens"]}.get(str(request.finish_reason), [])
    return f"[{', '.join([*facts, *ending])}]"


def run(settings: Settings, group: ProcessGroup | None) -> None:
    if out := out_folder(settings) if settings.out else None:
        results.check_unused(out)
    engine = load_engine(settings, group, batch_size=1, share_prefixes=True)
    if not engine.tokenizer.backend:
        raise UserError("task=chat needs a tokenizer, and this checkpoint has none. Use task=generate with prompt_ids.")
    if out:
        results.claim(out, asdict(settings))
    conversation, rounds, tokens = Conversation(engine, settings), list[Round](), 0
    note(HELP + (" Green text was drafted." if conversation.colours and engine.drafter else ""))
    for text in chain([settings.prompt or ""], typed()):
        if text.strip() == "/exit":
            break
        if text.strip() == "/reset":
            conversation.messages = []
        elif text.strip():
            try:
                request = conversation.answer(text)
            except UserError as error:
                note(f"Error: {error}")
                continue
            note(report(request, engine))
            rounds, tokens = rounds + request.rounds, tokens + len(request.token_ids[1:])
            if out:
                append_line(out / GENERATIONS, results.generation(request, "all", conversation.turns - 1))
    if out:
        results.write_summary(out, asdict(settings), about(engine, settings) | decode_figures(engine, rounds, tokens))
