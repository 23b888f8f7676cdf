"""A run stopped at any point resumes to the same results, and one whose inputs have changed refuses."""

import errno
import hashlib
import json
import os
import random
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from experiments.training.fit import fit
from spec import Run, UserError
from spec.engine.loop import Loop
from spec.tasks.inputs import code_of, sampling_digest
from target.base.files import check_space, locked
from target.checkpoint import digests
from target.models.load import open_checkpoint
from target.step.sampling import Sampling
from tests.files import tiny
from tests.support import PAIR, llama_cpp_prefix, slow

TARGET = "target.path=pair/target", "prompts=p.jsonl", "threads=1"
COMMON = *TARGET, "drafter.path=pair", "max_new_tokens=8", "temperature=1", "seed=1", "repeats=1", "policy.k=2"
RECIPE = "conversations=6 answer_tokens=6 steps=4 batch=2 layers=1 heads=2 kv_heads=1 head_dim=8 mlp=16 rank=4 block=2"
TRAIN = *TARGET, "task=train", *(f"train.{setting}" for setting in RECIPE.split())
LINES = {
    "generate": COMMON,
    "bench": (*COMMON, "task=bench"),
    "sweep": (*COMMON, "task=sweep", "sweep.speeds=[900]"),
    "replay": (*COMMON, "task=replay"),
    "traffic": (*COMMON, "task=traffic", "traffic.clients=[1]"),
    "doctor": (*COMMON, "task=doctor", "max_new_tokens=26", "temperature=0"),
    "train": TRAIN,
    "ablate": (*TRAIN, "task=ablate", "target.path=llama", "train.steps=1", "ablate.blocks=[]", "max_new_tokens=8"),
    "convert": ("task=convert", "target.path=llama", "drafter.path=trained/drafter", "convert.drafter=q8_0"),
    "peer": ("task=peer", "target.path=m.gguf", "drafter=mtp", "prompts=p.jsonl", "max_new_tokens=4", "repeats=1"),
}
UNTIMED = "trials accepted_length rounds identical loss training_tokens tried variants calibration".split()


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, llama):
    shutil.copytree(PAIR, tmp_path / "pair")
    shutil.copytree(llama, tmp_path / "llama")
    (tmp_path / "p.jsonl").write_text("".join(json.dumps({"prompt_ids": [1, n]}) + "\n" for n in range(3)))
    monkeypatch.setattr("experiments.trace.LEAST_ROUNDS", 1)
    monkeypatch.setattr("experiments.training.fit.SAVE_SECONDS", -1)
    monkeypatch.setattr("experiments.tasks.train.fit", partial(fit, checks=1))  # so most saves fall between checks
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    monkeypatch.setattr("target.kernels.cpu.ops.PROBE_BYTES", 1 << 20)


def line_of(task, cli):
    if task == "convert":
        assert cli(*TRAIN, "target.path=llama", "out=trained") is None
    if task == "peer":
        assert cli("task=convert", f"target.path={tiny()}", "out=m.gguf") is None
        return *LINES[task], f"peer.build={llama_cpp_prefix()}", "policy.k=1", "seed=1", "threads=1"
    return LINES[task]


def outcome(folder):
    """Everything in a finished folder that does not depend on the clock."""
    found = {}
    for file in (file for file in Path(folder).rglob("*") if file.is_file()):
        name = str(file.relative_to(folder))
        if file.suffix == ".safetensors":
            found[name] = {key: tensor.tolist() for key, tensor in load_file(file).items()}
        elif file.name == "summary.json" and "best_k" not in Run(folder).summary:  # which follows the clock
            found[name] = {key: Run(folder).summary.get(key) for key in UNTIMED}
        elif file.name == "generations.jsonl":
            found[name] = Run(folder).generations.drop(columns="rounds").to_dict("list")
        elif file.name == "trace.json":
            found[name] = json.loads(file.read_text())["texts"]
        else:
            found[name] = file.read_bytes() if file.suffix in (".gguf", ".jsonl") else None
    return found


