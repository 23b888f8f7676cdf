"""`python -m tests.speed`, on a tiny model. No test asserts a real speed."""

import json
import subprocess
import sys

import pytest

from spec import Engine
from tests.experiments.test_peer import write_speller
from tests.speed.limits import Limits
from tests.speed.rows import Figure, Row, estimate, markdown
from tests.support import PAIR, ROOT, llama_cpp_prefix

CASES = "(decode|long) q4|decode q8|speculation small|start help"


@pytest.mark.slow
def test_the_table_runs_resumes_and_loses_only_what_fails(cli, tmp_path):
    write_speller(cli, tmp_path)
    models = [f"--model={key}={tmp_path / 'm.gguf'}" for key in ("q4", "small", "small-file")]
    line = [sys.executable, "-m", "tests.speed", tmp_path / "out", f"--models={tmp_path}", *models, "--threads=1"]
    line += [f"--build={llama_cpp_prefix()}", "--size=0.05", "--turns=0.1"]

    def run(*more):
        result = subprocess.run([*line, *more], capture_output=True, text=True, cwd=ROOT)
        return result, json.loads((tmp_path / "out" / "table.json").read_text())["rows"]

    result, rows = run(f"--only={CASES}")
    (failed,), timed = [row for row in rows if not row["ours"]], [row for row in rows if row["ours"]]
    assert result.returncode == 1 and failed["feature"] == "decode q8" and "--make makes it" in failed["note"]
    assert result.stdout.strip() == (tmp_path / "out" / "table.md").read_text().strip()
    assert len(timed) == 11 and {row["interface"] for row in timed} == {"Python", "Command line", "Server"}
    for row in timed:
        ours, theirs = row["ours"]["value"], row["peer_value"]
        assert row["ratio"]["value"] == pytest.approx(theirs / ours if row["unit"] == "s" else ours / theirs)
    assert run("--only=decode q4")[1] == timed


def test_a_limit_is_the_slower_of_reading_and_multiplying():
    """The target has only matrices and norms, and its embedding is not multiplied."""
    target = Engine.load(PAIR / "target", None).target
    limits, weights = Limits(target), target.checkpoint.weights
    matrices = sum(w.shape[0] * w.shape[1] for name, w in weights.items() if ".layers." in name and len(w.shape) == 2)
    assert limits.row == matrices
    limits.probes = [(limits.bytes, 10 * (limits.row + limits.head))]  # a pass takes 1 s to read, and a row 0.1 s
    (reading, memory), (multiplying, cores) = limits.share([(1, 4, 4, 2)]), limits.share([(1, 30, 30, 4)])
    assert (reading.value, multiplying.value) == pytest.approx((0.5, 0.75)) and "GB/s" in memory and "adds" in cores


def test_the_worst_gaps_are_marked_and_an_interval_needs_five_samples():
    assert estimate([(10, 1), (30, 1)]) == (20, None, None)
    assert (found := estimate([(9, 1), (10, 1), (11, 1), (10, 1), (10, 1)])).low < found.value == 10 < found.high
    ratios = {"fast": 2.0, "slow": 0.5, "cold": 0.1}
    rows = [
        Row(
            name,
            "Python",
            "4 tokens",
            Figure(8),
            peer_value=8 / ratio,
            ratio=Figure(ratio),
            starts_python=name == "cold",
        )
        for name, ratio in ratios.items()
    ]
    text = markdown([*rows, Row("alone", "Server", "4 tokens", Figure(8))], "a CPU")
    assert "0.50x, behind |" in text and "0.10x, behind with Python's start |" in text and "| no peer |" in text
    assert "1. slow (Python, 4 tokens): 0.50x\n2. fast (Python, 4 tokens): 2.00x\n" in text and "3." not in text
