"""Every setting of the command line, with its type, its default and its description.

--help shows the descriptions, and `python -m spec.cli.reference docs/settings.md` copies them to the manual.
This module and all that it imports leave torch out, so that the help and a mistake are answered at once.
"""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drafter.constants import LONGEST_BLOCK, LOSS_NAMES
from drafter.settings import DrafterSettings
from drafter.train.recipe import TrainSettings, inherit
from spec.cli.groups import (
    AblateSettings,
    AdaptSettings,
    CacheSettings,
    ChatSettings,
    CompareSettings,
    ConvertSettings,
    OffloadSettings,
    PlanSettings,
    ReplaySettings,
    SelftestSettings,
    SpeedsSettings,
    SweepSettings,
)
from spec.cli.peer import PeerSettings
from spec.cli.predicting import PredictSettings
from spec.cli.speculating import LookupSettings, PolicySettings, VerifySettings
from spec.cli.task import Task, task_named
from spec.cli.traffic import TrafficSettings
from spec.cli.tuning import TuneSettings
from spec.engine.options import EngineOptions
from spec.loading.options import Machine, Preset, TargetSettings, checked_quant, choose_cache, choose_quant
from spec.server.settings import ServerSettings
from spec.verify import rule_for, tree_obstacle
from target.base.errors import UserError, check_choice, check_least, check_range, shown
from target.base.files import read_bytes
from target.kernels.names import check_kernels_name
from target.machine.names import check_device
from target.machine.placement import Hardware
from target.step.sampling import Sampling, fresh_seed, several

if TYPE_CHECKING:
    from target.parallel.group import ProcessGroup

MOST_K = 8


