"""Every setting of the command line, with its type and default. docs/settings.md describes them."""

import json
import os
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from drafter.base import LONGEST_BLOCK
from drafter.registry import DrafterSettings
from drafter.train.loss import LOSSES
from drafter.train.recipe import RANGES, TrainSettings, inherit
from spec.cli.predicting import PredictSettings
from spec.cli.task import Task, task_named
from spec.cli.tuning import TuneSettings
from spec.loading.options import Machine, Preset, TargetSettings, choose_cache
from spec.loading.plugins import instantiate
from spec.policy.auto import Auto
from spec.policy.base import Fixed, Policy, Threshold, Tree
from spec.server.settings import ServerSettings
from spec.verify import Rule, rule_for, tree_obstacle
from target.base.errors import UserError, check_choice, check_least, check_range, shown
from target.base.files import read_bytes
from target.machine.devices import ARCHITECTURES, check_device
from target.machine.placement import Hardware
from target.parallel.group import ProcessGroup
from target.step.sampling import Sampling, fresh_seed

MOST_K = 8
POLICIES: dict[str, type[Policy]] = {"auto": Auto, "fixed": Fixed, "threshold": Threshold, "tree": Tree}


@dataclass
class PolicySettings:
    """The `policy.*` settings."""

    name: str | None = None  # `Settings` chooses the default
    k: int | None = None
    threshold: float | None = None
    nodes: int | None = None
    lookup: bool | None = None
    _target_: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def build(self) -> Policy:
        if self._target_:
            options = self.options if self.k is None else {"k": self.k} | self.options
            return instantiate("policy", self._target_, Policy, options)  # type: ignore[type-abstract]
        check_choice("policy", name := self.name or "fixed", POLICIES)
        owners = {"threshold": "threshold", "nodes": "tree", "lookup": "auto"}
        given = {key: value for key in owners if (value := getattr(self, key)) is not None}
        for key in given.keys() - {own.name for own in fields(POLICIES[name])}:
            raise UserError(f"policy.{key} has no effect under this policy. Add policy={owners[key]}.")
        return POLICIES[name](self.k, **given)


@dataclass
class VerifySettings:
    """The `verify.*` settings."""

    rule: str = "match"
    _target_: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def built(self) -> str | Rule:
        """The value of `Sampling.rule`. A user's rule is made once."""
        if not self._target_:
            if self.options:
                raise UserError("verify.options are for a rule of your own. Add verify._target_, or drop them.")
            return self.rule
        if self.rule != VerifySettings.rule:
            raise UserError(f"verify.rule={self.rule} and verify._target_ each name a rule. Drop one.")
        return instantiate("verify", self._target_, Rule, self.options)  # type: ignore[type-abstract]


@dataclass
class CacheSettings:
    """The `cache.*` settings."""

    dtype: str = "auto"


@dataclass
class SweepSettings:
    """The `sweep.*` settings."""

    speeds: list[float] = field(default_factory=list)
    most_k: int | None = None  # the sweep finds the best K up to this one
    search_prompts: str | None = None  # on these


@dataclass
class CompareSettings:
    """The `compare.*` settings."""

    drafters: list[str] = field(default_factory=list)
    policies: list[str] = field(default_factory=lambda: ["fixed", "tree", "auto"])


@dataclass
class ChatSettings:
    """The `chat.*` settings."""

    system: str | None = None
    colour: bool | None = None


@dataclass
class PeerSettings:
    """The `peer.*` settings."""

    build: str | None = None
    drafter: str | None = None
    k: int = 2


@dataclass
class ReplaySettings:
    """The `replay.*` settings."""

    trace: str | None = None
    thresholds: list[float] = field(default_factory=lambda: [0.2, 0.4, 0.6])

    def __post_init__(self) -> None:
        for threshold in self.thresholds:
            check_range("replay.thresholds", threshold, 0, 1)


@dataclass
class AblateSettings:
    """The `ablate.*` settings."""

    blocks: list[int] = field(default_factory=lambda: [3, 15])  # beside train.block


