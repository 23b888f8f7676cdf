"""The `server.*` settings."""

import ipaddress
import re
import socket
import sys
from dataclasses import dataclass, field
from typing import Any

from target.base.errors import UserError, check_least, check_range
from target.state.pools import USUAL_CACHE

NO_KEY = "none"


@dataclass
class ServerSettings:
    """Where the server listens, and how much it takes on."""

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key, and there is no TLS."""
    port: int = 8000
    """The port to listen on. 0 takes a free one."""
    api_key: Any = field(default=None, repr=False)
    """One or more keys, with commas between them, or `none` to let anyone in. Prefer `SPEC_API_KEY`, which is the
    default, as other users can read a command line. See docs/serving.md#keys-and-salts."""
    name: str | None = None
    """The model's id in the API, which by default is the target's label. It answers to any other name too."""
    requests: int = 32
    """How many choices run at once."""
    queue: int = 256
    """How many choices may wait. Further ones get 429."""
    cache_tokens: int | None = None
    """The size of the shared KV cache, which holds at least one `context`. By default it holds two as far as memory
    allows, and at least 16,384 tokens. See docs/devices.md#placement."""
    drain_seconds: float = 60.0
    """How long requests go on after SIGTERM or Ctrl-C. A second signal ends them."""
    origins: list[str] = field(default_factory=list)
    """The web pages that may call the server, as `'server.origins=["http://localhost:3000"]'`, or `["*"]` for all."""
    cache_dir: str | None = None
    """A folder in which the caches of long prompts are saved. See docs/serving.md#prefixes-on-disk."""
    cache_gib: float = 16.0
    """The most that those caches take there, in GiB."""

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
        if NO_KEY in self.keys:
            raise UserError(f"server.api_key has '{NO_KEY}' beside other keys. Give keys, or only that word.")
        if "" in (self.host, self.cache_dir, *self.keys):
            raise UserError(
                "server.host, server.cache_dir, server.api_key and SPEC_API_KEY cannot be empty. "
                "Give a value, or leave them out."
            )

    @property
    def keys(self) -> list[str]:
        if self.api_key is None:
            return []
        if isinstance(self.api_key, list):
            keys = [*map(str, self.api_key)]
        elif listed := re.fullmatch(r"\[(.*)\]", str(self.api_key)):  # the command line leaves a list as text
            keys = [key.strip().strip("\"'") for key in listed[1].split(",")]
        else:
            keys = [key.strip() for key in str(self.api_key).split(",")]
        return [] if keys == [NO_KEY] else keys or [""]

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach the host."""
        try:
            found = socket.getaddrinfo(self.host, None, self.family)
        except (OSError, UnicodeError) as error:
            raise UserError(f"Cannot listen on {self.host}:{self.port}: {error}. Change server.host.") from error
        return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)

    def check_exposure(self) -> None:
        if self.api_key is None and not self.is_local:
            raise UserError(
                f"Anyone who can reach server.host={self.host} could use the model. "
                f"Set SPEC_API_KEY or server.api_key to a key, or say server.api_key={NO_KEY} to let them."
            )

    def engine_options(self) -> dict[str, Any]:
        sizes = {"cache_tokens": self.cache_tokens or USUAL_CACHE, "most_tokens": self.cache_tokens or sys.maxsize}
        return {"batch_size": self.requests, **sizes}
