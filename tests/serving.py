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

from prometheus_client.parser import text_string_to_metric_families

from spec import Sampling
from spec.server.app import make_app
from spec.server.parsing import Defaults
from spec.server.service import Service
from spec.server.settings import ServerSettings
from tests.support import ROOT

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


class Client:
    def __init__(self, address, key=None):
        self.port, self.key = int(address.rpartition(":")[2]), key

    def openai(self):
        import openai

        url, direct = f"http://127.0.0.1:{self.port}/v1", openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=url, api_key=self.key or "none", max_retries=0, http_client=direct)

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
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.startswith(b"data: "):
            yield json.loads(line.removeprefix(b"data: "))
    raise AssertionError("the stream has no end")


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
