"""What every row is given: the models, the peers, the prompts and the sizes."""

import math
from dataclasses import dataclass
from pathlib import Path

from experiments.llama_cpp import Build, LlamaCpp
from experiments.peer_servers import Serving
from experiments.tune.command import Command
from experiments.tune.engines import Ours
from spec import Auto, Engine
from spec.bench.timing import check_kernels
from spec.loading.options import presets
from target.base.errors import UserError
from tests.speed.models import MODELS, make, python

LEAST_TOKENS = 4


@dataclass
class Setup:
    """The command's arguments. `others` replaces models, by their keys."""

    folder: Path
    others: dict[str, str]
    builds: list[Build]
    prompts: Path
    threads: int
    size: float
    turns: float
    make: bool

    def tokens(self, count):
        return max(round(count * self.size), LEAST_TOKENS)

    def count(self, turns):
        return math.ceil(turns * self.turns)

    def label(self, key):
        return Path(self.others[key]).stem if key in self.others else MODELS[key].label

    def target(self, key):
        """Returns a preset's name or a path."""
        if key in self.others or not (model := MODELS[key]).file:
            return self.others.get(key) or MODELS[key].preset
        if not (path := self.folder / model.file).exists():
            if not self.make:
                raise UserError(f"{path} is missing. --make makes it, and --model {key}=FILE names another.")
            self.folder.mkdir(parents=True, exist_ok=True)
            make(model, path, self.builds)
        return str(path)

    def engine(self, key, *drafter, **options):
        """Its drafter is the default unless one is named. It takes no choice of task=tune."""
        options = {"batch_size": 1, "threads": self.threads, "device": "cpu", "download": self.make} | options
        engine = Engine.load(self.target(key), *drafter, policy=Auto(), **options)
        check_kernels(engine.target)
        return engine

    def libraries(self, key, context, blank=0):
        """The peers read only GGUF. A preset may have such a file of its type for them."""
        if not self.builds:
            return []
        file = Path(self.target(f"{key}-file" if f"{key}-file" in MODELS else key))
        builds = self.builds if file.suffix.lower() == ".gguf" else ()
        return [LlamaCpp(build, file, context, self.threads, blank) for build in builds]

    def command(self, key, *settings):
        target = self.target(key)
        named = f"target={target}" if target in presets() else f"target.path={target}"
        return python(
            "-m", "spec.run", named, f"threads={self.threads}", "device=cpu", *["download=true"] * self.make, *settings
        )

    def server(self, key, *settings):
        program, *arguments = self.command(key, "task=serve", "tune.use=false", "server.api_key=none", *settings)
        return Serving("this", "engine", Command((), (program,), tuple(arguments), Ours()))
