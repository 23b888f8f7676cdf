"""Gives a server its folder of saved prefixes, and works out what their values depend on."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import cast

from spec.api import Engine
from spec.cli.settings import Settings
from spec.results.folder import versions
from spec.tasks.inputs import model_inputs
from target.base.errors import UserError
from target.checkpoint.digests import digest_of, files_digest
from target.kernels.ops import Kernels
from target.machine.devices import name_of
from target.machine.placement import GIB
from target.parallel.group import ProcessGroup
from target.state.disk import LEAST_TOKENS
from target.state.page_files import PageFiles

log = logging.getLogger(__name__)

SOURCES = ".py", ".c", ".h", ".cu"


@contextmanager
def prefix_folder(settings: Settings, group: ProcessGroup | None) -> Iterator[PageFiles | None]:
    """Opens and locks server.cache_dir, ahead of a long load. Leaving waits for the last writes."""
    if settings.server.cache_dir is None:
        yield None
        return
    if group:
        raise UserError("server.cache_dir is for one process. Under torchrun each rank has a share of the cache.")
    with closing(
        PageFiles(Path(settings.server.cache_dir).expanduser(), int(settings.server.cache_gib * GIB))
    ) as files:
        yield files


def save_prefixes(engine: Engine, settings: Settings, files: PageFiles) -> None:
    if not engine.store.complete:
        hidden = f"{type(engine.drafter).__name__} defines no `cache_pools`"
        log.warning("server.cache_dir has no effect: %s.", hidden if engine.drafter else "transformers keeps the cache")
        return
    # The revision rises when a GPU's fused kernel gives way to one that rounds differently.
    identity, piecewise = identity_of(engine, settings), engine.target.piecewise
    if (tokens := engine.store.save_in(files, lambda: f"{identity} {piecewise.revision}").most_tokens) < LEAST_TOKENS:
        log.warning("server.cache_gib=%g holds only %d tokens of this model.", settings.server.cache_gib, tokens)
    log.info("Prefixes are saved in %s, which has room for %s tokens.", files.folder, f"{tokens:,}")


def identity_of(engine: Engine, settings: Settings) -> str:
    """Returns a digest of the models, their forms, the kernels that each part runs on, and the code of all these."""
    target = engine.target
    code = [file for name in ("target", "drafter") for file in Path(str(resources.files(name))).rglob("*")]
    back_ends = cast(list[Kernels], target.piecewise.back_ends)
    return digest_of(
        [
            model_inputs(settings, target.checkpoint),
            [settings.target.dtype, settings.target.latent_eps, settings.target.indexer, target.architecture.native],
            asdict(settings.drafter) | {"path": None},
            [target.quant, target.weights.repack, target.placement],
            [
                [ops.name, name_of(ops.device), ops.exact, ops.multiplies_bf16, ops.cache, dict(ops.tuning)]
                for ops in back_ends
            ],
            [files_digest(file for file in code if file.suffix in SOURCES), versions()],
        ]
    )
