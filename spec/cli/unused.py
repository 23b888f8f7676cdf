"""Finds the settings that a command gives and its run would not use. None passes in silence.

One is refused if the result would then differ from what was asked, and otherwise gets a warning.
"""

import logging
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from drafter.corrections import Corrections
from spec.cli.settings import Settings
from spec.cli.task import TASKS
from target.base.errors import UserError
from target.machine.limits import launched

log = logging.getLogger(__name__)

DECODING = "decoding"  # stands for every top-level setting that GROUPS does not name
UNCONSTRAINED = "only generate, bench, compare and a sweep with policy.k follow a grammar"
# The names by which `Task.reads` and the table below speak of several settings.
GROUPS = {
    "model": "target.* cache.dtype download",
    "input": "prompt prompt_ids prompts",
    "length": "max_new_tokens ignore_eos",
    "constraint": "json_schema regex tools tool_choice draft_forced",
    "machine": "device split offload.* kernels threads overcommit",
    "batch": "context prefill_chunk",
    "corrections": " ".join(f"drafter.{name}" for name in vars(Corrections())),
    "others": "task out seed thinking repeats",
}


class Case(NamedTuple):
    """Settings that do nothing under some condition."""

    keys: str
    applies: Callable[[Settings], object]
    reason: str
    refused: bool = False


def in_task(*names: str) -> Callable[[Settings], bool]:
    return lambda s: s.task in names


def trains(*methods: str) -> Callable[[Settings], bool]:
    """The method of a run that starts from a drafter is known only if it is given."""
    return lambda s: s.kind.trains and (s.train.method or (None if s.train.start else "dspark")) in methods


def makes_drafter(s: Settings) -> bool:
    return s.task in ("train", "adapt")


def has_prompts(s: Settings) -> bool:
    return any(source is not None for source in (s.prompt, s.prompt_ids, s.prompts))


def drafter_of(s: Settings) -> str:
    usual = s.drafter.name == "dspark" and s.drafter.path is None and s.target.preset.without_dspark
    return usual or s.drafter.name


def tunes_server(s: Settings) -> bool:
    return s.task == "tune" and s.tune.external


def starts_server(s: Settings) -> bool:
    return tunes_server(s) and s.tune.url is None


def converts_target(s: Settings) -> bool:
    return s.task == "convert" and s.convert.drafter is None


def converts_drafter(s: Settings) -> bool:
    return s.task == "convert" and s.convert.drafter is not None


def has_own_drafter(s: Settings) -> object:
    """It is built, so that a mistake in its class is named first."""
    return s.drafter._target_ and import_module("spec.loading.plugins").own_drafter(s.drafter)


def registry() -> ModuleType:
    """Few cases need the kinds of drafter, whose modules import torch."""
    return import_module("drafter.registry")


def has_no_drafter(s: Settings) -> bool:
    return s.drafter.name == "none" and matches("drafter.name", s.kind.reads)


