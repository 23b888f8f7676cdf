"""Compares a kernel's result with its reference kernel's."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from target.kernels.ops import Kernels

# Each is the error allowed, as a share of the answer's size.
FLOAT = 2e-4
ROUNDED = 0.03  # with a product's factors rounded
CLOSE = 0.01  # where a value may round the other way, to 16 bits or to an input's 8
CUTOFF = 0.005  # in a distribution, as rounding may move one token of many across the top-p cutoff


def exact_reference() -> Kernels:
    """Returns reference kernels that run on the CPU and round nothing."""
    reference = Kernels()
    reference.exact = True
    return reference


def on_host(arguments: Any) -> Any:
    """Returns copies for a reference kernel, whose floats have 32 bits."""
    return tree_map_only(
        Tensor, lambda t: t.to("cpu", torch.float32 if t.is_floating_point() else None, copy=True), arguments
    )


def outputs_of(result: Any) -> list[Tensor]:
    return [leaf.cpu() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def difference(found: Any, right: Any, tolerance: float, rounds: bool = False) -> str | None:
    """Says how a result departs from the reference, if it does.

    Each row is held to its own magnitude, so that a large row hides no error in another.
    If the kernel `rounds` what it has computed to 16 bits, such a result need only be CLOSE.
    """
    for ours, theirs in zip(outputs_of(found), outputs_of(right), strict=True):
        if not theirs.is_floating_point():
            if not torch.equal(ours, theirs):
                return "it chooses otherwise than its reference kernel"
        elif theirs.numel():
            allowed = max(tolerance, CLOSE) if rounds and ours.itemsize == 2 else tolerance
            ours, theirs = (torch.atleast_2d(tensor).flatten(1).float() for tensor in (ours, theirs))
            barred = ours.isneginf() & theirs.isneginf()
            ours, theirs = ours.masked_fill(barred, 0), theirs.masked_fill(barred, 0)
            theirs = theirs.masked_fill(theirs.isinf(), torch.nan)
            errors, sizes = (ours - theirs).abs().amax(1), theirs.abs().amax(1)
            for row in (~(errors <= allowed * sizes)).nonzero().flatten().tolist():
                return f"it is {errors[row]:.2g} from its reference kernel, on values of up to {sizes[row]:.2g}"
    return None
