"""python -m experiments.gpu_check [STAGE ...] [--out FOLDER]"""

from experiments.gpu_check.command import check, parser_for
from experiments.gpu_check.stages import STAGES

check(parser_for(__package__, STAGES), STAGES)
