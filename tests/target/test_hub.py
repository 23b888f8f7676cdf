"""Hub ids and downloads, with the hub's own client against a small hub that the test serves on this machine."""

import hashlib
import json
import logging
import re
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote

import huggingface_hub
import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save

from drafter.settings import DrafterSettings
from spec import Engine, Run, UserError
from spec.loading.options import TargetSettings, presets
from spec.loading.resolve import resolve
from target.checkpoint.hub import locate, locate_header
from target.models.standin import REVISION
from tests.files import tiny
from tests.support import PAIR, TEMPLATE, fixed_engine, shared

COMMIT = "8bc9ac46" * 5
GLM_DRAFTER_PIN, SMOL_PIN = "8bc9ac46fbf507f3ee3ad82304116a1f63e9edb4", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
PINS = GLM_DRAFTER_PIN, SMOL_PIN, "31b70e2e869a7173562077fd711b654946d38674", "cf457fa734ab149ffef225f80893eb38c6ff5cdc"
GB = 10**9
SHARDS = [f"UD-IQ2_XXS/M-UD-IQ2_XXS-0000{n}-of-00002.gguf" for n in (1, 2)]
VARIANTS = {
    **{f"BF16/M-BF16-0000{n}-of-00002.gguf": 750 * GB for n in (1, 2)},
    **{name: name.encode() for name in SHARDS},
    **{f"{name}.gguf": name.encode() for name in ("M-Q4_K_M", "M-UD-Q4_K_M", "M.f16", "mmproj-F16", "dspark-M-Q4_K_M")},
}


class Hub(BaseHTTPRequestHandler):
    """Serves `server.repos`. A file is its bytes, or just its size if it must never be fetched."""

    commit = COMMIT

    def do_GET(self):
        path = unquote(self.path).partition("?")[0]
        self.server.asked.append(path)
        match = re.fullmatch(
            r"(/api/models)?/([^/]+/[^/]+)(?:/(tree|paths-info|revision|resolve)/([^/]+)/?(.*))?", path
        )
        api, repo, verb, revision, name = match.groups() if match else [None] * 5
        if (files := self.server.repos.get(repo)) is None:
            return self.answer(401, error="RepoNotFound")
        self.commit = revision if revision in PINS else COMMIT
        if revision not in (None, "main", self.commit):
            return self.answer(404, error="RevisionNotFound")
        if verb in ("tree", "paths-info"):
            asked = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()).get("paths", files)
            files = {name: files[name] for name in asked}
            sizes = {name: data if isinstance(data, int) else len(data) for name, data in files.items()}
            return self.answer(200, [{"type": "file", "path": n, "size": s, "oid": COMMIT} for n, s in sizes.items()])
        if api:
            siblings = [{"rfilename": name} for name in files]
            return self.answer(
                200, {"id": repo, "sha": self.commit, "siblings": siblings, "cardData": {"license": "own-1"}}
            )
        if repo.endswith("gated"):
            return self.answer(403, error="GatedRepo")
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.server.sent += int(span[2]) + 1 - int(span[1])
            return self.answer(206, files[name][int(span[1]) : int(span[2]) + 1])
        return self.answer(200, files[name]) if name in files else self.answer(404, error="EntryNotFound")

    do_HEAD = do_POST = do_GET

    def answer(self, status, body=b"", error=""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{hashlib.sha256(body).hexdigest()}"', "X-Error-Code": error}
        for name, value in (headers | {"X-Repo-Commit": self.commit}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos, server.asked, url = {"o/gguf": VARIANTS}, [], f"http://127.0.0.1:{server.server_port}"
        server.sent = 0  # bytes, in answer to ranges
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def files_of(folder, prefix="", **config):
    files = {prefix + file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}
    return files | {f"{prefix}config.json": json.dumps(json.loads(files[f"{prefix}config.json"]) | config).encode()}


def fetched(hub):
    return {path.split("/", 5)[5] for path in hub.asked if "/resolve/" in path}


@pytest.mark.parametrize(
    "path, names",
    [
        ("o/gguf:UD-IQ2_XXS", SHARDS),
        ("o/gguf:iq2_xxs", SHARDS),
        ("o/gguf/UD-IQ2_XXS/", SHARDS),
        (f"o/gguf@{COMMIT}/{SHARDS[1]}", SHARDS),
        ("https://huggingface.co/o/gguf/tree/main/UD-IQ2_XXS", SHARDS),
        ("hf.co/o/gguf:Q4_K_M", ["M-Q4_K_M.gguf"]),
        ("o/gguf:F16", ["M.f16.gguf"]),
        ("hf://o/gguf/M.f16.gguf", ["M.f16.gguf"]),
        ("https://huggingface.co/o/gguf/resolve/main/M.f16.gguf?download=true", ["M.f16.gguf"]),
    ],
)
def test_each_form_fetches_its_model_and_then_needs_no_network(hub, monkeypatch, caplog, path, names):
    with caplog.at_level(logging.INFO, "target"):
        found = locate(path, "target.path")
    assert found.read_bytes() == VARIANTS[names[0]] and fetched(hub) == set(names) and COMMIT in caplog.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(path, "target.path") == found


def test_a_cached_neighbour_is_not_taken_for_the_model(hub):
    assert locate("o/gguf:Q4_K_M", "drafter.path").name == "dspark-M-Q4_K_M.gguf"
    assert locate("o/gguf:UD-Q4_K_M", "target.path").name == "M-UD-Q4_K_M.gguf"
    assert locate("o/gguf:Q4_K_M", "target.path").name == "M-Q4_K_M.gguf"


@pytest.mark.parametrize("path", ["o/gguf", "o/gguf:Q9", "o/gguf/absent", "o/gguf/absent.gguf"])
def test_the_variants_are_listed_with_sizes(hub, path):
    with pytest.raises(UserError, match="Name one") as raised:
        locate(path, "target.path", download=True)
    lines = str(raised.value).splitlines()[1:]
    assert {line.partition(":")[2] for line in lines} == {"f16", "Q4_K_M", "UD-Q4_K_M", "UD-IQ2_XXS", "BF16"}
    assert lines[-1].split() == ["1,500.0", "GB", "target.path=o/gguf:BF16"] and not fetched(hub)


def test_a_large_download_needs_asking_and_room(hub, monkeypatch):
    with pytest.raises(UserError, match=r"1,500\.0 GB\. Add download=true"):
        fixed_engine("o/gguf:BF16")
    with pytest.raises(UserError, match=r"1,507\.0 GB\. Add download=true"):
        fixed_engine("glm_5_2")
    with pytest.raises(UserError, match="Fetch it, and set"):  # the caller has no `download` to turn on
        locate_header("o/gguf:BF16", "target.path")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=GB))
    with pytest.raises(UserError, match="Free some space"):
        fixed_engine("o/gguf:BF16", download=True)
    assert not fetched(hub)


