"""Finds the settings that the chosen models give nothing to act on. Their headers are enough to tell."""

from collections.abc import Mapping

import torch

from drafter.lookup.drafters import NgramSpec
from drafter.mtp import MtpSpec
from drafter.small_model import SmallModelSpec
from drafter.trained import TrainedSpec
from spec.cli.settings import MOST_K, Settings
from spec.cli.unused import refusal, warn
from spec.loading.options import TargetSettings
from spec.loading.resolve import ResolvedOptions
from spec.prompts.thinking import no_switch
from target.checkpoint.kinds import FLOATS
from target.checkpoint.weight import Weight
from target.machine.names import TRITON
from target.models.footprint import TABLES, UNROUNDED


def check_suited(settings: Settings, resolved: ResolvedOptions) -> None:
    check_target(settings, resolved)
    check_drafter(settings, resolved)


def check_target(settings: Settings, resolved: ResolvedOptions) -> None:
    target, architecture = settings.target, resolved.architecture
    check_quant("target.quant", target.quant, resolved.checkpoint.weights)
    # With no GPU, the loader refuses all offloading.
    on_gpu = settings.kind.modelled or settings.kernels in TRITON or torch.cuda.is_available()
    if settings.offload.experts and on_gpu and architecture.native and not architecture.experts:
        raise refusal("offload.experts", f"{resolved.label} has no routed experts, only layers for offload.layers")
    for name in ("latent_eps", "indexer"):
        if getattr(target, name) == getattr(TargetSettings, name):
            continue
        if "kv_lora_rank" not in resolved.checkpoint.config:
            warn([f"target.{name}"], f"{resolved.label} has no latent attention")
        elif not architecture.native:
            raise refusal(f"target.{name}", "transformers runs this model as its config says")
    if target.repack is not None and not architecture.native:
        warn(["target.repack"], "transformers holds the weights")
    if settings.thinking is not None and not settings.prompt_ids and not (traits := resolved.tokenizer.traits()).switch:
        if settings.thinking != traits.thinks:
            raise refusal("thinking", no_switch(traits))
        warn(["thinking"], "the chat template has no such switch")


def check_drafter(settings: Settings, resolved: ResolvedOptions) -> None:
    asked, drafter = settings.drafter, resolved.drafter
    if isinstance(drafter, SmallModelSpec):
        check_quant("drafter.quant", asked.quant, drafter.checkpoint.weights)
        if asked.borrow and asked.name == "mix":  # which the settings alone did not show to be a small model
            raise refusal("drafter.borrow", "a small model keeps its own embedding and head")
    if asked.borrow and asked.name == "mix" and isinstance(drafter, MtpSpec | NgramSpec):
        warn(["drafter.borrow"], "this drafter has no embedding or head")
    if isinstance(drafter, TrainedSpec):
        config = drafter.config
        check_quant("drafter.quant", asked.quant, drafter.weights)
        if asked.sliding_window_non_causal is not None and not any(
            mask.window for mask in getattr(config, "masks", ())
        ):
            warn(["drafter.sliding_window_non_causal"], "this drafter has no sliding layer")
        if asked.d2t is not None and config.draft_vocab == config.vocab:
            warn(["drafter.d2t"], "this drafter has the whole vocabulary")
    if settings.sweep.most_k not in (None, MOST_K) and (resolved.usual_k or isinstance(drafter, NgramSpec)):
        warn(["sweep.most_k"], "a sweep looks for no K with lookup, or where the preset gives one")


def check_quant(key: str, quant: str | None, weights: Mapping[str, Weight]) -> None:
    """Only floats are packed, so a file that holds none keeps its own types."""
    kept = *TABLES, *UNROUNDED
    kinds = {weight.kind for name, weight in weights.items() if len(weight.shape) > 1 and not name.endswith(kept)}
    if quant not in (None, "none") and kinds != {quant} and kinds.isdisjoint(FLOATS):
        raise refusal(key, f"only floats are packed, and this file's matrices are {' and '.join(sorted(kinds))}")
