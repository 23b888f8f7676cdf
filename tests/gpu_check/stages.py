"""The package's stages, with those that read the golden cases among the ones that run together."""

from experiments.gpu_check import stages
from experiments.gpu_check.runner import ROOT

PACK = ROOT / ".pack"
GOLDEN = {name: stages.Stage(f"{__package__}.golden:{name}", gib) for name, gib in {"tests": 6, "pair": 2}.items()}

listed = [*stages.STAGES.items()]
at = [*stages.STAGES].index("training")
STAGES = dict([*listed[:at], *GOLDEN.items(), *listed[at:]])
