"""Runs task=serve as the command line does, in this process, with a client beside it."""

import logging
import re
import signal
from concurrent.futures import ThreadPoolExecutor

from tests.serving import Client


def serve(cli, arguments, ask):
    """Calls `ask` with a client once the server says that it is ready, then stops it by SIGTERM. Returns the answer."""
    handlers, asked = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}, []

    def visit(address):
        try:
            return ask(Client(address))
        finally:
            signal.raise_signal(signal.SIGTERM)

    class Ready(logging.Handler):
        def emit(self, record):
            if found := re.match(r"Ready: .* at (\S+)/v1", record.getMessage()):
                asked.append(pool.submit(visit, found[1]))

    logging.getLogger("spec").addHandler(Ready())  # `cli` removes it
    try:
        with ThreadPoolExecutor(1) as pool:
            assert cli(*arguments) is None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return asked[0].result()
