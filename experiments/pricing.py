"""Recorded rounds priced with a cost curve: speedup = tau (t + h) / (v t + o). docs/method.md derives it."""

from dataclasses import dataclass

from spec.bench.paired import Bench


@dataclass(frozen=True)
class Pricing:
    """The terms of the speedup formula, which give the speedup at any target speed."""

    tau: float  # tokens delivered per round
    t: float  # seconds of a one-row target step
    v: float  # mean cost of a verify pass, in one-row steps
    h: float  # seconds of a plain step outside the target
    o: float  # seconds of a round outside the target

    @classmethod
    def of(cls, measured: Bench) -> "Pricing":
        step, round = measured.figures["step_seconds"], measured.figures["round_seconds"]
        tau = sum(trial.tokens for trial in measured.spec) / measured.figures["rounds"]
        t = step["target"]
        return cls(tau, t, round["target"] / t, sum(step.values()) - t, sum(round.values()) - round["target"])

    def step_at(self, tps: float) -> float:
        """Returns the t that gives this plain speed. It is not positive for a speed that h alone rules out."""
        return 1 / tps - self.h

    def speedup(self, tps: float) -> float:
        return self.tau / tps / (self.v * self.step_at(tps) + self.o)

    def break_even(self) -> tuple[float | None, str | None]:
        """Returns the plain speed above which speculation loses, or why there is none."""
        if self.tau <= self.v:
            return (
                None,
                f"a verify pass costs {self.v:.2f} steps and yields {self.tau:.2f} tokens, so even a slow target loses",
            )
        if self.o <= self.tau * self.h:
            return (
                None,
                "a round spends less outside the target than the plain steps that it replaces, so every speed wins",
            )
        return 1 / ((self.o - self.tau * self.h) / (self.tau - self.v) + self.h), None

    def overhead_for(self, tps: float) -> float | None:
        """Returns the o that would put break-even at this speed, or None if no o would."""
        o = self.tau / tps - self.v * self.step_at(tps)
        return o if self.tau > self.v and self.step_at(tps) > 0 else None
