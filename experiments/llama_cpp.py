"""A build of llama.cpp or of its fork ik_llama.cpp, and its library, which times plain passes."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from target.base.errors import UserError
from target.base.files import read_bytes
from target.checkpoint.shards import read_shards

WORKER = Path(__file__).with_name("llama_worker.py")
LIBRARIES, SERVER = ("libllama.so", "libllama.dylib"), "llama-server"
IK_SYMBOL = b"llama_set_offload_policy"  # a function that only the fork has
# Which setting is faster depends on the CPU, the model, the context and the rows in a pass.
FLASH = "-fa on", "-fa off"
REPACK, SPARSE = "-rtr", "-dsa"  # the fork's: interleaving the weights as they load, and running GLM's indexer

Pass = tuple[Sequence[int], bool]  # tokens, and whether every row needs logits


class PeerDrafter(NamedTuple):
    """The drafter file, its `--spec-type` and the K for the peers' own speculation."""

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


def find(build: Path, *names: str) -> Path | None:
    folders = ".", "bin", "lib", "src", "build/bin", "build/src"
    places = (build / folder / name for folder in folders for name in names)
    return next((place for place in places if place.exists()), None)


class Build(NamedTuple):
    """One peer. Its name has no space."""

    name: str
    folder: Path
    library: Path
    is_ik: bool

    @classmethod
    def all_in(cls, folders: Sequence[Path], setting: str = "peer.build=") -> list["Build"]:
        """A second build of the same project gets a number."""
        builds: list[Build] = []
        for folder in folders:
            # The fork's library is not beside its programs, and it is their folder that people name.
            if not (library := find(folder, *LIBRARIES, *(f"../src/{name}" for name in LIBRARIES))):
                raise UserError(
                    f"{setting}{folder} holds no {LIBRARIES[0]}. Name the folder of a build with shared libraries."
                )
            is_ik = IK_SYMBOL in read_bytes(library)
            earlier = sum(build.is_ik == is_ik for build in builds)
            name = "ik_" * is_ik + "llama.cpp" + (f"#{earlier + 1}" if earlier else "")
            builds.append(cls(name, folder.absolute(), library.absolute(), is_ik))
        return builds

    @property
    def files(self) -> list[Path]:
        """The libraries that decide its speed."""
        folder = self.library.parent
        libraries = *folder.glob("libggml*"), *folder.glob("../ggml/src/libggml*")
        return [self.library, *sorted(libraries)]

    @property
    def server(self) -> Path:
        if not (program := find(self.folder, SERVER)):
            raise UserError(f"The build in {self.folder} has no {SERVER}. Build that target.")
        return program

    def settings(self, sparse: bool = False) -> list[str]:
        """Returns the flags to try. `sparse` says that the context is long enough for the model's indexer."""
        if not self.is_ik:
            return [*FLASH]
        attentions = [*FLASH, *[f"{FLASH[0]} {SPARSE}"] * sparse]
        return [*attentions, *(f"{attention} {REPACK}" for attention in attentions)]


def on_lost(output: str, status: int) -> str:
    lines = output.strip().splitlines() or ["no message"]
    last = f"it crashed ({signal.strsignal(-status)})" if status < 0 else lines[-1]
    return next((line for line in lines if re.search("error|assert", line, re.IGNORECASE)), last).strip()


class LlamaCpp:
    """A model in a build's library, in a worker process that starts when it is first needed.

    Each setting has its own cache, whose first `blank` rows are zeros that no pass had to compute.
    """

    def __init__(self, build: Build, model: Path, context: int, threads: int, blank: int = 0) -> None:
        self.build, self.model, self.context, self.threads, self.blank = build, model, context, threads, blank
        self.worker: subprocess.Popen[str] | None = None
        self.log: IO[str]
        self.open: set[str] = set()  # the settings that have a cache

    def _start(self) -> subprocess.Popen[str]:
        sizes = self.context, self.threads, self.blank, int(self.build.is_ik)
        line = [sys.executable, "-I", *map(str, (WORKER, self.build.library, self.model, *sizes))]
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        return subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log, text=True)

    def _ask(self, *order: Any) -> list[float]:
        worker = self.worker = self.worker or self._start()
        assert worker.stdin and worker.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(order), file=worker.stdin, flush=True)
        if not (answer := worker.stdout.readline()):
            status = worker.wait()
            self.log.seek(0)
            reason = on_lost(self.log.read(), status)
            self.close()
            raise UserError(f"{self.build.name} cannot run {self.model}: {reason}\nTry another peer.build.")
        return list(json.loads(answer))

    def run(self, setting: str, position: int, passes: Sequence[Pass]) -> list[float]:
        """Rewinds to the position, and returns the seconds of each pass."""
        self.open.add(setting)
        return self._ask(setting, position, passes)

    def release(self, setting: str) -> None:
        """Frees the setting's cache, and the weights if no other setting reads them."""
        if self.open == {setting}:
            self.close()
        elif setting in self.open:
            self.open.remove(setting)
            self._ask(setting, 0, [])

    def close(self) -> None:
        if self.worker:
            self.worker.kill()
            self.worker.communicate()
            self.log.close()
        self.worker, self.open = None, set()