@dataclass
class AdaptSettings:
    """The `adapt.*` settings."""

    source: str = "shipped"
    source_target: str | None = None  # the model that the source was trained for, if its config does not say
    minutes: float = 5.0

    def __post_init__(self) -> None:
        check_range("adapt.minutes", self.minutes, *RANGES["minutes"])


@dataclass
class PlanSettings:
    """The `plan.*` settings."""

    requests: int = 1


@dataclass
class ConvertSettings:
    """The `convert.*` settings."""

    experts: str = "q4_k"
    drafter: str | None = None


@dataclass
class OffloadSettings:
    """The `offload.*` settings."""

    experts: int | None = None
    layers: int | None = None
    cache_gib: float | None = None

    def __post_init__(self) -> None:
        check_least("offload.experts", self.experts, 0)
        check_least("offload.layers", self.layers, 0)
        check_range("offload.cache_gib", self.cache_gib, 1e-9, 1e9)


@dataclass
class SelftestSettings:
    """The `selftest.*` settings."""

    architectures: list[str] = field(default_factory=lambda: [name for name in ARCHITECTURES if name.startswith("sm_")])
    only: list[str] = field(default_factory=list)
    slice: bool | None = None
    logprobs: str | None = None


@dataclass
class TrafficSettings:
    """The `traffic.*` settings."""

    clients: list[int] = field(default_factory=lambda: [1, 8, 32])

    def __post_init__(self) -> None:
        for clients in self.clients or [0]:
            check_range("traffic.clients", clients, 1, 1024)


