"""Mends Triton's interpreter where NumPy, which it computes with, behaves unlike a GPU, and where it repeats work."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import triton


def patch_once_a_launch(interpreter: Any) -> None:
    """The interpreter patches Triton's language again at every call inside a kernel, which is a third of its time."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched: set[str] = set()  # the modules whose view of the language has been patched in this launch

    def patch_if_new(function: Any) -> Any:
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(executor: Any, *arguments: Any, **options: Any) -> Any:
        patched.clear()
        return launch(executor, *arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh


@functools.cache
def mend_interpreter() -> None:
    from triton.runtime import interpreter

    own = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        """NumPy 2.4 no longer turns an array of one element into an int, which Triton 3.6 relies on."""
        own(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def dot(builder: Any, a: Any, b: Any, onto: Any, *_: Any) -> Any:
        """On AVX2, BLAS sums a row in an order that depends on its place in the tile. `einsum` has one order."""
        left, right = (np.ascontiguousarray(each.data, onto.data.dtype) for each in (a, b))
        return interpreter.TensorHandle(np.einsum("...ik,...kj->...ij", left, right) + onto.data, onto.dtype.scalar)

    def splat(builder: Any, kind: Any, value: Any, own: Any = interpreter.InterpreterBuilder.create_splat) -> Any:
        """A comparison keeps its operands' type, so spreading its result would make numbers of it."""
        spread = own(builder, kind, value)
        return interpreter.TensorHandle(spread.data != 0, spread.dtype) if value.data.dtype == bool else spread

    interpreter.InterpreterBuilder.create_dot, interpreter.InterpreterBuilder.create_splat = dot, splat
    if triton.__version__.startswith("3.6."):
        interpreter._patch_lang_tensor = patch
    patch_once_a_launch(interpreter)
    # It repeats each integer operation in 64 bits, for an assertion that it never makes. That is 40% of its time.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
