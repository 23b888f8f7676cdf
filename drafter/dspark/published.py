"""The published sizes of the usual drafters, so that memory can be planned before one is downloaded."""

from typing import Any

from drafter.dspark.config import AttentionMask, DSparkConfig
from target.layers.gqa import Heads

COMMON: dict[str, Any] = {
    "width": 12288,
    "anchor_first": True,
    "markov": "vanilla",
    "rank": 256,
    "confidence": True,
    "confidence_with_markov": True,
}
QWEN: dict[str, Any] = {"eps": 1e-6, "theta": 1e7, "context": 1 << 18, "vocab": 248320, "mask_token": 248077}
QWEN_27B = QWEN | {"mask_token": 248070}  # but for Qwen3.5's
GEMMA: dict[str, Any] = QWEN | {"theta": 1e6, "vocab": 262144, "mask_token": 4, "logit_cap": 30.0}
GLM: dict[str, Any] = {"eps": 1e-5, "theta": 1e4, "context": 1 << 20, "vocab": 154880, "mask_token": 154856}


def dflash(
    hidden: int, width: int, depth: int, window: int, taps: tuple[int, ...], queries: int = 32, **keys: Any
) -> DSparkConfig:
    """Returns a drafter of z-lab's design, whose layers slide and are causal, but for the last."""
    usual = {
        "format": "z-lab",
        "heads": Heads(hidden, queries, 8, 128, normed=True, biased=False),
        "masks": (*[AttentionMask(window, causal=True, trailing=True)] * (depth - 1), AttentionMask()),
        "draft_vocab": keys["vocab"],
        "slots": 16,
        "anchor_first": False,
        "markov": None,
        "rank": 0,
        "confidence_with_markov": False,
    }
    return DSparkConfig(width=width, taps=taps, **usual | keys)


def dflash2(hidden: int, width: int, depth: int, taps: tuple[int, ...], **keys: Any) -> DSparkConfig:
    """Every layer slides, and none is causal."""
    own = {"slots": 8, "conv_taps": 2, "conv_group": 16, "selector_rank": 256, "shortlist": 16}
    return dflash(hidden, width, depth, 2048, taps, masks=(AttentionMask(2048, trailing=True),) * depth, **own, **keys)


TAPS_OF_32, TAPS_OF_40 = (2, 6, 10, 14, 18, 22, 26, 30), (2, 7, 12, 17, 23, 28, 33, 38)
PUBLISHED = {
    "RedHatAI/GLM-5.2-speculator.dspark": DSparkConfig(
        format="speculators",
        heads=Heads(6144, 64, 64, 64, normed=True, biased=False),
        masks=(AttentionMask(2048, causal=True),) * 3,
        eps=1e-5,
        theta=8e6,
        context=1 << 20,
        vocab=154880,
        draft_vocab=154880,
        taps=(2, 20, 39, 58, 75),
        slots=8,
        mask_token=154856,
        **COMMON,
    ),
    "deepseek-ai/dspark_qwen3_8b_block7": DSparkConfig(
        format="DeepSpec",
        heads=Heads(4096, 32, 8, 128, normed=True, biased=False),
        masks=(AttentionMask(),) * 5,
        eps=1e-6,
        theta=1e6,
        context=40960,
        vocab=151936,
        draft_vocab=151936,
        taps=(2, 10, 18, 26, 34),
        slots=7,
        mask_token=151669,
        **COMMON,
    ),
    "z-lab/Qwen3.5-4B-DFlash": dflash(2560, 9216, 6, 4096, TAPS_OF_32, **QWEN),
    "z-lab/Qwen3.5-9B-DFlash": dflash(4096, 12288, 6, 4096, TAPS_OF_32, **QWEN),
    "z-lab/Qwen3.5-27B-DFlash": dflash(5120, 17408, 6, 4096, (2, 11, 19, 28, 36, 45, 53, 62), **QWEN),
    "z-lab/Qwen3.6-27B-DFlash": dflash(5120, 17408, 5, 2048, (2, 17, 32, 47, 62), **QWEN_27B),
    "z-lab/Qwen3.8-27B-DFlash2": dflash2(5120, 17408, 5, (6, 20, 34, 48, 62), **QWEN_27B),
    "z-lab/Qwen3.5-35B-A3B-DFlash": dflash(2048, 6144, 6, 4096, TAPS_OF_40, **QWEN),
    "incoai/Qwen3.6-35B-A3B-DFlash2": dflash2(2048, 6144, 6, TAPS_OF_40, **QWEN),
    "z-lab/gemma-4-26B-A4B-it-DFlash": dflash(
        2816, 5632, 5, 2048, (2, 7, 12, 18, 23, 28), embedding_scale=2816**0.5, **GEMMA
    ),
    "z-lab/gemma-4-31B-it-DFlash": dflash(
        5376, 10752, 5, 2048, (2, 13, 24, 36, 47, 58), queries=64, embedding_scale=5376**0.5, **GEMMA
    ),
    "incoai/GLM-5.3-Flash-DFlash2": dflash2(4096, 12288, 5, (6, 15, 25, 34, 43), **GLM),
}
