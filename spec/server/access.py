"""Who may use the server: its keys, and the checks that keep web pages from using it through a browser."""

import hmac
import re

from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp

from spec.server.protocol import ApiError
from spec.server.settings import ServerSettings

LOOPBACK = "localhost", "127.0.0.1", "[::1]"
LOCAL_NAMES = *LOOPBACK, "*.localhost", "host.docker.internal"  # which no public DNS can give to a web page
JSON = re.compile(r"application/([\w.-]+\+)?json\s*(;.*)?", re.IGNORECASE)


def guarded(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    """A page can point its own name at loopback. With no key to stop it, only local names are answered."""
    app = CORSMiddleware(app, settings.origins, allow_methods=["*"], allow_headers=["*"], allow_private_network=True)
    if settings.keys or not settings.is_local:
        return app
    return TrustedHostMiddleware(app, [*LOCAL_NAMES, settings.host], www_redirect=False)


def check_origin(request: Request, settings: ServerSettings) -> None:
    """CORS only keeps a page from reading the reply. This keeps its request from running."""
    own = (f"http://{name}:{request.scope['server'][1]}" for name in LOOPBACK)
    if (origin := request.headers.get("origin")) not in (None, *own, *settings.origins) and "*" not in settings.origins:
        raise ApiError(403, f"The origin '{origin!s:.200}' may not use this server. Add it to server.origins.")


def check_content_type(request: Request) -> None:
    """A browser sends a form or plain text to any address without asking it first."""
    if not JSON.fullmatch(request.headers.get("content-type", "application/json")):
        raise ApiError(415, "The body should be JSON. Send it with the header `Content-Type: application/json`.")


def key_of(request: Request, settings: ServerSettings) -> str | None:
    """Returns the key that a request bears, in OpenAI's header or in Anthropic's, or None if the server has none."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    borne = token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
    found = [key for one in borne for key in settings.keys if hmac.compare_digest(one.encode("latin-1"), key.encode())]
    if settings.keys and not found:
        raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
    return found[0] if found else None
