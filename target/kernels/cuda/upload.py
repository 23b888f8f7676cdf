"""Puts a stack of matrices on a card, in GGUF's own blocks, a piece at a time."""

import functools

import gguf
import numpy as np
import torch
from torch import Tensor

from target.checkpoint.kinds import row_bytes
from target.checkpoint.weight import Weight
from target.kernels.cpu.stored import codebook


@functools.cache
def book_on(kind: str, device: torch.device) -> Tensor | None:
    """As words. IQ4's has the levels of two nibbles in each."""
    if kind.startswith("iq4"):
        levels = np.array(gguf.quants.IQ4_NL.kvalues, np.int32) & 255
        return torch.from_numpy((levels[:, None] << 8 | levels).reshape(-1)).to(device)
    book = codebook(kind)
    return None if book is None else torch.from_numpy(book.reshape(-1).view(np.int32)).to(device)


def quantize(rows: Tensor, kind: str) -> Tensor:
    """Floats as the bytes that ggml would write, on their own device."""
    blocks = rows.float().reshape(-1, 32)
    peak = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    scale = peak.abs() / torch.full_like(peak, 127) if kind == "q8_0" else peak / -8  # a number would be inverted first
    scaled = blocks * torch.where(scale.abs() > 1e-30, 1 / scale, 0)
    if kind == "q8_0":
        q = (scaled + scaled.sign() * 0.49999997).to(torch.int8).view(torch.uint8)
    else:
        q = (scaled + 8.5).to(torch.uint8).clamp(max=15)
        q = q[:, :16] | q[:, 16:] << 4
    return torch.cat([scale.half().view(torch.uint8), q], 1).view(len(rows), -1)


def upload(stacks: list[list[Weight]], kind: str, device: torch.device) -> Tensor:
    """[matrices, the stacks' rows end to end, row bytes]"""
    shape = len(stacks[0]), sum(stack[0].rows for stack in stacks), row_bytes(kind, stacks[0][0].shape[1])
    data = torch.empty(shape, dtype=torch.uint8, device=device)
    for matrix, weights in zip(data, zip(*stacks, strict=True), strict=True) if device.type != "meta" else ():
        for rows, weight in zip(matrix.split([weight.rows for weight in weights]), weights, strict=True):
            for ids in weight.piece_rows():
                if weight.kind == kind:
                    piece = torch.from_numpy(weight.bytes[ids])
                else:
                    floats = weight.read_rows(ids).to(device).float()
                    piece = floats.view(torch.uint8) if kind == "f32" else quantize(floats, kind)
                rows[ids[0] : ids[-1] + 1] = piece
            weight.release()
    return data
