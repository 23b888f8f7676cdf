"""The loop with the conveniences that people call: load, generate, stream and bench."""

from collections.abc import Iterable, Iterator
from os import PathLike
from typing import Any

from drafter.base import Drafter
from spec.bench import bench
from spec.load import load_models
from spec.loop import Loop
from spec.plan import Usage
from spec.policy import Fixed
from spec.precompile import precompile
from spec.prompts import Content, Prompt, prepare
from spec.ranks import Machine
from spec.request import Request
from spec.sources import DrafterSettings, Preset, TargetSettings, open_sources, presets
from target.sampling import Sampling


class Engine(Loop):
    @classmethod
    def load(
        cls,
        target: str | PathLike[str] = "glm_standin",
        drafter: str | PathLike[str] | Drafter | None = "dspark",
        *,
        drafter_path: str | PathLike[str] | None = None,
        policy: Fixed | None = None,
        dtype: str = "auto",
        quant: str | None = None,
        drafter_quant: str | None = None,
        kernels: str = "auto",
        threads: int | None = None,
        download: bool = False,
        overcommit: bool = False,
        device: str = "auto",
        cache_dtype: str = "auto",
        **options: Any,
    ) -> "Engine":
        """`target` is a preset, a folder, a GGUF file or a hub id. `drafter` is "dspark" for the target's usual one,
        "mtp", "ngram", "mix", "model" with `drafter_path`, a path or hub id, a `Drafter`, or None for the
        baseline. `options` are context, batch_size, prefill_chunk, cache_tokens and share_prefixes.
        """
        preset = presets().get(target) if isinstance(target, str) else None
        chosen = TargetSettings(
            preset=preset or Preset(), path=None if preset else str(target), dtype=dtype, quant=quant
        )
        if isinstance(drafter, Drafter) or drafter in (None, "none"):
            named = DrafterSettings("none")
        elif drafter in ("dspark", "mtp", "ngram", "mix", "model"):
            named = DrafterSettings(str(drafter), None if drafter_path is None else str(drafter_path), drafter_quant)
        else:
            named = DrafterSettings("dspark", str(drafter), drafter_quant)
        usage = Usage(**{name: value for name, value in options.items() if name != "share_prefixes"})
        sources = open_sources(chosen, named, policy or Fixed(), download, cache_dtype)
        models = load_models(chosen, sources, Machine(kernels, threads, device, overcommit), usage, download)
        engine = cls(*(models._replace(drafter=drafter) if isinstance(drafter, Drafter) else models), **options)
        precompile(engine)
        return engine

    def generate(self, prompt: Content, *, thinking: bool | None = None, **sampling: Any) -> Request:
        """Runs one prompt to its end. A prompt is text, chat messages or token ids; see `Sampling` for the rest."""
        request = self.add(Prompt(prompt).ids(self.tokenizer, thinking, self.context), Sampling(**sampling))
        for _ in self.follow(request):
            pass
        return request

    def stream(self, prompt: Content, *, thinking: bool | None = None, **sampling: Any) -> Iterator[str]:
        """As `generate`, but yields the text piece by piece."""
        yield from self.follow(
            self.add(Prompt(prompt).ids(self.tokenizer, thinking, self.context), Sampling(**sampling))
        )

    def follow(self, request: Request) -> Iterator[str]:
        """Steps until the request ends, yielding its new text. Leaving early aborts it."""
        shown = 0
        try:
            while True:
                if len(text := request.text) > shown:
                    yield text[shown:]
                    shown = len(text)
                elif request.finish_reason:
                    return
                else:
                    self.step()
        finally:
            self.abort(request)

    def bench(
        self, prompts: Iterable[Content], *, repeats: int | None = None, thinking: bool | None = None, **sampling: Any
    ) -> dict[str, Any]:
        """Times this engine against its baseline. Returns the figures that task=bench writes to summary.json."""
        listed = [Prompt(prompt) for prompt in ([prompts] if isinstance(prompts, str) else prompts)]
        return bench(self, prepare(listed, self, Sampling(**sampling), thinking), repeats).figures
