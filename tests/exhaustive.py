"""python -m tests.exhaustive RUN PROMPTS [COUNT]: the choice of a task=tune run against a grid.

PROMPTS must be new to that run. Every setting of the grid is timed on COUNT (8) of them. The best of many is partly
luck, so the best three are then timed again beside the choice, on the others.
"""

import sys
import tempfile
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path

from experiments.report.table import Table, fixed
from experiments.tune import own, theirs
from experiments.tune.command import Command
from experiments.tune.engines import Draft, lookup
from experiments.tune.fleet import Fleet
from experiments.tune.methods import methods_for
from experiments.tune.prompts import Split, mixed
from experiments.tune.samples import Setting, figures_of, speed_of
from spec import Run
from spec.bench.verdict import interval
from spec.cli.settings import Settings
from spec.cli.tuning import TuneSettings
from spec.loading.options import TargetSettings
from spec.prompts.files import read_prompts
from spec.results.journal import Journal
from spec.tasks.resume import resumable

POLICIES = [{"name": "fixed", "k": k} for k in (1, 2, 3, 4, 5, 7)] + [{"name": "auto"}]
TREES = [{"name": "tree", "nodes": n} for n in (3, 7, 11)] + [{"name": "auto", "nodes": n} for n in (0, 3, 11, 15)]
LOOKUP = (
    [{"name": "auto", "k": k} for k in (1, 3, 5, 7)]
    + [{"name": "auto"}]
    + [{"name": "fixed", "k": k} for k in (1, 3, 7)]
)
AT_ONCE = 5  # servers, beside the baseline


def our_grid(settings, held):
    own.MOST_POLICIES, found = len(POLICIES + TREES), own.candidates(settings)[0]
    race = own.OwnRace(
        settings, start := held.enter_context(resumable(settings, None, drafts=False, batch_size=1)), None, held
    )
    for one in found:
        race.load(one)
    grid = [race.entered(one, *(LOOKUP if one.settings == own.LOOKUP else POLICIES + TREES)) for one in found]
    grid += [race.deeper(one) for one in found]
    return race, [[setting for some in grid for setting in some]], start.firsts


def their_grid(settings, held, chosen):
    command, prompts = Command.parse(settings.tune.command), read_prompts(Path(settings.prompts))
    fleet = held.enter_context(closing(Fleet(settings, command, Split(prompts, [], ""), Journal())))
    fleet.start()
    fleet.commands[Setting("the choice", chosen)] = command.adding(chosen)
    grid = [[Draft(lookup(n, k), k)] for n, k in product((2, 3, 5, 7, 12), (3, 7, 15, 31, 47)) if n <= k <= 8 * n]
    for method in (method for method in methods_for(command, settings) if not method.match):
        drafts = [
            Draft(method, k, threshold)
            for k, threshold in ((1, 0), (2, 0), (3, 0), (3, 0.5), (3, 0.75), (7, 0.75), (7, 0.9))
        ]
        grid += [[*joined, draft] for joined in ([], [Draft(lookup(7, 15), 15)]) for draft in drafts]
    entered = [theirs.entered(fleet, *drafts) for drafts in grid]
    return fleet, [entered[at : at + AT_ONCE] for at in range(0, len(entered), AT_ONCE)], prompts


def main(run, file, count="8"):
    summary = Run(run).summary
    recorded, chosen = summary["settings"], tuple(summary["choice"])
    target, tune = TargetSettings(path=recorded["target"]["path"]), TuneSettings(**recorded["tune"])
    with ExitStack() as held:
        out = held.enter_context(tempfile.TemporaryDirectory())
        settings = Settings("tune", target, tune=tune, prompts=file, threads=recorded["threads"], out=out)
        race, groups, prompts = their_grid(settings, held, chosen) if tune.command else our_grid(settings, held)
        race.tokens, first, rest = summary["max_new_tokens"], mixed(prompts)[: int(count)], mixed(prompts)[int(count) :]
        speedups = {race.off: 1.0}
        for group in groups:
            timings = race.heat(group, first, "")
            speedups |= {
                setting: speed_of(samples) / speed_of(timings[race.off]) for setting, samples in timings.items()
            }
        ranked = sorted(speedups, key=lambda setting: -speedups[setting])
        print(
            Table(["The grid", "Speedup"], [[setting.label, fixed(speedups[setting])] for setting in ranked]).terminal()
        )
        choice = next(setting for setting in (*ranked, *getattr(race, "commands", ())) if setting.words == chosen)
        timings = race.time([*dict.fromkeys([choice, *ranked[:3]])], rest)
    rows = {setting: figures_of(timings[setting], timings[choice]) for setting in timings}
    cells = [
        [name.label, fixed(row["baseline_tps"], 1), fixed(row["speedup"], 3), interval(row)]
        for name, row in rows.items()
    ]
    print(Table([f"On {len(rest)} more", "t/s", "The choice over it", "95% interval"], cells).terminal())


if __name__ == "__main__":
    main(*sys.argv[1:])