# A setting gets the first case that applies to it. With none, it is used if its task reads it.
CASES = [
    Case("drafter.options", lambda s: not s.drafter._target_, "it is for the class that drafter._target_ names", True),
    Case("policy.options", lambda s: not s.policy._target_, "it is for the class that policy._target_ names", True),
    # Tasks
    Case("json_schema regex tools tool_choice", in_task("serve"), "each client sends its own", True),
    Case("json_schema regex tools tool_choice", lambda s: not s.constrains, UNCONSTRAINED, True),
    Case("train.start train.minutes", in_task("adapt"), "task=adapt takes adapt.source and adapt.minutes", True),
    Case("adapt.minutes", lambda s: s.kind.carries and s.train.steps, "train.steps sets the length", True),
    Case(DECODING, makes_drafter, "the corpus is written with a sampling of its own", True),
    Case("max_new_tokens", makes_drafter, "train.answer_tokens sets the answers' length"),
    Case(
        "drafter.*",
        lambda s: s.task == "train" and not s.train.start,
        "task=train makes a drafter. To go on from one, give train.start",
    ),
    Case("split", lambda s: s.kind.data_parallel, "every rank trains with a whole target", True),
    Case("train.markov", in_task("ablate"), "task=ablate trains every head"),
    Case("train.markov", trains("dflash2", "dspine", "eagle3"), "only DSpark has a Markov head", True),
    Case(
        "train.rank",
        lambda s: trains("eagle3")(s) or (s.task == "train" and s.train.markov == "none"),
        "there is no Markov head",
    ),
    Case("train.conv", trains("dspark", "dspine", "eagle3"), "it is for train.method=dflash2", True),
    Case("train.shortlist", trains("dspark", "eagle3"), "it is for train.method=dflash2 or dspine", True),
    Case("train.draft_vocab", trains("dflash2", "dspine"), "DFlash2 and DSpine draft from the whole vocabulary"),
    Case("train.head_options", lambda s: not s.train.head, "it is for the class that train.head names", True),
    Case("input", lambda s: makes_drafter(s) and s.train.corpus, "train.corpus has its own prompts", True),
    Case("train.answer_tokens", lambda s: s.train.corpus, "train.corpus has its own answers"),
    Case("train.any_corpus", lambda s: not s.train.corpus, "it is for train.corpus"),
    Case("train.domains", lambda s: makes_drafter(s) and has_prompts(s), "the prompts are your own", True),
    Case(DECODING, in_task("doctor"), "task=doctor scores whole greedy answers", True),
    Case(
        "policy.*", lambda s: s.task == "doctor" and not s.policy.build().needs_trees, "task=doctor scores whole blocks"
    ),
    Case(
        "policy.*",
        lambda s: s.task == "compare" and "own" not in s.compare.policies,
        "task=compare takes compare.policies, where `own` means these settings",
        True,
    ),
    Case("policy.*", in_task("tune"), "task=tune chooses the policy", True),
    Case("verify.*", in_task("tune"), "task=tune tries only settings that keep the text", True),
    Case("tune.command tune.url", lambda s: s.task != "tune", "it is for task=tune", True),
    Case("stop_ids", tunes_server, "a server's API does not take it", True),
    Case("target.* drafter.* cache.dtype", starts_server, "the model is tune.command's, with tune.drafters", True),
    Case("machine batch lookup.*", tunes_server, "the server has settings of its own", True),
    Case("tune.drafters", lambda s: s.tune.url, "a running server is measured as it is", True),
    Case("tune.timeout", lambda s: s.task == "tune" and not tunes_server(s), "it is for tune.command and tune.url"),
    Case("tune.timeout", lambda s: s.task == "traffic" and not s.traffic.command, "it is for traffic.command"),
    Case("target.name target.path drafter.*", in_task("speeds"), "it times speeds.targets, each with its DSpark", True),
    Case("traffic.command", lambda s: s.task != "traffic", "it is for task=traffic", True),
    Case("input", lambda s: s.replays, "traffic.conversations gives the prompts", True),
    Case("traffic.clients", lambda s: s.replays and s.traffic.clients != [1], "a replay has one client", True),
    Case("stop_ids", lambda s: s.replays and s.traffic.command, "a server's API does not take it", True),
    Case("device", lambda s: s.task == "peer" and s.device != "cpu", "task=peer runs on the CPU", True),
    Case("sweep.search_prompts", lambda s: s.kind.finds_k and not s.sweep.most_k, "this sweep is given its K"),
    Case("peer.k", lambda s: s.task == "peer" and not s.peer.drafter, "it is the K of peer.drafter"),
    Case(
        f"drafter.* lookup.* input length {DECODING} seed thinking machine batch cache.dtype",
        lambda s: s.task == "replay" and s.replay.trace,
        "replay.trace is priced as it was recorded",
    ),
    Case(
        "model batch split offload.* overcommit",
        lambda s: s.task == "selftest" and not s.selftest.logprobs,
        "task=selftest loads a target only for selftest.logprobs",
    ),
    Case(
        "target.template target.dtype target.latent_eps target.indexer",
        converts_target,
        "the file does not hold it, so it belongs to the runs that use the file",
        True,
    ),
    Case("drafter.*", converts_target, "task=convert writes the target, unless convert.drafter is given"),
    Case("convert.experts drafter.quant", converts_drafter, "convert.drafter gives the file's type", True),
    Case("target.quant", converts_drafter, "only the drafter is written"),
    # The modelled tasks
    Case(
        "predict.bits predict.expert_bits", in_task("plan"), "task=plan counts the files' types, or target.quant", True
    ),
    Case(
        "predict.requests server.requests server.cache_tokens",
        in_task("plan"),
        "task=plan takes plan.requests and `context`",
        True,
    ),
    Case("predict.context", in_task("plan"), "task=plan takes `context`", True),
    Case("context plan.requests", in_task("predict"), "task=predict takes predict.context and predict.requests", True),
    Case(
        "offload.experts offload.layers",
        lambda s: s.kind.modelled and not s.hardware.card and (s.offload.experts or s.offload.layers),
        "it keeps weights off a GPU, and `hardware` names none, such as h200",
        True,
    ),
    Case(
        "device",
        lambda s: s.kind.modelled and s.device != "cpu" and s.hardware.name == "local" and not s.hardware.card,
        "this task describes the CPU unless `hardware` names a machine, such as h200",
        True,
    ),
    Case("split", lambda s: s.kind.modelled and s.hardware.count == 1, "the hardware is one device"),
    Case("split", in_task("plan"), "task=plan divides a model by layers only", True),
    Case("kernels", lambda s: s.task == "plan" and s.kernels == "torch", "task=plan assumes tuned kernels", True),
    Case("kernels threads", lambda s: s.task == "predict" and s.hardware.tflops, "`hardware` gives the speeds"),
    Case("target.adapter", lambda s: s.task == "predict" and s.target.adapter, "transformers is not modelled", True),
    Case("target.quant", lambda s: s.task == "predict" and s.predict.bits, "predict.bits replaces it", True),
    Case("policy.threshold policy.nodes policy._target_", in_task("predict"), "task=predict models a fixed K", True),
    Case("policy.lookup", in_task("predict", "replay", "doctor"), "this task takes one drafter alone"),
    Case("policy.name", lambda s: s.task == "predict" and s.policy.build().needs_trees, "trees are not modelled", True),
    Case(
        "policy.name",
        lambda s: s.task == "predict" and s.policy.build().adapts and drafter_of(s) != "ngram",
        "task=predict models a fixed K for this drafter",
    ),
    Case("policy.k", lambda s: s.task == "predict" and s.policy.k == 0, "task=predict needs a draft", True),
    Case("policy.k", lambda s: s.task == "predict" and s.predict.k, "predict.k replaces it"),
    Case(
        "predict.round_ms",
        lambda s: s.task == "predict" and s.predict.timed_speedup,
        "predict.timed_speedup already gives the round's cost",
        True,
    ),
    Case(
        "predict.timed_k",
        lambda s: (
            not any(getattr(s.predict, k) is not None for k in "timed_speedup round_ms verify_ms draft_ms".split())
        ),
        "it is the K of a timing, and none is given",
    ),
    Case(
        "drafter.path drafter.quant corrections",
        lambda s: s.task == "predict" and drafter_of(s) in ("ngram", "mtp"),
        "a forecast sizes this drafter from the target alone",
        True,
    ),
    Case("server.cache_gib", lambda s: s.kind.serves and not s.server.cache_dir, "it limits server.cache_dir"),
    Case("split", lambda s: not (s.kind.modelled or launched()), "it is for the ranks that torchrun starts", True),
    # Drafters and policies
    Case("drafter.path drafter._target_", has_no_drafter, "drafter=none loads no drafter", True),
    Case(
        "drafter.quant drafter.borrow drafter.head corrections policy.* lookup.* verify.*",
        has_no_drafter,
        "nothing is drafted",
    ),
    Case(
        "drafter.path drafter.quant drafter.borrow drafter.head corrections",
        has_own_drafter,
        "your own drafter gets only drafter.options",
        True,
    ),
    Case(
        "drafter.name",
        lambda s: s.drafter._target_ and s.drafter.name in registry().KINDS,
        "drafter._target_ replaces it",
    ),
    Case("drafter.borrow", lambda s: drafter_of(s) == "model", "a small model keeps its own embedding and head", True),
    Case(
        "drafter.borrow",
        lambda s: drafter_of(s) not in registry().DSPARK_KINDS,
        "this drafter has no embedding or head",
    ),
    Case(
        "policy.threshold policy.nodes policy.lookup",
        lambda s: s.policy._target_,
        "your own policy gets only policy.k and its options",
        True,
    ),
    Case("policy.name", lambda s: s.policy._target_, "policy._target_ replaces it"),
    Case(
        "policy.k", lambda s: s.policy.options.get("k", s.policy.k) != s.policy.k, "policy.options.k replaces it", True
    ),
    # Targets and decoding
    Case(
        "draft_forced",
        lambda s: s.constrains and not (s.json_schema or s.regex or s.tools or s.prompts),
        "there is no grammar to force a token",
    ),
    Case("target.name", lambda s: s.target.path is not None, "target.path replaces the preset"),
    Case("thinking target.template", lambda s: s.prompt_ids and not s.kind.trains, "prompt_ids take no template"),
    Case(
        "top_k top_p min_p", lambda s: not (s.temperature or s.kind.serves), "temperature=0 takes the likeliest token"
    ),
]


