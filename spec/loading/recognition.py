"""Which preset a checkpoint is. A drafter is trained for one model, and many models share that one's shape."""

import re
from typing import Any, NamedTuple

from drafter.target_view import SIZE_KEYS
from spec.loading.options import Preset, recognise
from target.checkpoint.config import Config
from target.layers.rotary import rope_settings

NAME_KEYS = "_name_or_path", "general.name", "general.basename", "general.finetune"
RESHAPED = "qk_nope_head_dim"  # the ds4 port's files give it another size


class Match(NamedTuple):
    """The preset that has a checkpoint's shape, and any sign that the checkpoint is another model."""

    alike: Preset
    difference: str | None = None
    adapted: bool = False  # whether the preset's drafter has given way to one that task=adapt made

    @property
    def preset(self) -> Preset:
        return Preset() if self.difference else self.alike


def match_of(config: Config, name: str, metadata: Config | None = None) -> Match:
    """`name` is what the user called the checkpoint, and `metadata` is a GGUF file's."""
    shape: list[Any] = [config.values.get(key) for key in SIZE_KEYS]
    if not (preset := recognise(shape, config.get("model_type", str, ""))).drafter:
        return Match(preset)
    stated = config.values | (metadata.values if metadata else {})
    stated["rope_theta"] = rope_settings(config).values["rope_theta"]
    stated["eos_token_id"] = stated.get("tokenizer.ggml.eos_token_id", stated.get("eos_token_id"))
    for key, wanted in (preset.sizes | preset.traits).items():
        found = stated.get(key)
        if found is not None and key != RESHAPED and wanted not in (found if isinstance(found, list) else [found]):
            return Match(preset, f"its '{key}' is {found}, not {wanted}")
    for called in (name, *(str(stated[key]) for key in NAME_KEYS if key in stated)):
        if preset.other_names and re.search(preset.other_names, called, re.IGNORECASE):
            return Match(preset, f"it is called {called}")
    return Match(preset)
