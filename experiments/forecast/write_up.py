"""Forecasts the case for which the ds4 port write-up expected 1.7x: 2-bit GLM-5.2 at 16 t/s on two H200s."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from drafter.dspark.published import PUBLISHED
from experiments.forecast.answer import BLIND
from experiments.forecast.configs import from_config
from experiments.forecast.drafters import mtp_drafter, trained_drafter
from experiments.forecast.model import Constants, Forecast, length_at
from experiments.forecast.passes import Passes
from experiments.forecast.routing import Routing
from spec.loading.options import hardware_named, presets
from target.checkpoint.config import Config

SPEEDUP, PLAIN_TPS = 1.7, 16
FIXED_BYTES, EXPERT_BITS = 21.7e9, 2.625  # of the port's file, whose experts are Q2_K
KS = range(1, 8)
# Accepted lengths, with their K, that others measured on GLM-5.2: PegaInfer's pull requests on FP8, and for MTP's
# prose the middle of the 70-79% in ds4's issue 468.
WORKLOADS = {
    "DSpark": {
        "counting": (3.67, 3),
        "code": (2.55, 3),
        "ShareGPT": (2.49, 3),
        "technical prose": (2.06, 3),
        "narrative": (1.72, 3),
    },
    "MTP": {"random prompts": (3.4, 5), "technical prose": (1.745, 1)},
}


def forecast_write_up() -> dict[str, Any]:
    preset = presets()["glm_5_2"]
    target = from_config(Config(preset.config, Path(preset.source)))
    target = replace(target, bits=8 * FIXED_BYTES / target.fixed, expert_bits=EXPERT_BITS)
    drafters = {"DSpark": trained_drafter(PUBLISHED[str(preset.drafter)], target), "MTP": mtp_drafter(target)}
    passes, rows, needed = Passes(target, hardware_named("h200", 2), Routing(target.experts, target.top_k)), [], {}
    for name, drafter in drafters.items():
        forecast = Forecast(passes, drafter, measured_step=1 / PLAIN_TPS)
        needed[name] = [SPEEDUP * forecast.round(k) for k in KS]
        shared = replace(forecast, constants=Constants(waste_growth=0))  # all rows share the step's unexplained time
        for workload, measured in WORKLOADS[name].items():
            speedups = [length_at(k, *measured) / forecast.round(k) for k in KS]
            best = max(length_at(k, *measured) / shared.round(k) for k in KS)
            rows.append({"drafter": name, "workload": workload, "speedups": speedups, "shared": best})
    return {"kind": "modelled", "k": list(KS), "rows": rows, "needed_lengths": needed, "range_factor": BLIND}
