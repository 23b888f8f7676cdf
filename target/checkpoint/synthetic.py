"""Random weights in any stored type, for checking and timing kernels without a checkpoint."""

import math
from pathlib import Path

import numpy as np
import torch

from target.checkpoint.kinds import DTYPES, block_of, dequantize
from target.checkpoint.weight import File, Weight

# Where a block keeps its 16-bit scale, if not first; and its second one, with the ratio that centres its values.
SCALE_AT = {"q2_k": 80, "q3_k": 108, "q6_k": 208, "tq1_0": 52, "tq2_0": 64}
BASE_AT = {"q4_1": (2, -7.5), "q5_1": (2, -15.5), "q2_k": (82, 1.5), "q4_k": (2, 7.5), "q5_k": (2, 15.5)}
BLOCKS, VALUES = 8191, 1_000_003  # after which a large weight repeats; primes, so that its rows differ


def set_scales(blocks: np.ndarray, kind: str, scales: np.ndarray) -> None:
    if kind == "iq1_m":  # a nibble at the top of each of the last four words
        nibbles = scales.astype(np.float16).view(np.uint16)[:, None] >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        return
    for at, ratio in [(SCALE_AT.get(kind, 0), 1.0), *([BASE_AT[kind]] if kind in BASE_AT else [])]:
        blocks[:, at : at + 2] = (scales * ratio).astype(np.float16)[:, None].view(np.uint8)


def random_blocks(kind: str, count: int, rng: np.random.Generator, spread: float) -> np.ndarray:
    """Returns blocks [count, bytes] with valid scales, and otherwise random bits."""
    if kind in DTYPES:
        values = torch.from_numpy(rng.standard_normal(count, np.float32) * np.float32(spread))
        return values.to(DTYPES[kind]).view(torch.uint8).view(count, -1).numpy()
    blocks = rng.integers(256, size=(count, block_of(kind)[1]), dtype=np.uint8)
    if kind == "mxfp4":
        blocks[:, 0] = rng.integers(120, 124, count)
    elif kind == "nvfp4":
        blocks[:, :4] = rng.integers(8, 24, (count, 4))
    else:
        scales = rng.uniform(0.5, 1.5, count) * rng.choice([-1, 1], count)
        set_scales(blocks, kind, scales)
        set_scales(blocks, kind, scales * spread / dequantize(blocks[:256], kind).std())
    return blocks


def random_weight(kind: str, shape: tuple[int, ...], seed: int = 0, header_only: bool = False) -> Weight:
    """Returns a weight whose product keeps its input's magnitude. If `header_only`, it has no bytes."""
    rng, spread, count = np.random.default_rng(seed), shape[-1] ** -0.5, math.prod(shape) // block_of(kind)[0]
    source: File | np.ndarray = File(Path())
    if not header_only:
        pool = random_blocks(
            kind, min(count, VALUES if kind in DTYPES else BLOCKS), rng, 1 if kind == "fp8" else spread
        )
        source = np.resize(pool, (count, pool.shape[1])).reshape(-1)
    if kind != "fp8":
        return Weight(source, 0, kind, shape)
    scales = torch.from_numpy(rng.uniform(0.5, 1.5, [-(-size // 128) for size in shape]) * spread).float()
    return Weight(source, 0, kind, shape, Weight.of(scales), (128, 128))
