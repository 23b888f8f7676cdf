"""Reads the tuning tables that the GPU check writes: for one GPU, the best tile sizes of each kernel and matrix.

A table applies only to a GPU of the name that it holds, and only to the matrices and the attention that it names, by
type and shape. The rest get safe defaults. A damaged table is ignored, with a warning. Tiles decide the order of sums,
so a new table may change a near-tie, with and without a drafter alike.
"""

import logging
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from target.base.errors import UserError
from target.base.files import cache_folder, read_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MOST_BYTES = 16 << 20

Tuning = dict[str, dict[str, int]]  # by the name of a kernel or matrix, its changes to the default tiles


class Changes(BaseModel):
    """The tile sizes that a table may set. None of them can depend on the batch, so none can vary a row's bits."""

    model_config = ConfigDict(extra="forbid")

    outputs: Literal[32, 64, 128] = 64
    programs: Literal[256, 512, 1024] = 512
    tall_rows: Literal[32, 64, 128] = 128
    tall_float_rows: Literal[32, 64, 128] = 128
    splits: Literal[8, 16, 32] = 32
    latent_splits: Literal[4, 8, 16, 32] = 8
    span: Literal[16, 32, 64] = 64
    chunks: Literal[16, 32, 64] = 32
    warps: Literal[4, 8, 16] = 8
    ahead: Literal[1, 2, 4] = 2


class Best(BaseModel):
    """The fastest candidate."""

    tiles: Changes


class Entry(BaseModel):
    """One kernel or matrix."""

    name: str
    best: Best


class Table(BaseModel):
    """What the engine reads of a tuning.json."""

    format_version: Literal[1]
    gpu: str
    entries: list[Entry]

    def changes(self) -> Tuning:
        """A matrix has one entry for few rows and one for many, which change different sizes."""
        tuning: Tuning = {}
        for entry in self.entries:
            tuning.setdefault(entry.name, {}).update(entry.best.tiles.model_dump(exclude_unset=True))
        return tuning


def read_tuning(gpu: str) -> Tuning:
    """Returns the entries for the GPU of this name, from the tables that ship here and then from the user's."""
    tuning: Tuning = {}
    for folder in (Path(__file__).with_name("tables"), cache_folder() / "tuning"):
        for path in sorted(folder.glob("*.json")):
            try:
                table = Table.model_validate(read_json(path, MOST_BYTES))
            except (UserError, ValidationError) as error:
                log.warning("The tuning table %s is ignored. %s", path, fault_in(error))
                continue
            if table.gpu == gpu:
                tuning |= table.changes()
    return tuning


def fault_in(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}. Delete it, or run the GPU check again."
