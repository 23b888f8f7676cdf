"""Counts the bytes that MLA's attention loads and stores for one row of GLM-5.2, by running it in the interpreter.

It prints JSON. Triton cannot interpret in a process that compiles, so --count starts one for this.
"""

import json
import os
from contextlib import contextmanager
from unittest.mock import patch

from target.kernels.checks.cases import case_named

os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from triton.runtime.interpreter import InterpreterBuilder

from target.kernels.checks.examples import REAL
from target.kernels.cuda.ops import TritonKernels
from target.kernels.cuda.tiles import GPU
from target.machine.devices import CPU


@contextmanager
def counting():
    """Yields a list that gains the bytes of each load and store. Those without a mask come here too."""
    moved, load, store = [], InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def note(pointers, mask):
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


if __name__ == "__main__":
    print(json.dumps(bytes_over_keys()))
