"""Drives a build of llama.cpp: its library for plain passes, and its example program for speculation."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from target.errors import UserError

WORKER = Path(__file__).with_name("llama_worker.py")
LIBRARIES, SPECULATOR = ("libllama.so", "libllama.dylib"), "llama-speculative-simple"

Pass = tuple[Sequence[int], bool]  # tokens, and whether every row needs logits


class Speculated(NamedTuple):
    """The totals that llama.cpp's speculative example prints for one prompt."""

    tokens: int
    seconds: float
    accepted: int


def find(build: Path, *names: str) -> Path | None:
    places = (build / folder / name for folder in (".", "bin", "lib", "build/bin") for name in names)
    return next((place for place in places if place.exists()), None)


def library_in(build: Path) -> Path:
    if not (library := find(build, *LIBRARIES)):
        raise UserError(f"peer.build={build} holds no {LIBRARIES[0]}. Name the folder of a shared llama.cpp build.")
    return library


def on_lost(output: str) -> str:
    lines = output.strip().splitlines() or ["no message"]
    return next((line for line in lines if re.search("error|assert", line, re.IGNORECASE)), lines[-1]).strip()


class LlamaCpp:
    """A model loaded in llama.cpp, in a worker process that times its passes."""

    def __init__(self, build: Path, model: Path, context: int, threads: int) -> None:
        self.build, self.model, self.context, self.threads = build, model, context, threads
        line = [
            sys.executable,
            "-I",
            str(WORKER),
            str(library_in(build).absolute()),
            *map(str, (model, context, threads)),
        ]
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        pipe = subprocess.PIPE
        self.worker = subprocess.Popen(line, stdin=pipe, stdout=pipe, stderr=self.log, text=True)

    def close(self) -> None:
        self.worker.kill()
        self.worker.communicate()
        self.log.close()

    def run(self, position: int, passes: Sequence[Pass]) -> list[float]:
        """Rewinds to the position, and returns the seconds of each pass."""
        assert self.worker.stdin and self.worker.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([position, passes]), file=self.worker.stdin, flush=True)
        if not (answer := self.worker.stdout.readline()):
            self.log.seek(0)
            raise UserError(f"llama.cpp cannot run {self.model}: {on_lost(self.log.read())}\nTry another peer.build.")
        return list(json.loads(answer))

    def speculate(self, drafter: Path, prompt: str, tokens: int, k: int) -> Speculated:
        """Runs llama.cpp's greedy DSpark speculation, whose program takes one prompt, as text."""
        if not (program := find(self.build, SPECULATOR)):
            raise UserError(f"peer.build={self.build} holds no {SPECULATOR}. Build that target, or drop peer.drafter.")
        options = {"--model": self.model, "--spec-draft-model": drafter, "--spec-type": "draft-dspark"}
        options |= {"--spec-draft-n-max": k, "--spec-draft-p-min": 0, "--temp": 0, "--predict": tokens}
        options |= {"--threads": self.threads, "--ctx-size": self.context, "--prompt": prompt}
        line = [str(program), "--no-escape", *(str(word) for pair in options.items() for word in pair)]
        result = subprocess.run(line, capture_output=True, text=True, errors="replace")
        found = re.search(r"decoded +(\d+) tokens in +([\d.]+) seconds.*n_accept += (\d+)", result.stderr, re.DOTALL)
        if result.returncode or not found:
            raise UserError(f"llama.cpp cannot speculate with peer.drafter={drafter}: {on_lost(result.stderr)}")
        return Speculated(int(found[1]), float(found[2]), int(found[3]))
