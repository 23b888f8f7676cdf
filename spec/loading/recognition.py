"""Which preset a checkpoint is. A drafter is trained for one model, and many models share that one's shape."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from drafter.dspark.load import path_of
from drafter.target_view import SIZE_KEYS
from spec.loading.options import Preset, presets
from target.checkpoint.config import Config
from target.checkpoint.hub_ids import at_revision, hub_id
from target.layers.rotary import rope_settings

NAME_KEYS = "_name_or_path", "general.name", "general.basename", "general.finetune"
RESHAPED = "qk_nope_head_dim"  # the ds4 port's files give it another size


class Match(NamedTuple):
    """The preset that a checkpoint is, or else an empty one and those that have its shape."""

    preset: Preset
    alike: tuple[Preset, ...] = ()
    difference: str | None = None  # why it is not taken for any of those
    adapted: bool = False  # whether the preset's drafter has given way to one that task=adapt made

    @property
    def doubt(self) -> str:
        if not self.alike:
            return ""
        paths = [f"drafter.path={at_revision(path_of(str(one.drafter)), one.drafter_revision)}" for one in self.alike]
        if len(paths) == 1:
            return f"It has {self.alike[0].label}'s shape, but {self.difference}. That model's is {paths[0]}\n"
        listed = "".join(f"    {one.label}: {path}\n" for one, path in zip(self.alike, paths, strict=True))
        return f"It has the shape of these models, but {self.difference}:\n{listed}"


def names_of(config: Config, path: str, stated: dict[str, Any]) -> list[str]:
    """A snapshot in the hub's cache is named by its commit, in a folder that is named by its repository."""
    folders = [part for part in config.path.parts if part.startswith("models--")]
    own = config.path.parent.name if config.path.name == "config.json" else config.path.name
    return [
        str(hub_id(path) or Path(path).absolute().name),
        own,
        *folders,
        *(str(stated[key]) for key in NAME_KEYS if key in stated),
    ]


def difference_from(preset: Preset, stated: dict[str, Any], names: list[str]) -> str | None:
    for key, wanted in (preset.sizes | preset.traits).items():
        found = stated.get(key)
        if found is not None and key != RESHAPED and wanted not in (found if isinstance(found, list) else [found]):
            return f"its '{key}' is {found}, not {wanted}"
    others = (name for name in names if preset.other_names and re.search(preset.other_names, name, re.IGNORECASE))
    return next((f"it is called {name}" for name in others), None)


def match_of(config: Config, path: str, metadata: Config | None = None) -> Match:
    """`path` is what the user called the checkpoint, and `metadata` is a GGUF file's.

    Releases may differ only in their weights. Then a name must rule out all but one.
    """
    shape, family = [config.values.get(key) for key in SIZE_KEYS], config.values.get("model_type")
    alike = tuple(one for one in presets().values() if one.shape == shape and family in (None, one.model_type))
    if not (alike and alike[0].drafter):
        return Match(alike[0] if alike else Preset())
    stated = config.values | (metadata.values if metadata else {})
    stated["rope_theta"] = rope_settings(config).values["rope_theta"]
    stated["eos_token_id"] = stated.get("tokenizer.ggml.eos_token_id", stated.get("eos_token_id"))
    differences = [difference_from(one, stated, names_of(config, path, stated)) for one in alike]
    if differences.count(None) == 1:
        return Match(alike[differences.index(None)])
    reason = "no name tells which it is" if None in differences else " and ".join(map(str, dict.fromkeys(differences)))
    return Match(Preset(), alike, reason)
