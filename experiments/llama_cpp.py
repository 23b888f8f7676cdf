"""Drives a build of llama.cpp: its library for plain passes, and its example program for speculation."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from target.base.errors import UserError
from target.checkpoint.shards import read_shards

WORKER = Path(__file__).with_name("llama_worker.py")
LIBRARIES, SPECULATOR = ("libllama.so", "libllama.dylib"), "llama-speculative-simple"
TOTALS = re.compile(r"decoded +(\d+) tokens in +([\d.]+) seconds.*n_accept += (\d+)", re.DOTALL)
ATTEMPTS = 5  # the program exits without waiting for its log's thread, so a busy machine can lose the totals
# Which of these is faster depends on the CPU, the model, the context and the rows in a pass.
SETTINGS = {"-fa on": True, "-fa off": False}

Pass = tuple[Sequence[int], bool]  # tokens, and whether every row needs logits


class PeerDrafter(NamedTuple):
    """The drafter file, its `--spec-type` and the K for llama.cpp's own speculation."""

    path: Path
    kind: str
    k: int

    @classmethod
    def read(cls, path: Path, model: Path, k: int) -> "PeerDrafter":
        if not path.is_file() or path.suffix.lower() != ".gguf":
            raise UserError(f"peer.drafter={path} is not a .gguf file. Name one that llama.cpp can draft with.")
        metadata, weights = read_shards(path)
        match metadata.get("general.architecture"):
            case "dflash":
                kind = "dspark" if "markov_w1.weight" in weights else "dflash"
            case "eagle3":
                kind = "eagle3"
            case _:
                # A whole model has its MTP layer after the others, and that layer can draft only for that model.
                first = min((int(found[1]) for name in weights if (found := re.match(r"blk\.(\d+)", name))), default=0)
                only_mtp = any(name.startswith(("nextn.", f"blk.{first}.nextn.")) for name in weights)
                own_mtp = path.resolve() == model.resolve() and any(".nextn." in name for name in weights)
                kind = "mtp" if only_mtp or own_mtp else "simple"
        return cls(path, f"draft-{kind}", k)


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


def on_lost(output: str, status: int) -> str:
    lines = output.strip().splitlines() or ["no message"]
    last = f"it crashed ({signal.strsignal(-status)})" if status < 0 else lines[-1]
    return next((line for line in lines if re.search("error|assert", line, re.IGNORECASE)), last).strip()


class LlamaCpp:
    """A model loaded in llama.cpp, in a worker process that times its passes."""

    def __init__(self, build: Path, model: Path, context: int, threads: int) -> None:
        self.build, self.model, self.context, self.threads = build, model, context, threads
        self._start()

    def _start(self) -> None:
        library = library_in(self.build).absolute()
        line = [sys.executable, "-I", *map(str, (WORKER, library, self.model, self.context, self.threads))]
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        pipe = subprocess.PIPE
        self.worker = subprocess.Popen(line, stdin=pipe, stdout=pipe, stderr=self.log, text=True)

    def close(self) -> None:
        self.worker.kill()
        self.worker.communicate()
        self.log.close()

    def run(self, setting: str, position: int, passes: Sequence[Pass]) -> list[float]:
        """Rewinds to the position, and returns the seconds of each pass."""
        assert self.worker.stdin and self.worker.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([SETTINGS[setting], position, passes]), file=self.worker.stdin, flush=True)
        if not (answer := self.worker.stdout.readline()):
            self.log.seek(0)
            reason = on_lost(self.log.read(), self.worker.wait())
            self.close()
            self._start()  # for the other setting
            raise UserError(f"llama.cpp cannot run {self.model}: {reason}\nTry another peer.build.")
        return list(json.loads(answer))

    def speculate(self, setting: str, drafter: PeerDrafter, prompt: str, tokens: int, ignore_eos: bool) -> Speculated:
        """Runs llama.cpp's greedy speculation, whose program takes one prompt, as text."""
        if not (program := find(self.build, SPECULATOR)):
            raise UserError(f"peer.build={self.build} holds no {SPECULATOR}. Build that target, or drop peer.drafter.")
        options: dict[str, object] = {"--model": self.model, "--spec-type": drafter.kind}
        if drafter.kind != "draft-mtp" or drafter.path.resolve() != self.model.resolve():  # else it is loaded already
            options["--spec-draft-model"] = drafter.path
        options |= {"--spec-draft-n-max": drafter.k, "--spec-draft-p-min": 0, "--temp": 0, "--predict": tokens}
        options |= {"--threads": self.threads, "--ctx-size": self.context + drafter.k, "--prompt": prompt}
        options["--batch-size"] = self.context + drafter.k  # it reads the whole prompt in one call
        flags = "--no-escape", *setting.split(), *["--ignore-eos"] * ignore_eos
        line = [str(program), *flags, *(str(word) for pair in options.items() for word in pair)]
        # These variables would add options, such as a second kind of drafter.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
        for _ in range(ATTEMPTS):
            result = subprocess.run(line, capture_output=True, text=True, errors="replace", env=environment)
            if (found := TOTALS.search(result.stderr)) or result.returncode:
                break
        failed = f"This build of llama.cpp did not run peer.drafter={drafter.path} as {drafter.kind}"
        if result.returncode or not found:
            reason = on_lost(result.stderr, result.returncode)
            raise UserError(f"{failed}: {reason}\nCheck that it fits the target, or try a newer build.")
        if re.search(r"n_drafted += 0\b", result.stderr):
            raise UserError(f"{failed}: it drafted nothing. Try a newer build.")
        return Speculated(int(found[1]), float(found[2]), int(found[3]))
