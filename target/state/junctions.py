"""Where a later text may join an earlier one, which is where windows and recurrent states are worth keeping.

A server or a chat keeps a checkpoint eight tokens before a prompt's end, as templates that drop earlier thoughts also
change those tokens. It keeps others at the end of a reply, where a request was preempted, and where two prompts turned
out to part.
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from target.state.layer_state import LayerState, Text
from target.step.batch import PAGE_SIZE

REPLY_OPENING = 8  # tokens at a prompt's end that a chat's next turn may lack, such as the start of a thought


class Arrival(NamedTuple):
    """How a text met those before it."""

    fork: int = 0  # the pages that it had in common with another
    resumed: int = 0  # those of them that it could go on from
    opens_turn: bool = False  # whether its reply is the first since a user spoke


class Junctions(LayerState):
    """Counts in pages. An agent's every turn adds junctions, and only two kinds matter once it has passed them."""

    def __init__(self, span: int) -> None:
        self.span = span
        self.arrivals: WeakKeyDictionary[Text, Arrival] = WeakKeyDictionary()
        # Each of these is known by its last page.
        self.trunks: set[int] = set()  # the ends of openings that chats have in common
        self.turns: set[int] = set()  # where the replies to a user begin, whose thoughts a later prompt may lack

    def _before_reply(self, text: Text) -> int:
        return max(len(text.prompt_ids) - REPLY_OPENING, 0) // PAGE_SIZE // self.span * self.span

    def of(self, text: Text, leaving: bool = False) -> list[int]:
        """Returns where the text left an earlier one, where its reply begins, and, if it is leaving, its own end."""
        ends = self.arrivals.get(text, Arrival()).fork, self._before_reply(text), text.consumed // PAGE_SIZE * leaving
        return [end // self.span * self.span for end in ends if end >= self.span]

    def note(self, text: Text, stop: int) -> None:
        """Hears of a checkpoint. A fork is a trunk if a checkpoint there would have saved most of the way to it."""
        fork, resumed, opens_turn = self.arrivals.get(text, Arrival())
        if stop == fork > 2 * resumed:
            self.trunks.add(text.pages[stop - 1])
        if opens_turn and stop == self._before_reply(text):
            self.turns.add(text.pages[stop - 1])

    def lasting(self, pages: Sequence[int]) -> list[int]:
        """Returns those in a text's shared pages that it must not let go: the trunks, the last turn, and their end."""
        turns = [stop for stop, page in enumerate(pages, 1) if page in self.turns]
        return [*(stop for stop, page in enumerate(pages, 1) if page in self.trunks), *turns[-1:], len(pages)]

    def recycle(self, pages: Sequence[int]) -> None:
        self.trunks.difference_update(pages)
        self.turns.difference_update(pages)

    def clear(self) -> None:
        self.trunks.clear()
        self.turns.clear()
