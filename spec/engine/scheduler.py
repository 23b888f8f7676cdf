"""Continuous batching: which requests run, what each puts in a step, and preemption when pages run short."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from drafter.base import Proposal
from spec.engine.options import EngineOptions
from spec.engine.request import Request
from spec.engine.step import NO_DRAFTS, Entry, StepPlan
from target.state.recurrent import Part
from target.state.store import Store
from target.step.batch import PAGE_SIZE, Chunk

SCORED_ROWS = 64  # the most rows of a step that score a prompt, as each has logits for the whole vocabulary
HEADROOM = 64  # slots that every request must be able to grow by before another is admitted


@dataclass
class Scheduler:
    """Admits requests in order of arrival, while the store has room for them."""

    store: Store
    options: EngineOptions
    context: int
    prefill_chunk: int
    block: int  # the most drafts in a round
    scratch: int  # slots past the text that the drafter writes to
    waiting: deque[Request] = field(default_factory=deque)
    running: list[Request] = field(default_factory=list)

    def admit(self, patient: bool) -> None:
        """If `patient`, a request waits while another runs the same prompt, and then shares its pages."""
        if self.options.cache_tokens:  # otherwise every request can fill its context
            self._preempt()
        passed = 0
        while passed < len(self.waiting) and len(self.running) < self.options.batch_size:
            request = self.waiting[passed]
            if self.options.share_prefixes and patient and self._awaits_prompt(request):
                passed += 1
                continue
            shareable = request.unscored.start if request.unscored else request.given - 1  # the last is always run
            self.store.match_prefix(request, shareable, getattr(request.sampling.reply, "opens_turn", False))
            if not self._fit([*self.running, request], HEADROOM):
                self.store.release(request)
                request.pages = []
                return
            self.store.resume(request, shareable)
            request.shared = request.shared if request.token_ids else request.consumed
            self.running.append(request)
            del self.waiting[passed]

    def _awaits_prompt(self, request: Request) -> bool:
        shareable = len(request.prompt_ids) > PAGE_SIZE and not request.unscored
        peers = (one for one in self.running if one.salt == request.salt)
        return shareable and any(not one.decoding and one.prompt_ids == request.prompt_ids for one in peers)

    def _fit(self, requests: Sequence[Request], ahead: int = 0) -> bool:
        """Returns whether each has room for its whole prompt, its next round, and `ahead` slots more."""
        more, most = max(self.block, self.scratch) + ahead, self.context + self.scratch
        return self.store.fits([(request, min(len(request.tokens) + more, most)) for request in requests])

    def _preempt(self) -> None:
        """While pages are short, the newest request gives up its own. It later runs its text again as a prompt."""
        while not self._fit(self.running):
            self.store.publish(request := self.running[-1], leaving=True)
            self.retire(request)
            request.evict()
            self.waiting.appendleft(request)

    def schedule(self, active: list[Request], selected: Mapping[Request, Proposal]) -> StepPlan:
        """Lays out a round for each decoding request, and up to `prefill_chunk` tokens of the prompts."""
        entries, budget, scorable, row, logit_row = [], self.prefill_chunk, SCORED_ROWS, 0, 0
        chunks = len(active)
        if recurrent := self.store.recurrent:
            active, chunks = sorted(active, key=lambda request: not request.decoding), recurrent.spares
        for request in active:
            start, proposal, scored = request.consumed, NO_DRAFTS, 0
            if request.decoding:
                proposal = selected.get(request, NO_DRAFTS).prefix(self.context - len(request.tokens) - 1)
                tokens = [request.tokens[-1], *proposal.tokens]
                logits = len(tokens)
            else:
                stop, unscored = self.store.chunk_end(request, min(start + budget, request.given)), request.unscored
                if unscored:
                    stop = min(stop, unscored.start + scorable)
                    scored = len(range(unscored.start, min(stop, unscored.stop)))
                if not (chunks and (tokens := request.tokens[start:stop])):
                    continue
                chunks -= 1
                budget, scorable, logits = budget - len(tokens), scorable - scored, int(stop == len(request.tokens))
            self.store.reserve(request, start + len(tokens))
            rows = max(scored + logits, 1)  # every chunk's last row is checked, so that pages with a NaN are not shared
            chunk, logit_row = Chunk(tokens, start, request.pages, rows), logit_row + rows - logits
            tree = parents if (parents := proposal.parents) and parents != [*range(-1, len(parents) - 1)] else None
            entries.append(Entry(request, chunk, proposal, row, slice(logit_row, logit_row + logits), scored, tree))
            row, logit_row = row + len(tokens), logit_row + logits
        if recurrent:
            recurrent.begin([Part(entry.request, len(entry.chunk.tokens), entry.request.decoding) for entry in entries])
        return StepPlan.of(entries, self.options.batch_size)

    def retire(self, request: Request) -> None:
        self.running.remove(request)
        self.store.release(request)

    def start_over(self, requests: Sequence[Request]) -> None:
        """Empties the store, whatever state it is in, and queues these requests to run their texts again."""
        self.store.clear()
        for request in requests:
            request.evict()
        self.running.clear()
        self.waiting.clear()
        self.waiting.extend(requests)
