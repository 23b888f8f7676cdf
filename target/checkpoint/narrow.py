"""A slice of a weight, in its stored type wherever the cut allows."""

from dataclasses import replace

import numpy as np

from target.checkpoint.kinds import block_of, row_bytes
from target.checkpoint.weight import Weight


def narrow(weight: Weight, axis: int, kept: range, header_only: bool = False) -> Weight:
    """Slices one axis. Rows stay in their file; columns are copied. A cut through a block gives floats."""
    shape = (*weight.shape[:axis], len(kept), *weight.shape[axis + 1 :])
    block = weight.tile[axis] if weight.scales else block_of(weight.kind)[0] if axis else 1
    if kept.start % block or (kept.stop % block and not weight.scales):
        if header_only:
            return Weight(weight.source, 0, "f32", shape)
        return Weight.of(weight.read().narrow(axis, kept.start, len(kept)))
    if scales := weight.scales:
        scales = narrow(scales, axis, range(kept.start // block, -(-kept.stop // block)), header_only)
    if axis == 0 or header_only:
        offset = weight.offset + (kept.start * (weight.size // weight.shape[0]) if axis == 0 else 0)
        return replace(weight, offset=offset, shape=shape, scales=scales)
    data = np.array(weight.bytes[:, row_bytes(weight.kind, kept.start) : row_bytes(weight.kind, kept.stop)])
    weight.release()
    return replace(weight, source=data.reshape(-1), offset=0, shape=shape, scales=scales)
