"""Turns the settings and the target's preset into the forms of the weights, and into a drafter."""

from drafter.dspark.load import path_of
from drafter.registry import DSPARK_KINDS, DrafterChoice
from drafter.settings import DrafterSettings
from spec.loading.options import (
    Preset,
    TargetSettings,
    checked_quant,
    choose_cache,
    choose_quant,
    preset_file,
    presets,
    usual_quant,
)
from target.checkpoint.config import Config
from target.kernels.matrix import Packing


def choose_packing(target: TargetSettings, cache: str) -> Packing:
    return Packing(
        choose_quant(target), target.repack is not False, target.dtype == "float32", choose_cache(target, cache)
    )


def choose_drafter(target: TargetSettings, drafter: DrafterSettings, preset: Preset) -> DrafterChoice:
    """Fills in the kind, path, type and K of the preset's usual drafter, where the settings name no other."""
    kind, path, quant, k = drafter.name, drafter.path, "none", None
    revision, config = None, None
    if path is None:
        quant = usual_quant(target)
        if kind in DSPARK_KINDS and preset.without_dspark:
            kind = preset.without_dspark
        if kind == "model" and preset.small_model:
            path, quant = preset.small_model, "q8_0"
            for name, small in presets().items():
                if small.source == path:
                    revision, config = small.revision, Config(small.config, preset_file(name))
        elif kind in DSPARK_KINDS:
            path = preset.drafter and path_of(preset.drafter)
            quant, k, revision = preset.drafter_quant or quant, preset.k, preset.drafter_revision
    quant = checked_quant("drafter.quant", drafter.quant or ("none" if target.dtype == "float32" else quant), target)
    return DrafterChoice(drafter, kind, path, quant, path == preset.drafter, k, revision=revision, config=config)
