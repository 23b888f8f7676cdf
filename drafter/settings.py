"""The settings that choose a drafter."""

from dataclasses import dataclass, field
from typing import Any

from drafter.corrections import Corrections


@dataclass
class DrafterSettings(Corrections):
    """The `drafter.*` settings."""

    name: str = "dspark"
    """The kind of drafter: `dspark` for any trained one, `mtp`, `ngram`, `model`, `mix` or `none`. Until it has an
    adapted one, `smollm2_1_7b` uses `model`, and `granite_moe` and `gemma4_e4b` use `ngram`. A target with no known
    drafter uses its MTP layer, or else lookup. See docs/drafters.md and docs/training.md#adapting."""
    path: str | None = None
    """Another drafter than the target's usual one: a DSpark, DFlash, DFlash2, DSpine or EAGLE-3. With `drafter=model`
    or `drafter=mix` it may be a small model."""
    quant: str | None = None
    """The type that the drafter's float matrices are packed to. The default is the same as for `target.quant`, but it
    is `q8_0` for the usual drafters of GLM, Gemma 4 and Qwen3 to 3.8, and `none` with `drafter.path`."""
    borrow: bool = False
    """Whether the drafter uses the target's embedding and head, even if it has its own."""
    head: str | None = None
    """The class of a head of your own that the drafter was trained with. See docs/training.md#your-own-loss-or-head."""
    _target_: str | None = None
    """A drafter class of your own, as `module.Class`. See docs/extending.md#drafters."""
    options: dict[str, Any] = field(default_factory=dict)
    """The arguments of that class, each as `drafter.options.NAME=VALUE`."""
    optional = False  # not a setting: whether it is a default that nobody asked for, so that another may stand in
