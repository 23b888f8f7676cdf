"""Real processes on loopback, started as torchrun starts them but not watched over, so that each must end by itself."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from spec import Run, UserError
from target.checkpoint.narrow import narrow
from target.checkpoint.synthetic import random_weight
from target.machine.limits import text_of
from target.parallel.network import PRIVATE_TORCHRUN, choose_interface
from tests.deepseek import copy_of, golden
from tests.files import tiny
from tests.ranks import finish, start, succeed
from tests.support import GRANITE, PAIR, ROOT, altered, save_model, slow

TRAINING = "task=train", "train.conversations=70", "train.answer_tokens=6", "train.draft_vocab=64", "train.batch=5"
LOOPBACK = "0100007F"  # as /proc writes 127.0.0.1


def listening(pids):
    """The addresses on which these processes, their threads' children included, accept connections."""
    found = set()
    for pid in pids:
        process = Path(f"/proc/{pid}")
        own = {os.path.realpath(link).rpartition("/")[2] for link in (process / "fd").iterdir()}
        for table in ("tcp", "tcp6"):
            rows = [line.split() for line in text_of(process / "net" / table).splitlines()[1:]]
            found |= {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}
        found |= listening(child for file in process.glob("task/*/children") for child in text_of(file).split())
    return found


def await_output(file, process):
    while not (file.exists() and file.stat().st_size) and process.poll() is None:
        time.sleep(0.05)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A GLM with six heads and an MTP layer, and a DSpark drafter for it. Its last two layers share an indexer."""
    folder = tmp_path_factory.mktemp("ranks")
    sizes = dict(num_attention_heads=6, num_key_value_heads=6, num_hidden_layers=4)
    save_model(folder / "trunk", "GlmMoeDsa", **sizes, indexer_types=["full", "full", "shared", "shared"])
    trunk = load_file(folder / "trunk" / "model.safetensors")
    mtp = {name.replace(".1.", ".4.", 1): t.clone() for name, t in trunk.items() if name.startswith("model.layers.1.")}
    mtp |= {f"model.layers.4.{name}.weight": torch.ones(64) for name in ("enorm", "hnorm", "shared_head.norm")}
    mtp["model.layers.4.eh_proj.weight"] = torch.randn(64, 128) / 10
    target = altered(folder / "trunk", folder / "target", {"num_nextn_predict_layers": 1}, mtp)
    succeed(start(1, *TRAINING, f"target.path={target}", "prompt_ids=[1,2]", "train.steps=1", "out=o", cwd=folder))
    return target, folder / "o" / "drafter"


def rounds(folder):
    runs = [Run(job).generations.iloc[0] for job in sorted(folder.glob("[0-9]*"))]
    return [(run["token_ids"], [(round["draft"], round["accepted"]) for round in run["rounds"]]) for run in runs]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [slow(2), 3])
def test_both_splits_give_one_processs_rounds(cli, pair, tmp_path, ranks):
    (tmp_path / "conf" / "drafter").mkdir(parents=True)
    (tmp_path / "conf" / "drafter" / "trained.yaml").write_text(f"name: dspark\npath: {pair[1]}")
    jobs = "--multirun", "--config-dir", "conf", "split=layers,heads", "drafter=mtp,trained", "temperature=0,4"
    common = *jobs, f"target.path={pair[0]}", "target.dtype=float32", "prompt_ids=[5,6,7,8,9]", "prefill_chunk=3"
    common += "policy=fixed", "max_new_tokens=20", "ignore_eos=true", "seed=1", "hydra.sweep.dir=hydra"
    assert cli(*common, "out=one") is None
    succeed(start(ranks, *common, "out=many", cwd=tmp_path))
    expected = rounds(tmp_path / "one")
    assert len(expected) == 8 and rounds(tmp_path / "many") == expected
    assert any(accepted for _, found in expected for _, accepted in found)


@pytest.mark.slow
def test_ranks_move_a_trees_kept_rows(cli, pair, tmp_path):
    common = "--multirun", f"target.path={pair[0]}", f"drafter.path={pair[1]}", "policy=tree"
    common += "target.dtype=float32", "prompt_ids=[5,6,7,8,9]", "max_new_tokens=30", "ignore_eos=true", "temperature=1"
    common += "policy.nodes=30", "seed=1", "hydra.sweep.dir=hydra"
    assert cli(*common, "out=one") is None
    succeed(start(2, *common, "split=layers,heads", "out=many", cwd=tmp_path))
    assert rounds(tmp_path / "many") == 2 * rounds(tmp_path / "one") and Run("one/0").rounds["accepted"].sum() > 3


@pytest.mark.slow
def test_the_manuals_torchrun_command_benchmarks_by_heads_and_listens_only_on_loopback(tmp_path):
    manual = (ROOT / "docs" / "devices.md").read_text().replace("\\\n", "")
    assert f"{PRIVATE_TORCHRUN} --nproc-per-node 2 -m spec.run" in " ".join(manual.split())
    variable, _, *flags = PRIVATE_TORCHRUN.split()
    line = sys.executable, "-m", "torch.distributed.run", *flags, "--nproc-per-node", "2", "-m", "spec.run"
    line += "task=bench", "policy=fixed", "split=heads", f"target.path={PAIR / 'target'}", f"drafter.path={PAIR}"
    line += "prompt_ids=[1,2]", "repeats=1", "max_new_tokens=30", "out=o"
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | dict([variable.split("=")])
    with subprocess.Popen(line, cwd=tmp_path, env=environment) as torchrun:
        await_output(tmp_path / "o" / "settings.json", torchrun)
        addresses = listening([torchrun.pid]) if sys.platform == "linux" else {LOOPBACK}
        assert torchrun.wait(200) == 0 and addresses == {LOOPBACK}
    summary = Run(tmp_path / "o").summary
    assert summary["identical"] and summary["accepted_length"] > 2 and summary["target"]["ranks"] == 2


def test_which_interface_ranks_use(monkeypatch):
    def chosen(**variables):
        monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "2", "MASTER_ADDR": "node0"} | variables)
        choose_interface()
        return os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]

    monkeypatch.setattr("socket.if_nameindex", lambda: [(1, "lo"), (2, "eth0"), (3, "ib0")])
    assert {*chosen(LOCAL_WORLD_SIZE="2"), *chosen(MASTER_ADDR="localhost")} in ({"lo"}, {"lo0"})
    assert chosen(GLOO_SOCKET_IFNAME="eth0") == ("eth0", "eth0")
    assert chosen(GLOO_SOCKET_IFNAME="eth0", NCCL_SOCKET_IFNAME="ib0") == ("eth0", "ib0")
    with pytest.raises(UserError, match=r"several machines.*GLOO_SOCKET_IFNAME=.*has lo, eth0, ib0"):
        chosen(LOCAL_WORLD_SIZE="1")
    with pytest.raises(UserError, match="names eth1"):
        chosen(GLOO_SOCKET_IFNAME="eth1")


@pytest.mark.slow
def test_a_mixture_with_grouped_attention_splits_by_heads(cli, tmp_path):
    save_model(tmp_path / "model", "GraniteMoe", **GRANITE)
    line = "target.path=model", "drafter=ngram", "target.dtype=float32", "prompt_ids=[5,6,7,5,6]", "temperature=2"
    line += "max_new_tokens=20", "ignore_eos=true", "seed=1"
    succeed(start(2, *line, "split=heads", "out=two", cwd=tmp_path))
    assert cli(*line, "out=one") is None
    assert Run("two").generations["token_ids"][0] == Run("one").generations["token_ids"][0]


@pytest.mark.parametrize(
    "kind, axis, kept",
    [
        ("q4_k", 1, (256, 512)),
        ("q4_k", 1, (100, 300)),
        ("q8_0", 0, (7, 99)),
        ("fp8", 0, (128, 200)),
        ("fp8", 1, (256, 512)),
        ("fp8", 0, (5, 200)),
    ],
)
def test_a_slice_has_the_wholes_values(kind, axis, kept):
    whole = random_weight(kind, (200, 512))
    part, header_only = (narrow(whole, axis, range(*kept), header_only) for header_only in (False, True))
    assert torch.equal(part.read(), whole.read().narrow(axis, kept[0], kept[1] - kept[0]))
    assert (header_only.kind, header_only.shape) == (part.kind, part.shape) and (part.kind == kind) == (
        kept[0] not in (100, 5)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "ranks, own, message",
    [
        (3, ["split=heads"] * 3, "3 ranks do not divide 4 attention heads. Use 2 or 4 processes"),
        (2, ["top_k=1", "top_k=2"], "Ranks 0 and 1 disagree on `top_k`"),
        (2, ["target.path=q2k.gguf", "target.path=bf16.gguf"], "disagree on the model"),
        (2, ["device=cpu", "device=cuda:7"], "On rank 1: device=cuda:7"),
    ],
)
def test_a_mistake_is_named_on_every_rank(tmp_path, ranks, own, message):
    for name in ("q2k", "bf16"):
        (tmp_path / f"{name}.gguf").symlink_to(tiny(f"glm-tiny-{name}.gguf"))
    for errors, code in finish(start(ranks, "drafter=none", "target.path=q2k.gguf", cwd=tmp_path, own=own)):
        assert code == 1 and message in errors and "Traceback" not in errors and "holds" not in errors, errors
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("victim, how", [(1, signal.SIGKILL), (0, signal.SIGKILL), (2, signal.SIGSTOP)])
def test_a_lost_rank_ends_the_run_and_results_stay(pair, tmp_path, victim, how):
    (tmp_path / "prompts.jsonl").write_text('{"prompt_ids": [1, 2]}\n' * 5000)
    options = f"target.path={pair[0]}", "drafter=mtp", "prompts=prompts.jsonl", "max_new_tokens=8", "out=o"
    processes, file = start(3, *options, cwd=tmp_path, lost_seconds=6), tmp_path / "o" / "generations.jsonl"
    try:
        await_output(file, processes[0])
        assert sys.platform != "linux" or listening(process.pid for process in processes) == {LOOPBACK}
        processes[victim].send_signal(how)
        for errors, code in finish(processes[:victim] + processes[victim + 1 :], seconds=30):
            assert code == 1 and "A rank has died" in errors and "Traceback" not in errors, errors
    finally:
        for process in processes:
            process.kill()
    assert {len(json.loads(line)["prompt_ids"]) for line in file.read_text().splitlines()} == {2}


@pytest.mark.parametrize("split, drafter", [slow("heads", "dspark"), slow("layers", "mtp")])
def test_deepseek_v4(tmp_path, split, drafter):
    (cases, _), folder = golden(), copy_of(tmp_path / "m", *["mtp"] * (drafter == "mtp"))
    line = f"target.path={folder}", f"prompt_ids={cases['prompts']['crossing']['ids']}", "max_new_tokens=48", "out=o"
    succeed(
        start(
            2, *line, "target.dtype=float32", f"drafter={drafter}", f"split={split}", "prefill_chunk=32", cwd=tmp_path
        )
    )
    assert Run(tmp_path / "o").generations.token_ids[0] == cases["weights"]["hf"]["crossing"]["transformers"]
