"""Imports torch and the engine faster."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing(lasting: bool = False) -> Iterator[None]:
    """Rests the garbage collector, which would search the modules' objects again and again, and find nothing to free.

    A program of our own may say that all its objects so far are `lasting`, and they are then never searched.
    """
    first, enabled = "torch" not in sys.modules, gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if lasting and first:
            gc.freeze()
        if enabled:
            gc.enable()
