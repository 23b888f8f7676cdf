"""Who may use a server, and what one client can learn of another."""

import http.client
import json
import socket
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from spec import Drafter, Engine, Proposal
from spec.server.service import Service
from tests.serving import COMPLETIONS, Client, in_process

ASKED = {"prompt": [5] * 40, "max_tokens": 1}
PAGE, OTHER_PAGE = "http://localhost:3000", "https://page.example"


@pytest.fixture(scope="module")
def engine(llama):
    return Engine.load(llama, None, share_prefixes=True)


@pytest.fixture(scope="module")
def default(llama):
    with in_process(Engine.load(llama, None)) as client:
        yield client


@pytest.fixture
def serve(cli, llama, monkeypatch):
    """Runs task=serve while `visit` uses it. Whatever the host, its socket is on loopback."""

    def call(visit, *settings):
        def listen(address, create=socket.create_server, **_):
            listeners.append(create(("127.0.0.1", 0)))
            return listeners[-1]

        def work(service, own=Service.work):
            with ThreadPoolExecutor(1) as pool:
                visiting = pool.submit(visit, Client(f":{listeners[0].getsockname()[1]}"))
                visiting.add_done_callback(lambda _: service.drain())
                own(service)
                visiting.result()

        listeners = []
        with monkeypatch.context() as patch:
            patch.setattr(socket, "create_server", listen)
            patch.setattr(Service, "work", work)
            patch.setattr("signal.signal", lambda *_: None)
            return cli("task=serve", f"target.path={llama}", "server.requests=2", *settings), len(listeners)

    monkeypatch.delenv("SPEC_API_KEY", raising=False)
    return call


