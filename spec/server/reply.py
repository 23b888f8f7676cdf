"""How far the choices of one request have come, in no API's words."""

from bisect import bisect_left
from typing import Any, NamedTuple

from spec.engine.request import Request
from spec.engine.stream import ReplyStream
from spec.server.parsing import ParsedRequest
from spec.server.worker import Update
from spec.verify import rule_labels


class Usage(NamedTuple):
    """Counts of tokens."""

    prompt: int
    cached: int  # of the prompt's
    new: int
    thought: int  # of the new ones
    drafted: int
    accepted: int

    @property
    def drafts(self) -> dict[str, int]:
        """What every API's usage has besides its own counts."""
        return {"drafted_tokens": self.drafted, "accepted_tokens": self.accepted}


class Reply:
    """The choices that have begun, and those that have finished."""

    def __init__(self, id: str, parsed: ParsedRequest) -> None:
        self.id, self.parsed = id, parsed
        self.tokens: dict[int, int] = {}  # the new tokens of each choice that has begun
        self.finished: dict[int, Request] = {}

    def note(self, update: Update) -> None:
        self.tokens[update.choice] = update.tokens
        if update.finished:
            self.finished[update.choice] = update.request

    @property
    def labels(self) -> dict[str, Any]:
        """The seed, and the rule if it is lossy."""
        sampling = self.parsed.jobs[0].sampling
        return {"seed": sampling.seed} | (labels if (labels := rule_labels(sampling))["lossy"] else {})

    def usage(self) -> Usage:
        """Every choice must have finished."""
        requests = [self.finished[index] for index in sorted(self.finished)]
        rounds = [round for request in requests for round in request.rounds]
        repeats = sum(len(request.prompt_ids) for request in requests) // self.parsed.prompt_tokens
        return Usage(
            prompt=self.parsed.prompt_tokens,
            cached=sum(request.shared for request in requests[::repeats]),
            new=sum(self.tokens.values()),
            thought=sum(map(thought_tokens, requests)),
            drafted=sum(len(round.draft) for round in rounds),
            accepted=sum(round.accepted for round in rounds),
        )


def thought_tokens(request: Request) -> int:
    """Counts the tokens that begin inside a thought."""
    if not isinstance(stream := request.stream, ReplyStream):
        return 0
    spans, starts = stream.parser.thoughts, stream.starts
    return sum(bisect_left(starts, span.stop) - bisect_left(starts, span.start) for span in spans)
