"""The small groups of settings. The larger ones have files of their own."""

from dataclasses import dataclass, field

from drafter.train.recipe import RANGES
from target.base.errors import UserError, check_least, check_range
from target.machine.names import ARCHITECTURES

TARGETS = "smollm2_1_7b:none smollm2_1_7b:q8_0 smollm2_1_7b:q4_0 granite_moe smollm2_360m smollm2".split()


@dataclass
class CacheSettings:
    """The `cache.*` settings."""

    dtype: str = "auto"
    """The type of both models' KV caches: `f16`, `bf16` or `f32`. `auto` means `f16` on a CPU and `bf16` on a GPU. See
    docs/models.md#weight-types."""


@dataclass
class SweepSettings:
    """The `sweep.*` settings."""

    speeds: list[float] = field(default_factory=list)
    """The target speeds, in tokens a second, that a sweep paces and a replay prices, as `[16,40,130]`. By default they
    follow from the measured speed."""
    slow_speed: float | None = None
    """A slow speed at which a sweep paces its first curve, unless `sweep.speeds` is given. The main job's is 16."""
    most_k: int | None = None
    """The largest K that a sweep tries when it looks for the best, by default 8. See docs/experiments.md#a-sweep."""
    search_prompts: str | None = None
    """A prompt file on which to look for that K, in place of nine model-written prompts. They are not timed."""


@dataclass
class SpeedsSettings:
    """The `speeds.*` settings."""

    targets: list[str] = field(default_factory=lambda: [*TARGETS])
    """The targets to time, as presets, paths or hub ids. A preset or a folder may end in its `target.quant`, as
    `smollm2:q4_0` does."""

    def __post_init__(self) -> None:
        if not self.targets or not all(self.targets) or len({*self.targets}) < len(self.targets):
            raise UserError("speeds.targets needs at least one target, and each of them only once.")


@dataclass
class CompareSettings:
    """The `compare.*` settings."""

    drafters: list[str] = field(default_factory=list)
    """The drafters to time. Each is a kind, a path, both as in `model:PATH`, or `own` for the `drafter.*` settings. By
    default they are `own`, MTP if the target has it, and `ngram`."""
    policies: list[str] = field(default_factory=lambda: ["fixed", "tree", "auto"])
    """The policies to time them under. Each is a name, one with its number as in `fixed:3`, or `own` for the `policy.*`
    settings."""


@dataclass
class ChatSettings:
    """The `chat.*` settings."""

    system: str | None = None
    """A system message."""
    colour: bool | None = None
    """Whether drafted text is shown in green. By default it is in a terminal, unless `NO_COLOR` is set."""


@dataclass
class ReplaySettings:
    """The `replay.*` settings."""

    trace: str | None = None
    """An earlier replay's folder or its `trace.json`, to price again without running a model."""
    thresholds: list[float] = field(default_factory=lambda: [0.2, 0.4, 0.6])
    """The confidence thresholds to price."""

    def __post_init__(self) -> None:
        for threshold in self.thresholds:
            check_range("replay.thresholds", threshold, 0, 1)


@dataclass
class AblateSettings:
    """The `ablate.*` settings."""

    blocks: list[int] = field(default_factory=lambda: [3, 15])
    """The block lengths to train beside `train.block`."""


@dataclass
class AdaptSettings:
    """The `adapt.*` settings."""

    source: str = "shipped"
    """The trained drafter to carry to this target, as a path, a hub id or `shipped`."""
    source_target: str | None = None
    """The model that the source was trained for, as a preset, path or hub id. By default it is the one that the
    source's preset or config names."""
    minutes: float = 5.0
    """How long adapting may take in all. A slow target may need longer, as it must write at least eight answers."""

    def __post_init__(self) -> None:
        check_range("adapt.minutes", self.minutes, *RANGES["minutes"])


@dataclass
class PlanSettings:
    """The `plan.*` settings."""

    requests: int = 1
    """How many requests run at once, each with a cache of `context` tokens."""


@dataclass
class ConvertSettings:
    """The `convert.*` settings."""

    experts: str = "q4_k"
    """The type of a GLM's routed experts in the GGUF file: `q2_k`, `q4_k` or `q8_0`."""
    drafter: str | None = None
    """Writes the drafter in place of the target. `q8_0`, `f16` and `f32` give a GGUF file for llama.cpp, and
    `speculators` gives a folder for vLLM."""


@dataclass
class OffloadSettings:
    """The `offload.*` settings."""

    experts: int | None = None
    """How many layers keep their routed experts on the CPU. By default it is as many as the GPUs have no room for. See
    docs/devices.md#placement."""
    layers: int | None = None
    """How many whole layers stay on the CPU. By default they do so only if offloading experts is not enough."""
    cache_gib: float | None = None
    """Leaves the CPU's routed experts on disk, and holds this many GiB of them in memory."""

    def __post_init__(self) -> None:
        check_least("offload.experts", self.experts, 0)
        check_least("offload.layers", self.layers, 0)
        check_range("offload.cache_gib", self.cache_gib, 1e-9, 1e9)


@dataclass
class SelftestSettings:
    """The `selftest.*` settings."""

    architectures: list[str] = field(default_factory=lambda: [name for name in ARCHITECTURES if name.startswith("sm_")])
    """The GPU architectures to compile the kernels for. AMD's are named as `gfx942` is."""
    only: list[str] = field(default_factory=list)
    """The operations and types to check, as `[attention,q4_k]`. `fused` and `mixture` name the fused kernels. By
    default all are checked."""
    slice: bool | None = None
    """Whether to time four random layers of 2-bit GLM-5.2, which take 16 GB. By default that is done on a GPU."""
    logprobs: str | None = None
    """A file from `llama-perplexity --kl-divergence-base`, which the target must match within 0.05 nats."""
