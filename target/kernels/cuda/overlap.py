"""From sm_90 on, a kernel starts while the one before it still runs, and may fetch weights until its turn."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq, is_cuda

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def take_turn() -> None:
    """Waits for the kernel before. Every kernel calls this before it touches anything but weights."""
    if COMPILED and cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()  # any sooner, and waiting programs crowd onto a few multiprocessors


@triton.jit
def prefetch(p: tl.tensor, wanted: tl.tensor) -> None:
    """Prefetches the `wanted` addresses into the L2 cache."""
    if COMPILED and is_cuda():
        asm: tl.constexpr = "{.reg .pred w; setp.ne.b32 w, $2, 0; @w prefetch.global.L2 [$1];} // $0"
        tl.inline_asm_elementwise(asm, "=r,l,r", [p.to(tl.int64), wanted.to(tl.int32)], tl.int32, False, 1)
