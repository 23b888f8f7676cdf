"""The search that all engines share: settings race on some prompts, and the winner is timed on others.

After each heat the slower half leaves, and a tie within 1% goes to `auto`. In this engine the default drafter under
`auto` races to the end, unless its probe is 30% behind, and another must beat it by 4%. The winner's figures in the
race are likely to be too high, so only those from the other prompts are reported.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any, Generic

from experiments.tune.prompts import P, Split
from experiments.tune.samples import Sample, Setting, acceptance, figures_of, speed_of
from spec.bench.intervals import LEAST_SAMPLES
from target.base.errors import UserError
from target.base.progress import do_nothing, progress

log = logging.getLogger(__name__)

Timings = dict[Setting, list[Sample]]

SEARCH_SHARE = 0.5  # of the time; the rest is for the figures that are reported
REPLIES = 130  # a whole run takes about as long as this many plain replies, without their prompts
LEAST_TOKENS, MOST_TOKENS = 32, 128
MOST_PASSES = 2  # over the prompts of the search
MARGIN = 0.12  # a setting that is this far behind after one heat leaves the race; the margin narrows with more
TIE, CLEAR_WIN = 1.01, 1.04  # what a setting must gain over one that adapts, and over the default
UNTIMED = "Every reply ended at its first token, so nothing was timed. Set ignore_eos=true."


class Race(ABC, Generic[P]):
    """Times settings beside the baseline, within a budget.

    The clock is the sum of times that the journal holds, so a resumed run repeats every decision.
    """

    def __init__(self, off: Setting, prompts: Split[P], minutes: float) -> None:
        self.off, self.prompts, self.budget = off, prompts, 60 * minutes
        self.spent = self.each = 0.0  # seconds so far, and for one reply in the last heat
        self.tokens, self.heats, self.reporting = MOST_TOKENS, 0, False
        self.rows: list[dict[str, Any]] = []
        self.failed: set[Setting] = set()
        self.default: Setting | None = None  # what a run would use untuned, which races to the end
        self.upcoming, self.title = cycle(prompts.search), "Starting"
        self.advance: Callable[..., None] = do_nothing

    @abstractmethod
    def time(self, settings: Sequence[Setting], prompts: Sequence[P]) -> Timings:
        """Times the settings in turns, and calls `spend`. One that fails is left out, after a call to `fail`."""

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Draws one bar for the whole budget."""
        with progress("Tuning", self.budget) as self.advance:
            yield
            self.advance(max(self.budget - self.spent, 0))

    def spend(self, seconds: float) -> None:
        self.advance(max(min(seconds, 0.99 * self.budget - self.spent), 0), self.title)
        self.spent += seconds

    def begin(self, speed: float, tokens: int | None) -> None:
        """Sets the replies' length from the plain speed, unless the user has."""
        self.tokens = tokens or min(max(round(self.budget * speed / REPLIES), LEAST_TOKENS), MOST_TOKENS)
        self.each = self.tokens / speed if speed else 0

    def note(self, stage: str, setting: Setting, **figures: Any) -> None:
        self.rows.append({"stage": stage, "setting": setting.label, "words": [*setting.words]} | figures)

    def fail(self, setting: Setting, reason: str, output: str = "") -> None:
        if setting not in self.failed:
            log.warning("Leaving out %s. %s", setting.label, reason)
            self.failed.add(setting)
            self.note("failed", setting, error=reason, output=output)

    def affordable(self, arms: int, share: float) -> int:
        """Returns how many prompts that many arms can answer before this share of the budget is spent."""
        return max(int((share * self.budget - self.spent) / max(arms * self.each, 1e-3)), 0)

    def heat(self, settings: Sequence[Setting], prompts: Sequence[P], title: str) -> Timings:
        before, self.heats, self.title = self.spent, self.heats + 1, title
        timings = self.time([self.off, *settings], prompts)
        self.each = (self.spent - before) / (len(prompts) * len(timings))
        return timings

    def untimed(self) -> str:
        return UNTIMED

    def check_timed(self, samples: Sequence[Sample]) -> None:
        if not speed_of(samples):
            raise UserError(self.untimed())

    def probe(self, settings: Sequence[Setting]) -> Timings:
        """Times each setting on one prompt of each kind, or on fewer if the search's time is not enough."""
        count = min(self.prompts.heat, max(self.affordable(1 + len(settings), SEARCH_SHARE), 1))
        timings = self.heat(settings, [*islice(self.upcoming, count)], "Measuring each drafter")
        self.check_timed(timings[self.off])
        for setting in (setting for setting in settings if setting in timings):
            self.note("probe", setting, **figures_of(timings[self.off], timings[setting]))
        return timings

    def together(self, arms: int) -> bool:
        """Returns whether so many arms can take turns at no cost."""
        return True

    def heat_size(self, arms: int, share: float, prompts: int) -> int:
        """A part of a heat would favour some kinds of prompt. Where each heat costs launches, there is one long one."""
        heat, most = self.prompts.heat, min(self.affordable(arms, share), prompts)
        return heat if self.together(arms) else most if most == prompts else max(most - most % heat, heat)

    def ranked(self, settings: Sequence[Setting]) -> list[Setting]:
        """Races the settings, the slower half leaving after each heat. Returns those that work, the best first.

        They come with the likeliest first, and the last ones are not timed if even one heat would take too long.
        """
        timed: Timings = defaultdict(list)
        field, most = [*dict.fromkeys(settings)], max(self.affordable(self.prompts.heat, SEARCH_SHARE) - 1, 1)
        live, out = field[:most], field[most:]

        def score(setting: Setting) -> float:
            return speed_of(timed[setting]) * (CLEAR_WIN if setting == self.default else TIE if setting.adapts else 1)

        while live[1:] and len(timed[self.off]) < MOST_PASSES * len(self.prompts.search):
            size = self.heat_size(arms := 1 + len(live), SEARCH_SHARE, len(self.prompts.search))
            if self.affordable(arms, SEARCH_SHARE) < size or (timed[self.off] and not self.together(arms)):
                break
            for setting, samples in self.heat(live, [*islice(self.upcoming, size)], f"Racing {len(live)}").items():
                timed[setting] += samples
            live = sorted((setting for setting in live if setting not in self.failed), key=score, reverse=True)
            least = 1 - MARGIN / math.sqrt(len(timed[self.off]) / self.prompts.heat)
            close = sum(score(setting) >= least * score(live[0]) for setting in live)
            staying = min(close, max(-(-len(live) // 2), 2))
            leaving = [setting for setting in live[staying:] if setting != self.default]
            live, out = [setting for setting in live if setting not in leaving], leaving + out
        for setting in (setting for setting in live + out if timed[setting]):
            self.note("search", setting, **figures_of(timed[self.off][: len(timed[setting])], timed[setting]))
        return live + out

    def held_out(self, settings: Sequence[Setting]) -> Timings:
        """Times the settings on the other prompts while time lasts, in passes until each kind has an interval.

        Even with no time left, there are samples enough for one overall. It ends early if the first setting fails.
        """
        prompts, timed = self.prompts.report, {setting: list[Sample]() for setting in (self.off, *settings)}
        passes = -(-LEAST_SAMPLES // min(Counter(prompt.domain for prompt in prompts).values()))
        least = min(len(prompts), LEAST_SAMPLES) * -(-LEAST_SAMPLES // len(prompts))
        while settings[0] in timed and (left := (prompts * passes)[(done := len(timed[self.off])) :]):
            size = self.heat_size(len(timed), 1, len(left))
            size = min(max(size - done % size, least - done), len(left))
            if done >= least and self.affordable(len(timed), 1) < size:
                break
            heat = self.heat([*timed][1:], left[:size], "Timing the best on other prompts")
            timed = {setting: timed[setting] + samples for setting, samples in heat.items()}
        done = len(timed[self.off])
        whole = done - done % len(prompts) or done
        return {setting: samples[:whole] for setting, samples in timed.items()}

    def report(self, ranked: Sequence[Setting], beside: Sequence[Setting] = ()) -> tuple[Setting, Timings]:
        """Returns the best setting that still works, and its timings on the prompts that the search has not seen."""
        self.reporting = True
        for best in ranked:
            if best in (timings := self.held_out([best, *(one for one in beside if one not in self.failed)])):
                self.check_timed(plain := timings[self.off])
                kinds = [prompt.domain for prompt in self.prompts.report[: len(plain)]]
                self.note("baseline", self.off, spec_tps=speed_of(plain), **acceptance(plain))
                for setting in [*timings][1:]:
                    stage = "report" if setting == best else "beside"
                    self.note(stage, setting, prompts=len(kinds), **figures_of(plain, timings[setting], kinds))
                return best, timings
        return self.off, {}
