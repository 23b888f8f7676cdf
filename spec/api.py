"""`Engine`: the loop, with the calls that people use."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from drafter.base import Drafter
from drafter.registry import KINDS
from drafter.settings import DrafterSettings
from drafter.target_view import TargetSizes
from spec.bench.paired import bench
from spec.engine.loop import Loop, RequestFailed, checked_taps
from spec.engine.options import EngineOptions
from spec.engine.request import Request
from spec.loading.load import load
from spec.loading.options import Machine, Preset, TargetSettings, presets
from spec.loading.resolve import resolve
from spec.loading.tuned import tuned_for
from spec.policy.applied import AppliedPolicy, check_policy
from spec.policy.auto import Auto
from spec.policy.base import Fixed, Policy
from spec.prompts.corpus import read_corpus
from spec.prompts.fields import Notes, parse
from spec.prompts.files import read_prompts
from spec.prompts.records import Content, Prompt, prepare
from target.base.errors import UserError, check_least, shown, suggestion
from target.step.sampling import Sampling, several, whole

TOOL_OPTIONS = "tools", "tool_choice", "parallel_tool_calls"
FILE_NAME = re.compile(r"\S+\.(jsonl?|[ct]sv|txt|xlsx?|ods|parquet|gz)", re.IGNORECASE)


class Default(str):
    """An argument's default, which can be told from the same word given by a caller."""


USUAL = Default("dspark")


