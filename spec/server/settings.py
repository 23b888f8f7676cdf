"""The `server.*` settings."""

import re
from dataclasses import dataclass, field
from typing import Any

from target.errors import UserError, check_least, check_range


@dataclass
class ServerSettings:
    """Where the server listens, and how much it takes on."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    name: str | None = None
    requests: int = 32
    queue: int = 256
    cache_tokens: int = 16384
    drain_seconds: float = 60.0
    origins: list[str] = field(default_factory=list)  # the web pages that may call it
    cache_dir: str | None = None  # where long prompts' caches are saved
    cache_gib: float = 16.0  # the most that they take there

    def __post_init__(self) -> None:
        check_range("server.port", self.port, 0, 65535)
        for name, least in {"requests": 1, "queue": 0, "cache_tokens": 1, "drain_seconds": 0}.items():
            check_least(f"server.{name}", getattr(self, name), least)
        check_range("server.cache_gib", self.cache_gib, 1e-9, 1e9)
        self.origins = [origin.rstrip("/") for origin in self.origins]
        if wrong := [origin for origin in self.origins if not re.fullmatch(r"\*|[\w+.-]+://[^/]+", origin)]:
            raise UserError(
                f"server.origins holds '{wrong[0]}'. Write an origin as http://localhost:3000, or * for all."
            )
        if "" in (self.host, self.cache_dir, self.api_key):
            raise UserError(
                "server.host, server.cache_dir, server.api_key and SPEC_API_KEY cannot be empty. "
                "Give a value, or leave them out."
            )

    def engine_options(self) -> dict[str, Any]:
        return {"batch_size": self.requests, "cache_tokens": self.cache_tokens}
