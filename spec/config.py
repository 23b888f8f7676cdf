"""Every setting of the command line, with its type and default. docs/settings.md describes them."""

from dataclasses import dataclass, field, replace
from typing import Any

from drafter.base import LONGEST_BLOCK
from drafter.dspark.recipe import Recipe
from spec.plugins import instantiate
from spec.policy import Auto, Fixed, Threshold
from spec.ranks import Machine
from spec.sources import DrafterSettings, Preset, TargetSettings, choose_cache
from target.devices import ARCHITECTURES, check_device
from target.errors import UserError, check_choice, check_least, check_range
from target.parallel.team import Team
from target.placement import Hardware
from target.sampling import Sampling, fresh_seed

TRAINING = "train", "ablate"
TOKENS, SWEEP_TOKENS = 128, 48  # a sweep decodes every prompt eight times
MOST_K = 8


@dataclass
class PolicySettings:
    name: str | None = None  # `Settings` chooses the default
    k: int | None = None
    threshold: float | None = None
    _target_: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def build(self) -> Fixed:
        if self._target_:
            return instantiate("policy", self._target_, Fixed, ({} if self.k is None else {"k": self.k}) | self.options)
        check_choice("policy", self.name or "fixed", ["auto", "fixed", "threshold"])
        if self.threshold is not None:
            if self.name != "threshold":
                raise UserError("policy.threshold has no effect under this policy. Add policy=threshold.")
            return Threshold(self.k, threshold=self.threshold)
        return Auto(self.k) if self.name == "auto" else Fixed(self.k)


@dataclass
class VerifySettings:
    rule: str = "match"


@dataclass
class CacheSettings:
    dtype: str = "auto"


@dataclass
class SweepSettings:
    speeds: list[float] = field(default_factory=list)
    most_k: int | None = None  # the sweep finds the best K up to this one


@dataclass
class PeerSettings:
    build: str | None = None
    drafter: str | None = None
    k: int = 2


@dataclass
class ReplaySettings:
    trace: str | None = None
    thresholds: list[float] = field(default_factory=lambda: [0.2, 0.4, 0.6])

    def __post_init__(self) -> None:
        for threshold in self.thresholds:
            check_range("replay.thresholds", threshold, 0, 1)


@dataclass
class AblateSettings:
    blocks: list[int] = field(default_factory=lambda: [3, 15])  # beside train.block


@dataclass
class PredictSettings:
    accepted_length: float | None = None
    k: int | None = None
    bits: float | None = None
    expert_bits: float | None = None
    requests: int = 1
    context: int = 1024
    baseline_tps: float | None = None
    verify_ms: float | None = None
    draft_ms: float | None = None
    round_ms: float | None = None
    timed_speedup: float | None = None
    timed_length: float | None = None
    timed_k: int | None = None

    def __post_init__(self) -> None:
        ranges = dict.fromkeys(["k", "timed_k"], (1.0, 64.0)) | dict.fromkeys(["bits", "expert_bits"], (1, 32))
        ranges |= dict.fromkeys(["accepted_length", "timed_length", "requests", "context"], (1, 1e9))
        for name, value in vars(self).items():
            check_range(f"predict.{name}", value, *ranges.get(name, (0 if name == "draft_ms" else 0.001, 1e9)))
        if (self.timed_speedup is None) != (self.timed_length is None):
            raise UserError("A timed workload needs both predict.timed_speedup and predict.timed_length.")
        if self.baseline_tps is None and (self.verify_ms or self.draft_ms or self.round_ms):
            raise UserError("Milliseconds say little without the plain speed. Add predict.baseline_tps.")


@dataclass
class PlanSettings:
    requests: int = 1


@dataclass
class ConvertSettings:
    experts: str = "q4_k"
    drafter: str | None = None


@dataclass
class OffloadSettings:
    experts: int | None = None
    layers: int | None = None


@dataclass
class SelftestSettings:
    architectures: list[str] = field(default_factory=lambda: list(ARCHITECTURES))
    only: list[str] = field(default_factory=list)
    slice: bool | None = None
    logprobs: str | None = None


@dataclass
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    name: str | None = None
    requests: int = 32
    queue: int = 256
    cache_tokens: int = 16384
    drain_seconds: float = 60.0

    def __post_init__(self) -> None:
        check_range("server.port", self.port, 0, 65535)
        for name, least in {"requests": 1, "queue": 0, "cache_tokens": 1, "drain_seconds": 0}.items():
            check_least(f"server.{name}", getattr(self, name), least)
        if "" in (self.host, self.api_key):
            raise UserError(
                "server.host, server.api_key and SPEC_API_KEY cannot be empty. Give a value, or leave them out."
            )

    def engine_options(self) -> dict[str, Any]:
        return {"batch_size": self.requests, "cache_tokens": self.cache_tokens}


@dataclass
class TrafficSettings:
    clients: list[int] = field(default_factory=lambda: [1, 8, 32])

    def __post_init__(self) -> None:
        for clients in self.clients or [0]:
            check_range("traffic.clients", clients, 1, 1024)


def flatten(settings: dict[str, Any]) -> dict[str, Any]:
    groups = {group: values for group, values in settings.items() if isinstance(values, dict)}
    return settings | {f"{group}.{key}": value for group, values in groups.items() for key, value in values.items()}


