"""Mends Triton's interpreter where NumPy, which it computes with, behaves unlike a GPU."""

from typing import Any

import numpy as np
import triton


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

    interpreter.InterpreterBuilder.create_dot = dot
    if triton.__version__.startswith("3.6.") and own.__module__ != __name__:
        interpreter._patch_lang_tensor = patch
