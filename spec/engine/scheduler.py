"""Continuous batching: which requests run, what each puts in a step, and preemption when pages run short."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from drafter.base import Proposal
from spec.engine.options import EngineOptions
from spec.engine.pages import Pages, pages_for
from spec.engine.request import Request
from spec.engine.step import NO_DRAFTS, Entry, StepPlan
from spec.engine.tap_buffer import TapBuffer
from target.batch import PAGE_SIZE, Chunk

HEADROOM = 64  # slots that every request must be able to grow by before another is admitted


@dataclass
class Scheduler:
    """Admits requests in order of arrival, and gives them their pages."""

    pages: Pages
    tap_buffer: TapBuffer | None
    options: EngineOptions
    context: int
    prefill_chunk: int
    block: int
    scratch: int  # slots past the text that the drafter writes to
    waiting: deque[Request] = field(default_factory=deque)
    running: list[Request] = field(default_factory=list)

    def admit(self) -> None:
        if self.options.cache_tokens:  # otherwise every request can fill its context
            self._preempt()
        while self.waiting and len(self.running) < self.options.batch_size:
            request = self.waiting[0]
            if self.options.share_prefixes:  # the last token is always run, for its logits
                request.pages = self.pages.share(request.tokens[: len(request.tokens) - 1 + self.pages.lookahead])
            if sum(self._wanted(one, HEADROOM) for one in (*self.running, request)) > len(self.pages.free):
                self.pages.release(request.pages)
                request.pages = []
                return
            request.consumed = len(request.pages) * PAGE_SIZE
            request.shared = request.shared if request.token_ids else request.consumed
            self.running.append(self.waiting.popleft())
            if self.tap_buffer:
                self.tap_buffer.inherit(request)

    def _wanted(self, request: Request, ahead: int = 0) -> int:
        """Returns the pages that it lacks for its whole prompt, its next round, and `ahead` slots more."""
        slots = min(len(request.tokens) + max(self.block, self.scratch) + ahead, self.context + self.scratch)
        return max(pages_for(slots) - len(request.pages), 0)

    def _preempt(self) -> None:
        """While pages are short, the newest request gives up its own. It later runs its text again as a prompt."""
        while sum(map(self._wanted, self.running)) > len(self.pages.free):
            self.publish(request := self.running[-1])
            self.retire(request)
            request.pages, request.consumed, request.given = [], 0, len(request.tokens)
            self.waiting.appendleft(request)

    def schedule(self, active: list[Request], selected: Mapping[Request, Proposal]) -> StepPlan:
        """Lays out a round for each decoding request, and up to `prefill_chunk` tokens of the prompts."""
        entries, budget, row, logit_row = [], self.prefill_chunk, 0, 0
        for request in active:
            start, proposal = request.consumed, NO_DRAFTS
            if request.decoding:
                proposal = selected.get(request, NO_DRAFTS).prefix(self.context - len(request.tokens) - 1)
                tokens = [request.tokens[-1], *proposal.tokens]
                logits = len(tokens)
            elif budget:
                tokens = request.tokens[start : start + budget]
                budget, logits = budget - len(tokens), int(start + len(tokens) == len(request.tokens))
            else:
                continue
            self.grow(request, start + len(tokens))
            chunk = Chunk(tokens, start, request.pages, logits)
            entries.append(Entry(request, chunk, proposal, row, slice(logit_row, logit_row + logits)))
            row, logit_row = row + len(tokens), logit_row + logits
        return StepPlan.of(entries, self.options.batch_size)

    def grow(self, request: Request, slots: int) -> None:
        if (new := self.pages.grow(request.pages, slots)) and self.tap_buffer:
            self.tap_buffer.drop(new)

    def publish(self, request: Request) -> None:
        """Offers the request's full pages for prefix sharing."""
        if self.options.share_prefixes:
            rows = self.tap_buffer.shareable(request) if self.tap_buffer else request.consumed
            self.pages.publish(request.pages, request.tokens[: rows + self.pages.lookahead])

    def retire(self, request: Request) -> None:
        self.running.remove(request)
        self.pages.release(request.pages)
        if self.tap_buffer:
            self.tap_buffer.forget(request)
            self.tap_buffer.drop(page for page in request.pages if page not in self.pages.key_of)