@dataclass
class Settings:
    task: str = "generate"
    target: TargetSettings = field(default_factory=TargetSettings)
    drafter: DrafterSettings = field(default_factory=DrafterSettings)
    policy: PolicySettings = field(default_factory=PolicySettings)
    verify: VerifySettings = field(default_factory=VerifySettings)
    cache: CacheSettings = field(default_factory=CacheSettings)

    prompt: str | None = None
    prompt_ids: list[int] | None = None
    prompts: str | None = None

    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None
    stop: Any = field(default_factory=list)  # one string, or a list
    stop_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    thinking: bool | None = None

    repeats: int | None = None
    sweep: SweepSettings = field(default_factory=SweepSettings)
    peer: PeerSettings = field(default_factory=PeerSettings)
    replay: ReplaySettings = field(default_factory=ReplaySettings)
    predict: PredictSettings = field(default_factory=PredictSettings)
    ablate: AblateSettings = field(default_factory=AblateSettings)
    train: Recipe = field(default_factory=Recipe)
    plan: PlanSettings = field(default_factory=PlanSettings)
    hardware: Hardware = field(default_factory=Hardware)
    convert: ConvertSettings = field(default_factory=ConvertSettings)
    selftest: SelftestSettings = field(default_factory=SelftestSettings)
    server: ServerSettings = field(default_factory=ServerSettings)
    traffic: TrafficSettings = field(default_factory=TrafficSettings)

    device: str = "auto"
    split: str = "layers"
    offload: OffloadSettings = field(default_factory=OffloadSettings)
    kernels: str = "auto"
    threads: int | None = None
    context: int | None = None
    prefill_chunk: int | None = None
    out: str | None = None
    download: bool = False
    overcommit: bool = False

    def __post_init__(self) -> None:
        """Fills in the defaults that depend on the run, and refuses bad values before any long work."""
        serves, self.seeded = self.task == "serve", self.seed is not None
        if self.seed is None and not serves:  # where each request gets its own
            self.seed = self.train.seed if self.task in TRAINING else fresh_seed()
        if self.task in TRAINING and self.seed is not None:
            self.train = replace(self.train, seed=self.seed)
        if self.target.path is not None:  # the files speak for themselves
            self.target.name, self.target.preset = "", Preset()
        if self.max_new_tokens is None and not serves:
            self.max_new_tokens = SWEEP_TOKENS if self.task in ("sweep", "doctor") else TOKENS
        stops = [] if self.stop is None else self.stop if isinstance(self.stop, list) else [self.stop]
        self.stop = [str(stop) for stop in stops]
        if self.task in ("bench", "sweep", "peer", "replay", "doctor", "ablate", "traffic"):
            check_least("max_new_tokens", self.max_new_tokens, 2)  # timing starts at the first token
        check_device(self.device)
        choose_cache(self.target, self.cache.dtype)
        check_choice("split", self.split, ["layers", "heads"])
        for name, count in vars(self.offload).items():
            check_least(f"offload.{name}", count, 0)
        for name in ("threads", "repeats", "prefill_chunk"):
            check_least(name, getattr(self, name), 1)
        check_least("peer.k", self.peer.k, 1)
        check_least("plan.requests", self.plan.requests, 1)
        if self.task not in ("plan", "predict") and self.hardware != Hardware():
            raise UserError(
                "`hardware` describes a machine for task=plan and task=predict. Others run here, so drop it."
            )
        for speed in self.sweep.speeds:
            check_least("sweep.speeds", speed, 0.01)
        if (sources := sum(source is not None for source in (self.prompt, self.prompt_ids, self.prompts))) > 1:
            raise UserError("Give only one of prompt, prompt_ids and prompts.")
        if serves and (sources or self.max_new_tokens == 0):
            raise UserError("task=serve answers its clients. Drop prompt, prompt_ids, prompts and max_new_tokens=0.")
        if not serves:
            self.server.api_key = None  # so that it is not recorded
        self.settle_most_k()
        # Under the ratio test a seed repeats only if the lengths do, and auto's follow the clock.
        steady = self.sampling().rejects or self.task == "sweep" or self.policy.k is not None
        self.policy.name = self.policy.name or ("fixed" if steady else "auto")
        self.policy.build()

    def settle_most_k(self) -> None:
        """A sweep finds its K unless a policy is given, or the text depends on K, as it does under the ratio test."""
        check_range("sweep.most_k", self.sweep.most_k, 1, LONGEST_BLOCK)
        finds = self.task == "sweep" and not self.sampling().rejects
        if self.sweep.most_k is None:
            self.sweep.most_k = MOST_K if finds and self.policy == PolicySettings() else None
        elif not finds or self.policy.build() != Fixed():
            raise UserError(
                "sweep.most_k is for a sweep that finds its own K. Drop it, or drop `policy` and verify.rule."
            )

    def machine(self, team: Team | None = None) -> Machine:
        offload = self.offload.experts, self.offload.layers
        if team and any(offload):
            raise UserError("`offload` is for one process. Under torchrun each rank's share stays on its device.")
        return Machine(self.kernels, self.threads, self.device, self.overcommit, *offload, self.split, team)

    def sampling(self) -> Sampling:
        names = "max_new_tokens temperature top_k top_p seed stop stop_ids ignore_eos".split()
        names += ["repetition_penalty", "frequency_penalty", "presence_penalty"]
        return Sampling(
            rule=self.verify.rule, **{name: value for name in names if (value := getattr(self, name)) is not None}
        )
