"""What a trained drafter says of where it came from. People publish its folder, so that holds no local path."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from drafter.train.trainer import Trainer
from target.checkpoint.digests import checkpoint_digest, digest_of
from target.checkpoint.hf import Checkpoint
from target.checkpoint.hub_ids import hub_id


def without_paths(value: Any, relative_too: bool = True) -> Any:
    """Returns a setting with each path in it cut to its last part."""
    if isinstance(value, dict):
        return {key: without_paths(item, relative_too) for key, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item, relative_too) for item in value]
    if isinstance(value, str) and (
        os.path.isabs(value) or (relative_too and os.path.exists(os.path.expanduser(value)))
    ):
        return Path(value).name
    return value


def public_name(source: str, checkpoint: Checkpoint) -> str:
    """Returns a model's hub id, or else the name of its folder or file."""
    return str(hub_id(source) or checkpoint.label)


def provenance(trainer: Trainer, start: Checkpoint | None, trained: bool) -> dict[str, Any]:
    """Returns the drafter's recipe, and a digest of each thing that it names. If not `trained`, it is the start."""
    digests = {"target": checkpoint_digest(trainer.states.target.checkpoint, portable=True)}
    if not trained:
        return {"digests": digests}
    recipe = without_paths(asdict(trainer.recipe))
    digests["corpus"] = digest_of([example.tokens.tolist() for example in trainer.examples])
    if start:
        digests["start"] = checkpoint_digest(start, portable=True)
        recipe["start"] = str(hub_id(recipe["start"]) or recipe["start"])  # an address may hold a token
    return {"training": recipe, "digests": digests}