def test_safetensors_in_a_subfolder_come_without_code_or_pickles(hub, llama):
    hub.repos["o/m"] = files_of(llama, "small/") | {"small/a.py": 1, "small/model.bin": 1, "model.safetensors": GB}
    ours, local = (Engine.load(path, None) for path in ("https://huggingface.co/o/m/tree/main/small", llama))
    assert ours.generate("Hi", max_new_tokens=3).tokens == local.generate("Hi", max_new_tokens=3).tokens
    assert ours.target.label == "small" and fetched(hub) == set(files_of(llama, "small/"))


def test_a_cache_with_no_tokenizer_is_completed_once(hub, llama):
    hub.repos["o/m"] = files_of(llama)
    huggingface_hub.snapshot_download("o/m", allow_patterns=["config.json", "*.safetensors"])
    assert Engine.load("o/m", None).tokenizer.source == TEMPLATE
    hub.asked.clear()
    assert Engine.load("o/m", None).tokenizer.encode("Hi") and not hub.asked


@pytest.mark.slow
@pytest.mark.parametrize("names", [("model", "mtp"), ("layers-0", "parts/rest")])
def test_the_index_says_which_weights_are_fetched(hub, names):
    tensors, files = load_file(tiny() / "model.safetensors"), files_of(tiny())
    places = {name: f"{names['layers.4.' in name]}.safetensors" for name in tensors}
    del files["model.safetensors"]
    files |= {file: save({n: tensors[n] for n in tensors if places[n] == file}) for file in set(places.values())}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    hub.repos["o/m"] = files | {"model-fp32.safetensors": 100 * GB}
    assert resolve(TargetSettings(path="o/m"), DrafterSettings("mtp")).checkpoint.keys() == tensors.keys()
    assert fetched(hub) == set(files)
    hub.asked.clear()
    assert locate("o/m", "target.path").is_dir() and not hub.asked
    hub.repos["o/torn"] = {name: data for name, data in files.items() if not name.startswith(names[1])}
    with pytest.raises(UserError, match=f"names {names[1]}.safetensors, which the repository lacks"):
        locate("o/torn", "target.path")


