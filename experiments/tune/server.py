"""One server: asking it for a timed reply, and starting and stopping one of our own."""

import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from heapq import nlargest
from itertools import pairwise
from pathlib import Path

from experiments.clients import Client, Json, ServerFailed, Stream
from experiments.tune.command import Command
from experiments.tune.engines import Dialect
from experiments.tune.samples import Drafts, Sample
from spec.cli.settings import Settings
from spec.prompts.records import Prompt

KEEPER = Path(__file__).with_name("keeper.py")
POLL_SECONDS, POLL_TIMEOUT = 0.05, 5
STREAMED = 0.8  # of a reply's passes must send a chunk, for the waits to stand for passes
LAST_LINES, LAST_BYTES = 12, 4000
# The settings that every server takes by the same name, and the values at which they are left to it.
PASSED_ON = {"top_k": 0, "top_p": 1, "min_p": 0, "frequency_penalty": 0, "presence_penalty": 0}
PASSED_ON |= {"ignore_eos": False}


@contextmanager
def understood() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ServerFailed(f"gave an answer that cannot be read ({error!r})") from error


def model_of(client: Client) -> Json:
    """Returns the first model that the server lists."""
    status, text = client.get("/v1/models")
    if status != 200:
        raise ServerFailed("refused the key" if status in (401, 403) else f"answered {status} at /v1/models")
    with understood():
        return dict(json.loads(text)["data"][0])


@dataclass
class Server:
    """A server that is ready, with the run's sampling."""

    client: Client
    dialect: Dialect
    model: Json
    settings: Settings

    def body(self, prompt: Prompt, tokens: int) -> Json:
        settings, content = self.settings, prompt.content
        items = [{"role": "user", "content": content}] if isinstance(content, str) else [*content]
        body: Json = {"prompt" if isinstance(items[0], int) else "messages": items, "model": self.model.get("id")}
        body |= {"max_tokens": tokens, "temperature": settings.temperature, "seed": (settings.seed or 0) % 2**31}
        body |= {name: value for name, unset in PASSED_ON.items() if (value := getattr(settings, name)) != unset}
        optional = {
            self.dialect.penalty: settings.repetition_penalty != 1 and settings.repetition_penalty,
            "logit_bias": json.loads(settings.logit_bias or "{}"),
            "stop": settings.stop,
            "tools": [*prompt.tools],
            "chat_template_kwargs": settings.thinking is not None and {"enable_thinking": settings.thinking},
        }
        return body | {name: value for name, value in optional.items() if value}

    def ask(self, prompt: Prompt, tokens: int, **changed: object) -> Sample:
        body = self.body(prompt, tokens) | self.dialect.fields() | changed
        with understood():
            before, reply = self.dialect.counters(self.client), self.client.stream(body)
            drafts = self.dialect.drafts(reply, self.dialect.counters(self.client) - before)
            count, seconds, waits = timed(reply, tokens)
            sample = checked(Sample(prompt.domain, count, seconds, "".join(reply.pieces), drafts))
            if not drafts or (drafts.drafted and not drafts.rounds) or len(waits) < STREAMED * sample.passes:
                return sample
            return sample._replace(drafting=sum(nlargest(sum(drafts.rounds), waits)))  # drafts make a pass longer


def count_in(chunk: Json) -> int:
    return (chunk.get("timings") or {}).get("predicted_n") or (chunk.get("usage") or {}).get("completion_tokens") or 0


def timed(reply: Stream, most: int) -> tuple[int, float, list[float]]:
    """Returns the tokens after the first, their seconds by the client's clock, and the waits between their chunks.

    If the first chunk came with several tokens, the time of the others stands for those too.
    """
    usage = reply.last("usage")
    details = usage.get("prompt_tokens_details") or {}
    if cached := reply.last("timings").get("cache_n") or details.get("cached_tokens"):
        raise ServerFailed(f"took {cached} of the prompt's tokens from its cache, which it was asked not to do")
    if type(total := usage["completion_tokens"]) is not int or not 0 <= total <= most:
        raise ServerFailed(f"counted {total} new tokens, where at most {most} were asked for")
    chunks = zip(reply.chunks, reply.pieces, reply.times, strict=True)
    arrivals = [
        (count_in(chunk), at) for chunk, piece, at in chunks if chunk.get("choices") and (piece or count_in(chunk))
    ]
    if total < 2 or not arrivals or (first := max(arrivals[0][0], 1)) >= total or not arrivals[1:]:
        return 0, 0.0, []
    waits = [later - earlier for (_, earlier), (_, later) in pairwise(arrivals)]
    return total - 1, sum(waits) * (total - 1) / (total - first), waits


def checked(sample: Sample) -> Sample:
    drafted, accepted, rounds = sample.drafts or Drafts()
    if not all(type(count) is int and count >= 0 for count in (drafted, accepted, *rounds)) or accepted > drafted:
        raise ServerFailed(f"counted {accepted} accepted drafts of {drafted}, in rounds of {[*rounds]}")
    return sample


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Launch:
    """A server that we start, on a free loopback port in place of the command's own address."""

    def __init__(self, command: Command) -> None:
        self.command, self.port = command, free_port()
        local = command.without(command.dialect.address).adding(command.dialect.listen(self.port))
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        line = [sys.executable, "-I", "-S", str(KEEPER), *local.program, *local.arguments]
        self.keeper = subprocess.Popen(
            line, stdin=subprocess.PIPE, stdout=self.log, stderr=self.log, env=local.environment, start_new_session=True
        )

    def ready(self, settings: Settings, patience: float = math.inf) -> Server:
        """Waits for the server. It has hung if it prints nothing for `patience` seconds."""
        client = Client(f"http://127.0.0.1:{self.port}", next(iter(self.command.keys), None), settings.tune.timeout)
        due, paths = time.monotonic() + settings.tune.timeout, [*self.command.dialect.ready]
        while True:
            if self.keeper.poll() is not None:
                raise ServerFailed("ended before it was ready")
            if time.monotonic() > due:
                raise ServerFailed(f"was not ready within tune.timeout={settings.tune.timeout:g} seconds")
            with suppress(ServerFailed):
                if (status := replace(client, timeout=POLL_TIMEOUT).get(paths[0])[0]) == 200:
                    break
                paths = paths[status == 404 :] or paths
            if time.time() > os.fstat(self.log.fileno()).st_mtime + patience:
                raise ServerFailed(f"was not ready, and printed nothing for {patience:.0f} seconds")
            time.sleep(POLL_SECONDS)
        return Server(client, self.command.dialect, model_of(client), settings)

    def last_output(self) -> str:
        size = os.fstat(self.log.fileno()).st_size
        text = os.pread(self.log.fileno(), 2 * LAST_BYTES, max(size - 2 * LAST_BYTES, 0)).decode(errors="replace")
        lines = self.command.hide(text)[-LAST_BYTES:].splitlines()[-LAST_LINES:]
        status = self.keeper.poll()
        return "\n".join([*lines, *([] if status is None else [f"(exit status {status})"])])

    def close(self) -> None:
        self.keeper.communicate()
        self.log.close()
