"""Lets Triton 3.6's interpreter run beside NumPy 2.4, which no longer turns an array of one element into an int."""

from typing import Any

import triton


def mend_interpreter() -> None:
    if not triton.__version__.startswith("3.6."):
        return
    from triton.runtime import interpreter

    own = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        own(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    if own.__module__ != __name__:
        interpreter._patch_lang_tensor = patch
