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
}
