"""What the server needs of an API."""

import json
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from spec.prompts.order import order_mark
from spec.server.body import Ignored
from spec.server.protocol import ApiError, Options
from spec.server.reply import Reply
from spec.server.worker import Update

Json = dict[str, Any]

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def call_id(prefix: str, arguments: str) -> str:
    """A client sends a call's id back unchanged, so the id can say how the model wrote the arguments."""
    return f"{prefix}{uuid.uuid4().hex[:24]}_{len(json.loads(arguments))}{order_mark(arguments)}"


def keys_written(id: str) -> int | None:
    """Returns how many arguments the model gave a call, if its id is one of this server's."""
    return int(found[1]) if (found := re.match(r"[a-z]+_[0-9a-f]{24}_(\d{1,9})\b", id)) else None


class Dialect(ABC):
    """One request and its reply in the words of one API. The methods for a stream return its text, in pieces."""

    prefix: str  # of a reply's id
    reply: Reply  # set once the request has become jobs

    def __init__(self, model: str) -> None:
        self.id, self.model, self.created = new_id(self.prefix), model, int(time.time())

    @abstractmethod
    def parse(self, body: bytes, ignored: Ignored) -> Options:
        """Returns the request as a `Chat` or a `Completion`."""

    def opening(self) -> Iterable[str]:
        """Begins a stream, before the prompt is read."""
        return ()

    @abstractmethod
    def events(self, update: Update) -> Iterable[str]:
        """Streams what an update adds, which may be nothing."""

    @abstractmethod
    def keep_alive(self) -> Iterable[str]:
        """Keeps a client from giving up on a quiet stream."""

    @abstractmethod
    def closing(self) -> Iterable[str]:
        """Ends a stream whose choices have all finished."""

    @abstractmethod
    def failure(self, error: ApiError) -> Iterable[str]:
        """Ends a stream with an error."""

    @abstractmethod
    def whole(self, updates: list[Update]) -> Json:
        """Returns the reply to a request that is not streamed."""

    def refuses_in_stream(self, error: ApiError) -> bool:
        """Returns whether clients look for this refusal among the events, and not in the status."""
        return False

    @classmethod
    def error(cls, error: ApiError) -> Json:
        """Returns the body of an error, which by default has OpenAI's shape."""
        kind = ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}