def bearing(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.mark.parametrize(
    "header, status",
    [
        *((f"Content-Type: {kind}", 415) for kind in ("text/plain", "application/x-www-form-urlencoded")),
        *((f"Content-Type: {kind}", 415) for kind in ("multipart/form-data", "text/plain; application/json")),
        *((f"Origin: {origin}", 403) for origin in (OTHER_PAGE, PAGE, "null", "")),
        *((f"Host: {host}", 400) for host in ("page.example", "localhost.page.example:80", "127.0.0.1.page.example")),
    ],
)
def test_a_web_page_cannot_use_the_default_server(default, header, status):
    before = default.metrics()["spec_prompt_tokens_total"]
    assert default(COMPLETIONS, ASKED, headers := dict([header.split(": ")]))[0] == status
    assert default("/v1/models", None, headers)[0] == (200 if status == 415 else status)
    assert default.metrics()["spec_prompt_tokens_total"] == before


def test_programs_on_this_machine_can(default):
    hosts = [{"Host": host} for host in ("localhost:1", "[::1]:8000", "host.docker.internal:8000")]
    own = {"Origin": f"http://127.0.0.1:{default.port}"}
    for headers in (*hosts, own, {"Content-Type": "Application/JSON; charset=utf-8"}):
        assert default(COMPLETIONS, ASKED, headers)[0] == 200, headers
    with closing(http.client.HTTPConnection("127.0.0.1", default.port)) as connection:
        connection.request("POST", COMPLETIONS, json.dumps(ASKED))  # with no content type
        assert connection.getresponse().status == 200


@pytest.mark.parametrize("origins, let_in", [([], []), ([f"{PAGE}/"], [PAGE]), (["*"], [PAGE, OTHER_PAGE])])
def test_only_listed_pages_are_let_in(engine, origins, let_in):
    with in_process(engine, origins=origins, api_key="k") as client:
        for origin in (PAGE, OTHER_PAGE):
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            headers |= {"Access-Control-Request-Headers": "authorization, content-type"}
            with closing(http.client.HTTPConnection("127.0.0.1", client.port)) as connection:
                connection.request("OPTIONS", COMPLETIONS, headers=headers)
                assert (connection.getresponse().status == 200) == (origin in let_in)
            with client.sending(COMPLETIONS, ASKED, {"Origin": origin}) as connection:
                response = connection.getresponse()
                found = response.status, response.getheader("access-control-allow-origin")
                assert found in ([(200, origin), (200, "*")] if origin in let_in else [(403, None)])


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1"])
def test_off_loopback_a_server_with_no_key_never_listens(serve, host):
    error, listeners = serve(lambda client: None, "drafter=none", f"server.host={host}")
    assert "server.api_key=none" in error and not listeners


def test_no_key_can_be_asked_for(serve, monkeypatch):
    def visit(client):
        assert client(COMPLETIONS, ASKED, {"Host": "box.example"})[0] == 200
        assert client(COMPLETIONS, ASKED, {"Host": "box.example", "Origin": "http://box.example"})[0] == 403

    monkeypatch.setenv("SPEC_API_KEY", "unused")
    assert serve(visit, "drafter=none", "server.host=0.0.0.0", "server.api_key=none") == (None, 1)


@pytest.mark.parametrize("keys", ["a,", "[]", "a,none"])
def test_a_list_of_keys_has_no_gaps(serve, keys):
    error, listeners = serve(lambda client: None, f"server.api_key={keys}")
    assert "server.api_key" in error and not listeners


@pytest.mark.parametrize("keys", ["alpha9,beta9", "[alpha9, 'beta9']"])
def test_clients_share_a_prefix_only_with_the_same_key_and_salt(serve, keys, tmp_path, caplog, monkeypatch):
    def visit(client):
        for expected in (0, 32):
            for key, salt in [(key, salt) for key in ("alpha9", "beta9") for salt in (None, "s", "alpha9")]:
                reply = client(COMPLETIONS, ASKED | {"cache_salt": salt}, bearing(key) | {"Host": "proxy.example"})[1]
                assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == expected
        assert {client(COMPLETIONS, ASKED, bearing(key))[0] for key in (keys, "alpha", "none")} == {401}

    monkeypatch.setattr("target.state.disk.LEAST_TOKENS", 32)
    line = "drafter=none", "server.host=0.0.0.0", f"server.api_key={keys}", "server.cache_dir=saved", "out=o"
    assert serve(visit, *line) == (None, 1)
    assert len([*tmp_path.rglob("*.page")]) == 12 and (tmp_path / "o" / "summary.json").exists()
    kept = caplog.text + "".join(f"{file} {file.read_bytes()}" for file in tmp_path.rglob("*") if file.is_file())
    assert "alpha9" not in kept and "beta9" not in kept


class Learner(Drafter):
    """Drafts what followed the last three tokens in any text that it has seen, or in any of the same salt."""

    block = 4

    def __init__(self, by_salt):
        self.by_salt, self.following = by_salt, defaultdict(dict)

    def propose(self, texts, k):
        return [Proposal(self.continued(text, k)) for text in texts]

    def continued(self, text, k):
        tokens, following = [*text.tokens], self.following[self.by_salt and text.sampling.cache_salt]
        following.update({(*tokens[at - 3 : at],): tokens[at] for at in range(3, len(tokens))})
        for _ in range(k):
            tokens.append(following.get((*tokens[-3:],), 0))
        return tokens[-k:]


@pytest.mark.slow
@pytest.mark.parametrize("by_salt", [False, True])
def test_a_drafter_that_learns_must_keep_clients_apart_too(serve, by_salt):
    def visit(client):
        assert client(COMPLETIONS, ASKED, bearing("a"))[0] == 200
        assert client(COMPLETIONS, ASKED | {"cache_salt": "s"}, bearing("a"))[0] == (200 if by_salt else 400)

    line = "drafter._target_=tests.spec.server.test_access.Learner", f"drafter.options.by_salt={by_salt}"
    error, _ = serve(visit, *line, "server.api_key=a,b")
    if not by_salt:
        assert "Learner remembers one client's text" in error
        error, _ = serve(visit, *line, "server.api_key=a")
    assert error is None
