"""python keeper.py PROGRAM ARGUMENT ...: runs a server, and stops it and its children once standard input closes.

That happens however the process that started the keeper ends, even by SIGKILL. The exit status is the server's.
"""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

POLL_SECONDS, GRACE_SECONDS = 0.05, 10


def main() -> int:
    server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, start_new_session=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        while server.poll() is None and not select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
            pass
    finally:
        with suppress(ProcessLookupError, PermissionError):  # the group is empty
            os.killpg(server.pid, signal.SIGTERM)
            due = time.monotonic() + GRACE_SECONDS
            while server.poll() is None and time.monotonic() < due:
                time.sleep(POLL_SECONDS / 5)
            os.killpg(server.pid, signal.SIGKILL)
    status = server.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
