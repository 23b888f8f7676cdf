"""The server's HTTP routes."""

import asyncio
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from spec.server.access import check_content_type, check_origin, guarded, key_of
from spec.server.access_log import AccessLog
from spec.server.answer import Answer, as_json, client_left, note_error
from spec.server.body import Ignored
from spec.server.dialects.base import Dialect
from spec.server.dialects.chat import ChatCompletions
from spec.server.dialects.completions import Completions
from spec.server.dialects.messages import Messages
from spec.server.dialects.responses import Responses
from spec.server.parsing import chat_prompt
from spec.server.protocol import MOST_BODY_BYTES, ApiError, Chat, Options, unsupported
from spec.server.service import READY, Admission, Service
from target.checkpoint.digests import digest_of

BODY_SECONDS = 60
DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}


def dialect_of(request: Request) -> type[Dialect]:
    """Off the routes of any API, a header tells Anthropic's clients from OpenAI's."""
    other = Messages if "anthropic-version" in request.headers else Completions
    return next((dialect for path, dialect in DIALECTS.items() if request.url.path.startswith(path)), other)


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
        raise client_left() from error
    return bytes(body)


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
        return as_json(dialect_of(request).error(error), error.status)

    async def check_key(request: Request) -> None:
        request.state.key = key_of(request, service.settings)

    async def read(request: Request) -> tuple[Dialect, Options]:
        """Some clients insist on their own name for the model, so the one that is served answers to any."""
        check_content_type(request)
        body = await read_body(request)
        service.check_ready()
        dialect = dialect_of(request)(service.name)
        asked = await asyncio.to_thread(dialect.parse, body, ignored)
        if asked.model and asked.model != service.name:
            ignored.note(asked.model, "model")
        return dialect, asked

    async def answer(request: Request) -> Response:
        dialect, asked = await read(request)
        if asked.cache_salt and service.leak:
            raise unsupported("cache_salt", f". {service.leak}")
        if request.state.key or asked.cache_salt:  # so that no salt can pass for another client's key
            asked.cache_salt = digest_of([request.state.key, asked.cache_salt])
        return Answer(service, dialect, asked)

    async def count(request: Request) -> int:
        _, asked = await read(request)
        assert isinstance(asked, Chat)
        with service.admitted(Admission(1, lambda _: None)):
            ids, _ = await asyncio.to_thread(chat_prompt, asked, service.worker.loop, service.defaults)
        return len(ids)

    def served_model() -> dict[str, Any]:
        service.check_ready()
        return {"id": service.name, "object": "model", "created": service.created, "owned_by": "spec"}

    keyed = APIRouter(dependencies=[Depends(check_key)])
    for path in DIALECTS:
        keyed.post(path)(answer)

    @keyed.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        return as_json({"input_tokens": await count(request)})

    @keyed.post("/v1/responses/input_tokens")
    async def input_tokens(request: Request) -> Response:
        return as_json({"object": "response.input_tokens", "input_tokens": await count(request)})

    @keyed.get("/v1/models")
    async def models() -> Response:
        return as_json({"object": "list", "data": [served_model()]})

    @keyed.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in ("", (served := served_model())["id"]):
            message = f"There is no such model. This server has '{service.name}'."
            raise ApiError(404, message, "model", "model_not_found")
        return as_json(served)

    @keyed.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return as_json({"status": (state := service.state)}, 200 if state == READY else 503)

    app.include_router(keyed)
    return AccessLog(guarded(app, service.settings))
