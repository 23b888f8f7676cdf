"""Settings that overrule a drafter's config where it is wrong. They go by speculators' keys in every format."""

from dataclasses import dataclass, replace

from drafter.dspark.config import DSparkConfig
from target.errors import UserError, check_choice, check_range


@dataclass(kw_only=True)
class Corrections:
    """Overrides of a drafter's config. None keeps what the files say."""

    sample_from_anchor: bool | None = None
    aux_hidden_state_layer_ids: list[int] | None = None
    rope_theta: float | None = None
    rope_interleave: bool | None = None
    sliding_window_non_causal: bool | None = None
    d2t: str | None = None  # what the d2t tensor holds, `offsets` or `ids`; `t2d` reads the map from that tensor

    @property
    def corrects(self) -> bool:
        return any(getattr(self, name) is not None for name in vars(Corrections()))

    def apply(self, config: DSparkConfig) -> DSparkConfig:
        if self.sample_from_anchor is not None:
            config = replace(config, anchor_first=self.sample_from_anchor)
            if config.block < 1:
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
        if (open_ahead := self.sliding_window_non_causal) is not None:
            masks = (replace(mask, causal=not open_ahead) if mask.window else mask for mask in config.masks)
            config = replace(config, masks=tuple(masks))
        if self.d2t is not None:
            forms = ["offsets", "ids"] if config.format == "GGUF" else ["offsets", "ids", "t2d"]
            check_choice("drafter.d2t", self.d2t, forms)
            config = replace(config, mapping=self.d2t)
        return config
