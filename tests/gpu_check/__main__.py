"""python -m tests.gpu_check [STAGE ...] [--out FOLDER] [--rehearse | --pack | --count]"""

import os
import sys

from experiments.gpu_check.command import check, parser_for
from tests.gpu_check.stages import PACK, STAGES
from tests.gpu_check.wheels import unpack_wheels

parser = parser_for(__package__, STAGES)
mode = parser.add_mutually_exclusive_group()
mode.add_argument("--pack", action="store_true", help="gather what an offline machine needs in .pack/")
mode.add_argument("--count", action="store_true", help="count launches and instructions, with no GPU")
options = parser.parse_intermixed_args()
if options.pack:
    from tests.gpu_check.pack import pack

    sys.exit(pack())
if options.count:
    from tests.gpu_check.count import count

    sys.exit(count())
if (PACK / "shared").exists():
    os.environ["SPEC_SHARED"] = str(PACK / "shared")
check(parser, STAGES, lambda scratch: unpack_wheels(scratch / "site"))
