"""Puts a stack of matrices on a GPU, a piece at a time.

Floats lie row by row. Blocks keep their bits, and lie in bands of eight rows: word 0 of each row's block, then word 1,
and so on, so that a warp's loads are aligned and contiguous. The bytes left over are the scale, and the scales go last.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import chain

import gguf
import numpy as np
import torch
from torch import Tensor

from target.checkpoint.kinds import QUANTIZED, block_of, row_bytes
from target.checkpoint.weight import PIECE, Weight
from target.kernels.cpu.stored import codebook
from target.kernels.matrix import Part

BAND = 8
PIECE_BYTES = 32 << 20
READERS = 8
SCALE_LAST = "q3_k", "q6_k", "tq1_0", "tq2_0"


@functools.cache
def book_on(kind: str, device: torch.device) -> Tensor | None:
    """Returns a type's codebook as words of unsigned bytes. For IQ4 and FP4, a word has two nibbles' levels."""
    if kind.startswith("iq4") or kind.endswith("fp4"):
        levels = np.array((gguf.quants.MXFP4 if kind.endswith("fp4") else gguf.quants.IQ4_NL).kvalues, np.int32) + 128
        return torch.from_numpy((levels[:, None] << 8 | levels).reshape(-1)).to(device)
    book = codebook(kind)
    return None if book is None else torch.from_numpy((book - min(book.min(), 0)).reshape(-1).view(np.int32)).to(device)


def quantize(rows: Tensor, kind: str) -> Tensor:
    """Quantizes floats to the bytes that ggml would write, on their own device."""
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


def unit_of(kind: str) -> torch.dtype:
    """Returns the widest integer type in which a block can be moved."""
    return torch.uint8 if block_of(kind)[1] % 2 else torch.int16


def band_order(kind: str, device: torch.device) -> Tensor:
    """Returns, for each unit of a band's block, its index among the eight rows' blocks laid end to end."""
    units, in_word = (size // unit_of(kind).itemsize for size in (block_of(kind)[1], 4))
    places = torch.arange(BAND * units, device=device).view(BAND, units)
    places = places.roll(-1, 1) if units % in_word and kind not in SCALE_LAST else places
    words, scales = places.split([units - units % in_word, units % in_word], 1)
    return torch.cat([words.unflatten(1, (-1, in_word)).transpose(0, 1).flatten(), scales.flatten()])


def interleave(data: Tensor, kind: str) -> None:
    order = band_order(kind, data.device)
    bands = data.view(unit_of(kind)).view(-1, BAND, data.shape[-1] // block_of(kind)[1], len(order) // BAND)
    for some in bands.split(max(1, PIECE_BYTES // bands[0].nbytes)):
        some.copy_(some.transpose(1, 2).flatten(2)[..., order].view_as(some))


def download(data: Tensor, kind: str, rows: int) -> Tensor:
    """Undoes `upload`: returns the bytes on the host, in the file's layout."""
    data = data.cpu()
    if kind in QUANTIZED:
        order = band_order(kind, data.device).argsort()
        blocks = data.view(unit_of(kind)).view(len(data), data.shape[1] // BAND, -1, len(order))[..., order]
        data = blocks.unflatten(3, (BAND, -1)).transpose(2, 3).contiguous().view(torch.uint8).view(data.shape)
    return data[:, :rows].contiguous()


def read_back(part: Part, group: int, rows: range) -> Tensor:
    """Returns those rows of one matrix, as floats on the host."""
    assert part.copy is not None
    start, stop = rows.start - rows.start % BAND, rows.stop + -rows.stop % BAND
    data = download(part.copy[group : group + 1, start:stop], part.kind, rows.stop - start)[:, rows.start - start :]
    values = Weight(data.numpy().reshape(-1), 0, part.kind, (len(rows), part.inputs)).read().float()
    values = values if part.factors is None else values * part.factors[group].cpu()
    if part.kind != "fp8" or part.stored is None:
        return values
    scales = part.stored[group].cpu()[torch.tensor(rows) // part.tile[0]]
    return values * scales.repeat_interleave(part.tile[1], 1)[:, : part.inputs]


def send(rows: Tensor, weight: Weight, first: int, kind: str) -> None:
    """Fills `rows` from the weight's row `first` on, through pinned memory, which the GPU reads directly."""
    ids = np.arange(first, first + len(rows))
    source = weight.bytes[first : first + len(rows)] if weight.kind == kind else weight.read_rows(ids)
    with torch.cuda.device(rows.device) if rows.is_cuda else nullcontext():
        if isinstance(source, Tensor):
            floats = (source.pin_memory() if rows.is_cuda else source).to(rows.device).float()
            rows.copy_(floats.view(torch.uint8) if kind == "f32" else quantize(floats, kind))
        else:
            pinned = torch.empty(source.shape, dtype=torch.uint8, pin_memory=rows.is_cuda)
            pinned.numpy()[:] = source
            rows.copy_(pinned)


def upload(stacks: list[list[Weight]], kind: str, device: torch.device) -> Tensor:
    """Returns [matrices, the stacks' rows end to end, row bytes]. Several threads read, as one cannot fill the bus."""
    outputs, banded = sum(stack[0].rows for stack in stacks), kind in QUANTIZED
    padding = -outputs % BAND if banded else 0
    shape = len(stacks[0]), outputs + padding, row_bytes(kind, stacks[0][0].shape[1])
    data = torch.empty(shape, dtype=torch.uint8, device=device)
    if device.type == "meta":
        return data
    pieces = []
    for matrix, weights in zip(data[:, :outputs], zip(*stacks, strict=True), strict=True):
        for rows, weight in zip(matrix.split([weight.rows for weight in weights]), weights, strict=True):
            step = max(1, PIECE_BYTES // weight.row_bytes if weight.kind == kind else PIECE // weight.shape[-1])
            pieces += [(rows[first : first + step], weight, first, kind) for first in range(0, weight.rows, step)]
    with ThreadPoolExecutor(READERS) as readers:
        list(readers.map(lambda piece: send(*piece), pieces))
    for weight in chain(*stacks):
        weight.release()
    if banded:
        interleave(data, kind)
    return data