def before_each_write(monkeypatch, folder, act):
    """Calls `act` before each change to the folder."""

    def watch(owner, name, writes):
        def watched(*arguments, own=getattr(owner, name), **options):  # noqa: B008
            if writes(*arguments, **options):
                act()
            return own(*arguments, **options)

        monkeypatch.setattr(owner, name, watched)

    def inside(path, *_, **__):
        return path.absolute().is_relative_to(folder)

    for name in ("replace", "rename", "touch"):
        watch(Path, name, inside)
    watch(Path, "unlink", lambda path, **_: inside(path) and not path.name.startswith(".partial"))
    watch(Path, "open", lambda path, mode="r", *_, **__: mode[0] in "wa" and inside(path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "task, tries",
    [("generate", 4), ("bench", 3), ("train", 3), ("convert", 2), *(slow(task, 6) for task in LINES)],
)
def test_a_run_killed_at_any_point_resumes_to_the_same_results(cli, monkeypatch, tmp_path, task, tries):
    """A kill leaves the folder as it was before some write, perhaps with half a line. Each such state is copied."""
    line, states, rng = line_of(task, cli), [], random.Random(task)

    def copy():
        states.append(shutil.copytree(tmp_path / "whole", tmp_path / f"killed{len(states)}"))

    with monkeypatch.context() as patch:
        before_each_write(patch, tmp_path / "whole", copy)
        assert cli(*line, "out=whole") is None
    whole = outcome("whole")
    assert len(states) > 5
    for state in rng.sample(states, min(tries, len(states))):
        if (journal := state / "unfinished.jsonl").exists() and rng.random() < 0.5:
            journal.write_bytes(journal.read_bytes() + b'["cut sh')
        assert cli(*line, f"out={state}") is None, state
        assert outcome(state) == whole, state


@pytest.mark.slow
@pytest.mark.parametrize("task", ["generate", slow("train"), slow("plan")])
def test_a_disk_that_is_full_at_the_start(cli, monkeypatch, tmp_path, task):
    line = LINES.get(task, (*COMMON, "task=plan"))
    for room in range(4):
        writes = iter(range(room))

        def write(writes=writes):
            if next(writes, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            before_each_write(patch, tmp_path / str(room), write)
            patch.setattr(Path, "unlink", lambda path, missing_ok=False: path.exists() and os.unlink(path))
            assert "No space left" in cli(*line, f"out={room}")
        assert cli(*line, f"out={room}") is None


def test_a_small_shortfall_has_its_own_unit(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(UserError, match=r"needs 40\.0 kB in .*, which has 0 bytes"):
        check_space(tmp_path, 40_000, "The corpus", "")


def begun(cli, monkeypatch, *line):
    """Leaves the run unfinished in `o`, at its last write."""

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("spec.results.folder.write_summary", stop)
        patch.setattr("target.checkpoint.writer.rename", stop)
        assert cli(*line, "out=o") == 130


def flip(file):
    """Changes one bit at the end of a model's largest tensor, in place, and sets the file's time back."""
    status, at = (file := Path(file)).stat(), 0
    if file.suffix:
        weights = open_checkpoint(file if file.suffix == ".gguf" else file.parent).weights.values()
        largest = max(weights, key=lambda weight: weight.size)
        at = largest.offset + largest.size - 4
    with file.open("r+b") as opened:
        os.pwrite(opened.fileno(), bytes([os.pread(opened.fileno(), 1, at)[0] ^ 1]), at)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def swap(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


WEIGHTS = {"pair/target/model.safetensors": "the target's files", "pair/model.safetensors": "the drafter's files"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "task, changed",
    [
        ("bench", WEIGHTS),
        ("train", {"pair/target/model.safetensors": "the target's files"}),
        ("convert", {"trained/drafter/model.safetensors": "other files"}),
        *(slow(task, WEIGHTS) for task in ("generate", "sweep", "replay", "traffic", "doctor")),
        slow("ablate", {"llama/model.safetensors": "the target's files"}),
        slow("peer", {"m.gguf": "the target's files"}),
    ],
)
def test_one_changed_bit_is_refused_until_it_is_undone(cli, monkeypatch, task, changed):
    begun(cli, monkeypatch, *(line := line_of(task, cli)))
    for file, words in changed.items():
        flip(file)
        assert words in cli(*line, "out=o")
        flip(file)
    assert cli(*line, "out=o") is None


@pytest.mark.slow
def test_a_small_model_a_tokenizer_and_a_template(cli, monkeypatch, llama):
    shutil.copytree(llama, "small")
    Path("t.jinja").write_text("{{ messages[-1].content }}{% if messages[1:] %}A{% endif %}")
    line = "target.path=llama", "drafter=model", "drafter.path=small", "prompt=Hi", "max_new_tokens=4"
    begun(cli, monkeypatch, *(line := (*line, "target.template=t.jinja")))
    flip("small/model.safetensors")
    assert "the drafter's files have changed" in cli(*line, "out=o")
    flip("small/model.safetensors")
    for file, old, new, words in (
        ("t.jinja", "A{", "B{", "the chat template"),
        ("llama/generation_config.json", "257", "99", "the tokenizer"),
        ("llama/tokenizer.json", '"use_regex": true', '"use_regex": false', "the tokenizer"),
        ("small/config.json", "1e-06", "0.001", "the drafter's files"),
    ):
        swap(file, old, new)
        assert words in cli(*line, "out=o")
        swap(file, new, old)
    assert cli(*line, "out=o") is None


@pytest.mark.slow
def test_training_knows_its_prompts_and_its_start_and_takes_a_lock(cli, monkeypatch, tmp_path):
    assert cli(*TRAIN, "out=first") is None
    begun(cli, monkeypatch, *(line := (*TRAIN, "train.start=first/drafter")))
    with locked(tmp_path / "o"):
        assert "in use by a running job" in cli(*line, "out=o")
    assert "`cache.dtype` differs" in cli(*line, "cache.dtype=f32", "out=o")
    swap("p.jsonl", "2]", "7]")
    assert "the prompts have changed" in cli(*line, "out=o")
    swap("p.jsonl", "7]", "2]")
    flip("first/drafter/model.safetensors")
    assert "the drafter's files have changed" in cli(*line, "out=o")
    flip("first/drafter/model.safetensors")
    assert cli(*line, "threads=2", "out=o") is None


PLUGIN = """
import numpy
from spec import Drafter, Proposal

class Own(Drafter):
    block = 1

    def __init__(self, table):
        pass

    def propose(self, texts, k):
        from own_helpers import guess
        return [Proposal([guess.TOKEN]) for _ in texts]
"""


@pytest.mark.slow
def test_a_plug_ins_code_and_files(cli, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("own_helpers").mkdir()
    sources = {"own_drafter.py": PLUGIN, "own_helpers/guess.py": "TOKEN = 1", "table.txt": "1"}
    for name, text in sources.items():
        Path(name).write_text(text)
    line = *TARGET, "drafter._target_=own_drafter.Own", "+drafter.options.table=table.txt", "max_new_tokens=4"
    begun(cli, monkeypatch, *line)
    assert code_of("own_drafter:Own") == {tmp_path / name for name in sources if name.endswith(".py")}
    for name, text in sources.items():
        swap(name, "1", "2")
        assert ("drafter.options names" if name == "table.txt" else "the code of drafter") in cli(*line, "out=o")
        Path(name).write_text(text)
    assert cli(*line, "out=o") is None


def test_any_field_of_the_sampling_counts():
    samplings = [Sampling(seed=1, **more) for more in ({}, {"stop": "a"}, {"stop_ids": [1]}, {"logprobs": 0})]
    assert len({sampling_digest([sampling]) for sampling in samplings}) == len(samplings)
    assert sampling_digest(samplings[:1]) == sampling_digest([Sampling(seed=1, top_k=0)])


@pytest.mark.slow
def test_a_multirun_does_not_take_a_finished_job_of_other_weights(cli, monkeypatch):
    line, add = ("--multirun", *COMMON, "top_k=2,3", "out=o"), Loop.add

    def interrupted(loop, ids, sampling):
        if sampling.top_k == 3:
            raise KeyboardInterrupt
        return add(loop, ids, sampling)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "add", interrupted)
        assert cli(*line) == 130
    flip("pair/model.safetensors")
    assert "a finished job, but the drafter's files have changed" in cli(*line)


def test_a_trace_knows_every_byte_of_its_target(cli):
    assert cli(*LINES["replay"], "out=traced") is None
    flip("pair/target/model.safetensors")
    assert "from another model" in cli(*LINES["replay"], "replay.trace=traced", "out=o")


def test_a_large_file_is_read_once_and_a_huge_one_never(tmp_path, monkeypatch):
    monkeypatch.setenv("SPEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "LEAST_CACHED", 0)
    monkeypatch.setattr(digests, "SETTLED_SECONDS", -1)
    reads, read = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, name: reads.append(file.name) or read(file, name))
    large, huge = tmp_path / "pair" / "model.safetensors", tmp_path / "huge"
    huge.touch()
    os.truncate(huge, 400 << 30)
    first = [digests.files_digest([file]) for file in (large, huge, large, huge)]
    assert first[:2] == first[2:] and reads == [str(large)]
    assert digests.file_digest(large) == hashlib.sha256(large.read_bytes()).hexdigest()
    for file in (large, huge):
        stamp = digests.stamp_of(file)
        flip(file)
        while digests.stamp_of(file) == stamp:  # the file system's clock moves in ticks
            file.chmod(0o644)
        assert digests.files_digest([file]) not in first
