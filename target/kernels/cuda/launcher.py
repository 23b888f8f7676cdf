"""Launches kernels on one GPU, or lists or records the launches."""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from target.base.errors import DeviceLost
from target.checkpoint.weight import Weight
from target.kernels.cuda import rows
from target.kernels.cuda.arguments import heads_of, strided
from target.kernels.cuda.graphs import Graphs, Launch
from target.kernels.cuda.interpreter import mend_interpreter
from target.kernels.cuda.nvrtc import CudaKernel
from target.kernels.cuda.specialization import specialization_of
from target.kernels.cuda.tiles import GPU, INTERPRETER, Tiles, default_tiles
from target.kernels.cuda.workers import compile_in_parallel
from target.kernels.matrix import Part
from target.kernels.tuned import TunedKernels
from target.machine.devices import architecture_of
from target.step.batch import CPU_CHUNK, GPU_CHUNK
from target.step.piecewise import Recorder

NVIDIA_ONLY = "launch_pdl", "maxnreg"


class Launcher(TunedKernels):
    """A GPU, its tile sizes, and the one launch of every elementwise operation."""

    uses_graphs = True
    overlaps = False  # whether a kernel starts while the one before it runs

    def __init__(self, device: torch.device, tiles: Tiles | None = None, fuses: bool = True) -> None:
        super().__init__(device=device)
        self.interpreted, self.fuses = device.type == "cpu", fuses
        self.name = ("interpreted " if self.interpreted else "") + ("triton" if fuses else "triton_unfused")
        self.tiles = tiles or (INTERPRETER if self.interpreted else GPU)
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            self.architecture = architecture_of(device)
            self.tiles = tiles or default_tiles(self.architecture)
            self.overlaps = not self.amd and gpu.major >= 9
        self.prefill_chunk = CPU_CHUNK if self.interpreted else GPU_CHUNK
        if self.interpreted:
            mend_interpreter()
        self.launches: list[Launch] | None = None  # while this is a list, launches go there instead
        self.uploaded: weakref.WeakKeyDictionary[Weight, dict[str, Part]] = weakref.WeakKeyDictionary()

    @property
    def amd(self) -> bool:
        return self.architecture.startswith("gfx")

    def tiles_for(self, name: str) -> Tiles:
        """Returns the tile sizes for a kernel or a matrix, with any changes that the tuning table has for it."""
        return self.tiles._replace(**self.tuning.get(name, {}))

    def recorder(self, shared: list[Any]) -> Recorder | None:
        return Graphs(self.device, shared) if self.device.type == "cuda" else Launches(self)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        options = {"enable_fp_fusion": True, "launch_pdl": self.overlaps} | options
        if self.amd:
            options = {name: value for name, value in options.items() if name not in NVIDIA_ONLY}
        launch = Launch(kernel, grid, arguments, options)
        if self.listing is not None:
            if not isinstance(kernel, CudaKernel):  # which takes a moment, and so is compiled at first use
                self.listing.add(specialization_of(launch))
        elif self.launches is not None:
            self.launches.append(launch)
        else:
            launch(self.device)

    def compile(self, listed: Collection[str]) -> None:
        compile_in_parallel(listed, self.architecture)

    @property
    def capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def read(self, tensors: Sequence[Tensor]) -> list[list[Any]]:
        together = torch.cat([t.contiguous().as_strided([t.numel()], [1]).view(torch.uint8) for t in tensors]).cpu()
        parts = together.split([tensor.nbytes for tensor in tensors])
        return [part.clone().view(t.dtype).view(t.shape).tolist() for part, t in zip(parts, tensors, strict=True)]

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def check_device(self) -> None:
        try:
            self.wait()
        except RuntimeError as error:
            raise DeviceLost.of(error) from error

    def precision(self, kind: str = "bf16") -> str:
        """Picks a product's precision. Float32 routers keep theirs with tf32x3. The interpreter's bfloat16 is wrong."""
        precision = {"f32": "tf32x3", "f16": "tf32"}.get(kind, "bf16")
        return "ieee" if self.exact or self.interpreted or (self.amd and precision != "bf16") else precision

    def has_cores(self, kind: str = "bf16") -> bool:
        """Returns whether products of that type take tensor cores' tiles. Plain arithmetic needs smaller ones."""
        return self.precision(kind) != "ieee" or self.interpreted

    def _each(
        self, op: str, out: Tensor, *operands: Tensor | None, like: Tensor | None = None, factor: float | None = None
    ) -> Tensor:
        like, padded = out if like is None else like, (*operands, None, None, None)[:3]
        heads, dim = heads_of(like), like.shape[-1]
        block = min(self.tiles.block, max(128, next_power_of_2(dim)))
        arguments = [argument for tensor in (out, *padded) for argument in strided(tensor)]
        step = int(padded[0] is None or padded[0].shape[-1] > 1)
        self.launch(rows.each, (len(like) * heads, cdiv(dim, block)), *arguments, heads, dim, factor, op, block, step)
        return out


class Launches:
    """The recorder without a GPU. As in a CUDA graph, every address and number stays as it was recorded."""

    needs_warm_up = True

    def __init__(self, kernels: Launcher) -> None:
        self.kernels, self.size = kernels, 0

    held = property(lambda self: self.size)

    def begin(self) -> None:
        self.kernels.launches = []

    def end(self) -> Callable[[], object]:
        launches, self.kernels.launches, device = self.kernels.launches or [], None, self.kernels.device
        outputs = [next(a for a in launch.arguments if a is not None) for launch in launches]
        self.size += sum({output.data_ptr(): output.nbytes for output in outputs}.values())
        return lambda: [launch(device) for launch in launches]
