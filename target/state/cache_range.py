"""Tells from a model's weights whether its keys and values are too small for a float16 KV cache.

A value that is too large becomes NaN as it is stored, and fails its request. A small one cannot be judged there:
trained models have idle heads and unused tokens, whose values round to zero harmlessly. Below 2**-14, float16 is wrong
by up to 2**-25, and that matters only where the weights that read the cache magnify it.
"""

import logging
import math
import re
from collections.abc import Mapping

import numpy as np

from target.base.errors import UserError
from target.checkpoint.weight import Weight

log = logging.getLogger(__name__)

MOST_GAIN = 1024  # trained weights have about 1
SAMPLED_ROWS = 32  # each has a weight for every value, and together they meet every group of query heads
READER = re.compile(r".*\.self_attn\.(q_\w+|o_\w+|(k|v|kv)_b_proj)\.weight")
INDEX_NORM = re.compile(r".*\.indexer\.kv?_norm\.weight")  # only the ranks of its scores count, however small they are


def gain(weight: Weight) -> float:
    """Returns the most that a norm, or a sample of a matrix's rows, multiplies an input of unit size by."""
    rows = weight.read_rows(np.arange(0, weight.rows, -(-weight.rows // SAMPLED_ROWS))).double()
    weight.release()
    return float(rows.abs().max() if len(weight.shape) == 1 else rows.norm(dim=1).max())


def magnifies(name: str, weight: Weight) -> bool:
    if INDEX_NORM.fullmatch(name):
        return 0 < gain(weight) < 1 / MOST_GAIN
    return bool(READER.fullmatch(name)) and MOST_GAIN < gain(weight) < math.inf


def safe_cache(cache: str, weights: Mapping[str, Weight]) -> str:
    """Returns the `cache.dtype` to use. Where float16 would lose the keys or values, `auto` becomes f32."""
    if cache not in ("auto", "f16") or not (name := next((n for n in weights if magnifies(n, weights[n])), None)):
        return cache
    problem = f"The scale of {name} shows keys or values too small for float16"
    if cache == "f16":
        raise UserError(f"{problem}, so cache.dtype=f16 would change the text. Use cache.dtype=f32 or bf16.")
    log.warning("%s, so this run uses cache.dtype=f32. cache.dtype=bf16 takes half the memory.", problem)
    return "f32"
