"""Replays conversations through each server in turn. Every replay begins with nothing cached or remembered.

The user's messages and the tools' results are sent as recorded, and the assistant's replies are the server's own, so
that its cache can hold them. A reply is limited to the recorded one's length. Tools go as text in the messages, since
servers pass them to a template in different ways, or drop them.
"""

import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import astuple
from functools import partial
from typing import Any, NamedTuple

from experiments.clients import Client, ServerFailed, Stream
from experiments.traffic.first_token import Prefill, prefills_of
from experiments.traffic.recordings import Script
from experiments.traffic.servers import Ask, Served, client_process, serving
from experiments.tune.command import Command
from experiments.tune.engines import Counts, Ours
from experiments.tune.server import Launch, Server, understood
from experiments.turns import in_turns
from spec.bench.learning import History
from spec.bench.paired import baseline_of
from spec.bench.timing import check_kernels
from spec.cli.settings import Settings
from spec.engine.loop import Loop
from spec.prompts.messages import Message
from spec.prompts.records import Prompt
from spec.tasks.resume import Start
from target.base.errors import UserError
from target.base.progress import progress

Turns = Sequence[tuple[list[Message], int]]

WARM_UP: Turns = [([{"role": "user", "content": text}], 24) for text in ("Name the months.", "Name them again.")]


class Turn(NamedTuple):
    """A request and its reply. The counts are the server's own, and None where it gives none."""

    prompt_tokens: int
    cached_tokens: int | None
    reply_tokens: int
    drafted: int | None
    accepted: int | None
    first_seconds: float  # from sending the request to the reply's first text
    seconds: float  # and to its end
    reply: Message


class Trial(NamedTuple):
    """One replay of a conversation in every arm."""

    arms: dict[str, list[Turn]]
    prefills: list[Prefill]  # for the later turns of the speculative arm

    @classmethod
    def restored(cls, stored: Sequence[Any]) -> "Trial":
        arms, prefills = stored
        return cls({name: [Turn(*turn) for turn in arms[name]] for name in arms}, [Prefill(*one) for one in prefills])


def converse(server: Server, ask: Ask, turns: Turns, **fields: Any) -> list[Turn]:
    bodies = [server.body(Prompt(added), most) | fields for added, most in turns]
    with understood():
        found = ask("converse", astuple(server.client), bodies)
        return [turn_of(Stream(*stream), seconds, server) for stream, seconds in found]


def turn_of(stream: Stream, seconds: float, server: Server) -> Turn:
    usage, drafts = stream.last("usage"), server.dialect.drafts(stream, Counts())
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", stream.last("timings").get("cache_n"))
    counts = usage["prompt_tokens"], cached, usage["completion_tokens"]
    if not all(type(count) is int and count >= 0 for count in (counts[0], cached or 0, counts[2])):
        raise ServerFailed(f"counted a reply's tokens as {usage}")
    first = next((at for piece, at in zip(stream.pieces, stream.times, strict=True) if piece), seconds)
    drafted, accepted = drafts[:2] if drafts else (None, None)
    return Turn(*counts, drafted, accepted, first, seconds, stream.message)


def in_ours(served: Served, settings: Settings, turns: Turns) -> list[Turn]:
    """A new salt keeps a replay from the pages and the replies of all others."""
    return converse(
        Server(Client(served.address), Ours(), {}, settings), served.ask, turns, cache_salt=uuid.uuid4().hex
    )


def in_theirs(command: Command, ask: Ask, settings: Settings, turns: Turns) -> list[Turn]:
    """Only a new process is sure to have forgotten both its prompts and its n-grams."""
    with closing(Launch(command)) as launch:
        try:
            server = launch.ready(settings)
            warm, found = converse(server, ask, WARM_UP), converse(server, ask, turns)
            if (cached := found[0].cached_tokens or 0) > warm[0].prompt_tokens:  # a template may begin both alike
                raise ServerFailed(f"had {cached} tokens of a first turn in a cache that outlives it. Turn that off")
        except ServerFailed as error:
            failure = command.hide(f"The server of traffic.command {error}.")
            raise UserError(f"{failure} Its last output:\n{launch.last_output()}") from None
    return found


def time_scripts(scripts: Sequence[Script], command: Command | None, start: Start, settings: Settings) -> list[Trial]:
    engine, plain, trials = start.engine, baseline_of(start.engine), []
    with ExitStack() as held:

        def our_arm(loop: Loop) -> Callable[[Script], list[Turn]]:
            replay = partial(in_ours, held.enter_context(serving(loop, settings)), settings)
            history = History(loop, loop.applied)
            with history.trial([]):
                replay(WARM_UP)
            history.forget()

            def arm(script: Script) -> list[Turn]:
                with history.trial([script.first]):
                    return replay(script.turns)

            return arm

        arms = {"spec": our_arm(engine), "plain": our_arm(plain)}
        if command:  # first, so that a mistake in it shows at once
            theirs = partial(in_theirs, command, held.enter_context(client_process()), settings)
            arms = {"theirs": lambda script: theirs(script.turns), **arms}

        def trial(number: int, script: Script) -> Trial:
            prefills: list[Prefill] = []

            def with_prefills() -> list[Turn]:
                """They follow at once, so that the machine has had little time to drift."""
                turns = arms["spec"](script)
                said = [(added, turn.reply) for (added, _), turn in zip(script.turns, turns, strict=True)]
                prefills.extend(prefills_of(said, plain, settings.thinking))
                return turns

            found = in_turns(
                {name: partial(arm, script) for name, arm in arms.items()} | {"spec": with_prefills}, number
            )
            check_kernels(engine.target)
            return Trial(found, prefills)

        with progress("Replaying", len(scripts)) as advance:
            for number, script in enumerate(scripts):
                trials.append(Trial.restored(start.journal.once(f"replay {number}", partial(trial, number, script))))
                advance()
    return trials
