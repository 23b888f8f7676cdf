"""The `peer.*` settings."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from target.base.errors import UserError


@dataclass
class PeerSettings:
    """The builds that task=peer times this engine beside."""

    build: Any = None
    """The folder of a native Release build of llama.cpp or ik_llama.cpp, with shared libraries and no GPU. Give several
    as `[FOLDER,FOLDER]`. The task needs at least one."""
    drafter: str | None = None
    """A GGUF drafter for the peers' own speculation. Name the target's file for its MTP layer."""
    k: int = 2
    """The drafts that `peer.drafter` makes in a round."""

    @property
    def folders(self) -> list[Path]:
        """The command line leaves a list as text, so that a path may hold any character but a comma."""
        given = self.build
        if isinstance(given, str) and given.startswith("[") and given.endswith("]") and not os.path.exists(given):
            given = [name.strip().strip("\"'") for name in given[1:-1].split(",")]
        if not (names := [name for name in (given if isinstance(given, list) else [given]) if name]):
            raise UserError("task=peer needs peer.build, the folder of a llama.cpp or ik_llama.cpp build.")
        return [Path(str(name)).expanduser() for name in names]
