"""The check's command line."""

import argparse
import signal
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

from experiments.gpu_check.runner import run_stages
from experiments.gpu_check.stages import Stage


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < 1e6:
        raise ValueError
    return value


def parser_for(module: str, stages: Mapping[str, Stage]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {module}", description="Checks, times and tunes the CUDA path.")
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"by default all of: {', '.join(stages)}")
    add("--out", type=Path, default=Path("runs/gpu-check"), help="the folder for the results")
    add("--minutes", type=positive, help="for the whole check (10, and no limit for a rehearsal)")
    add("--limit", type=positive, metavar="SECONDS", help="for each stage")
    add("--offline", action="store_true", help="do not download Qwen3-8B and its drafter, which take 21 GB")
    add("--rehearse", action="store_true", help="run with no GPU, at tiny sizes")
    return parser


def check(
    parser: argparse.ArgumentParser, stages: Mapping[str, Stage], paths: Callable[[Path], list[Path]] = lambda _: []
) -> NoReturn:
    """`paths` gets a scratch folder, and returns any further places that the stages import from."""
    options = parser.parse_intermixed_args()
    named = [name for word in options.stages for name in word.split(",")]
    if unknown := [name for name in named if name not in stages]:
        parser.error(f"there is no stage {unknown[0]}. Choose from: {', '.join(stages)}.")
    named += [stages[name].after for name in named]
    chosen = {name: stage for name, stage in stages.items() if name in named or not named}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the stages are stopped too
    try:
        sys.exit(run_stages(chosen, options, parser.prog, paths))
    except KeyboardInterrupt:
        sys.exit("Interrupted. What had finished is in report.json.")
    except OSError as error:
        sys.exit(f"Error: {error}")
