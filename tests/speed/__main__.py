"""Times each feature through each interface, beside the faster peer and the machine's limit, and prints one table."""

import argparse
import logging
import multiprocessing
import re
import signal
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path

from experiments.llama_cpp import Build
from spec.prompts.files import BUNDLED, read_prompts
from spec.results.journal import Journal
from target.base.errors import UserError
from target.base.files import write_json, write_text
from target.checkpoint.digests import files_digest
from target.kernels.source import source_digest
from target.machine.limits import default_threads
from target.machine.names import cpu_name
from tests.speed.cases import GROUPS
from tests.speed.models import MODELS
from tests.speed.rows import Row, markdown
from tests.speed.setup import Setup

NAMES = [name for group in GROUPS for name in group.cases]


def positive(text):
    if not 0 < (value := float(text)) < 1e6:
        raise ValueError
    return value


def arguments():
    parser = argparse.ArgumentParser("python -m tests.speed", description=__doc__, epilog=f"Cases: {', '.join(NAMES)}.")
    add = parser.add_argument
    add("out", type=Path, help="the folder for table.md and table.json, in which the same command resumes")
    add("--models", type=Path, default=Path("models"), metavar="FOLDER", help="the folder of the GGUF files (models)")
    add("--make", action="store_true", help="download the models, and make the files that are missing")
    add("--model", action="append", default=[], metavar="KEY=PATH", help=f"replaces one of {', '.join(MODELS)}")
    add("--build", action="append", default=[], type=Path, metavar="FOLDER", help="a build of a peer; give each")
    add("--prompts", type=Path, default=BUNDLED, metavar="FILE", help="the prompts to speculate on (the bundled ones)")
    add("--only", type=re.compile, default="", metavar="REGEX", help="run only the cases whose names match")
    add("--threads", type=int, default=default_threads(), help="the threads of every engine")
    add("--size", type=positive, default=1.0, help="multiplies the tokens of each prompt and reply")
    add("--turns", type=positive, default=1.0, help="multiplies the number of samples")
    add("--minutes", type=positive, default=15.0, help="after which a case is taken to have hung (15)")
    given = parser.parse_args()
    if wrong := [pair for pair in given.model if not re.fullmatch(f"({'|'.join(MODELS)})=.+", pair)]:
        parser.error(f"--model {wrong[0]} should be KEY=PATH, with one of {', '.join(MODELS)}.")
    if not any(map(given.only.search, NAMES)):
        parser.error(f"--only {given.only.pattern} matches no case. --help lists them.")
    return given


def run_cases(group, names, setup, journal, minutes, reasons):
    """Runs in a process of its own, which frees the models, and stops at its first failure."""
    began = time.monotonic()
    signal.alarm(seconds := round(60 * minutes) or 1)
    try:
        with group.open(setup) as opened:
            for name in names:
                rows = [asdict(row) for row in group.cases[name](opened)]
                journal.note(name, {"rows": rows, "seconds": (took := time.monotonic() - began)})
                print(f"{name} took {took:.0f} s.", file=sys.stderr, flush=True)
                began = time.monotonic()
                signal.alarm(seconds)
    except Exception as error:
        if not isinstance(error, UserError):
            traceback.print_exc()
        reasons.put(" ".join(str(error).split())[:1000] or type(error).__name__)


def run_group(group, setup, journal, given):
    """Returns why cases failed, by name."""
    failures, forks = {}, multiprocessing.get_context("fork")

    def left():
        journal.begin(journal.facts)  # which reads what has finished
        return [name for name in group.cases if given.only.search(name) and name not in journal.earlier | failures]

    while names := left():
        reasons = forks.SimpleQueue()
        process = forks.Process(target=run_cases, args=(group, names, setup, journal, given.minutes, reasons))
        process.start()
        process.join()
        if names := left():
            hung = process.exitcode == -signal.SIGALRM
            ended = (
                f"It took over {given.minutes:g} minutes." if hung else f"It crashed, with status {process.exitcode}."
            )
            failures[names[0]] = ended if reasons.empty() else reasons.get()
            print(f"{names[0]} failed. {failures[names[0]]}", file=sys.stderr, flush=True)
    return failures


def main(given):
    builds, others = Build.all_in(given.build, "--build "), dict(pair.split("=", 1) for pair in given.model)
    setup = Setup(given.models, others, builds, given.prompts, given.threads, given.size, given.turns, given.make)
    read_prompts(given.prompts)  # for its errors, which should not wait
    machine = f"{given.threads} thread{'s' * (given.threads > 1)} of {cpu_name()}"
    facts = {"the machine has": machine, "the kernels have": source_digest(), "--size has": given.size}
    facts |= {"--turns has": given.turns, "--prompts has": files_digest([given.prompts])}
    facts["the models have"] = repr([str(given.models), others])
    facts["--build has"] = files_digest([file for build in builds for file in build.files])
    given.out.mkdir(parents=True, exist_ok=True)
    (journal := Journal(given.out)).begin(facts)
    failures = {name: why for group in GROUPS for name, why in run_group(group, setup, journal, given).items()}
    done, rows = journal.earlier, []
    for name in NAMES:
        rows += [Row(**row) for row in done[name]["rows"]] if name in done else []
        rows += [Row(name, note=failures[name])] if name in failures else []
    seconds = {name: done[name]["seconds"] for name in NAMES if name in done}
    about = {"kind": "measured", "machine": machine, "peers": [build.name for build in builds], "seconds": seconds}
    write_json(given.out / "table.json", about | {"rows": [row.stored() for row in rows]})
    write_text(given.out / "table.md", text := markdown(rows, machine))
    print(text)
    return bool(failures)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    try:
        sys.exit(main(arguments()))
    except UserError as error:
        sys.exit(f"Error: {error}")
