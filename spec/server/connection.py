"""An HTTP connection that gives up on a client who has stopped reading, and never on a slow one."""

import logging
import socket
from asyncio import TimerHandle, Transport

from uvicorn.protocols.http.h11_impl import H11Protocol

log = logging.getLogger(__name__)

WRITE_SECONDS, CHECKS = 30, 10  # a client is dropped after so long with no progress, which is checked so many times
# Left alone, the system buffers megabytes, and takes no more until a third are read. That would hide a slow client's
# progress for minutes.
MOST_UNSENT = 16 << 10


class Connection(H11Protocol):
    """A write that makes no progress drops the connection, which ends its request as if the client had left."""

    blocked: TimerHandle | None = None

    def connection_made(self, transport: Transport) -> None:  # type: ignore[override]
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, MOST_UNSENT)
        transport.set_write_buffer_limits(0)  # so that a reply ends only once the system has all of it
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._unblock()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_progress()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unblock()

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(1, self._drop_if_blocked)

    def _drop_if_blocked(self) -> None:
        if self.blocked:
            self._drop("was still reading when the server stopped")

    def _await_progress(self, unsent_before: int = 0, idle: int = 0) -> None:
        unsent = self.transport.get_write_buffer_size()
        if (idle := idle + 1 if unsent == unsent_before else 0) == CHECKS:
            self._drop(f"read nothing for {WRITE_SECONDS} seconds")
        else:
            self.blocked = self.loop.call_later(WRITE_SECONDS / CHECKS, self._await_progress, unsent, idle)

    def _unblock(self) -> None:
        if self.blocked:
            self.blocked.cancel()
        self.blocked = None

    def _drop(self, reason: str) -> None:
        log.warning("A client %s, so it was dropped before the end of its reply.", reason)
        self.transport.abort()
