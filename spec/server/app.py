"""The server's HTTP routes."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import ExitStack, suppress
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from spec.server.access import check_content_type, check_origin, guarded, key_of
from spec.server.access_log import ERROR, REPLY, AccessLog
from spec.server.body import Ignored, parse
from spec.server.parsing import parse_request
from spec.server.protocol import MOST_BODY_BYTES, ApiError, Chat, Completion, Options, unsupported
from spec.server.replies import ChatReply, CompletionReply
from spec.server.service import READY, Admission, Service
from spec.server.worker import Handle, Update
from target.checkpoint.digests import digest_of

BODY_SECONDS, QUIET_SECONDS = 60, 15
GONE = 499  # by custom, the status of a request whose client has left
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def as_json(value: Any, status: int = 200) -> Response:
    """Returns a JSON response in ASCII, as an error may quote text that is not valid Unicode."""
    return Response(json.dumps(value), status, HEADERS.get(status), "application/json")


def note_error(service: Service, scope: Scope, error: ApiError) -> None:
    service.metrics.errors.labels(error.status).inc()
    scope[ERROR] = error


async def write(send: Send, body: bytes | memoryview) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": True})


async def read_body(request: Request) -> bytes:
    body, declared = bytearray(), request.headers.get("content-length", "")
    large = ApiError(413, f"The body is larger than {MOST_BODY_BYTES >> 20} MiB.")
    if declared.isdecimal() and int(declared) > MOST_BODY_BYTES:
        raise large
    try:
        async with asyncio.timeout(BODY_SECONDS) as deadline:
            async for piece in request.stream():
                deadline.reschedule(asyncio.get_running_loop().time() + BODY_SECONDS)
                body += piece
                if len(body) > MOST_BODY_BYTES:
                    raise large
    except TimeoutError as error:
        raise ApiError(408, f"No more of the body came for {BODY_SECONDS} seconds.") from error
    except ClientDisconnect as error:
        raise ApiError(GONE, "The client has left.") from error
    return bytes(body)


class Answer(Response):
    """The response to one request, from its admission to its last byte. However it ends, its jobs end with it."""

    def __init__(self, service: Service, asked: Options) -> None:
        super().__init__()
        self.service, self.asked = service, asked
        self.news: asyncio.Queue[Update | ApiError] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, asked = self.service, self.asked
        events = asyncio.get_running_loop()

        def deliver(news: Update | ApiError) -> None:
            if isinstance(news, Update) and news.finished:
                admission.choices -= 1  # however slowly its client reads
            events.call_soon_threadsafe(self.news.put_nowait, news)

        with ExitStack() as ending:
            admission = Admission(asked.n * (len(asked.prompt) if isinstance(asked, Completion) else 1), deliver)
            ending.callback(service.admissions.discard, admission)
            service.admit(admission)
            loop = service.worker.loop
            parsed = await asyncio.to_thread(parse_request, asked, loop, service.defaults)
            service.worker.submit(handle := Handle(parsed.jobs, asked.stream, deliver))
            ending.callback(service.worker.cancel, handle)
            ending.callback((left := asyncio.create_task(self._watch(receive))).cancel)
            echoed = asked.prompt if isinstance(asked, Completion) and asked.echo else None
            form = ChatReply if isinstance(asked, Chat) else CompletionReply
            scope[REPLY] = reply = form(service.name, parsed, loop.tokenizer, echoed)
            updates = self._updates(len(parsed.jobs))
            if asked.stream:
                await self._stream(reply, updates, scope, send)
            else:
                whole = as_json(reply.whole([update async for update in updates if update]))
                await send({"type": "http.response.start", "status": 200, "headers": whole.raw_headers})
                await write(send, whole.body)
            await send({"type": "http.response.body"})  # which waits until all before it has left
            if left.done() and ERROR not in scope:
                note_error(service, scope, ApiError(GONE, "The client has left."))

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.news.put_nowait(ApiError(GONE, "The client has left."))

    async def _updates(self, choices: int) -> AsyncIterator[Update | None]:
        """Yields None after each quiet spell."""
        while choices:
            news = None
            with suppress(TimeoutError):
                async with asyncio.timeout(QUIET_SECONDS):
                    news = await self.news.get()
            if isinstance(news, ApiError):
                raise news
            choices -= bool(news and news.finished)
            yield news

    async def _stream(
        self, reply: CompletionReply, updates: AsyncIterator[Update | None], scope: Scope, send: Send
    ) -> None:
        """No chunk comes before the first token, which benchmarks time by it. Comments keep clients from giving up."""

        async def emit(*events: Any) -> None:
            body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) or ": waiting\n\n"
            await write(send, body.encode())

        def usage() -> dict[str, Any]:
            return {"usage": reply.counts() if options.continuous_usage_stats else None} if counts else {}

        options = self.asked.stream_options
        counts = options.include_usage or options.continuous_usage_stats
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async for update in updates:
                if update is None:
                    await emit()
                elif chunks := [reply.chunk([piece], **usage()) for piece in reply.pieces(update)]:
                    await emit(*chunks)
            if options.include_usage:
                await emit(reply.chunk([], usage=reply.usage()))
        except ApiError as error:
            note_error(self.service, scope, error)
            await emit(error.body)
        await write(send, b"data: [DONE]\n\n")


def make_app(service: Service) -> ASGIApp:
    async def check_page(request: Request) -> None:
        check_origin(request, service.settings)

    # The generated pages would need the network.
    app, ignored = FastAPI(openapi_url=None, redirect_slashes=False, dependencies=[Depends(check_page)]), Ignored()

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    @app.exception_handler(Exception)
    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path[:200]}")
        if not isinstance(error, ApiError):
            error = ApiError(500, "The server failed. Its log has the cause.")
        note_error(service, request.scope, error)
        return as_json(error.body, error.status)

    async def check_key(request: Request) -> None:
        request.state.key = key_of(request, service.settings)

    def model_called(name: str | None) -> dict[str, Any]:
        service.check_ready()
        if name not in (None, "", service.name):
            raise ApiError(
                404, f"There is no such model. This server has '{service.name}'.", "model", "model_not_found"
            )
        return {"id": service.name, "object": "model", "created": service.created, "owned_by": "spec"}

    async def answer(form: type[Options], request: Request) -> Response:
        check_content_type(request)
        asked = await asyncio.to_thread(parse, form, await read_body(request), ignored)
        model_called(asked.model)
        if asked.cache_salt and service.leak:
            raise unsupported("cache_salt", f". {service.leak}")
        if request.state.key or asked.cache_salt:  # so that no salt can pass for another client's key
            asked.cache_salt = digest_of([request.state.key, asked.cache_salt])
        return Answer(service, asked)

    keyed = APIRouter(dependencies=[Depends(check_key)])

    @keyed.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(Chat, request)

    @keyed.post("/v1/completions")
    async def completion(request: Request) -> Response:
        return await answer(Completion, request)

    @keyed.get("/v1/models")
    async def models() -> Response:
        return as_json({"object": "list", "data": [model_called(None)]})

    @keyed.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return as_json(model_called(name))

    @keyed.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return as_json({"status": (state := service.state)}, 200 if state == READY else 503)

    app.include_router(keyed)
    return AccessLog(guarded(app, service.settings))
