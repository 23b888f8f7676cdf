"""Counts the bytes that attention loads and stores with a GPU's tiles, by running it in the interpreter.

It prints JSON. Triton cannot interpret in a process that compiles, so --count starts one for this.
"""

import json
import os
from contextlib import contextmanager
from unittest.mock import patch

import torch

from target.kernels.checks.cases import case_named

os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from triton.runtime.interpreter import InterpreterBuilder

from target.kernels.checks.examples import REAL
from target.kernels.cuda.ops import TritonKernels
from target.kernels.cuda.tiles import GPU
from target.machine.devices import CPU
from target.step.batch import Chunk, Visible, lay_out


@contextmanager
def counting(within=None):
    """Yields a list that gains the bytes of each load and store, or of those `within` a tensor."""
    moved, load, store = [], InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def note(pointers, mask):
        if within is None or 0 <= int(pointers.data.flat[0]) - within.data_ptr() < within.nbytes:
            moved.append(int(mask.data.sum()) * pointers.get_element_ty().primitive_bitwidth // 8)

    def counted_load(builder, pointers, mask, *rest):
        note(pointers, mask)
        return load(builder, pointers, mask, *rest)

    def counted_store(builder, pointers, values, mask, *rest):
        note(pointers, mask)
        return store(builder, pointers, values, mask, *rest)

    with patch.multiple(InterpreterBuilder, create_masked_load=counted_load, create_masked_store=counted_store):
        yield moved


def bytes_over_keys(name="fused latent_attention", cache="bf16"):
    ops = TritonKernels(CPU, GPU)
    ops.cache = cache
    call = case_named(name, REAL._replace(rows=1)).prepare(ops)
    with counting() as moved:
        call()
    return round(sum(moved) / (REAL.index_top_k * (REAL.latent + REAL.rope) * ops.cache_dtype.itemsize), 2)


def keys_read(ops, heads, latent, parents, context=8192):
    """The keys that are read to verify a round at the context's end, against those for its first row alone."""
    pool, bytes_read = torch.zeros(context, 1, 32, dtype=torch.bfloat16), []
    for rows in (1 + len(parents), 1):
        chunk = Chunk([0] * rows, context - 8, range(len(pool) // 16))
        ranges, pages = map(torch.from_numpy, lay_out([chunk], trees=[parents[: rows - 1]])[3:5])
        q, seen = torch.zeros(rows, heads, 32), Visible(pages, ranges)
        with counting(pool) as moved:
            ops.fused.latent_attention(q, pool, 16, seen, 1, False) if latent else ops.attention(q, pool, pool, seen, 1)
        bytes_read.append(sum(moved))
    return round(bytes_read[0] / bytes_read[1], 2)


if __name__ == "__main__":
    kernels, chain, tree = TritonKernels(CPU, GPU), [*range(-1, 6)], [-1, -1, -1, 1, 1, 2, 3]
    cases = {"Qwen3-8B, a chain": (4, False, chain), "Qwen3-8B, a tree": (4, False, tree)}
    cases["MLA with 16 heads, a chain"] = 16, True, chain
    read = {name: keys_read(kernels, *case) for name, case in cases.items()}
    print(json.dumps({"attention_bytes_over_keys": bytes_over_keys(), "keys_read_for_eight_rows": read}))