def matches(key: str, names: str) -> bool:
    """Returns whether a setting is among these keys, patterns and groups."""
    patterns = [pattern for name in names.split() for pattern in GROUPS.get(name, name).split()]
    decodes = "." not in key and all(key not in group.split() for group in GROUPS.values())
    return any(fnmatchcase(key, pattern) for pattern in patterns) or (decodes and DECODING in patterns)


def case_for(key: str, settings: Settings) -> Case | None:
    if case := next((case for case in CASES if matches(key, case.keys) and case.applies(settings)), None):
        return case
    if matches(key, f"task out {settings.kind.reads}"):
        return None
    readers = [name for name, task in TASKS.items() if matches(key, task.reads)]
    hint = f". It is for task={' or '.join(readers)}" if len(readers) in (1, 2) else ""
    return Case(key, bool, f"task={settings.task} does not use it{hint}")


def check_used(settings: Settings, given: Iterable[str], shared: bool = False) -> None:
    """Refuses or warns of each given setting that is unused. Those `shared` with other kinds of job only warn."""
    unused: dict[str, list[str]] = {}
    for key in given:
        if case := case_for(key, settings):
            name = key if key == "server.name" else key.removesuffix(".name")  # as in drafter=ngram
            if case.refused and not shared:
                raise refusal(name, case.reason)
            unused.setdefault(case.reason, []).append(name)
    for reason, names in unused.items():
        warn(names, reason)


def refusal(key: str, reason: str) -> UserError:
    return UserError(f"{key} cannot take effect: {reason}. Drop it.")


def warn(keys: list[str], reason: str) -> None:
    log.warning("%s %s no effect: %s.", ", ".join(keys), "have" if keys[1:] else "has", reason)
