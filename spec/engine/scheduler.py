"""Continuous batching: which requests run, what each puts in a step, and preemption when pages run short."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from drafter.base import Proposal
from spec.engine.options import EngineOptions
from spec.engine.pages import Pages, pages_for
from spec.engine.request import Request
from spec.engine.saved_prefixes import SavedPrefixes
from spec.engine.step import NO_DRAFTS, Entry, StepPlan
from spec.engine.tap_buffer import TapBuffer
from target.batch import PAGE_SIZE, Chunk

SCORED_ROWS = 64  # the most rows of a step that score a prompt, as each has logits for the whole vocabulary
HEADROOM = 64  # slots that every request must be able to grow by before another is admitted


@dataclass
class Scheduler:
    """Admits requests in order of arrival, and gives them their pages."""

    pages: Pages
    tap_buffer: TapBuffer | None
    options: EngineOptions
    context: int
    prefill_chunk: int
    block: int  # the most drafts in a round
    scratch: int  # slots past the text that the drafter writes to
    waiting: deque[Request] = field(default_factory=deque)
    running: list[Request] = field(default_factory=list)
    saved: SavedPrefixes | None = None

    def admit(self, patient: bool) -> None:
        """If `patient`, a request waits while another runs the same prompt, and then shares its pages."""
        if self.options.cache_tokens:  # otherwise every request can fill its context
            self._preempt()
        passed = 0
        while passed < len(self.waiting) and len(self.running) < self.options.batch_size:
            request = self.waiting[passed]
            if self.options.share_prefixes:
                if patient and self._awaits_prompt(request):
                    passed += 1
                    continue
                request.pages = self.pages.share(self._shareable(request))
            if sum(self._wanted(one, HEADROOM) for one in (*self.running, request)) > len(self.pages.free):
                self.pages.release(request.pages)
                request.pages = []
                return
            if self.saved:
                self.saved.restore(self._shareable(request), request.pages, partial(self.grow, request))
            request.consumed = len(request.pages) * PAGE_SIZE
            request.shared = request.shared if request.token_ids else request.consumed
            self.running.append(request)
            del self.waiting[passed]
            if self.tap_buffer:
                self.tap_buffer.inherit(request)

    def _shareable(self, request: Request) -> list[int]:
        rows = request.unscored.start if request.unscored else request.given - 1  # the last is always run
        return request.tokens[: rows + self.pages.lookahead]

    def _awaits_prompt(self, request: Request) -> bool:
        shareable = len(request.prompt_ids) > PAGE_SIZE and not request.unscored
        return shareable and any(not one.decoding and one.prompt_ids == request.prompt_ids for one in self.running)

    def _wanted(self, request: Request, ahead: int = 0) -> int:
        """Returns the pages that it lacks for its whole prompt, its next round, and `ahead` slots more."""
        slots = min(len(request.tokens) + max(self.block, self.scratch) + ahead, self.context + self.scratch)
        return max(pages_for(slots) - len(request.pages), 0)

    def _preempt(self) -> None:
        """While pages are short, the newest request gives up its own. It later runs its text again as a prompt."""
        while sum(map(self._wanted, self.running)) > len(self.pages.free):
            self.publish(request := self.running[-1])
            self.retire(request)
            request.evict()
            self.waiting.appendleft(request)

    def schedule(self, active: list[Request], selected: Mapping[Request, Proposal]) -> StepPlan:
        """Lays out a round for each decoding request, and up to `prefill_chunk` tokens of the prompts."""
        entries, budget, scorable, row, logit_row = [], self.prefill_chunk, SCORED_ROWS, 0, 0
        for request in active:
            start, proposal, scored = request.consumed, NO_DRAFTS, 0
            if request.decoding:
                proposal = selected.get(request, NO_DRAFTS).prefix(self.context - len(request.tokens) - 1)
                tokens = [request.tokens[-1], *proposal.tokens]
                logits = len(tokens)
            else:
                stop, unscored = min(start + budget, request.given), request.unscored
                if unscored:
                    stop = min(stop, unscored.start + scorable)
                    scored = len(range(unscored.start, min(stop, unscored.stop)))
                if not (tokens := request.tokens[start:stop]):
                    continue
                budget, scorable, logits = budget - len(tokens), scorable - scored, int(stop == len(request.tokens))
            self.grow(request, start + len(tokens))
            chunk, logit_row = Chunk(tokens, start, request.pages, scored + logits), logit_row + scored
            tree = parents if (parents := proposal.parents) and parents != [*range(-1, len(parents) - 1)] else None
            entries.append(Entry(request, chunk, proposal, row, slice(logit_row, logit_row + logits), scored, tree))
            row, logit_row = row + len(tokens), logit_row + logits
        return StepPlan.of(entries, self.options.batch_size)

    def grow(self, request: Request, slots: int) -> None:
        if (new := self.pages.grow(request.pages, slots)) and self.tap_buffer:
            self.tap_buffer.drop(new)

    def publish(self, request: Request) -> None:
        """Offers the request's full pages for prefix sharing, and saves a long text's."""
        if self.saved and self.saved.takes(request.consumed):
            if self.tap_buffer:  # a page is saved with the drafter's rows
                self.tap_buffer.catch_up([request])
            self.saved.save(request.tokens[: request.consumed + self.pages.lookahead], request.pages)
        if self.options.share_prefixes:
            rows = self.tap_buffer.shareable(request) if self.tap_buffer else request.consumed
            self.pages.publish(request.pages, request.tokens[: rows + self.pages.lookahead])

    def retire(self, request: Request) -> None:
        self.running.remove(request)
        self.pages.release(request.pages)
        if self.tap_buffer:
            self.tap_buffer.forget(request)
            self.tap_buffer.drop(page for page in request.pages if page not in self.pages.key_of)

    def start_over(self, requests: Sequence[Request]) -> None:
        """Empties the caches, whatever state they are in, and queues these requests to run their texts again."""
        self.pages.clear()
        if self.tap_buffer:
            self.tap_buffer.clear()
        for request in requests:
            request.evict()
        self.running.clear()
        self.waiting.clear()
        self.waiting.extend(requests)
