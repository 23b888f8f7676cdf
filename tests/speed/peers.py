"""A row's cell for the peers. If none can run it, the row keeps our figure."""

from functools import partial

from experiments.rivals import Rivals, against_best, contenders
from experiments.turns import in_turns


def beside(row, ours, turns, measures, *fields):
    """`fields` are the `Rivals` that took these turns."""
    row.left_out = {label: reason for rivals in fields for label, reason in rivals.failures.items()}
    if any(turns[-1].values()):
        row.beside(against_best(ours, turns, measures, len(ours)))
    elif row.left_out:
        row.peer = "no peer runs it"
    return row


def fastest(rivals, texts, kind):
    """Returns `Rivals` with only the one that a trial favours, for rows whose turns are long."""
    rivals = Rivals(rivals, needed=False)
    rivals.keep(contenders(rivals.try_out(texts, [kind]), [kind], most=1))
    return rivals


def fastest_of_each(peers, texts, kind):
    """The same with one rival from each list, so that a row still has a peer if the faster one fails."""
    trials = [fastest(rivals, texts, kind) for rivals in peers]
    rivals = Rivals([rival for trial in trials for rival in trial.left.values()], needed=False)
    rivals.failures = {label: reason for trial in trials for label, reason in trial.failures.items()}
    return rivals


def race(ours, rivals, texts):
    """Times each of our interfaces and the rivals on each text. Returns our times by interface, and their turns."""
    arms = ours | {"peers": rivals.time}
    turns = [in_turns({name: partial(arm, text) for name, arm in arms.items()}, n) for n, text in enumerate(texts)]
    return {name: [turn[name] for turn in turns] for name in ours}, [turn["peers"] for turn in turns]
