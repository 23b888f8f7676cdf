"""The client of every task that times a server. It needs only Python's library, and knows no proxy or redirect.

As a program it is task=traffic's clients, which run in a process of their own, as real ones do. Each line of input
is a job's name, its client's fields and its arguments. Each line of output is the server's failure, and the result.
"""

import http.client
import json
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

MOST_BYTES, SHOWN_BYTES = 64 << 20, 300
TEXTS = "reasoning", "reasoning_content", "content"

Json = dict[str, Any]


class ServerFailed(Exception):
    """A server did not start, died, hung, or gave an answer that cannot be used. The text continues "it ..."."""


class Refused(ServerFailed):
    """A server will not take this request, as when the prompt is too long for it."""


class Stream(NamedTuple):
    """A streamed reply's chunks, and when each arrived."""

    chunks: list[Json]
    times: list[float]

    @property
    def pieces(self) -> list[str]:
        def piece(choice: Json) -> str:
            delta = choice.get("delta") or {}
            calls = (call["function"].get("arguments") for call in delta.get("tool_calls") or ())
            return "".join(filter(None, [choice.get("text"), *map(delta.get, TEXTS), *calls]))

        return ["".join(map(piece, chunk.get("choices") or ())) for chunk in self.chunks]

    @property
    def message(self) -> Json:
        """The reply as a client keeps it in its history."""
        deltas = [choice.get("delta") or {} for chunk in self.chunks for choice in chunk.get("choices") or ()]
        thought = "".join(delta.get("reasoning_content") or delta.get("reasoning") or "" for delta in deltas)
        message = {"role": "assistant", "content": "".join(delta.get("content") or "" for delta in deltas)}
        return message | ({"reasoning_content": thought} if thought else {})

    def last(self, key: str) -> Json:
        return next((chunk[key] for chunk in reversed(self.chunks) if chunk.get(key)), {})


@dataclass(frozen=True)
class Client:
    """Talks to one address. A whole reply may take `timeout` seconds."""

    address: str
    key: str | None = field(default=None, repr=False)
    timeout: float | None = None

    @contextmanager
    def _lines(self, path: str, body: Json | None = None) -> Iterator[tuple[int, Iterator[bytes]]]:
        url, began = urlsplit(self.address), time.perf_counter()
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})

        def lines(response: http.client.HTTPResponse) -> Iterator[bytes]:
            left, rest = MOST_BYTES, b""
            while block := response.read1(1 << 16):
                if self.timeout and time.perf_counter() > began + self.timeout:
                    raise TimeoutError
                if (left := left - len(block)) < 0:
                    raise ServerFailed(f"sent over {MOST_BYTES >> 20} MiB")
                *whole, rest = (rest + block).split(b"\n")
                yield from whole
            yield rest

        try:
            with closing(kind(url.netloc, timeout=self.timeout)) as connection:
                data = json.dumps(body).encode() if body else None
                connection.request("POST" if body else "GET", url.path + path, data, headers)
                with connection.getresponse() as response:
                    yield response.status, lines(response)
        except TimeoutError as error:
            raise ServerFailed(f"did not answer within {self.timeout or 0:.0f} s") from error
        except (OSError, http.client.HTTPException) as error:
            raise ServerFailed(f"could not be reached, or broke off ({error})") from error

    def get(self, path: str) -> tuple[int, str]:
        with self._lines(path) as (status, lines):
            return status, b"\n".join(lines).decode(errors="replace")

    def stream(self, body: Json) -> Stream:
        """Asks OpenAI's API for a chat or a completion."""
        path, found = "/v1/chat/completions" if "messages" in body else "/v1/completions", Stream([], [])
        with self._lines(path, {"stream": True, "stream_options": {"include_usage": True}} | body) as (status, lines):
            if status != 200:
                reason = b" ".join(lines)[:SHOWN_BYTES].decode(errors="replace").strip()
                raise (Refused if status in (400, 413) else ServerFailed)(f"answered {status}: {reason}")
            for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                if data == b"[DONE]":
                    return found
                found.times.append(time.perf_counter())
                found.chunks.append(chunk_of(data))
        raise ServerFailed("ended its reply before the end of the stream")


def chunk_of(data: bytes) -> Json:
    with suppress(ValueError, TypeError, RecursionError):
        if not (chunk := dict(json.loads(data))).get("error"):
            return chunk
    raise ServerFailed(f"sent {data[:SHOWN_BYTES].decode(errors='replace')}")


def burst(client: Client, bodies: list[Json], clients: int) -> tuple[float, list[tuple[str, int]]]:
    """Returns the seconds that so many clients take for all the requests, and each reply's text and tokens."""
    with ThreadPoolExecutor(clients) as pool:
        began = time.perf_counter()
        replies = list(pool.map(client.stream, bodies))
        seconds = time.perf_counter() - began
    return seconds, [("".join(reply.pieces), reply.last("usage")["completion_tokens"]) for reply in replies]


def converse(client: Client, bodies: list[Json]) -> list[tuple[Stream, float]]:
    """Sends each body's messages after the history so far. Returns the replies, timed from their requests."""
    history, replies = list[Json](), []
    for body in bodies:
        history += body["messages"]
        began, reply = time.perf_counter(), client.stream(body | {"messages": history})
        replies.append((Stream(reply.chunks, [at - began for at in reply.times]), time.perf_counter() - began))
        history.append(reply.message)
    return replies


if __name__ == "__main__":
    jobs: dict[str, Callable[..., Any]] = {"burst": burst, "converse": converse}
    for line in sys.stdin:
        job, fields, *arguments = json.loads(line)
        try:
            outcome = [None, jobs[job](Client(*fields), *arguments)]
        except ServerFailed as error:
            outcome = [str(error), None]
        print(json.dumps(outcome), flush=True)
