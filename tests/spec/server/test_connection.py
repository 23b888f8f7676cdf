"""Clients that are slow, and clients that have stopped."""

import http.client
import json
import socket
import time
from contextlib import closing, contextmanager

import pytest

from spec import Engine
from tests.serving import CHAT, eventually, in_process

PATIENCE = 0.5  # seconds
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "ignore_eos": True}
NAME = "m" * 6_000_000  # which makes each reply larger than any system's buffers


@pytest.fixture(scope="module")
def client(llama):
    with in_process(Engine.load(llama, None, batch_size=1), queue=0, name=NAME) as client:
        yield client


@pytest.fixture(autouse=True)
def impatient(monkeypatch, caplog):
    monkeypatch.setattr("spec.server.connection.WRITE_SECONDS", PATIENCE)
    monkeypatch.setattr("spec.server.app.BODY_SECONDS", PATIENCE)
    caplog.set_level("INFO", "spec.server")


@contextmanager
def narrow(client):
    """A connection that buffers little, so that the server sees each read."""
    with closing(http.client.HTTPConnection("127.0.0.1", client.port)) as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        connection.sock.connect(("127.0.0.1", client.port))
        yield connection


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_slow_reader_gets_the_whole_reply(client, caplog, stream):
    with narrow(client) as connection:
        connection.request("POST", CHAT, json.dumps(HELLO | {"stream": stream}))
        response, body = connection.getresponse(), b""
        for _ in range(60):
            body += response.read(4096)
            time.sleep(PATIENCE / 20)
        body += response.read()
    assert body.count(b'"finish_reason": "length"') == 1 and body.endswith(b"[DONE]\n\n" if stream else b"}}}")
    eventually(lambda: f"POST {CHAT} 200" in caplog.text)
    assert "dropped" not in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_dropped_and_the_log_says_so(client, caplog, stream):
    with narrow(client) as connection:
        connection.request("POST", CHAT, json.dumps(HELLO | {"stream": stream}))
        eventually(lambda: f"POST {CHAT} 499" in caplog.text)
    assert "read nothing for" in caplog.text
    assert client(CHAT, HELLO)[0] == 200 and "Traceback" not in caplog.text


@pytest.mark.parametrize("pause, pieces, status", [(PATIENCE / 10, 15, 200), (0, 0, 408)])
def test_a_body_may_come_slowly_but_not_stop(client, pause, pieces, status):
    body = json.dumps(HELLO).encode()
    with narrow(client) as connection:
        connection.request("POST", CHAT, body, {"Content-Length": len(body) + max(pieces, 1)})
        for _ in range(pieces):
            time.sleep(pause)
            connection.send(b" ")
        assert (response := connection.getresponse()).status == status and json.load(response)