@dataclass
class Settings:
    """The whole command line."""

    task: str = "generate"
    """What to run. See docs/settings.md#tasks."""
    target: TargetSettings = field(default_factory=TargetSettings)
    drafter: DrafterSettings = field(default_factory=DrafterSettings)
    policy: PolicySettings = field(default_factory=PolicySettings)
    lookup: LookupSettings = field(default_factory=LookupSettings)
    verify: VerifySettings = field(default_factory=VerifySettings)
    cache: CacheSettings = field(default_factory=CacheSettings)

    prompt: str | None = None
    """One prompt, as text. It needs only the shell's quoting, and quotes around the whole value are dropped. Give only
    one of `prompt`, `prompt_ids` and `prompts`."""
    prompt_ids: list[int] | None = None
    """One prompt, as token ids such as `[1,2,3]`."""
    prompts: str | None = None
    """A file of prompts. With no prompt given, `generate` uses one bundled prompt, and the timing tasks use nine. See
    docs/prompts.md."""

    max_new_tokens: int | None = None
    """The most tokens in an answer. The default is 128, and 48 for a sweep and the doctor. A chat may fill the
    context, and a replayed conversation follows its recording."""
    temperature: float = 0.0
    """The sampling temperature, where 0 takes the likeliest token. The bias and the penalties apply first, and then
    `temperature`, `min_p`, `top_k` and `top_p`, in that order."""
    top_k: int = 0
    """Samples from this many of the likeliest tokens. 0 turns it off."""
    top_p: float = 1.0
    """Samples from the fewest tokens that hold this share of the probability."""
    min_p: float = 0.0
    """Leaves out the tokens whose probability is below this share of the likeliest one's."""
    logit_bias: Any = None
    """Numbers to add to the logits, by token id, as JSON or its file: `'logit_bias={"13": -5}'`."""
    repetition_penalty: float = 1.0
    """Divides a positive logit, or multiplies a negative one, for each token that is in the prompt or the text."""
    frequency_penalty: float = 0.0
    """Is subtracted from a token's logit for each time that it has been generated."""
    presence_penalty: float = 0.0
    """Is subtracted once from the logit of each token that has been generated."""
    seed: int | None = None
    """The seed of the first prompt, from which later prompts derive their own. By default, or with -1, a fresh one is
    drawn and recorded. In training it sets `train.seed`."""
    stop: Any = field(default_factory=list)
    """A string that ends the answer, or several, as `'stop=["a","b"]'`."""
    stop_ids: list[int] = field(default_factory=list)
    """Further tokens that end the answer."""
    ignore_eos: bool = False
    """Whether to ignore the checkpoint's stop tokens."""
    thinking: bool | None = None
    """Turns the model's thought on or off, through its template's own switch. See docs/constraints.md#thinking."""
    json_schema: Any = None
    """A JSON Schema that the answer must follow, as JSON or its file. See docs/constraints.md."""
    tools: Any = None
    """The tools that the model may call, in OpenAI's form, as JSON or its file."""
    tool_choice: str = "auto"
    """Whether the model must call a tool: `auto`, `none`, `required`, or a tool's name."""
    regex: str | None = None
    """A regular expression that the whole answer must match. Quotes around it are part of it."""
    draft_forced: bool = True
    """Whether a token that the grammar forces is used as a draft, which costs nothing and cannot fail."""

    repeats: int | None = None
    """How many times each prompt is timed. By default it is enough for five trials."""
    sweep: SweepSettings = field(default_factory=SweepSettings)
    speeds: SpeedsSettings = field(default_factory=SpeedsSettings)
    compare: CompareSettings = field(default_factory=CompareSettings)
    tune: TuneSettings = field(default_factory=TuneSettings)
    chat: ChatSettings = field(default_factory=ChatSettings)
    """`task=chat` reads messages from the terminal, after any `prompt`, and reuses the cache from turn to turn. Each
    answer ends with its speed and accepted length. Ctrl-C stops an answer, `/reset` starts again, and `/exit` or Ctrl-D
    leaves. When the context is full, the older half of the conversation is forgotten at once, so that the next turns
    find their cache. Files are written only with `out`."""
    peer: PeerSettings = field(default_factory=PeerSettings)
    replay: ReplaySettings = field(default_factory=ReplaySettings)
    predict: PredictSettings = field(default_factory=PredictSettings)
    ablate: AblateSettings = field(default_factory=AblateSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    """The defaults are for a new DSpark of SmolLM2-135M. A large target is one whose hidden size is 2,048
    or more. A refit and `task=adapt` keep the shape of the drafter that they start from, and choose their own corpus
    size and rate, as adapting does its loss. See docs/training.md."""
    adapt: AdaptSettings = field(default_factory=AdaptSettings)
    plan: PlanSettings = field(default_factory=PlanSettings)
    hardware: Hardware = field(default_factory=Hardware)
    """These describe a machine for `task=plan` and `task=predict`. Other tasks run on this one."""
    convert: ConvertSettings = field(default_factory=ConvertSettings)
    selftest: SelftestSettings = field(default_factory=SelftestSettings)
    server: ServerSettings = field(default_factory=ServerSettings)
    """The decoding settings are the defaults of the server's requests."""
    traffic: TrafficSettings = field(default_factory=TrafficSettings)

    device: str = "auto"
    """Where the models run: `cpu`, `cuda`, `cuda:0,1` or `mps`. `auto` takes the GPUs if they work and have room. See
    docs/devices.md#placement."""
    split: str = "layers"
    """How the ranks that torchrun starts divide the target: by `layers` or by `heads`. A forecast also takes `experts`.
    See docs/devices.md#several-processes."""
    offload: OffloadSettings = field(default_factory=OffloadSettings)
    kernels: str = "auto"
    """Forces `avx512_vnni`, `avx512`, `avx2_vnni`, `avx2`, `neon`, `portable`, `triton`, `triton_unfused` or `torch`.
    `triton_unfused` turns off the fused GPU kernels, and `torch` means the slow reference kernels."""
    threads: int | None = None
    """The number of CPU threads. The default is torch's count, within a container's CPU quota, and ranks on one machine
    share its cores."""
    context: int | None = None
    """The most tokens in a request. The default is 8,192, or the model's if that is less. A server's is the model's
    own, as far as memory allows. On a GPU, `bench`, `sweep` and `compare` fit it to their prompts."""
    prefill_chunk: int | None = None
    """The prompt tokens in a step. The default is 128, and from 512 to 4,096 on GPUs. See docs/devices.md#placement."""
    out: str | None = None
    """The folder for the results, which by default is a new one in `runs/`. It must be empty, or hold this run
    unfinished. See docs/experiments.md#resuming."""
    download: bool = False
    """Whether to allow a download of over 2 GB."""
    overcommit: bool = False
    """Whether to allow a model that is larger than memory."""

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
        if self.max_new_tokens is None and not self.replays:
            self.max_new_tokens = task.tokens
        self.stop = [*map(str, several(self.stop))]
        for name in ("logit_bias", "json_schema", "tools"):
            setattr(self, name, json_text(name, getattr(self, name)))
        if task.timed:
            check_least("max_new_tokens", self.max_new_tokens, 2)
        check_device(self.device)
        check_kernels_name(self.kernels)
        choose_quant(self.target)
        checked_quant("drafter.quant", self.drafter.quant or "none", self.target)
        choose_cache(self.target, self.cache.dtype)
        EngineOptions(self.context, prefill_chunk=self.prefill_chunk, lookup_memory=self.lookup.memory)
        check_choice("split", self.split, ["layers", "heads", "experts"])
        if self.split == "experts" and self.task != "predict":
            raise UserError("split=experts describes other engines, for task=predict. Use split=heads or layers.")
        for name in ("threads", "repeats"):
            check_least(name, getattr(self, name), 1)
        check_least("peer.k", self.peer.k, 1)
        check_least("plan.requests", self.plan.requests, 1)
        if not (task.modelled or self.tune.url) and self.hardware != Hardware():
            raise UserError(
                "`hardware` describes a machine for task=plan, task=predict and tune.url. Others run here, so drop it."
            )
        for speed in self.sweep.speeds:
            check_least("sweep.speeds", speed, 0.01)
        check_least("sweep.slow_speed", self.sweep.slow_speed, 0.01)
        if (sources := sum(source is not None for source in (self.prompt, self.prompt_ids, self.prompts))) > 1:
            raise UserError("Give only one of prompt, prompt_ids and prompts.")
        if task.serves and (sources or self.max_new_tokens == 0):
            raise UserError("task=serve answers its clients. Drop prompt, prompt_ids, prompts and max_new_tokens=0.")
        if not task.serves:
            self.server.api_key = None  # so that it is not recorded
        self.settle_most_k()
        # Where the text depends on the drafts, a seed repeats only if their lengths do, and auto's follow the clock.
        steady = not self.keeps_text or task.finds_k or self.policy.k is not None
        given = self.policy != PolicySettings()
        self.policy.name = self.policy.name or ("tree" if self.policy.nodes else "fixed" if steady else "auto")
        if given and self.policy.build().needs_trees and (obstacle := tree_obstacle([rule_for(self.sampling())])):
            raise UserError(obstacle)

    @property
    def kind(self) -> Task:
        return task_named(self.task)

    @property
    def replays(self) -> bool:
        """Whether the run replays conversations, whose recorded replies give its lengths."""
        return self.task == "traffic" and self.traffic.conversations is not None

    @property
    def classes(self) -> dict[str, str]:
        """The user's losses and heads, by their settings."""
        named = {"drafter.head": self.drafter.head, "train.head": self.train.head, "train.loss": self.train.loss}
        return {setting: name for setting, name in named.items() if name and name not in LOSS_NAMES}

    @property
    def corpus(self) -> list[str]:
        """The files and folders that lookup draws on in this task."""
        return self.lookup.corpus if "lookup.corpus" in self.kind.reads.split() else []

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

    def machine(self, group: "ProcessGroup | None" = None) -> Machine:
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
