import json
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from spec import Engine, UserError
from target.checkpoint import hub
from target.files import atomic
from tests.support import TUNED, altered, command, forward, open_target

NORM = "model.layers.1.input_layernorm.weight"


@pytest.mark.parametrize(
    "config, tensors, message",
    [
        ({}, {NORM: None}, f"missing: {NORM}"),
        ({}, {"model.layers.0.mlp.up_proj.bias": torch.ones(96)}, "unused: model.layers.0.mlp.up_proj.bias"),
        ({}, {NORM: torch.ones(63)}, rf"misshapen: {NORM} is \[63\], not \[64\]"),
        ({}, {NORM: torch.ones(64).to(torch.float8_e4m3fn)}, "type F8_E4M3"),
        ({}, {NORM: torch.ones(64).long()}, f"not floats: {NORM}"),
        ({"num_hidden_layers": 2}, {}, "unused: model.layers.2"),
        ({"hidden_size": None}, {}, "'hidden_size' is missing"),
        ({"vocab_size": "big"}, {}, "'vocab_size' should be of type int"),
        ({"model_type": "gpt2"}, {}, "'gpt2', which is not supported"),
        ({"rope_parameters": {"rope_type": "yarn"}}, {}, "'yarn', which is not supported"),
    ],
)
def test_a_wrong_checkpoint_is_named(llama, tmp_path, config, tensors, message):
    with pytest.raises(UserError, match=message):
        open_target(altered(llama, tmp_path / "model", config, tensors))


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_named(llama, tmp_path, kept):
    file = altered(llama, tmp_path / "model") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"model\.safetensors is truncated"):
        open_target(file.parent)


def test_damaged_headers_load_or_fail_clearly(glm, tmp_path):
    rng, folder, refused = random.Random(0), altered(glm, tmp_path / "model"), 0
    for trial in range(120):
        name = ("config.json", "model.safetensors")[trial % 2]
        data = bytearray((glm / name).read_bytes())
        data[rng.randrange(min(len(data), 4000))] = rng.choice(b'0123456789-.,"x[')
        (folder / name).write_bytes(data)
        try:
            forward(open_target(folder, TUNED[0]), [1, 2, 3])
        except UserError:
            refused += 1
        shutil.copy(glm / name, folder / name)
    assert refused > 60


def test_shards(llama, tmp_path):
    folder = altered(llama, tmp_path / "model")
    tensors = load_file(llama / "model.safetensors")
    files = {name: f"part-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert torch.equal(forward(open_target(folder), [1, 2])[0], forward(open_target(llama), [1, 2])[0])
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(UserError, match=r"part-1\.safetensors is missing"):
        open_target(folder)


def test_large_downloads_must_be_asked_for(monkeypatch, tmp_path):
    fetched = []
    client = SimpleNamespace(
        try_to_load_from_cache=lambda *_: None,
        list_repo_files=lambda _: [
            "config.json",
            "model-1.safetensors",
            "model-2.safetensors",
            "pytorch_model.bin",
            "a.py",
        ],
        hf_hub_url=lambda _, name: name,
        get_hf_file_metadata=lambda _: SimpleNamespace(size=1_100_000_000),
        snapshot_download=lambda _, allow_patterns: fetched.extend(allow_patterns) or tmp_path,
    )
    monkeypatch.setattr(hub, "hub", client)
    for target in ("owner/large", "glm_5_2"):
        with pytest.raises(UserError, match="download=true"):
            Engine.load(target)
    assert not fetched
    assert hub.locate("owner/large", "target.path", download=True) == tmp_path
    assert set(fetched) == {"config.json", "model-1.safetensors", "model-2.safetensors"}


def test_a_gguf_on_the_hub_comes_with_its_shards_if_there_is_room(monkeypatch, tmp_path):
    shards, asked = [f"Q2/model-0000{n}-of-00002.gguf" for n in (1, 2)], []
    client = SimpleNamespace(
        try_to_load_from_cache=lambda *_, **__: None,
        list_repo_files=lambda _: ["README.md", *shards],
        hf_hub_url=lambda _, name, revision: name,
        get_hf_file_metadata=lambda _: SimpleNamespace(size=100),
        snapshot_download=lambda repo, **options: asked.append((repo, options)) or tmp_path,
    )
    monkeypatch.setattr(hub, "hub", client)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", tmp_path)
    assert hub.locate(f"owner/name@8bc9ac46/{shards[1]}", "target.path") == tmp_path / shards[0]
    with pytest.raises(UserError, match=f"Name one, as in target.path=owner/name/{shards[0]}"):
        hub.locate("owner/name", "target.path")
    with pytest.raises(UserError, match="does not exist"):
        hub.locate("folder/model.gguf", "target.path")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=150))
    with pytest.raises(UserError, match="Free some space"):
        hub.locate(f"owner/name@main/{shards[0]}", "target.path")
    assert asked == [("owner/name", {"allow_patterns": shards, "revision": "8bc9ac46"})]


def test_a_first_run_with_no_network(tmp_path):
    empty = {"HF_HUB_CACHE": str(tmp_path / "hub"), "SPEC_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    result = command("+experiment=glm_dspark", cwd=tmp_path, env=empty)
    assert result.returncode == 1 and "needs the network" in result.stderr and len(result.stderr.splitlines()) <= 3
    assert not (tmp_path / "runs").exists()


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(path) as partial:
        partial.write_text("new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
