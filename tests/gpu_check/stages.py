"""The stages in their order, and their limits. These add up to less than ten minutes."""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PACK = ROOT / ".pack"
REHEARSAL_SECONDS = 600  # for each stage


class Stage(NamedTuple):
    function: str  # module:name, in this package
    seconds: int
    together: bool = False  # it times nothing, so it runs beside its like


STAGES = {
    "versions": Stage("kernels:versions", 25),
    "compile": Stage("kernels:compile_all", 70),
    "tests": Stage("commands:tests", 150, together=True),
    "references": Stage("kernels:references", 150, together=True),
    "invariance": Stage("model:invariance", 150, together=True),
    "replays": Stage("model:replays", 150, together=True),
    "pair": Stage("commands:pair", 150, together=True),
    "gpus": Stage("commands:gpus", 150, together=True),
    "training": Stage("commands:training", 150, together=True),
    "deepseek": Stage("deepseek:deepseek", 150, together=True),
    "layers": Stage("layers:layers", 90),
    "job": Stage("commands:job", 70),
    "scripted": Stage("serving:scripted", 30),
    "server": Stage("serving:server", 45),
    "offload": Stage("model:offload", 25),
    "tuning": Stage("tuning:tuning", 80),
}
