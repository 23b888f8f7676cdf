"""What the Responses and Messages APIs share in a reply: it is a list of items, which open, grow and close in turn."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from spec.reply.calls import Call
from spec.reply.parser import CALLS
from spec.server.dialects.base import Dialect, Json, call_id, new_id
from spec.server.worker import Update


@dataclass
class Item:
    """A thought, a run of text, or a call."""

    index: int
    kind: str  # the parser's field
    name: str = ""  # of the tool that is called
    call_id: str = ""
    text: str = ""  # or the call's arguments, as JSON
    id: str = field(default_factory=lambda: new_id(""))
    cut: bool = False  # whether the reply ran out of tokens in it


def event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


class ItemDialect(Dialect):
    """An API whose reply has one choice, and is a list of items."""

    call_prefix: str  # of a call's id

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self.items: list[Item] = []
        self.open: Item | None = None

    def events(self, update: Update) -> Iterator[str]:
        for kind, value in update.parts:
            name, text = value if isinstance(value, Call) else ("", value)
            if self.open and self.open.kind != kind:
                yield from self._close()
            if not (item := self.open):
                id = call_id(self.call_prefix, text) if kind == CALLS else ""
                self.items.append(item := Item(len(self.items), kind, name, id))
                self.open = item
                yield from self.opened(item)
            item.text += text
            yield from self.grown(item, text)
            if kind == CALLS:  # which the parser gives whole
                yield from self._close()
        if update.finished and self.open:
            self.open.cut = update.request.finish_reason == "length"
            yield from self._close()

    def _close(self) -> Iterator[str]:
        assert self.open
        yield from self.closed(self.open)
        self.open = None

    def whole(self, updates: list[Update]) -> Json:
        for update in updates:
            list(self.events(update))
        return self.finished()

    @abstractmethod
    def opened(self, item: Item) -> Iterator[str]:
        """Streams the start of an item, which is still empty."""

    @abstractmethod
    def grown(self, item: Item, text: str) -> Iterator[str]:
        """Streams what an item has gained."""

    @abstractmethod
    def closed(self, item: Item) -> Iterator[str]:
        """Streams the end of an item."""

    @abstractmethod
    def finished(self) -> Json:
        """Returns the reply with all of its items."""