@dataclass
class Settings:
    """The whole command line."""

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
    min_p: float = 0.0
    logit_bias: Any = None  # like json_schema and tools, this is JSON or its file, and is kept as JSON
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None
    stop: Any = field(default_factory=list)  # one string, or a list
    stop_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    thinking: bool | None = None
    json_schema: Any = None
    tools: Any = None
    tool_choice: str = "auto"
    regex: str | None = None
    draft_forced: bool = True

    repeats: int | None = None
    sweep: SweepSettings = field(default_factory=SweepSettings)
    compare: CompareSettings = field(default_factory=CompareSettings)
    tune: TuneSettings = field(default_factory=TuneSettings)
    chat: ChatSettings = field(default_factory=ChatSettings)
    peer: PeerSettings = field(default_factory=PeerSettings)
    replay: ReplaySettings = field(default_factory=ReplaySettings)
    predict: PredictSettings = field(default_factory=PredictSettings)
    ablate: AblateSettings = field(default_factory=AblateSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    adapt: AdaptSettings = field(default_factory=AdaptSettings)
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
        if self.seed == -1 and not self.kind.trains:  # as in llama.cpp and vLLM
            self.seed = None
        task, self.seeded = self.kind, self.seed is not None
        if self.seed is None and not task.serves:  # a server gives each request its own seed
            self.seed = (self.train.seed or 0) if task.trains else fresh_seed()
        if task.trains and self.seed is not None:
            self.train = replace(self.train, seed=self.seed)
        if task.carries:
            minutes = None if self.train.steps else self.adapt.minutes
            self.train = replace(self.train, start=self.adapt.source, minutes=minutes)
        if not task.trains:  # such a run records values that it never reads, and resumes only if they stay the same
            inherit(self.train, {})
        if self.target.path is not None:  # the files say what the model is, so no preset applies
            self.target.name, self.target.preset = "", Preset()
        if self.max_new_tokens is None:
            self.max_new_tokens = task.tokens
        stops = [] if self.stop is None else self.stop if isinstance(self.stop, list) else [self.stop]
        self.stop = [str(stop) for stop in stops]
        for name in ("logit_bias", "json_schema", "tools"):
            setattr(self, name, json_text(name, getattr(self, name)))
        if task.timed:
            check_least("max_new_tokens", self.max_new_tokens, 2)
        check_device(self.device)
        choose_cache(self.target, self.cache.dtype)
        check_choice("split", self.split, ["layers", "heads", "experts"])
        if self.split == "experts" and self.task != "predict":
            raise UserError("split=experts describes other engines, for task=predict. Use split=heads or layers.")
        for name in ("threads", "repeats", "prefill_chunk"):
            check_least(name, getattr(self, name), 1)
        check_least("peer.k", self.peer.k, 1)
        check_least("plan.requests", self.plan.requests, 1)
        if not task.modelled and self.hardware != Hardware():
            raise UserError(
                "`hardware` describes a machine for task=plan and task=predict. Others run here, so drop it."
            )
        for speed in self.sweep.speeds:
            check_least("sweep.speeds", speed, 0.01)
        if (sources := sum(source is not None for source in (self.prompt, self.prompt_ids, self.prompts))) > 1:
            raise UserError("Give only one of prompt, prompt_ids and prompts.")
        if task.serves and (sources or self.max_new_tokens == 0):
            raise UserError("task=serve answers its clients. Drop prompt, prompt_ids, prompts and max_new_tokens=0.")
        if not task.serves:
            self.server.api_key = None  # so that it is not recorded
        self.settle_most_k()
        # Where the text depends on the drafts, a seed repeats only if their lengths do, and auto's follow the clock.
        steady = not self.keeps_text or task.finds_k or self.policy.k is not None
        self.policy.name = self.policy.name or ("tree" if self.policy.nodes else "fixed" if steady else "auto")
        if self.policy.build().needs_trees and (obstacle := tree_obstacle([rule_for(self.sampling())])):
            raise UserError(obstacle)

    @property
    def kind(self) -> Task:
        return task_named(self.task)

    @property
    def classes(self) -> dict[str, str]:
        """The user's losses and heads, by their settings."""
        named = {"drafter.head": self.drafter.head, "train.head": self.train.head, "train.loss": self.train.loss}
        return {setting: name for setting, name in named.items() if name and name not in LOSSES}

    @property
    def keeps_text(self) -> bool:
        return rule_for(self.sampling()).keeps_text

    @property
    def constrains(self) -> bool:
        """Whether the task can follow a grammar. A sweep finds its K by replay, which knows no forced tokens."""
        return "constraint" in self.kind.reads.split() and self.sweep.most_k is None

    def settle_most_k(self) -> None:
        """Checks or fills in sweep.most_k. A sweep finds its K unless a policy is given, or the text depends on K."""
        check_range("sweep.most_k", self.sweep.most_k, 1, LONGEST_BLOCK)
        finds = self.kind.finds_k and self.keeps_text
        if self.sweep.most_k is None:
            self.sweep.most_k = MOST_K if finds and self.policy == PolicySettings() else None
        elif not finds or not self.policy.build().leaves_k:
            raise UserError(
                "sweep.most_k is for a sweep that finds its own K. Drop it, or drop `policy` and verify.rule."
            )

    def machine(self, group: ProcessGroup | None = None) -> Machine:
        experts, layers, cache = offload = self.offload.experts, self.offload.layers, self.offload.cache_gib
        if group and any(offload):
            raise UserError("`offload` is for one process. Under torchrun each rank's share stays on its device.")
        return Machine(
            self.kernels, self.threads, self.device, self.overcommit, experts, layers, self.split, group, cache
        )

    def sampling(self) -> Sampling:
        names = "max_new_tokens temperature top_k top_p seed stop stop_ids ignore_eos".split()
        names += "repetition_penalty frequency_penalty presence_penalty min_p json_schema regex draft_forced".split()
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        return Sampling(rule=self.verify.built, logit_bias=json.loads(self.logit_bias or "{}"), **given)


def json_text(name: str, value: Any) -> str | None:
    """Returns a setting as JSON, from JSON, a file's name, or a config's own mapping or list."""
    if value is None:
        return None
    if isinstance(value, str) and not value.lstrip().startswith(("{", "[")):
        if not os.path.exists(file := Path(value).expanduser()):
            raise UserError(f"{name}={shown(value)} is neither JSON nor a file. Check it.")
        name, value = value, read_bytes(file)
    try:
        return json.dumps(json.loads(value) if isinstance(value, str | bytes) else value, ensure_ascii=False)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{name} is not valid JSON ({error}). Mend it. A shell needs single quotes around JSON."
        ) from error
