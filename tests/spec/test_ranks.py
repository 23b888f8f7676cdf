"""Real processes on loopback, started as torchrun starts them but not watched over, so that each must end by itself."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

from spec import Run
from target.checkpoint.narrow import narrow
from target.checkpoint.synthetic import random_weight
from tests.deepseek import copy_of, golden
from tests.files import tiny
from tests.support import GRANITE, PAIR, ROOT, altered, command, save_model, slow

TRAINING = "task=train", "train.conversations=70", "train.answer_tokens=6", "train.draft_vocab=64", "train.batch=5"


def start(ranks, *arguments, cwd, own=(), program=("-m", "spec.run")):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    shared |= {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return [
        subprocess.Popen(
            [sys.executable, *program, *map(str, arguments), *own[rank : rank + 1]],
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            **dict(cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True),
        )
        for rank in range(ranks)
    ]


def finish(processes, seconds=200):
    try:
        return [(process.communicate(timeout=seconds)[1], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def succeed(processes):
    outcomes = finish(processes)
    assert not any(code for _, code in outcomes), outcomes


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
    result = command(*TRAINING, f"target.path={target}", "prompt_ids=[1,2]", "train.steps=1", "out=o", cwd=folder)
    assert result.returncode == 0, result.stderr
    return target, folder / "o" / "drafter"


def rounds(folder):
    runs = [Run(job).generations.iloc[0] for job in sorted(folder.glob("[0-9]*"))]
    return [(run["token_ids"], [(round["draft"], round["accepted"]) for round in run["rounds"]]) for run in runs]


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


def test_ranks_move_a_trees_kept_rows(cli, pair, tmp_path):
    common = "--multirun", f"target.path={pair[0]}", f"drafter.path={pair[1]}", "policy=tree"
    common += "target.dtype=float32", "prompt_ids=[5,6,7,8,9]", "max_new_tokens=30", "ignore_eos=true", "temperature=1"
    common += "policy.nodes=30", "seed=1", "hydra.sweep.dir=hydra"
    assert cli(*common, "out=one") is None
    succeed(start(2, *common, "split=layers,heads", "out=many", cwd=tmp_path))
    assert rounds(tmp_path / "many") == 2 * rounds(tmp_path / "one") and Run("one/0").rounds["accepted"].sum() > 3


def test_torchrun_benchmarks_a_dense_target_by_heads(tmp_path):
    line = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    options = (
        "task=bench",
        "policy=fixed",
        "split=heads",
        f"target.path={PAIR / 'target'}",
        f"drafter.path={PAIR}",
        "prompt_ids=[1,2]",
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(
        [*line, "-m", "spec.run", *options, "repeats=1", "max_new_tokens=30", "out=o"],
        cwd=tmp_path,
        env=environment,
        check=True,
        timeout=200,
    )
    summary = Run(tmp_path / "o").summary
    assert summary["identical"] and summary["accepted_length"] > 2 and summary["target"]["ranks"] == 2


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
    part, hollow = (narrow(whole, axis, range(*kept), hollow) for hollow in (False, True))
    assert torch.equal(part.read(), whole.read().narrow(axis, kept[0], kept[1] - kept[0]))
    assert (hollow.kind, hollow.shape) == (part.kind, part.shape) and (part.kind == kind) == (kept[0] not in (100, 5))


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


@pytest.mark.parametrize("victim, how", [(1, signal.SIGKILL), (0, signal.SIGKILL), (2, signal.SIGSTOP)])
def test_a_lost_rank_ends_the_run_and_results_stay(pair, tmp_path, victim, how):
    (tmp_path / "prompts.jsonl").write_text('{"prompt_ids": [1, 2]}\n' * 5000)
    options = f"target.path={pair[0]}", "drafter=mtp", "prompts=prompts.jsonl", "max_new_tokens=8", "out=o"
    processes, file = start(3, *options, cwd=tmp_path), tmp_path / "o" / "generations.jsonl"
    try:
        while not (file.exists() and file.stat().st_size) and processes[0].poll() is None:
            time.sleep(0.1)
        processes[victim].send_signal(how)
        for errors, code in finish(processes[:victim] + processes[victim + 1 :], seconds=30):
            assert code == 1 and "A rank has died" in errors and "Traceback" not in errors, errors
    finally:
        processes[victim].kill()
    assert {len(json.loads(line)["prompt_ids"]) for line in file.read_text().splitlines()} == {2}


def test_ddp_has_one_processs_gradients(cli, pair, tmp_path):
    """After one step, each optimizer's first moment is the gradient times a constant."""
    (tmp_path / "prompts.jsonl").write_text("".join(f'{{"prompt_ids": [{n}, 2]}}\n' for n in range(70)))
    options = *TRAINING, f"target.path={pair[0]}", "prompts=prompts.jsonl", "train.steps=1", "train.optimizer=adamw"
    assert cli(*options, "out=one") is None
    succeed(start(2, *options, "out=two", cwd=tmp_path))
    one, two = (load_file(tmp_path / name / "state.safetensors") for name in ("one", "two"))
    gradients = [name for name in one if name.endswith("/exp_avg")]
    assert sum(bool(one[name].any()) for name in gradients) > 10
    for name in gradients:
        torch.testing.assert_close(two[name], one[name], atol=1e-5 * float(one[name].abs().max()) + 1e-12, rtol=1e-4)
    assert (tmp_path / "two" / "drafter" / "model.safetensors").exists()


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
