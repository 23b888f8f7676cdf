"""Other people's measurements as forecasts: the sizes and machines that the names in their table stand for."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from experiments.forecast.model import DrafterSizes, Forecast, model_drafter, mtp_drafter, usual_drafter
from experiments.forecast.sizes import Sizes
from spec.loading.options import hardware_named

# Layers, hidden size, thousands of tokens, and billions of weights that a step always reads; then for a mixture,
# billions in routed experts, their number, and how many a token takes. All but GLM-5.2's are estimates from the name.
TARGETS: dict[str, tuple[float, ...]] = {
    "GLM-5.2": (78, 6144, 155, 17.6, 724.8, 256, 8),
    "LFM2.5-1.2B": (16, 2048, 66, 1.2),
    "LFM2.5-2.6B": (30, 2048, 66, 2.6),
    "Gemma-4 12B": (48, 3840, 262, 12),
    "Qwen3-4B": (36, 2560, 152, 4.0),
    "Qwen3-8B": (36, 4096, 152, 7.6),
    "Qwen3-14B": (40, 5120, 152, 14),
    **dict.fromkeys(["Qwen3.6-27B", "Qwen3.8-27B", "Ternary-Bonsai-27B"], (64, 5120, 248, 26)),
    "Muse-Glimmer-30B": (52, 6144, 200, 29),
    "Nemotron-3.5-Lightning-30B-A3B": (52, 2688, 131, 1.9, 29.4, 128, 6),
    "Qwen3.6-35B-A3B": (40, 2048, 248, 2.0, 32.2, 256, 8),
    "Vicuna-7B": (32, 4096, 32, 6.6),
    "Vicuna-33B": (60, 6656, 32, 32.3),
}
MACHINES = {
    **{"H200": "h200", "RTX 3090": "rtx_3090", "A100": "a100", "L40S": "l40s"},
    **{"M4 Pro": "m4_pro", "M5 Max": "m5_max", "Air M5": "m5", "M2 Ultra": "m2_ultra"},
}
SMALL_DRAFTER = Sizes(2, 768, 32000, 44e6, 16)  # Spec-Bench's has 68M weights
USUAL_K = 7  # where a row gives none


class Row(NamedTuple):
    """One published measurement, with the forecast for its set-up."""

    source: str
    setup: tuple[str, ...]  # rows that share it differ only in their workload
    label: str
    k: int
    length: float | None
    speedup: float | None
    baseline_tps: float | None
    verify: float | None  # in plain steps
    forecast: Forecast | None  # None where the row does not name its target and machine
    k_given: bool
    inferred: bool  # whether the length follows from a rate and a guessed K


def number(text: str) -> float | None:
    return float(text) if text else None


def drafter_named(name: str, target: Sizes) -> DrafterSizes:
    if "lookup" in name:
        return DrafterSizes()
    if "model" in name:
        return model_drafter(SMALL_DRAFTER)
    return mtp_drafter(target) if re.match("MTP|EAGLE", name) else usual_drafter(target, 4.5 if "W4" in name else 16)


def forecast_of(row: dict[str, str], step: float | None) -> Forecast | None:
    machine = next((preset for name, preset in MACHINES.items() if name in row["hardware"]), None)
    bits = re.search(r"16|8|6|4|2", row["quant"])
    if not (machine and bits and row["target"] in TARGETS):
        return None
    depth, hidden, vocab, fixed, *mixture = TARGETS[row["target"]]
    stored = int(bits[0]) + (0.0 if re.match("f|b", row["quant"], re.IGNORECASE) else 0.5)
    routed, experts, top_k = mixture or (0, 1, 1)
    shape = int(depth), int(hidden), int(1000 * vocab)
    target = Sizes(*shape, fixed * 1e9, stored, routed * 1e9, stored, int(experts), int(top_k))
    gpus = re.match(r"(\d+)x ", row["hardware"])
    hardware = hardware_named(machine, int(gpus[1]) if gpus else 1)
    return Forecast(target, drafter_named(row["drafter"], target), hardware, "heads", measured_step=step)


def read_row(row: dict[str, str]) -> Row:
    figures = "baseline_tps spec_tps speedup accepted_length accept_rate decode_ms verify_ms spec_ms_per_token"
    base, spec, speedup, length, rate, step, verify, per_token = (number(row[name]) for name in figures.split())
    k = int(row["draft_tokens"] or USUAL_K)
    speedup = speedup or (spec / base if spec and base else step / per_token if step and per_token else None)
    base = base or (1000 / step if step else None)
    # A rate says nothing of the length where rounds may draft less than K.
    if not length and rate and not re.search("threshold|drafted nothing|noise", row["notes"]) and rate < 0.8:
        length = 1 + k * rate
    names = "source_id engine hardware target quant drafter draft_tokens temperature context_tokens".split()
    label = ", ".join(filter(None, (row[name] for name in "hardware target quant drafter workload".split())))
    forecast = forecast_of(row, 1 / base if base else None)
    setup = (*(row[name] for name in names), row["notes"] if "MLX" in row["notes"] or "Paired" in row["notes"] else "")
    cost = verify / step if verify and step else None
    given = bool(row["draft_tokens"])
    inferred = not given and not row["accepted_length"]
    return Row(row["source_id"], setup, label, k, length, speedup, base, cost, forecast, given, inferred)


def read_rows(path: Path) -> list[Row]:
    """Reads the rows that were measured, not modelled, with one request at a time."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["kind"] != "modelled" and row["concurrency"] in ("", "1")]
    return [read_row(row) for row in rows]
