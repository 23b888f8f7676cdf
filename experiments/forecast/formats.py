"""The bits for each weight, scales included, of the types that people know by name.

A file's type mixes tensor types, and is given the mean that llama.cpp publishes for Llama-3.1-8B, such as 4.89 bits for
Q4_K_M. So Q2_K is 3.16 bits in `predict.bits`, but the tensor type's 2.625 in `predict.expert_bits`.
"""

from contextlib import suppress

from target.base.errors import UserError, check_range, shown, suggestion
from target.checkpoint.kinds import QUANTIZED, row_bytes

# A file of one of these names mixes types of tensor. The figures are llama.cpp's own, for Llama-3.1-8B, from its
# tools/quantize/README.md.
FILE_TYPES = {
    **{"IQ1_S": 2.00, "IQ1_M": 2.15, "IQ2_XXS": 2.38, "IQ2_XS": 2.59, "IQ2_S": 2.74, "IQ2_M": 2.93},
    **{"IQ3_XXS": 3.25, "IQ3_XS": 3.50, "IQ3_S": 3.66, "IQ3_M": 3.76, "IQ4_XS": 4.46, "IQ4_NL": 4.68},
    **{"Q2_K_S": 2.97, "Q2_K": 3.16, "Q3_K_S": 3.64, "Q3_K_M": 4.00, "Q3_K_L": 4.30, "Q4_K_S": 4.67},
    **{"Q4_K_M": 4.89, "Q5_K_S": 5.57, "Q5_K_M": 5.70},
}
TENSOR_TYPES = {kind.upper(): 8 * row_bytes(kind, 256) / 256 for kind in QUANTIZED}
TENSOR_TYPES |= {"F32": 32, "FP32": 32, "BF16": 16, "F16": 16, "FP16": 16, "FP8": 8, "MXFP8": 8.25, "INT8": 8}
TENSOR_TYPES |= {"INT4": 4.125, "AWQ": 4.156, "GPTQ": 4.156}  # groups of 128, and the last two have zero points
USUAL_TYPES = "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q2_K", "IQ2_XXS"  # the best first


def bits_named(setting: str, given: float | str | None, whole_file: bool = True) -> float | None:
    """A name such as Q2_K is both a file's mix and one tensor's type. It means the first for a `whole_file`."""
    if not isinstance(given, str):
        return given
    known = TENSOR_TYPES | FILE_TYPES if whole_file else FILE_TYPES | TENSOR_TYPES
    with suppress(ValueError):
        known[given.upper()] = float(given)
    if (bits := known.get(given.upper())) is None:
        raise UserError(
            f"{setting}={shown(given)} is no type that a forecast knows.{suggestion(given.upper(), known)} "
            f"Give the bits for each weight, or a name such as BF16, FP8, {', '.join(USUAL_TYPES)}."
        )
    check_range(setting, bits, 1, 32)
    return bits
