"""What the jobs of one command line share."""

import sys
from typing import TYPE_CHECKING

from target.base.errors import UserError, printable

if TYPE_CHECKING:
    from target.parallel.group import ProcessGroup


class Launch:
    """One command line. Under torchrun its jobs share a process group, which the first of them joins."""

    group: "ProcessGroup | None" = None

    def leave(self) -> None:
        """Leaves the process group. Call it after the last job, if that ended the same way on every rank."""
        if self.group:
            self.group.leave()

    def fail(self, error: UserError) -> None:
        """Prints this rank's error, waits for the others and exits, as torchrun stops every rank once one exits."""
        if self.group:
            from target.parallel.group import LOST_SECONDS

            print(printable(f"Error on rank {self.group.rank}: {error}"), file=sys.stderr, flush=True)
            self.group.leave(LOST_SECONDS)
            sys.exit(1)
