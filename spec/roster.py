"""Which requests run and which wait, and the pages that they hold."""

from collections import deque
from dataclasses import dataclass, field

from spec.backlog import Backlog
from spec.pages import Pages, pages_for
from spec.request import Request
from target.batch import PAGE_SIZE

HEADROOM = 64  # slots that every request must be able to grow by before another joins


@dataclass
class Roster:
    pages: Pages
    backlog: Backlog | None
    batch_size: int
    round_slots: int  # that a round may write past the text
    most_slots: int  # of one request
    share_prefixes: bool
    waiting: deque[Request] = field(default_factory=deque)
    running: list[Request] = field(default_factory=list)

    def _wanted(self, request: Request, ahead: int = 0) -> int:
        """The pages that it lacks for its whole prompt, its next round, and `ahead` slots more."""
        slots = min(len(request.tokens) + self.round_slots + ahead, self.most_slots)
        return max(pages_for(slots) - len(request.pages), 0)

    def make_room(self) -> None:
        """If pages are short, the newest requests give up theirs, and later run their text again as a prompt."""
        while sum(map(self._wanted, self.running)) > len(self.pages.free):
            self.publish(request := self.running[-1])
            self.retire(request)
            request.pages, request.consumed, request.given = [], 0, len(request.tokens)
            self.waiting.appendleft(request)

    def admit(self) -> None:
        while self.waiting and len(self.running) < self.batch_size:
            request = self.waiting[0]
            if self.share_prefixes:  # the last token is always run, for its logits
                request.pages = self.pages.share(request.tokens[: len(request.tokens) - 1 + self.pages.lookahead])
            if sum(self._wanted(one, HEADROOM) for one in (*self.running, request)) > len(self.pages.free):
                self.pages.release(request.pages)
                request.pages = []
                return
            request.consumed = len(request.pages) * PAGE_SIZE
            request.shared = request.shared if request.token_ids else request.consumed
            self.running.append(self.waiting.popleft())

    def publish(self, request: Request) -> None:
        """Offers the pages that both the target and the drafter have filled."""
        if self.share_prefixes:
            whole = self.backlog.observed(request) if self.backlog else request.consumed
            self.pages.publish(request.pages, request.tokens[: whole + self.pages.lookahead])

    def retire(self, request: Request) -> None:
        self.running.remove(request)
        self.pages.release(request.pages)
        if self.backlog:
            self.backlog.drop(request)
