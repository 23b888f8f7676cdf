"""Prefixes on disk: the same text and drafts after a restart, and nothing used that could be wrong."""

import errno
import hashlib
import random
import shutil
import signal
import stat
from contextlib import contextmanager
from functools import partial

import pytest

from drafter.settings import DrafterSettings
from spec import Drafter, Engine, UserError
from spec.cli.settings import Settings
from spec.loading.options import TargetSettings
from spec.server.settings import ServerSettings
from spec.tasks.prefixes import prefix_folder, save_prefixes
from spec.tasks.serve import load_for_serving
from target.machine.placement import GIB
from target.state.page_files import FOLDER, HEADER
from tests.files import tiny
from tests.serving import COMPLETIONS, started
from tests.support import PAIR, V4, altered, methods, save_model

PROMPT, OTHER = (random.Random(seed).choices(range(48), k=100) for seed in (0, 1))
DSPARK = PAIR / "target", DrafterSettings("dspark", str(PAIR))


@pytest.fixture(autouse=True)
def short_prompts_count(monkeypatch):
    monkeypatch.setattr("target.state.disk.LEAST_TOKENS", 32)


@contextmanager
def serving(folder, pair=DSPARK, gib=1.0, context=128, **changes):
    server = ServerSettings(cache_dir=str(folder), cache_gib=gib, requests=1)
    target = TargetSettings(path=str(pair[0]), **changes.pop("target", {}))
    settings = Settings(task="serve", target=target, drafter=pair[1], server=server, context=context, **changes)
    settings.policy.name = "fixed"
    with prefix_folder(settings, None) as files:
        save_prefixes(engine := load_for_serving(settings), settings, files)
        yield engine


def answer(engine, prompt=PROMPT, **options):
    """The tokens that came from a cache, and the text with its drafts."""
    request = engine.generate(prompt, max_new_tokens=12, ignore_eos=True, temperature=0.7, seed=3, **options)
    return request.shared, (request.token_ids, [round.draft for round in request.rounds])


def once(folder, *arguments, prompt=PROMPT, **changes):
    with serving(folder, *arguments, **changes) as engine:
        return answer(engine, prompt)


def pages(folder):
    return sorted((folder / FOLDER).glob("*.page"), key=lambda file: -file.stat().st_mtime_ns)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dspark", "mix", "ngram", "model", "mtp", "eagle3", "none"])
def test_a_restart_keeps_the_text_and_the_drafts(tmp_path, kind):
    paths = {"dspark": PAIR, "mix": PAIR, "model": PAIR / "target", "eagle3": methods("e2e_eagle3_deepspec")}
    target = {"mtp": tiny("glm-tiny-q2k.gguf"), "eagle3": paths["eagle3"] / "target"}.get(kind, PAIR / "target")
    pair = target, DrafterSettings(kind.replace("eagle3", "dspark"), str(paths[kind]) if kind in paths else None)
    shared, expected = once(tmp_path, pair)
    assert shared == 0 and once(tmp_path, pair) == (96, expected)
    branched = PROMPT[:70] + OTHER[:20]
    assert once(tmp_path, pair, prompt=branched) == (64, once(tmp_path / "empty", pair, prompt=branched)[1])


def test_a_prefix_outlives_eviction(tmp_path):
    with serving(tmp_path) as engine:
        _, expected = answer(engine)
        answer(engine, OTHER)
        assert len(engine.store.pages.page_of) < 12 and answer(engine) == (96, expected)


@pytest.mark.parametrize("harm", ["flip", "cut", "extend", "swap", "version", "remove"])
def test_a_damaged_page_is_computed_again_and_replaced(tmp_path, harm):
    _, expected = once(tmp_path)
    file, other = pages(tmp_path)[3:5]
    data = file.read_bytes()
    changed = {"flip": data[:-1] + bytes([data[-1] ^ 1]), "cut": data[:-1], "extend": data + b"0"}
    changed |= {"swap": other.read_bytes(), "version": data[:8] + b"\2" + data[9:]}
    with serving(tmp_path) as engine:
        file.write_bytes(changed[harm]) if harm in changed else file.unlink()
        assert answer(engine) == (48, expected)
    assert file.read_bytes() == data


@pytest.mark.parametrize("damaged, shared", [(None, 384), (0, 0), (2, 256), ("-window", 256)])
def test_windows_go_on_from_the_last_checkpoint_that_is_whole(tmp_path, damaged, shared):
    save_model(tmp_path / "v4", "DeepseekV4", max_position_embeddings=512, **V4)
    run = partial(once, tmp_path, (tmp_path / "v4", DrafterSettings("ngram")), context=512)
    assert run(prompt=(PROMPT * 4)[:270])[0] == 0
    found, expected = run(prompt=PROMPT * 4)
    *spans, last = [file for file in pages(tmp_path) if file != pages(tmp_path)[2]]
    assert found == 256 and len(spans) == 3 and last.stem.endswith("-window")
    if damaged is not None:
        (file := last if damaged == "-window" else spans[damaged]).write_bytes(file.read_bytes()[:-1])
    assert run(prompt=PROMPT * 4) == (shared, expected) and run(prompt=PROMPT * 4) == (384, expected)


