"""Finds a NaN or an infinity among a model's weights, without decoding the quantized ones."""

from collections.abc import Iterable

import numpy as np

from target.base.errors import UserError
from target.checkpoint.hf import Checkpoint
from target.checkpoint.kinds import FLOATS, QUANTIZED, block_of
from target.checkpoint.synthetic import SCALE_AT
from target.checkpoint.weight import Weight

HALF_SCALED = QUANTIZED - {"iq1_m", "mxfp4", "nvfp4"}  # the types whose blocks have a plain 16-bit scale
EXPONENT = 0x7C  # in a 16-bit float's high byte; all ones mark a NaN or an infinity
INFINITY, SIGN = {"f16": 0x7C00, "bf16": 0x7F80}, 0x8000


def is_finite(weight: Weight) -> bool:
    if weight.kind in INFINITY:  # with either sign, no finite value has such high bits
        bits, infinity = weight.bytes.view(np.uint16), INFINITY[weight.kind]
        return bool(bits.view(np.int16).max() < infinity and bits.max() < SIGN | infinity)
    if weight.kind in FLOATS:
        return all(bound.isfinite() for piece in weight.pieces() for bound in piece.aminmax())
    if weight.kind not in HALF_SCALED:
        return True
    high_bytes = weight.bytes.reshape(-1, block_of(weight.kind)[1])[:, SCALE_AT.get(weight.kind, 0) + 1]
    return not (high_bytes & EXPONENT == EXPONENT).any()


def check_finite(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    """Reads every named tensor of a drafter, whose broken drafts would otherwise just be rejected."""
    for name in names:
        if not is_finite(weight := checkpoint.weights[name]):
            raise UserError(
                f"{checkpoint.path}: the drafter's {checkpoint.stored_name(name)} holds a NaN or an infinity. "
                "Fetch or train it again, or use drafter=none."
            )
        weight.release()
