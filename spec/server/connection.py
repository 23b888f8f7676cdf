"""An HTTP connection that gives up on a client who has stopped reading."""

from asyncio import TimerHandle

from uvicorn.protocols.http.h11_impl import H11Protocol

WRITE_SECONDS = 30


class Connection(H11Protocol):
    """A write that stays blocked drops the connection, which ends its request as if the client had left."""

    blocked: TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self.blocked = self.loop.call_later(WRITE_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self.blocked:
            self.blocked.cancel()
        self.blocked = None

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(1, self._drop_if_blocked)

    def _drop_if_blocked(self) -> None:
        if self.blocked:
            self.transport.abort()