@pytest.mark.parametrize("earlier", [[], ["config.json", "tokenizer*", "*.safetensors"]])
def test_all_that_the_tokenizer_reads_is_fetched(hub, llama, earlier):
    hub.repos["o/m"] = files_of(llama) | {
        "special_tokens_map.json": b'{"bos_token": "<|bot|>"}',
        "chat_template.jinja": b"plain",
        "additional_chat_templates/tool_use.jinja": b"with tools",
    }
    huggingface_hub.snapshot_download("o/m", allow_patterns=earlier)
    tokenizer = resolve(TargetSettings(path="o/m")).tokenizer
    assert (tokenizer.special["bos_token"], tokenizer.source_for([{}])) == ("<|bot|>", "with tools")


def test_every_model_of_a_preset_is_pinned():
    for preset in presets().values():
        for name, commit in ((preset.source, preset.revision), (preset.drafter, preset.drafter_revision)):
            assert "/" not in (name or "") or re.fullmatch("[0-9a-f]{40}", commit)
        assert preset.small_model in (None, presets()["smollm2"].source)
    assert presets()["smollm2"].revision == REVISION


@pytest.mark.parametrize("name, pins", [("glm_5_2", (PINS[3], GLM_DRAFTER_PIN)), ("smollm2_1_7b", (PINS[2], SMOL_PIN))])
def test_a_preset_fetches_its_commits_and_a_run_records_them(hub, cli, name, pins):
    preset, line = presets()[name], ("prompt_ids=[1,2]", "max_new_tokens=2", "download=true", "target.quant=none")
    hub.repos[preset.source] = files_of(PAIR / "target")
    hub.repos[preset.drafter or preset.small_model] = files_of(PAIR if preset.drafter else PAIR / "target")
    assert cli(f"target={name}", *line, "overcommit=true", "out=pinned") is None
    assert Run("pinned").summary["commits"] == dict(zip(("target", "drafter"), pins, strict=True))
    assert not [path for path in hub.asked if "/main" in path]
    assert cli(f"target.path={preset.source}", "drafter=ngram", *line, "out=main") is None
    assert Run("main").summary["commits"] == {"target": COMMIT, "drafter": None}


@pytest.mark.parametrize(
    "path, message",
    [
        ("o/gated", r"gated\. Accept its licence \(own-1\) at http.*/o/gated, and set HF_TOKEN"),
        ("o/absent", "Check the name"),
        ("o/gguf@old", "no revision 'old'"),
        ("o/pickled", "only in a pickle"),
        ("folder/model.gguf", "does not exist"),
    ],
)
def test_what_cannot_be_fetched_is_named(hub, llama, path, message):
    hub.repos |= {"o/gated": files_of(llama), "o/pickled": {"config.json": b"{}", "pytorch_model.bin": 1}}
    with pytest.raises(UserError, match=message):
        Engine.load(path, None)


def test_a_plan_needs_only_the_config(hub, cli, glm):
    hub.repos["o/m"], plan = files_of(glm) | {"model.safetensors": 1500 * GB}, ("task=plan", "drafter=ngram")
    assert cli(*plan, "target.path=o/m", "out=remote") is None and fetched(hub) == {"config.json"}
    assert cli(*plan, f"target.path={glm}", "out=local") is None
    assert Run("remote").summary["devices"] == Run("local").summary["devices"]


@pytest.mark.slow
def test_a_plan_and_a_forecast_need_only_a_ggufs_header(hub, cli, monkeypatch, tmp_path):
    monkeypatch.setattr("target.checkpoint.remote.FIRST_BYTES", 100)
    hub.repos["o/m"] = {"M-Q2_K.gguf": (data := (file := tiny("glm-tiny-q2k.gguf")).read_bytes())}
    for task, key in (("plan", "devices"), ("predict", "step_bytes")):
        for path, out in (("o/m:Q2_K", f"{task}-remote"), (file, f"{task}-local")):
            assert cli(f"task={task}", "drafter=mtp", "hardware=h200", f"target.path={path}", f"out={out}") is None
        assert Run(f"{task}-remote").summary[key] == Run(f"{task}-local").summary[key]
    assert 0 < hub.sent < len(data) / 2 and not list((tmp_path / "cache").rglob("*.gguf"))


