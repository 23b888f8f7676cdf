"""The search in the user's own server: one launch measures a drafter, and the round model names the few to time.

Lookup gains on few prompts, so a short race would choose by luck. For llama-server and vLLM one launch measures what a
draft costs, against its own passes that had none. Matches of 3, 5 and 7 tokens are then played on the baseline's
replies, which are cut into pieces of about a token, and the best is timed.
"""

import logging
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from experiments.tune.command import Command
from experiments.tune.engines import Draft, Method, Ours
from experiments.tune.fleet import Fleet
from experiments.tune.race import Timings
from experiments.tune.round_model import lookup_speedups, pieces_of, row_cost, speedups
from experiments.tune.samples import Sample, Setting, drafts_of, speed_of
from spec.loading.options import TargetSettings
from spec.loading.resolve import resolve
from spec.tasks.inputs import quiet
from target.base.errors import UserError
from target.checkpoint.hub import cached

log = logging.getLogger(__name__)

FINALISTS = 4
HOPEFUL = 0.9  # of the best modelled speedup, from which a setting is worth timing
THRESHOLD, THRESHOLD_GAIN = 0.75, 1.15  # the round model cannot price a threshold, so it is given this much hope
JOINS = 1.01  # lookup joins the other drafters where it is modelled to gain this much alone
READING_SHARE = 0.35  # of the time, until which the baseline answers further prompts for lookup to be played on
OUR_SERVER = Setting("this engine", ())


Modelled = dict[Method, dict[int, float]]  # speedups by K


def did_nothing(drafts: Sequence[Draft], samples: Sequence[Sample]) -> str | None:
    """Says which flag the server has ignored, if its replies show that."""
    counts, deepest = drafts_of(samples), max(draft.k for draft in drafts)
    if not any(sample.drafts for sample in samples):
        return "The server tells nothing of its drafts, so the flags may have done nothing. Turn its statistics on."
    if not counts.drafted and any(not (draft.method.match or draft.threshold) for draft in drafts):
        return "The server started but drafted nothing, so these flags did nothing."
    if (rounds := sum(counts.rounds)) and (each := counts.drafted / rounds) > 1.25 * deepest:
        return f"The server drafted {each:.1f} tokens a round, so the flag that asks for {deepest} did nothing."
    return None


def check_plain(samples: Sequence[Sample]) -> None:
    if drafts_of(samples).drafted:
        raise UserError(
            "The server speculates even with no flag for it, so there is no baseline. "
            "Remove speculation from its config file, and unset variables such as LLAMA_ARG_SPEC_TYPE."
        )


def entered(fleet: Fleet, *drafts: Draft) -> Setting:
    command = fleet.commands[fleet.off]
    setting = Setting(" + ".join(draft.label for draft in drafts), tuple(command.dialect.flags(drafts)))
    fleet.commands[setting], fleet.checks[setting] = command.adding(setting.words), partial(did_nothing, drafts)
    if command.dialect.remembers and any(draft.method.match for draft in drafts):
        fleet.remembering.add(setting)
    return setting


def as_given(fleet: Fleet, command: Command) -> list[Setting]:
    """The user's own flags of speculation race too, unless they change the text."""
    if not (words := command.words_of(command.dialect.speculation)):
        return []
    if re.search(command.dialect.lossy, " ".join(words).replace("_", "-")):
        log.warning("Your own flags of speculation may change the text, so they are not timed.")
        return []
    fleet.commands[setting := Setting("your own flags", tuple(words))] = command
    fleet.checks[setting] = lambda samples: None if drafts_of(samples).drafted else "The server drafted nothing."
    fleet.remembering.add(setting)
    return [setting]


