"""The clients of task=traffic. They run in a process of their own, as real ones do, and need only Python's library.

Each line of input is [port, clients, request bodies], and each line of output [seconds, [[text, tokens], ...]].
"""

import http.client
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any


def ask(port: int, body: dict[str, Any]) -> tuple[str, int]:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        connection.request("POST", "/v1/completions", json.dumps(streamed), {"Content-Type": "application/json"})
        *chunks, last = (json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {"))
    return "".join(chunk["choices"][0]["text"] for chunk in chunks), last["usage"]["completion_tokens"]


if __name__ == "__main__":
    for line in sys.stdin:
        port, clients, bodies = json.loads(line)
        with ThreadPoolExecutor(clients) as pool:
            began = time.perf_counter()
            answers = list(pool.map(partial(ask, port), bodies))
            print(json.dumps([time.perf_counter() - began, answers]), flush=True)
