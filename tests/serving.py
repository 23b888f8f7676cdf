"""Servers on loopback for the tests: in this process, or as a user starts them."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import torch
from prometheus_client.parser import text_string_to_metric_families

from spec import Engine, Sampling
from spec.server.app import make_app
from spec.server.parsing import Defaults
from spec.server.service import Service
from spec.server.settings import ServerSettings
from target.step.batch import Batch
from tests.spec.reply.templates import TEMPLATES
from tests.support import ROOT, save_model

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
LAST_EVENTS = "response.completed", "response.incomplete", "response.failed", "message_stop"


class Puppet(Engine):
    """Its target writes `script` after any prompt, or what `script` returns for the prompt."""

    heard = None

    def _verify(self, plan):
        ((request, chunk),) = ((entry.request, entry.chunk) for entry in plan.entries)
        if request is not self.heard:
            self.heard, self.prompt = request, self.tokenizer.decode(request.prompt_ids)
            script = self.script(self.prompt) if callable(self.script) else self.script
            self.lines = self.tokenizer.encode(script) + [min(self.tokenizer.stop_ids)] * 999
        positions = Batch(*plan.batch).positions[-chunk.logits :] + 1 - len(request.prompt_ids)
        said = [self.lines[max(at, 0)] for at in positions]  # a chunk in the middle of the prompt has a row too
        logits, taps, _ = super()._verify(plan)
        if logits is not None:
            logits[range(len(said)), said] = 1000
        return logits, taps, torch.tensor(said)


def small_puppet(folder, context):
    """One narrow layer, whose tokens are bytes."""
    sizes = dict(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, head_dim=16)
    save_model(folder, "Llama", max_position_embeddings=context, **sizes)
    engine = Puppet.load(folder, None, context=context, batch_size=1, share_prefixes=True)
    engine.tokenizer.source = showing_all("json")
    return engine


def showing_all(form):
    """The template of a form of call, with all that is said of each tool, and each message's role."""
    source = TEMPLATES[form].replace("{{ tool.function.name }}", "{{ tool | tojson }}")
    return source.replace("<|user|>{{ m.content }}", "<|user|>{{ m.role }}: {{ m.content }}")


class Gated(Engine):
    """Takes a step only when the test lets it."""

    gate = None

    def step(self, only=None):
        return super().step(only) if self.gate.acquire(timeout=0.01) else []


class Client:
    def __init__(self, address, key=None):
        self.port, self.key = int(address.rpartition(":")[2]), key

    def openai(self, **options):
        import openai

        url, direct = f"http://127.0.0.1:{self.port}/v1", openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=url, api_key=self.key or "none", max_retries=0, http_client=direct, **options)

    def anthropic(self, **options):
        import anthropic

        url, direct = f"http://127.0.0.1:{self.port}", anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(
            base_url=url, api_key=self.key or "none", max_retries=0, http_client=direct, **options
        )

    @contextmanager
    def sending(self, path, body=None, headers=None):
        """Leaving drops the connection."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | (headers or {})
        headers = {"Content-Type": "application/json"} | headers
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if data is None else "POST", path, data, headers)
            yield connection

    def __call__(self, path, body=None, headers=None):
        """The status, and the reply or its events."""
        with self.sending(path, body, headers) as connection:
            response = connection.getresponse()
            if response.getheader("content-type").startswith("text/event-stream"):
                return response.status, list(events(response))
            if response.getheader("content-type").startswith("text/plain"):
                return response.status, response.read().decode()
            return response.status, json.load(response)

    def metrics(self):
        with self.sending("/metrics") as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        return {" ".join([s.name, *s.labels.values()]): s.value for family in families for s in family.samples}


def events(response):
    last = {}
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.startswith(b"data: "):
            yield (last := json.loads(line.removeprefix(b"data: ")))
    assert last.get("type") in (*LAST_EVENTS, "error"), "the stream has no end"


def eventually(check, seconds=30):
    deadline = time.monotonic() + seconds
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def in_process(engine, sampling=None, **settings):
    service = Service(ServerSettings(port=0, requests=engine.batch_size, **settings), Defaults(sampling or Sampling()))
    with service.listening(make_app(service)) as address:
        service.open(engine)
        (thread := threading.Thread(target=service.work)).start()
        try:
            yield Client(address, settings.get("api_key"))
        finally:
            service.drain()
            service.drain()
            thread.join()


def await_ready(process, key=None):
    """Until then the server must say that it is loading, or be ready."""
    lines = []
    for line in process.stderr:
        lines.append(line)
        if found := re.match(r"Listening at (\S+)", line):
            client = Client(found[1], key)
            assert client("/health") in [(503, {"status": "loading"}), (200, {"status": "ready"})]
        if line.startswith("Ready"):
            return client
    raise AssertionError("".join(lines))


@contextmanager
def started(*arguments, cwd, key=None, env=None):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}) | ({"SPEC_API_KEY": key} if key else {})
    line = [sys.executable, "-m", "spec.run", "task=serve", "server.port=0", *map(str, arguments)]
    with subprocess.Popen(line, cwd=cwd, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, await_ready(process, key)
        finally:
            process.kill()


@contextmanager
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]
