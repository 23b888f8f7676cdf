"""The response to one request, in whichever dialect, from its admission to its last byte."""

import asyncio
import json
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from spec.server.access_log import ERROR, REPLY
from spec.server.dialects.base import Dialect
from spec.server.parsing import parse_request
from spec.server.protocol import ApiError, Completion, Options
from spec.server.reply import Reply
from spec.server.service import Admission, Service
from spec.server.worker import Handle, Update

QUIET_SECONDS = 15  # the longest that a stream is silent
GONE = 499  # by custom, the status of a request whose client has left
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def as_json(value: Any, status: int = 200) -> Response:
    """Returns a JSON response in ASCII, as an error may quote text that is not valid Unicode."""
    return Response(json.dumps(value), status, HEADERS.get(status), "application/json")


def note_error(service: Service, scope: Scope, error: ApiError) -> None:
    service.metrics.errors.labels(error.status).inc()
    scope[ERROR] = error


def client_left() -> ApiError:
    return ApiError(GONE, "The client has left.")


async def write(send: Send, body: bytes | memoryview) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": True})


class Answer(Response):
    """However it ends, its jobs end with it."""

    def __init__(self, service: Service, dialect: Dialect, asked: Options) -> None:
        super().__init__()
        self.service, self.dialect, self.asked = service, dialect, asked
        self.unfinished = asked.n * (len(asked.prompt) if isinstance(asked, Completion) else 1)  # choices
        self.news: asyncio.Queue[Update | ApiError] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, dialect, asked = self.service, self.dialect, self.asked
        events = asyncio.get_running_loop()

        def deliver(news: Update | ApiError) -> None:
            if isinstance(news, Update) and news.finished:
                admission.choices -= 1  # however slowly its client reads
            events.call_soon_threadsafe(self.news.put_nowait, news)

        with ExitStack() as ending:
            ending.enter_context(service.admitted(admission := Admission(self.unfinished, deliver)))
            try:
                parsed = await asyncio.to_thread(parse_request, asked, service.worker.loop, service.defaults)
            except ApiError as error:
                if not (asked.stream and dialect.refuses_in_stream(error)):
                    raise
                self.news.put_nowait(error)
            else:
                scope[REPLY] = dialect.reply = Reply(dialect.id, parsed)
                service.worker.submit(handle := Handle(parsed.jobs, asked.stream, deliver))
                ending.callback(service.worker.cancel, handle)
            ending.callback((left := asyncio.create_task(self._watch(receive))).cancel)
            await (self._stream(scope, send) if asked.stream else self._whole(send))
            await send({"type": "http.response.body"})  # which waits until all before it has left
            if left.done() and ERROR not in scope:
                note_error(service, scope, client_left())

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.news.put_nowait(client_left())

    async def _update(self) -> Update:
        if isinstance(news := await self.news.get(), ApiError):
            raise news
        self.dialect.reply.note(news)
        self.unfinished -= news.finished
        return news

    async def _whole(self, send: Send) -> None:
        updates = []
        while self.unfinished:
            updates.append(await self._update())
        whole = as_json(self.dialect.whole(updates))
        await send({"type": "http.response.start", "status": 200, "headers": whole.raw_headers})
        await write(send, whole.body)

    async def _stream(self, scope: Scope, send: Send) -> None:
        """Silence is timed from the last write, as the tokens of a long call come steadily and add nothing."""
        dialect, clock = self.dialect, asyncio.get_running_loop().time
        due = clock() + QUIET_SECONDS

        async def emit(events: Iterable[str]) -> None:
            nonlocal due
            if text := "".join(events):
                await write(send, text.encode())
                due = clock() + QUIET_SECONDS

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        await emit(dialect.opening())
        try:
            while self.unfinished:
                try:
                    async with asyncio.timeout_at(due):
                        update = await self._update()
                except TimeoutError:
                    await emit(dialect.keep_alive())
                else:
                    await emit(dialect.events(update))
            await emit(dialect.closing())
        except ApiError as error:
            note_error(self.service, scope, error)
            await emit(dialect.failure(error))