@pytest.mark.slow
def test_another_model_cache_type_or_kernel_set_never_uses_them(tmp_path):
    once(folder := tmp_path / "saved")
    weights = Engine.load(PAIR / "target", None).target.checkpoint.weights
    name = "model.layers.0.mlp.up_proj.weight"
    tuned = altered(PAIR / "target", tmp_path / "tuned", tensors={name: weights[name].read() * 2})
    cache = type(Settings().cache)
    assert once(folder, (tuned, DSPARK[1]))[0] == once(folder, (DSPARK[0], DrafterSettings("ngram")))[0] == 0
    for change in ({"cache": cache("bf16")}, {"kernels": "torch"}, {"target": {"quant": "q8_0"}}):
        assert once(folder, **change)[0] == 0, change
    assert once(folder, threads=2, prefill_chunk=7)[0] == 96


def test_the_folder_keeps_its_limit_and_loses_the_oldest_ends_first(tmp_path):
    _, expected = once(tmp_path)
    limit = 9 * pages(tmp_path)[0].stat().st_size
    once(tmp_path, gib=limit / GIB, prompt=OTHER)
    assert sum(file.stat().st_size for file in pages(tmp_path)) <= limit
    assert once(tmp_path, gib=limit / GIB) == (48, expected)
    assert once(tmp_path, gib=limit / 4 / GIB) == (32, expected) and len(pages(tmp_path)) == 2
    assert once(tmp_path, gib=HEADER / GIB) == (0, expected) and not pages(tmp_path)


def test_only_its_owner_can_read_it_and_one_server_uses_it(tmp_path):
    with serving(folder := tmp_path / "new" / "saved") as engine:
        answer(engine)
        with pytest.raises(UserError, match=r"in use|another"):
            once(folder)
    assert len(pages(folder)) == 6
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o77 for path in (folder, folder / FOLDER, *pages(folder)))
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot be used"):
        once(tmp_path / "file")


def test_saved_pages_are_kept_apart_by_salt(tmp_path):
    for expected in (0, 96):
        with serving(tmp_path) as engine:
            assert [answer(engine, cache_salt=salt)[0] for salt in ("pepper", None, "thyme")] == [expected] * 3
    assert len(pages(tmp_path)) == 18 and not any(b"pepper" in file.read_bytes() for file in pages(tmp_path))


def test_unsalted_pages_keep_the_names_of_version_1(tmp_path):
    with serving(tmp_path) as engine:
        answer(engine)
        identity = engine.store.saved.identity().encode()
    texts = ["".join(repr(PROMPT[at : at + 16]) for at in range(0, stop, 16)) for stop in range(16, 97, 16)]
    keys = [hashlib.blake2b(text.encode(), digest_size=16).digest() for text in texts]
    assert {file.stem for file in pages(tmp_path)} == {hashlib.sha256(identity + key).hexdigest()[:32] for key in keys}


def test_deleting_the_pages_lets_no_second_server_in(tmp_path):
    with serving(tmp_path) as engine:
        answer(engine)
        (files := engine.store.saved.files).flush()
        for prompt in (OTHER, PROMPT[::-1]):
            shutil.rmtree(tmp_path / FOLDER)
            with pytest.raises(UserError, match="in use"):
                once(tmp_path)
            answer(engine, prompt)
            files.flush()
            assert len(pages(tmp_path)) == 6


@pytest.mark.parametrize("first_writes", [False, True])
def test_a_deleted_folder_goes_to_the_first_server_that_claims_it(tmp_path, caplog, first_writes):
    with serving(folder := tmp_path / "saved") as first:
        (files := first.store.saved.files).flush()
        shutil.rmtree(folder)
        if first_writes:
            answer(first)
            files.flush()
            with pytest.raises(UserError, match="in use"):
                once(folder)
        else:
            with serving(folder) as second:
                answer(first, OTHER)
                files.flush()
                assert not pages(folder) and "in use" in caplog.text
                answer(second)
    assert len(pages(folder)) == 6 and not stat.S_IMODE(folder.stat().st_mode) & 0o77


def test_a_full_disk_stops_the_saving_and_not_the_server(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    _, expected = once(tmp_path / "other")
    with serving(tmp_path / "saved") as engine:
        files = engine.store.saved.files
        with monkeypatch.context() as patch:
            patch.setattr("target.state.page_files.open_private", full)
            assert answer(engine) == (0, expected) and answer(engine, OTHER)
            files.flush()
        assert caplog.text.count("No space left") == 1 and not [*files.folder.glob("*.p*")]
        files.retry_at = 1
        answer(engine)
    assert once(tmp_path / "saved") == (96, expected)


def test_a_drafter_with_a_cache_that_it_does_not_show_saves_nothing():
    class Stateless(Drafter):
        def propose(self, texts, k):
            raise NotImplementedError

    class Keeping(Stateless):
        def observe(self, chunks, taps, next_tokens):
            self.taps_seen = taps

    assert Stateless().cache_pools() == [] and Keeping().cache_pools() is None


@pytest.mark.slow
def test_as_a_user_restarts_a_server(llama, tmp_path):
    model = altered(llama, tmp_path / "model", {"max_position_embeddings": 512})
    line, replies = (f"target.path={model}", "drafter=ngram", "server.cache_dir=saved"), []
    for _ in range(2):
        with started(*line, cwd=tmp_path) as (process, client):
            replies.append(client(COMPLETIONS, {"prompt": 3 * PROMPT, "max_tokens": 9, "temperature": 0})[1])
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) == 0
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 288]
    assert replies[0]["choices"] == replies[1]["choices"]