@pytest.mark.parametrize("name", ["glm_5_2", "qwen3_8b", "granite_moe", "smollm2_1_7b"])
def test_a_preset_is_planned_with_no_weights(hub, cli, name):
    assert (
        cli("task=plan", f"target={name}", "target.quant=none", "hardware=b200", "hardware.count=16", "out=o") is None
    )
    planned = sum(device["bytes"]["target weights"] for device in Run("o").summary["devices"])
    assert planned == pytest.approx(presets()[name].gigabytes * GB, rel=0.07) and not hub.asked


def test_a_template_comes_without_its_weights(hub, llama):
    hub.repos["o/large"] = files_of(llama) | {"model.safetensors": 16 * GB, "chat_template.jinja": b"theirs"}
    assert resolve(TargetSettings(path=str(llama), template="o/large")).tokenizer.source == "theirs"
    assert fetched(hub) == {"tokenizer_config.json", "chat_template.jinja"}


def test_download_reaches_a_template_in_a_gguf_file(hub, llama, monkeypatch):
    monkeypatch.setattr("target.checkpoint.hub.FREE_BYTES", 1)
    target = TargetSettings(path=str(llama), template="o/gguf:F16")
    with pytest.raises(UserError, match="download=true"):
        resolve(target)
    with pytest.raises(UserError, match="not a GGUF file"):  # so it was fetched
        resolve(target, download=True)


@pytest.mark.parametrize(
    "config, drafter, options, message",
    [
        ({}, {}, {}, "No drafter is known"),
        ({}, {"name": "mtp"}, {}, "needs a target with an MTP layer"),
        ({}, {"name": "model"}, {}, "needs drafter.path"),
        ({}, {"path": "/absent"}, {}, "does not exist"),
        ({}, {"path": str(PAIR)}, {}, "trained for another target"),
        ({"hidden_act": "gelu"}, {"name": "none"}, {}, "'gelu', which is not supported"),
        ({"dflash_config": {}}, {"name": "none"}, {}, "a drafter, not a target"),
        ({"model_type": "mistral"}, {}, {}, "No drafter is known"),
        ({"model_type": "mistral"}, {"name": "none"}, {"planned": True}, "cannot be planned"),
        ({"model_type": "mistral"}, {"name": "none"}, {"cache": "f16"}, "Drop cache.dtype"),
        ({"model_type": "unheard_of"}, {"name": "none"}, {}, "knows the 'model_type' 'unheard_of'"),
        ({"quantization_config": {"quant_method": "unheard_of"}}, {"name": "none"}, {}, "'quant_method' is 'unheard"),
    ],
)
def test_the_config_is_checked_before_the_weights_are_fetched(hub, llama, config, drafter, options, message):
    hub.repos["o/m"] = files_of(llama, **config)
    with pytest.raises(UserError, match=message):
        resolve(TargetSettings(path="o/m"), DrafterSettings(**drafter), download=True, **options)
    assert fetched(hub) == {"config.json"}


@pytest.mark.slow
def test_glm_5_is_asked_for_its_drafter(hub):
    config = json.loads(shared("golden/glm-5.2/config.json").read_text())
    for name, context in (("o/older", 202752), ("o/same", 1 << 20)):
        changed = json.dumps(config | {"max_position_embeddings": context}).encode()
        hub.repos[name] = {"config.json": changed, "model.safetensors": 1500 * GB}
    with pytest.raises(UserError, match=r"(?s)GLM-5.2's shape, but .*202752.*drafter.path=RedHatAI.*drafter=mtp"):
        fixed_engine("o/older", "dspark")
    for asked in (["o/same", "dspark"], ["o/older"]):  # the second would use its MTP layer
        with pytest.raises(UserError, match="Add download=true"):
            fixed_engine(*asked)


def test_a_type_that_needs_transformers_says_so_first(hub, llama, monkeypatch):
    hub.repos["o/m"] = files_of(llama, model_type="mistral")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"spec\[adapter\]"):
        Engine.load("o/m", None)
    assert fetched(hub) == {"config.json"}
