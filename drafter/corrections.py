"""Settings that overrule a drafter's config where it is wrong. They go by speculators' keys in every format."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar, cast

from target.base.errors import UserError, check_choice, check_range

if TYPE_CHECKING:
    from drafter.config import TrainedConfig

Config = TypeVar("Config", bound="TrainedConfig")

# The settings that only one kind of drafter has, with the field of its config that each sets.
FIELDS = {"sample_from_anchor": "anchor_first", "sliding_window_non_causal": "masks"}
FIELDS |= {"input_embedding_scale": "embedding_scale"}
FIELDS |= {name: name for name in ("norm_before_residual", "norm_output")}


@dataclass(kw_only=True)
class Corrections:
    """Overrides of a drafter's config. None keeps what the files say."""

    sample_from_anchor: bool | None = None
    """Overrules the drafter's slot layout: true is anchor-first, and false is fill-in. `task=doctor` finds which of
    these overrides a drafter needs."""
    aux_hidden_state_layer_ids: list[int] | None = None
    """Overrules the drafter's taps. Tap t is the target's state after t layers."""
    rope_theta: float | None = None
    """Overrules the drafter's rotary base."""
    rope_interleave: bool | None = None
    """Overrules whether the drafter's rotary pairs are neighbours."""
    sliding_window_non_causal: bool | None = None
    """Overrules whether the drafter's sliding layers also see the later slots of a block."""
    input_embedding_scale: float | None = None
    """Overrules the factor on the drafter's embeddings."""
    norm_before_residual: bool | None = None
    """Overrules whether an EAGLE-3 takes its residual after the norm."""
    norm_output: bool | None = None
    """Overrules whether an EAGLE-3 passes its normed state on to the next draft."""
    d2t: str | None = None
    """Overrules what the drafter's `d2t` tensor holds, `offsets` or `ids`. `t2d` reads the vocabulary map from that
    tensor instead."""

    @property
    def corrects(self) -> bool:
        return any(getattr(self, name) is not None for name in vars(Corrections()))

    def apply(self, config: Config) -> Config:
        from drafter.dspark.config import DSparkConfig  # these import torch, which the settings must not
        from drafter.dspine.config import DSpineConfig

        for name, field in FIELDS.items():
            if getattr(self, name) is not None and (isinstance(config, DSpineConfig) or not hasattr(config, field)):
                raise UserError(f"drafter.{name} means nothing to {config.name}. Drop it.")
        changes = {field: value for name, field in FIELDS.items() if (value := getattr(self, name)) is not None}
        if self.input_embedding_scale is not None:
            check_range("drafter.input_embedding_scale", self.input_embedding_scale, 1e-6, 1e6)
        if "masks" in changes:
            causal, masks = not changes["masks"], cast(DSparkConfig, config).masks
            changes["masks"] = tuple(replace(mask, causal=causal) if mask.window else mask for mask in masks)
        if (config := replace(config, **changes)).block < 1:
            raise UserError("drafter.sample_from_anchor=false leaves this drafter no slot to draft with. Drop it.")
        if (taps := self.aux_hidden_state_layer_ids) is not None:
            if len(taps) != len(config.taps) or min(taps) < 0:
                raise UserError(f"drafter.aux_hidden_state_layer_ids needs {len(config.taps)} taps, each from 0 up.")
            config = replace(config, taps=tuple(taps))
        if self.rope_theta is not None:
            check_range("drafter.rope_theta", self.rope_theta, 1, 1e12)
            config = replace(config, theta=self.rope_theta)
        if self.rope_interleave is not None:
            config = replace(config, heads=replace(config.heads, interleaved=self.rope_interleave))
        if self.d2t is not None:
            forms = ["offsets", "ids"] if config.format == "GGUF" else ["offsets", "ids", "t2d"]
            check_choice("drafter.d2t", self.d2t, forms)
            config = replace(config, mapping=self.d2t)
        return config
