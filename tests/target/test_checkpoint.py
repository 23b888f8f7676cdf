import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from spec import UserError
from target.base.files import atomic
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
        ({"rope_parameters": {"rope_type": "dynamic"}}, {}, "'dynamic', which is not supported"),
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


@pytest.mark.slow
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
