"""python -m tests.gpu_check [STAGE ...] [--out FOLDER] [--rehearse | --pack | --count]"""

import argparse
import signal
import sys
from pathlib import Path

from tests.gpu_check.runner import run_stages
from tests.gpu_check.stages import STAGES

parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description="Checks, times and tunes the CUDA path.")
parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"by default all of: {', '.join(STAGES)}")
parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="the folder for the results")
parser.add_argument("--limit", type=float, metavar="SECONDS", help="for each stage, in place of its own")
mode = parser.add_mutually_exclusive_group()
mode.add_argument("--rehearse", action="store_true", help="run with no GPU, at tiny sizes")
mode.add_argument("--pack", action="store_true", help="gather what an offline machine needs in .pack/")
mode.add_argument("--count", action="store_true", help="count launches and instructions, with no GPU")
options = parser.parse_intermixed_args()
chosen = [name for word in options.stages for name in word.split(",")]
if unknown := [name for name in chosen if name not in STAGES]:
    parser.error(f"there is no stage {unknown[0]}. Choose from: {', '.join(STAGES)}.")
if options.limit is not None and not options.limit > 0:
    parser.error("--limit takes a positive number of seconds.")

signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the stages are stopped too
try:
    if options.pack:
        from tests.gpu_check.pack import pack

        pack()
    elif options.count:
        from tests.gpu_check.count import count

        count()
    else:
        sys.exit(run_stages(chosen or list(STAGES), options.out.absolute(), options.rehearse, options.limit))
except KeyboardInterrupt:
    sys.exit("Interrupted. What had finished is in results.jsonl.")
except OSError as error:
    sys.exit(f"Error: {error}")