class Engine(Loop):
    """A target with its drafter and policy. It serves one thread at a time, and several can coexist."""

    @classmethod
    def load(
        cls,
        target: str | PathLike[str] = "glm_standin",
        drafter: str | PathLike[str] | Drafter | None = USUAL,
        *,
        drafter_path: str | PathLike[str] | None = None,
        policy: Policy | None = None,
        dtype: str = "auto",
        quant: str | None = None,
        drafter_quant: str | None = None,
        drafter_head: str | None = None,
        kernels: str = "auto",
        threads: int | None = None,
        download: bool = False,
        overcommit: bool = False,
        device: str = "auto",
        cache_dtype: str = "auto",
        indexer: bool = True,
        repack: bool | None = None,
        lookup_corpus: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
        **options: Any,
    ) -> "Engine":
        """Loads a target and its drafter.

        `target` is a preset, a folder, a GGUF file or a hub id. `drafter` is "dspark" for the target's usual one,
        "mtp", "ngram", "mix", "model" with `drafter_path`, a path or hub id, a `Drafter`, or None for the baseline.
        With no drafter or policy, it takes any choice of task=tune. If none is named and none is known,
        the target's MTP layer drafts, or else lookup.
        `options` are context, batch_size, prefill_chunk, cache_tokens, share_prefixes and lookup_memory.
        """
        preset = presets().get(target) if isinstance(target, str) else None
        chosen = TargetSettings(
            preset=preset or Preset(),
            path=None if preset else str(target),
            dtype=dtype,
            quant=quant,
            indexer=indexer,
            repack=repack,
        )
        check_policy(usual := policy or Auto())
        sizes = EngineOptions(lookup_texts=read_corpus([*map(str, several(lookup_corpus))]), **options)
        named = drafter_named(drafter, drafter_path, drafter_quant, drafter_head)
        machine = Machine(kernels, threads, device, overcommit)
        if unnamed := drafter is USUAL and named == DrafterSettings():
            named.optional = True
        if unnamed and policy is None and (choice := tuned_for(chosen, machine, cache_dtype)):
            named, usual = choice.drafter, choice.built()
            choice.announce("Giving a `drafter` or a `policy`")
        resolved = resolve(chosen, named, download, cache_dtype, usual.k, or_lookup=unnamed)
        engine = load(cls, resolved, usual, machine, sizes)
        if policy is None:  # auto's lengths follow the clock, so a seed would not repeat under verify.rule=ratio
            engine.steady = AppliedPolicy(Fixed(resolved.usual_k), engine.drafter)
        return engine

    def generate(self, prompt: Content, *, thinking: bool | None = None, **options: Any) -> Request:
        """Runs one prompt to its end. A prompt is text, chat messages or token ids.

        `options` are `tools`, `tool_choice`, `parallel_tool_calls` and the fields of `Sampling`.
        """
        request = self._start(prompt, thinking, options)
        for _ in self.follow(request):
            pass
        return request

    def stream(self, prompt: Content, *, thinking: bool | None = None, **options: Any) -> Iterator[str]:
        """Runs one prompt as `generate` does, and yields the text piece by piece."""
        yield from self.follow(self._start(prompt, thinking, options))

    def _start(self, prompt: Content, thinking: bool | None, options: dict[str, Any]) -> Request:
        tools, sampling = split_options(options)
        ids, format = Prompt(prompt, **tools).encode(self.tokenizer, thinking, self.context)
        return self.add(ids, replace(sampling, reply=format))

    def follow(self, request: Request) -> Iterator[str]:
        """Steps until the request ends, yielding its new text. Leaving early aborts it."""
        shown = 0
        try:
            while True:
                if len(text := request.text) > shown:
                    yield text[shown:]
                    shown = len(text)
                elif request.error:
                    raise request.error
                elif request.finish_reason:
                    return
                else:
                    with suppress(RequestFailed):  # each request holds its own error
                        self.step()
        finally:
            self.abort(request)

    def bench(
        self,
        prompts: Iterable[Content | Mapping[str, Any]] | PathLike[str],
        *,
        repeats: int | None = None,
        thinking: bool | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Times this engine against its baseline. Returns the figures that task=bench writes to summary.json.

        `prompts` is the `Path` of a prompt file, or a list of prompts or of records as such a file has them.
        """
        tools, sampling = split_options(options)
        check_least("repeats", repeats := None if repeats is None else whole("repeats", repeats), 1)
        listed = [replace(prompt, **tools) for prompt in prompts_in(prompts)]
        if self.running or self.waiting:
            raise UserError("The engine has unfinished requests, which would spoil the timing. Finish or abort them.")
        with self.memory.aside(self.policy), self.sources.forgetful():  # this answers conversations' earlier turns
            jobs = prepare(listed, self, sampling, thinking)
        skipped = len(listed) - sum(not job.turn for job in jobs)
        return bench(self, jobs, repeats).figures | {"skipped_prompts": skipped}

    @property
    def sizes(self) -> TargetSizes:
        """The target's `hidden` size, `depth` and `vocab`."""
        return TargetSizes.of(self.target.architecture)

    def hidden_states(self, prompt: Content, taps: Sequence[int], *, thinking: bool | None = None) -> Tensor:
        """Returns the target's residual stream as [tokens, taps, hidden], in float32 on the CPU.

        Tap t is the state after t layers, with no norm, so tap 0 is the embedding. Running requests are not affected.
        """
        if not (depths := checked_taps(taps, self.target.architecture.last_tap, "taps")):
            raise UserError("taps is empty. Give at least one depth.")
        ids = Prompt(prompt).ids(self.tokenizer, thinking, self.context)
        self.check(ids, Sampling(), new_tokens=0)
        return self.target.hidden_states(ids, depths, self.prefill_chunk)


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], Sampling]:
    known = [*TOOL_OPTIONS, *(field.name for field in fields(Sampling))]
    if unknown := next((name for name in options if name not in known), None):
        raise UserError(f"There is no option '{unknown}'.{suggestion(unknown, known)}")
    tools = {name: options[name] for name in TOOL_OPTIONS if options.get(name) is not None}
    return tools, Sampling(**{name: value for name, value in options.items() if name not in TOOL_OPTIONS})


def prompts_in(given: Any) -> list[Prompt]:
    if isinstance(given, PathLike):
        return read_prompts(Path(given).expanduser())
    if isinstance(given, str) and (FILE_NAME.fullmatch(given) or os.path.isfile(given)):
        raise UserError(f"{shown(given)} could be a file or a prompt. Give Path({given!r}) or [{given!r}].")
    items = given if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]
    notes = Notes()
    parsed = [
        parse(item, f"Prompt {n}", notes) if isinstance(item, Mapping) else Prompt(item)
        for n, item in enumerate(items, 1)
    ]
    notes.log()
    found = [prompt for prompt in parsed if prompt]
    if not found:
        raise UserError("There are no prompts. Give at least one.")
    return found


def drafter_named(
    drafter: object, path: str | PathLike[str] | None, quant: str | None, head: str | None
) -> DrafterSettings | Drafter | None:
    if drafter is None or isinstance(drafter, Drafter):
        return drafter
    if not isinstance(drafter, str | PathLike):
        raise UserError(f"drafter={shown(drafter)} is no drafter. Give a name, a path or an instance of spec.Drafter.")
    if drafter == "none":
        return None
    if drafter in KINDS:
        return DrafterSettings(str(drafter), None if path is None else str(path), quant, head=head)
    return DrafterSettings("dspark", str(drafter), quant, head=head)
