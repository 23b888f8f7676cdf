"""The types that tensors are stored in, by GGUF's names in lower case, and `fp8`, `e8m0` and `bool` beside them."""

import gguf
import numpy as np
import torch

GGML = {kind.name.lower(): kind for kind in gguf.GGMLQuantizationType}
DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "e8m0": torch.float8_e8m0fnu,
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "bool": torch.bool,
}
FLOATS = {kind for kind, dtype in DTYPES.items() if dtype.is_floating_point} - {"e8m0"}  # which holds only scales
QUANTIZED = set(GGML) - set(DTYPES) - {"q8_1", "q8_k"}  # those two hold ggml's activations, and never weights


def block_of(kind: str) -> tuple[int, int]:
    """Returns the number of values in one block of this type, and the block's size in bytes."""
    return (1, DTYPES[kind].itemsize) if kind in DTYPES else gguf.GGML_QUANT_SIZES[GGML[kind]]


def row_bytes(kind: str, values: int) -> int:
    block, size = block_of(kind)
    return values // block * size


def dequantize(rows: np.ndarray, kind: str) -> np.ndarray:
    """Decodes bytes [rows, row bytes] to float32."""
    if kind != "q1_0":
        return gguf.dequantize(rows, GGML[kind])
    blocks = rows.reshape(-1, block_of(kind)[1])  # the package names this type, but cannot read it
    signs = np.unpackbits(blocks[:, 2:], 1, bitorder="little") * np.float32(2) - 1
    return (signs * blocks[:, :2].copy().view(np.float16)).reshape(len(rows), -1)
