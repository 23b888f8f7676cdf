"""The DSpark paper's ablations, worked out from traces."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from experiments.replay import outcomes, replay
from experiments.trace import Trace, TracedText
from spec.bench import metrics
from spec.bench.intervals import Samples
from spec.policy.base import Fixed
from target.base.errors import UserError

BINS = 20
TEMPERATURES = np.geomspace(0.25, 4, 41)
THRESHOLD = 0.4
# Cited from the paper: Qwen3 targets, 1.3M conversations, temperature 1.
PAPER = {
    "heads": "On Qwen3-8B with 7 drafts the paper has DFlash at 5.33 (GSM8K), 4.36 (MBPP) and 3.11 (MT-Bench), and "
    "DSpark at 6.17, 5.16 and 3.72.",
    "blocks": "The paper's gain over DFlash on math, code and chat is 16, 15 and 18% with 7 drafts, and 30, 26 and 22% "
    "with 15.",
    "calibration": "In the paper, one temperature for each place cuts the calibration error from 3-8% to about 1%.",
    "scheduler": "In the paper, a threshold lifts the share of drafts accepted from 76.9, 67.6 and 45.7% (math, code, "
    "chat) to 92.5, 92.0 and 95.7%.",
}


def acceptance(trace: Trace) -> dict[str, Any]:
    """Returns the acceptance figures of whole blocks, overall and by domain."""
    rounds, figures = replay(trace, Fixed()), {}
    for domain in sorted({text.domain for text in trace.texts}):
        own = (found for text, found in zip(trace.texts, rounds, strict=True) if text.domain == domain)
        figures[domain] = metrics.acceptance([*chain(*own)])["accepted_length"]
    overall = metrics.acceptance([*chain(*rounds)])
    return {key: overall[key] for key in ("accepted_length", "accepted_by_position")} | {"domains": figures}


def gain(trace: Trace, base: Trace) -> dict[str, Any]:
    """Returns the ratio of two drafters' accepted lengths on the same texts, with its interval over the prompts."""
    pairs = zip(replay(trace, Fixed()), replay(base, Fixed()), strict=True)
    rows = [[amount for rounds in pair for amount in (len(rounds), sum(r.length for r in rounds))] for pair in pairs]

    def ratio(rounds: Any, tokens: Any, base_rounds: Any, base_tokens: Any) -> Any:
        return tokens / rounds * base_rounds / base_tokens

    samples = Samples.of(rows, unit="prompts")
    return {"gain": float(ratio(*samples.table.sum(0)))} | samples.ratio("gain", ratio)


def halves(trace: Trace) -> list[list[TracedText]]:
    """Deals the prompts out in turn. A prompt that comes again goes to the same half."""
    sides: dict[tuple[int, ...], int] = {}
    found: list[list[TracedText]] = [[], []]
    for text in trace.texts:
        found[sides.setdefault(tuple(text.prompt_ids), len(sides) % 2)].append(text)
    return found


def judged(trace: Trace, texts: Sequence[TracedText]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the confidences' logits and whether each draft survives, both [blocks, drafts], for the whole blocks."""
    blocks = [
        (proposal.confidences, np.equal(proposal.tokens, truth))
        for text in texts
        for at, proposal in enumerate(text.proposals, 1)
        if len(truth := text.token_ids[at : at + trace.block]) == len(proposal.tokens) == trace.block
    ]
    if not blocks:
        raise UserError("Calibration needs two prompts whose answers are longer than a block. Give more prompts.")
    confidences, right = (np.array(part, float).reshape(-1, trace.block) for part in zip(*blocks, strict=True))
    confidences = confidences.clip(1e-6, 1 - 1e-6)
    return np.log(confidences / (1 - confidences)), right.cumprod(1)


def calibration_error(chances: np.ndarray, outcomes: np.ndarray) -> float:
    bins = np.minimum((chances * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, chances - outcomes, BINS)).sum() / len(chances))


def survival(logits: np.ndarray, temperatures: Sequence[float]) -> np.ndarray:
    """Returns the predicted chance that every draft is accepted, up to the last position that has a temperature."""
    return np.prod(1 / (1 + np.exp(-logits[:, : len(temperatures)] / np.array(temperatures))), 1)


def calibration(trace: Trace) -> list[dict[str, float]]:
    """Fits the paper's sequential temperature scaling on every other prompt, and scores it on the rest."""
    (logits, survived), (other, happened) = (judged(trace, half) for half in halves(trace))
    fitted: list[float] = []
    rows = []
    for place in range(trace.block):
        errors = [calibration_error(survival(logits, [*fitted, t]), survived[:, place]) for t in TEMPERATURES]
        fitted.append(float(TEMPERATURES[np.argmin(errors)]))
        raw, scaled = (
            calibration_error(survival(other, ts), happened[:, place]) for ts in ([1.0] * len(fitted), fitted)
        )
        rows.append({"draft": place + 1, "temperature": fitted[-1], "raw_error": raw, "scaled_error": scaled})
    return rows


def scheduling(trace: Trace) -> list[dict[str, Any]]:
    return [outcome.figures() for outcome in outcomes(trace, [THRESHOLD])]
