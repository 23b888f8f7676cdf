"""Runs the Arm build of the kernels under qemu-user. Each call sends its operands to serve.c, and takes them back."""

import ctypes
import shutil
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from target.base.files import atomic, cache_folder
from target.kernels.cpu import build, ops
from target.kernels.cpu.program import ARGS, OP, VIEWS, describe
from target.kernels.cpu.stored import codebook

COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
TABLES = {"linear": [2], "take_stored": [1], "pack": [0, 1]}  # the operands that hold addresses of matrices
STORED_WORDS, ADDRESS_WORDS = 7, (0, 3)


def cross_compile(*sources, flags=""):
    """Returns the program, which is kept in the cache so that each process need not build it."""
    if not (shutil.which(COMPILER) and shutil.which(QEMU)):
        pytest.skip("needs qemu-user and gcc-aarch64-linux-gnu")
    line = (
        f"{COMPILER} {build.COMMON.replace('-shared', '')} {flags} -O1 -rdynamic -Werror=implicit-function-declaration"
    )
    recipe = line.encode() + b"".join(map(Path.read_bytes, (*sources, *sorted(build.SOURCES.glob("*.[ch]")))))
    if not (program := cache_folder() / "kernels" / f"arm-{build.hash_of(recipe)}").exists():
        with atomic(program) as partial:
            subprocess.run([*line.split(), *sources, "-o", partial, "-lm"], check=True)
    return program


def emulate(program, cpu="neoverse-n1"):
    return [QEMU, "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu", program]


def extent(tensor):
    return (
        tensor.data_ptr(),
        (1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)))
        * tensor.element_size()
        * bool(tensor.numel()),
    )


class Emulated(ops.CpuKernels):
    def __init__(self):
        super().__init__("neon", SimpleNamespace(multiplies_bf16=lambda: 0), 3)
        sources = Path(__file__).with_name("serve.c"), build.SOURCES / "program.c"
        program = cross_compile(*sources, flags=build.INSTRUCTION_SETS["neon"][1])
        self.server = subprocess.Popen(emulate(program), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.sizes, self.patch = {}, pytest.MonkeyPatch()  # of the memory at each address that a table holds
        in_place, in_tiles = ops.in_place, ops.in_tiles

        def note_weights(weights):
            for weight in weights:
                for array in (weight.bytes, weight.scales.bytes if weight.scales else codebook(weight.kind)):
                    if array is not None:
                        self.sizes[array.ctypes.data] = array.nbytes
            return in_place(weights)

        def note_tiles(tiles, kind):
            self.sizes.update(map(extent, tiles))
            return in_tiles(tiles, kind)

        self.patch.setattr(ops, "in_place", note_weights)
        self.patch.setattr(ops, "in_tiles", note_tiles)

    def close(self):
        self.patch.undo()
        self.server.communicate()

    def recorder(self, shared):
        return None

    def repack(self, tiles, source, *args):
        self._call("pack", tiles, source, args=args)

    def _call(self, name, *tensors, args=()):
        tensors += (None,) * (VIEWS - len(tensors))
        views = [field for tensor in tensors for field in describe(tensor)]
        op = ctypes.create_string_buffer(OP.pack(0, *views, *args, *[0] * (ARGS - len(args))))
        regions, links, tables = [(ctypes.addressof(op), OP.size)], [], {0}  # a link is (region, word, region)
        for view, tensor in enumerate(tensors):
            if tensor is None:
                continue
            links.append((0, 1 + 6 * view, here := len(regions)))
            regions.append(extent(tensor))
            if view in TABLES.get(name, ()):
                tables.add(here)
                for word, address in enumerate(tensor.flatten().tolist()):
                    if address and word % STORED_WORDS in ADDRESS_WORDS:
                        links.append((here, word, len(regions)))
                        regions.append((address, self.sizes[address]))
        sent = [ctypes.string_at(*region) for region in regions]
        message = struct.pack("32s2q", f"op_{name}".encode(), len(regions), len(links))
        message += b"".join(struct.pack("q", len(data)) + data for data in sent)
        self.server.stdin.write(message + b"".join(struct.pack("3q", *link) for link in links))
        self.server.stdin.flush()
        for number, ((address, size), before) in enumerate(zip(regions, sent, strict=True)):
            after = self.server.stdout.read(size)
            assert len(after) == size, f"op_{name} crashed"
            if after != before and number not in tables:
                ctypes.memmove(address, after, size)
        return tensors[0]
