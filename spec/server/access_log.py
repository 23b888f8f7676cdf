"""Logs a line for each request. It never holds a prompt, nor an error's message, which may quote one."""

import logging
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger(__name__)

REPLY, ERROR = "spec.reply", "spec.error"  # the keys under which a route leaves these in its scope
PROBES = "/health", "/metrics"


class AccessLog:
    """The outermost ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = perf_counter(), 0

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, watched)
        finally:
            if scope["type"] == "http" and scope["path"] not in PROBES:
                status = scope[ERROR].status if ERROR in scope else status
                log.info(
                    "%s %s %d %.2fs%s",
                    scope["method"],
                    ascii(scope["path"][:80])[1:-1],
                    status,
                    perf_counter() - began,
                    details(scope),
                )


def details(scope: Scope) -> str:
    if not (reply := scope.get(REPLY)):
        return ""
    if len(reply.finished) < len(reply.parsed.jobs):
        return f" {reply.id[:17]} prompt={reply.parsed.prompt_tokens} unfinished"
    reasons = ",".join(sorted({request.finish_reason for request in reply.finished.values()}))
    counts = "prompt={prompt} new={new} accepted={accepted}/{drafted}".format(**(usage := reply.usage())._asdict())
    return f" {reply.id[:17]} {counts} {reasons} cached={usage.cached}"
