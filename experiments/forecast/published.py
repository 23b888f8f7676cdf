"""Other people's measurements as forecasts: the sizes and machines that the names in their table stand for."""

import csv
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from experiments.forecast.configs import from_config
from experiments.forecast.drafters import USUAL_K, DrafterSizes, model_drafter, mtp_drafter, usual_drafter
from experiments.forecast.model import Forecast, lookup_share
from experiments.forecast.passes import Passes
from experiments.forecast.routing import Routing
from experiments.forecast.sizes import Sizes
from spec.loading.options import hardware_named, presets
from target.checkpoint.config import Config

TARGETS = Path(__file__).with_suffix(".yaml")
MACHINES = {
    **{"H200": "h200", "RTX 3090": "rtx_3090", "A100": "a100", "L40S": "l40s"},
    **{"M4 Pro": "m4_pro", "M5 Max": "m5_max", "Air M5": "m5", "M2 Ultra": "m2_ultra"},
}
EXPERT_PARALLEL = {"pegainfer"}  # the engines that run attention data-parallel. The others split heads
SMALL_DRAFTER = "Vicuna-68M"  # Spec-Bench's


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


@cache
def configs() -> dict[str, Any]:
    listed: Any = OmegaConf.to_container(OmegaConf.load(TARGETS))
    return {name: presets()[values].config if isinstance(values, str) else values for name, values in listed.items()}


def target_named(name: str, quant: str = "bf16") -> Sizes:
    """Reads the sizes as a user's config is read. An integer type has half a bit of scales."""
    fp8 = {"quantization_config": {"quant_method": "fp8"}} if quant == "FP8" else {}
    sizes, bits = from_config(Config(configs()[name] | fp8, TARGETS)), re.search(r"16|\d", quant)
    return sizes if fp8 or not bits or bits[0] == "16" else sizes.with_bits(int(bits[0]) + 0.5)


def drafter_named(name: str, target: Sizes) -> DrafterSizes:
    if "lookup" in name:
        return DrafterSizes()
    if "model" in name:
        return model_drafter(target_named(SMALL_DRAFTER))
    if re.match("MTP|EAGLE", name):
        return mtp_drafter(target)
    return usual_drafter(target, 4.5 if "W4" in name else 16, markov="DSpark" in name)


def forecast_of(row: dict[str, str], step: float | None) -> Forecast | None:
    machine = next((preset for name, preset in MACHINES.items() if name in row["hardware"]), None)
    if not (machine and row["quant"] and row["target"] in configs()):
        return None
    target, gpus = target_named(row["target"], row["quant"]), re.match(r"(\d+)x ", row["hardware"])
    hardware = hardware_named(machine, int(gpus[1]) if gpus else 1)
    split = "experts" if row["engine"] in EXPERT_PARALLEL else "heads"
    passes = Passes(target, hardware, Routing(target.experts, target.top_k), split)
    return Forecast(passes, drafter_named(row["drafter"], target), step)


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
    if forecast and length and "lookup" in row["drafter"]:
        forecast = replace(forecast, drafting=lookup_share(forecast.machine.context, k, length))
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