def our_server(fleet: Fleet) -> list[Setting]:
    """This engine runs beside theirs if the model is on this machine and its headers pass."""
    command = fleet.commands[fleet.off]
    with suppress(UserError), quiet(logging.WARNING):
        if (model := command.model) and (Path(model).exists() or cached(model)):
            resolve(TargetSettings(path=model))
            words = ["task=serve", f"target.path={model}", "server.requests=1", "server.api_key=none"]
            threads = [count for count in command.values("-t|--threads") if count.isdigit() and int(count)]
            words += ["device=cpu", *(f"threads={count}" for count in threads[-1:])] if fleet.on_cpu else []
            visible = tuple(word for word in command.variables if "VISIBLE_DEVICES=" in word)
            fleet.commands[OUR_SERVER] = Command(visible, (sys.executable, "-m", "spec.run"), tuple(words), Ours())
            return [OUR_SERVER]
    return []


def finalists(modelled: Modelled, combines: bool) -> list[tuple[Draft, ...]]:
    """Returns the settings that are worth a launch, the likeliest first."""
    hopes: dict[tuple[Draft, ...], float] = {}
    ranked = {method: sorted(by_k, key=lambda k: -by_k[k]) for method, by_k in modelled.items()}
    if method := max((one for one in modelled if one.match), key=lambda one: max(modelled[one].values()), default=None):
        hopes[(Draft(method, ranked[method][0]),)] = max(modelled[method].values())
    lookup, gain = max(hopes.items(), key=lambda pair: pair[1], default=((), 1.0))
    lookup, gain = (lookup, gain) if combines and gain > JOINS else ((), 1.0)
    for method in (method for method in modelled if not method.match):
        by_k, best = modelled[method], ranked[method][0]
        joined = gain**0.5  # the two gain partly on the same text
        hopes |= {(*lookup, Draft(method, k)): by_k[k] * joined for k in ranked[method][:2]}
        if combines and method.kind not in ("dflash", "dspark"):
            unsure = Draft(method, min(max(best + 2, 4), max(by_k)), THRESHOLD)
            hopes[(*lookup, unsure)] = max(min(by_k[best] * THRESHOLD_GAIN, 1), by_k[best]) * joined
    order = sorted(hopes, key=lambda drafts: -hopes[drafts])
    return [drafts for drafts in order if hopes[drafts] >= HOPEFUL * hopes[order[0]]][:FINALISTS]


def played_lookups(fleet: Fleet, lookups: Sequence[Method], plain: list[Sample], row: float) -> Modelled:
    """Lookup gains on few prompts, so a probe says little of it. But it can be played on any reply of the baseline."""
    count = min(fleet.affordable(1, READING_SHARE), len(fleet.prompts.search) - len(plain))
    if count := count - count % fleet.prompts.heat:
        plain = plain + fleet.heat([], [*islice(fleet.upcoming, count)], "Collecting replies")[fleet.off]
    texts = [*map(pieces_of, fleet.prompts.search, plain)]
    found = {method: lookup_speedups(texts, method, row) for method in lookups}
    return found if max(max(by_k.values()) for by_k in found.values()) > JOINS else {}


def search(fleet: Fleet, given: Command, methods: Sequence[Method]) -> tuple[Setting, Timings]:
    fleet.checks[fleet.off] = check_plain
    fleet.start()
    lookups = given.dialect.lookups
    probes = {entered(fleet, Draft(method, method.deepest)): method for method in methods if method not in lookups[1:]}
    probed, modelled = fleet.probe([*probes]), Modelled()
    for setting, method in ((setting, method) for setting, method in probes.items() if setting in probed):
        if not (row := row_cost(plain := probed[fleet.off], probed[setting], method)):
            continue
        modelled[method] = speedups(probed[setting], method, row)
        if method.match and lookups[1:]:
            modelled |= played_lookups(fleet, lookups, plain, row)
    for method, by_k in modelled.items():
        fleet.note("modelled", entered(fleet, Draft(method, method.deepest)), speedups_by_k=by_k)
    racing = [entered(fleet, *drafts) for drafts in finalists(modelled, given.dialect.combines)]
    working = sorted((setting for setting in probes if setting in probed), key=lambda s: -speed_of(probed[s]))
    ranked = fleet.ranked([*(racing or working)[:1], *as_given(fleet, given), *racing[1:]])
    return fleet.report([*ranked, *(setting for setting in working if setting not in ranked)], our_server(fleet))
