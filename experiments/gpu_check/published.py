"""The write-up's own experiment: the main job on Qwen3-8B with its published DSpark, where there is a network."""

from drafter.settings import DrafterSettings
from experiments.gpu_check.commands import sweep
from experiments.gpu_check.folders import random_smollm2
from experiments.gpu_check.stage import Setup, Skipped
from spec.bench.verdict import interval
from spec.loading.options import TargetSettings, presets
from spec.loading.resolve import resolve
from target.base.errors import UserError

PRESET = "qwen3_8b"
QUANTS = {23: "none", 15: "q8_0", 0: "q4_0"}  # by the least GiB of a GPU that holds the pair in that type
FIGURES = "baseline_tps spec_tps speedup speedup_low speedup_high accepted_length prefill_tps verify_costs k".split()


def download(setup: Setup) -> None:
    target = (
        TargetSettings(path=str(random_smollm2(setup)))
        if setup.rehearsal
        else TargetSettings(PRESET, presets()[PRESET])
    )
    try:
        setup.note(label=resolve(target, DrafterSettings(), download=True).fetched().label)
    except UserError as error:
        raise Skipped(str(error)) from error


def published(setup: Setup) -> None:
    quant = next((quant for gib, quant in QUANTS.items() if setup.has_gib(gib)), "q8_0")
    target = f"target.path={random_smollm2(setup)}" if setup.rehearsal else f"target={PRESET}"
    packed = [] if quant == "none" else [f"target.quant={quant}", "drafter.quant=q8_0"]

    def problem() -> str | None:
        summary, found = sweep(setup, "run", target, "drafter=dspark", *packed, *setup.sized([], ["prompt=Hi"]))
        setup.note(
            **{name: summary[name] for name in FIGURES},
            headline=f"{summary['target']['label']} in {quant if packed else 'bf16'} with DSpark at K={summary['k']}: "
            f"{summary['baseline_tps']:.0f} t/s plain, {summary['speedup']:.2f}x ({interval(summary)}), "
            f"{summary['accepted_length']:.2f} tokens a round",
        )
        return found

    setup.check("the main job on the published pair", problem)
