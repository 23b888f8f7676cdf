"""What a user's drafter remembers from one request to the next, so that a benchmark can set it aside."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from drafter.base import Drafter, defines
from drafter.snapshot import Snapshot, TooLarge, is_plugin
from spec.engine.scheduler import Scheduler
from target.base.errors import mistake_of

SMALL = 1 << 16  # items. A larger drafter is copied only for a benchmark, so that other runs pay nothing.

State = Callable[[], None]  # calling it goes back to that state


class Memory:
    """Saves and restores the state of a loop's drafter. The built-in drafters remember nothing."""

    def __init__(self, drafter: Drafter | None, scheduler: Scheduler) -> None:
        self.drafter, self.scheduler = drafter if is_plugin(drafter) else None, scheduler
        self.answered: set[int] = set()  # the prompts' hashes
        self.unused: State | None = None  # from before its first request
        self.hooked = defines(self.drafter, "forget")
        if self.hooked != defines(self.drafter, "learnt"):
            raise mistake_of(drafter, "defines only one of `learnt` and `forget`. Define both, or neither.")

    def note(self, prompt_ids: Sequence[int]) -> None:
        if not self.drafter:
            return
        if not (self.answered or self.unused):
            with suppress(TooLarge):
                self.unused = self.save(most=SMALL)
        self.answered.add(hash(tuple(prompt_ids)))

    def has_answered(self, prompt_ids: Sequence[int]) -> bool:
        return hash(tuple(prompt_ids)) in self.answered

    def save(self, *others: object, **limit: int) -> State:
        """Returns the present state, with that of any other plug-ins."""
        drafter, answered, unused = self.drafter, self.answered.copy(), self.unused
        snapshot = Snapshot(None if self.hooked else drafter, *others, **limit)
        forget = partial(drafter.forget, drafter.learnt()) if drafter and self.hooked else None

        def restore() -> None:
            snapshot.restore()
            if forget:
                forget()
            if drafter:  # its rows in the shared pages have gone with the rest
                self.scheduler.start_over([*self.scheduler.running, *self.scheduler.waiting])
            self.answered, self.unused = answered.copy(), unused

        return restore

    @contextmanager
    def aside(self, *others: object) -> Iterator[None]:
        """Whatever the drafter and the other plug-ins learn within this is forgotten at its end."""
        restore = self.save(*others)
        if not self.answered:  # so that no timed request pays for this copy
            self.unused = restore
        try:
            yield
        finally:
            restore()
