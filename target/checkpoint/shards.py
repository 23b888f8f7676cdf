"""The GGUF container: the headers of one file, or of all the shards of a split one.

The `gguf` package has a reader, but it makes several arrays for every string, and GLM's header has half a million.
"""

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from target.base.errors import UserError
from target.checkpoint.kinds import DTYPES, GGML, QUANTIZED, block_of
from target.checkpoint.shard_names import shard_names
from target.checkpoint.weight import File, Weight

MAGIC, LENGTH = b"GGUF", struct.Struct("<Q")
MAX_HEADER, MAX_ITEMS = 256 << 20, 1 << 22  # in all its lists; GLM-5.2 has 9.4 MB, and under a million items
MAX_STACKED = 1 << 19  # matrices in all of a model's stacks; GLM-5.2 has about 70,000
STRING, ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
KINDS = {int(number): kind for kind, number in GGML.items() if kind in DTYPES or kind in QUANTIZED}
# llama.cpp's other types. The last two are newer than the `gguf` package.
UNREAD = {int(n): kind.upper() for kind, n in GGML.items() if n not in KINDS} | {42: "Q2_0", 43: "F8_E4M3"}


class CutShort(UserError):
    """A header could not be read to its end."""


class Header(NamedTuple):
    """The metadata of a GGUF model, and its tensors by name, unread."""

    metadata: dict[str, Any]
    weights: dict[str, Weight]


class Reader:
    """A cursor over a GGUF header, which refuses lengths that a damaged file could give."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at, self.items = data, len(MAGIC), 0

    def number(self, form: str) -> Any:
        (value,) = struct.unpack_from(f"<{form}", self.data, self.at)
        self.at += struct.calcsize(form)
        return value

    def count(self, form: str = "Q") -> int:
        self.items += (count := self.number(form))
        if self.items > MAX_ITEMS:
            raise ValueError("the lists are too long")
        return count

    def take(self, size: int) -> bytes:
        if self.at + size > len(self.data):
            raise ValueError("a value lies beyond the end")
        self.at += size
        return self.data[self.at - size : self.at]

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        """Makes no call of its own for each, as a vocabulary has hundreds of thousands."""
        data, at, size, found = self.data, self.at, len(self.data), []
        for _ in range(count):
            start = at + LENGTH.size
            if (at := start + LENGTH.unpack_from(data, at)[0]) > size:
                raise ValueError("a value lies beyond the end")
            found.append(data[start:at].decode("utf-8", "replace"))
        self.at = at
        return found

    def value(self, kind: int) -> Any:
        if kind != ARRAY:
            return self.string() if kind == STRING else self.number(SCALARS[kind])
        kind, count = self.number("I"), self.count()
        if kind in SCALARS:
            return np.frombuffer(self.take(count * struct.calcsize(SCALARS[kind])), f"<{SCALARS[kind]}").tolist()
        return self.strings(count) if kind == STRING else [self.value(kind) for _ in range(count)]

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Reads a tensor's name, shape, type and offset. The file lists the fastest axis first."""
        name, shape = self.string(), [self.number("Q") for _ in range(self.count("I"))]
        return name, tuple(reversed(shape)), self.number("I"), self.number("Q")


def read_file(path: Path, whole: bool = True) -> Header:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        if len(start) < 8 or start[:4] != MAGIC:
            raise UserError(f"{path} is truncated or is not a GGUF file ({size:,} bytes). Fetch it again.")
        with mmap.mmap(file.fileno(), min(size, MAX_HEADER), access=mmap.ACCESS_READ) as data:
            reader = Reader(data)
            if (version := reader.number("I")) not in (2, 3):
                raise UserError(f"{path} has GGUF version {version}. Only little-endian versions 2 and 3 are read.")
            try:
                tensors, keys = reader.count(), reader.count()
                metadata = {reader.string(): reader.value(reader.number("I")) for _ in range(keys)}
                entries = [reader.tensor() for _ in range(tensors)]
                first = reader.at + -reader.at % range(metadata.get("general.alignment", 32)).stop
            except (struct.error, ValueError, KeyError, TypeError, ZeroDivisionError, RecursionError) as error:
                raise CutShort(f"{path} is truncated or damaged in its header. Fetch it again.") from error

    source, weights = File(path), {}
    for name, shape, number, offset in entries:
        if number not in KINDS:
            cause = ", which is unknown here, and may be a fork's or a newer llama.cpp's"
            if number in UNREAD:
                cause = f" ({UNREAD[number]}), which is not supported as a weight"
            raise UserError(
                f"{path}: {name} has type {number}{cause}. Use another quantization of the model, such as Q4_K_M."
            )
        if not shape or not all(shape) or shape[-1] % block_of(KINDS[number])[0]:
            raise UserError(f"{path}: the shape of {name} does not fit its type. The file is damaged; fetch it again.")
        weight = weights[name] = Weight(source, first + offset, KINDS[number], shape)
        if whole and weight.offset + weight.size > size:
            raise UserError(f"{path} is truncated: it has {size:,} bytes, and {name} lies beyond. Fetch it again.")
    return Header(metadata, weights)


def read_shards(path: Path, whole: bool = True) -> Header:
    """Reads and merges the headers of all the shards. Unless `whole`, the files may end after their headers."""
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if absent := [shard for shard in paths if not shard.is_file()]:
        others = f", and so are {len(absent) - 1} more shards" if len(absent) > 1 else ""
        raise UserError(f"{absent[0]} is missing{others}. Fetch all {len(paths)} shards into one folder.")
    headers = [read_file(shard, whole) for shard in paths]
    for number, (shard, (metadata, _)) in enumerate(zip(paths, headers, strict=True)):
        place, count = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if (place, count) != (number, len(paths)):
            raise UserError(
                f"{shard} has split.no {place} and split.count {count}, which do not fit its name. "
                "Give the shards back their names, which end like -00001-of-00006.gguf."
            )
    weights = {name: weight for header in headers for name, weight in header.weights.items()}
    if sum(weight.shape[0] for weight in weights.values() if len(weight.shape) == 3) > MAX_STACKED:
        raise UserError(f"{path} stacks more than {MAX_STACKED:,} matrices. The file is damaged; fetch it again.")
    if (declared := headers[0].metadata.get("split.tensors.count", len(weights))) != len(weights):
        raise UserError(
            f"The shards of {path} hold {len(weights)} tensors, not the {declared} that they declare. "
            "Fetch them all from one upload."
        )
    return Header(headers[0].metadata, weights)
