"""Continuous batching: which requests run, what each puts in a step, and preemption when pages run short."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from drafter.base import Proposal
from spec.engine.options import EngineOptions
from spec.engine.pages import Pages, pages_for
from spec.engine.recent import RecentPages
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
    recent: RecentPages | None = None
    forks: WeakKeyDictionary[Request, int] = field(default_factory=WeakKeyDictionary)  # where each left an earlier text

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
                request.pages = self.pages.share(self._prefix(request))
            if sum(self._wanted(one, HEADROOM) for one in (*self.running, request)) > self.pages.room:
                self.pages.release(request.pages)
                request.pages = []
                return
            if self.saved:
                salt = request.sampling.cache_salt
                self.saved.restore(self._shareable(request), salt, request.pages, partial(self.grow, request))
            request.consumed = len(request.pages) * PAGE_SIZE
            request.shared = request.shared if request.token_ids else request.consumed
            self.running.append(request)
            del self.waiting[passed]
            if self.tap_buffer:
                self.tap_buffer.inherit(request)

    def _prefix(self, request: Request) -> list[int]:
        pages = self.pages.holding(self._shareable(request), request.sampling.cache_salt)
        if not self.recent:
            return pages
        self.forks[request] = len(pages) * PAGE_SIZE
        return pages[: self.recent.resumable(pages) // PAGE_SIZE]

    def _shareable(self, request: Request) -> list[int]:
        rows = request.unscored.start if request.unscored else request.given - 1  # the last is always run
        return request.tokens[: rows + self.pages.lookahead]

    def _awaits_prompt(self, request: Request) -> bool:
        shareable = len(request.prompt_ids) > PAGE_SIZE and not request.unscored
        peers = (one for one in self.running if one.sampling.cache_salt == request.sampling.cache_salt)
        return shareable and any(not one.decoding and one.prompt_ids == request.prompt_ids for one in peers)

    def _wanted(self, request: Request, ahead: int = 0) -> int:
        """Returns the pages that it lacks for its whole prompt, its next round, and `ahead` slots more."""
        slots = min(len(request.tokens) + max(self.block, self.scratch) + ahead, self.context + self.scratch)
        return max(pages_for(slots, self.pages.span) - len(request.pages), 0)

    def _preempt(self) -> None:
        """While pages are short, the newest request gives up its own. It later runs its text again as a prompt."""
        while sum(map(self._wanted, self.running)) > self.pages.room:
            self.publish(request := self.running[-1], leaving=True)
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
            rows = max(scored + logits, 1)  # every chunk's last row is checked, so that pages with a NaN are not shared
            chunk, logit_row = Chunk(tokens, start, request.pages, rows), logit_row + rows - logits
            tree = parents if (parents := proposal.parents) and parents != [*range(-1, len(parents) - 1)] else None
            entries.append(Entry(request, chunk, proposal, row, slice(logit_row, logit_row + logits), scored, tree))
            row, logit_row = row + len(tokens), logit_row + logits
        return StepPlan.of(entries, self.options.batch_size)

    def grow(self, request: Request, slots: int) -> None:
        if (new := self.pages.grow(request.pages, slots)) and self.tap_buffer:
            self.tap_buffer.drop(new)
        if self.recent:
            self.recent.provide(request, slots, new, self.running)

    def publish(self, request: Request, leaving: bool = False) -> None:
        """Offers the request's full pages for prefix sharing, and saves a long text's."""
        salt = request.sampling.cache_salt
        if self.saved and self.saved.takes(request.consumed):
            if self.tap_buffer:  # a page is saved with the drafter's rows
                self.tap_buffer.catch_up([request])
            self.saved.save(request.tokens[: request.consumed + self.pages.lookahead], salt, request.pages)
        if self.options.share_prefixes:
            rows = self.tap_buffer.shareable(request) if self.tap_buffer else request.consumed
            committed = request.tokens[: rows + self.pages.lookahead]
            self.pages.publish(request.pages, committed, salt, self._keep_ends(request, leaving))

    def _keep_ends(self, request: Request, leaving: bool) -> list[int]:
        """Keeps the recent rows where a later text may join this one, and returns the blocks that end there.

        That is where it left an earlier text, at the end of its prompt, and at its own end.
        """
        if not (recent := self.recent):
            return []
        ends = self.forks.get(request, 0), len(request.prompt_ids) - 1, request.consumed * leaving
        stops = [stop for end in ends if (stop := end // recent.block * recent.block) <= request.consumed]
        return [request.pages[(stop - recent.block) // PAGE_SIZE] for stop in stops if recent.keep(request.pages, stop)]

    def retire(self, request: Request) -> None:
        self.running.remove(request)
        self.pages.release(request.pages)
        if self.tap_buffer:
            self.tap_buffer.forget(request)
            self.tap_buffer.drop(page for page in request.pages if not self.pages.is_published(page))

    def start_over(self, requests: Sequence[Request]) -> None:
        """Empties the caches, whatever state they are in, and queues these requests to run their texts again."""
        self.pages.clear()
        if self.recent:
            self.recent.clear()
        if self.tap_buffer:
            self.tap_buffer.clear()
        for request in requests:
            request.evict()
        self.running.clear()
        self.waiting.clear()
        self.waiting.extend(requests)
