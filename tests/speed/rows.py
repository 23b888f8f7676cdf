"""The table's rows, their figures, and the table as text."""

from dataclasses import dataclass, field
from typing import NamedTuple

from experiments.report.table import Table
from spec.bench.intervals import Samples

PYTHON, COMMAND, SERVER = "Python", "Command line", "Server"
HEADER = "Feature", "Through", "Input", "Ours", "Beside our plain step", "Best peer", "Ours over it", "Of the limit"
WORST = 5


class Figure(NamedTuple):
    """A measured value, with its 95% interval if there were samples enough."""

    value: float
    low: float | None = None
    high: float | None = None

    def text(self, unit="", scale=1):
        value = scale * self.value
        digits = 0 if value >= 100 or unit == "%" else 1 if value >= 10 else 2 if value >= 0.1 else 3
        interval = f" ({scale * self.low:.{digits}f}-{scale * self.high:.{digits}f})" if self.low else ""
        return f"{value:.{digits}f}{unit if unit in 'x%' else f' {unit}'}{interval}"


def estimate(samples, statistic=lambda above, below: above / below):
    """Returns a statistic of the sums of the samples' columns. A sample whose first amount is 0 is left out."""
    samples = Samples.of(samples)
    if not len(samples.table):
        raise ValueError("Every reply ended at its first token, so nothing was timed.")
    interval = samples.ratio("it", statistic)
    return Figure(float(statistic(*samples.table.sum(0))), interval["it_low"], interval["it_high"])


def speed_over(ours, theirs):
    """Takes two lists of tokens and seconds, in pairs."""
    return estimate([(*a, *b) for a, b in zip(ours, theirs, strict=True)], lambda a, b, c, d: a / b * d / c)


@dataclass
class Row:
    """One line of the table. A row that failed has only its names and a note."""

    feature: str
    interface: str = ""
    input: str = ""
    ours: Figure | None = None
    unit: str = "t/s"
    over_plain: Figure | None = None  # a speedup, or a pass's cost in steps
    plain_unit: str = "x"
    peer: str = "no peer"  # the fastest and its setting, or why there is none
    peer_value: float | None = None
    ratio: Figure | None = None  # above 1 if we are faster
    share: Figure | None = None
    limit: str = ""
    starts_python: bool = False  # whether our time includes Python's start
    note: str = ""
    details: dict = field(default_factory=dict)  # for the JSON alone
    left_out: dict = field(default_factory=dict)  # the peers' settings that failed, with their reasons

    def __post_init__(self):
        vars(self).update({name: Figure(*value) for name, value in vars(self).items() if isinstance(value, list)})

    @property
    def name(self):
        return f"{self.feature} ({self.interface}, {self.input})"

    def stored(self):
        return {name: value._asdict() if isinstance(value, Figure) else value for name, value in vars(self).items()}

    def beside(self, best):
        """Takes the result of `against_best`."""
        self.peer, self.ratio = (
            f"{best['peer']} {best['peer_setting']}",
            Figure(best["ratio"], best["low"], best["high"]),
        )
        self.peer_value = 1 / best["peer_tps"] if self.unit == "s" else best["peer_tps"]
        self.details |= {"tps_by_peer": best["tps_by_peer"]}

    def cells(self):
        peer = f"{Figure(self.peer_value).text(self.unit)}, {self.peer}" if self.ratio else self.peer
        behind = ", behind" + " with Python's start" * self.starts_python
        return [
            *(self.feature, self.interface, self.input),
            self.ours.text(self.unit) if self.ours else "failed",
            self.over_plain.text(self.plain_unit) if self.over_plain else "",
            peer if self.ours else "",
            self.ratio.text("x") + behind * (self.ratio.value < 1) if self.ratio else "",
            f"{self.share.text('%', 100)} of {self.limit}" if self.share else "",
        ]


def worst(rows, column, title, *form):
    ranked = sorted((figure[:1], row.name, figure.text(*form)) for row in rows if (figure := getattr(row, column)))
    lines = [f"{n}. {name}: {text}" for n, (_, name, text) in enumerate(ranked[:WORST], 1)]
    return "\n".join([title, "", *lines]) if lines else ""


def markdown(rows, machine):
    notes = [f"- The case `{row.feature}` failed. {row.note}" for row in rows if row.note]
    left_out, warm = {}, [row for row in rows if not row.starts_python]
    for row in rows:
        left_out.setdefault(row.feature.partition(":")[0], {}).update(row.left_out)
    notes += [f"- These failed on {model}: {'; '.join(failed)}." for model, failed in left_out.items() if failed]
    parts = [
        f"Every figure is measured, on {machine}. Brackets hold a 95% interval, where there were five samples.",
        Table(HEADER, [row.cells() for row in rows]).markdown().strip(),
        worst(warm, "ratio", "Of the rows that do not start Python, these do worst against a peer:", "x"),
        worst(rows, "share", "These rows are furthest from the machine's limit:", "%", 100),
        "\n".join(["Notes:", "", *notes]) if notes else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
