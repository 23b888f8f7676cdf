"""The corpus on disk: shards of conversations, with or without the hidden states that the target had on them."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from drafter.train.examples import Example
from experiments.training.writer import Writer
from target.base.errors import UserError
from target.base.progress import progress
from target.base.tensor_files import load_tensors, save_tensors
from target.parallel.group import SingleProcess

SHARD = 64  # conversations in a file; an interruption loses only the unfinished files
VERSIONS = "1", "2"  # version 1 always has hidden states, and does not say whose


class Origin(NamedTuple):
    """Who wrote a corpus, and how. The first corpora of version 2 lack the last two fields."""

    target: str  # a fingerprint of its files and weight type
    taps: list[int]  # of its hidden states; empty if it holds none
    digest: str = ""  # of every byte of the target, which tells a fine-tune from its base
    shuffled: bool = False  # whether its prompts were shuffled, or taken from the top of their file


def shard_path(folder: Path, shard: int) -> Path:
    return folder / f"{shard:05}.safetensors"


def shards_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]*.safetensors"))


def write_corpus(
    folder: Path,
    writer: Writer,
    origin: Origin,
    conversations: int,
    ranks: SingleProcess,
    deadline: float,
    saved: Callable[[], object],
) -> None:
    """Writes this rank's share of the shards that the folder lacks.

    Past the deadline it begins no shard but its first. `saved` is called after each.
    """
    mine = range(ranks.rank, -(-conversations // SHARD), ranks.size)
    lacking = [shard for shard in mine if not shard_path(folder, shard).exists()]

    def numbers_of(shard: int) -> range:
        return range(shard * SHARD, min((shard + 1) * SHARD, conversations))

    def numbers() -> Iterator[int]:
        for shard in lacking:
            if shard != mine[0] and time.monotonic() > deadline:
                return
            yield from numbers_of(shard)

    total, left = (sum(len(numbers_of(shard)) for shard in shards) for shards in (mine, lacking))
    open_shards: dict[int, dict[int, Example]] = {}
    with progress("Writing training text", total, total - left) as advance:
        for number, example in writer.write(numbers()):
            examples = open_shards.setdefault(shard := number // SHARD, {})
            examples[number] = example
            if len(examples) == len(numbers_of(shard)):
                save_shard(shard_path(folder, shard), [examples[number] for number in sorted(examples)], origin)
                del open_shards[shard]
                saved()
            advance()


def save_shard(path: Path, examples: Sequence[Example], origin: Origin) -> None:
    tensors = {
        "tokens": torch.cat([example.tokens for example in examples]),
        "lengths": torch.tensor([[len(example.tokens), example.prompt] for example in examples]),
    }
    if origin.taps:
        tensors["states"] = torch.cat([example.states for example in examples])
    about = origin._asdict() | {"domains": [example.domain for example in examples]}
    save_tensors(path, tensors, {"format_version": VERSIONS[-1], "about": json.dumps(about)})


class Corpus(NamedTuple):
    """The examples of a folder, whose states are mapped from disk rather than read."""

    examples: list[Example]
    origin: Origin | None  # None if no shard says


def read_corpus(folder: Path) -> Corpus:
    examples, origins = list[Example](), []
    for path in shards_in(folder):
        shard, metadata = load_tensors(path, VERSIONS, remedy := "Remove it, and run the same command.")
        if not {"tokens", "lengths"} <= shard.keys():
            raise UserError(f"{path} is not part of a corpus. {remedy}")
        about, (lengths, prompts) = json.loads(metadata.get("about", "{}")), shard["lengths"].T.tolist()
        if sum(lengths) != len(shard["tokens"]) or not all(0 < p <= n for p, n in zip(prompts, lengths, strict=True)):
            raise UserError(f"{path} is damaged: it has an empty prompt, or lengths that are not its tokens'. {remedy}")
        rows = [length - 1 for length in lengths]
        states = shard.get("states", torch.empty(sum(rows), 0)).split(rows)
        domains = about.get("domains", [""] * len(lengths))
        examples += map(Example, shard["tokens"].split(lengths), prompts, states, domains)
        origins += [Origin(**{key: about[key] for key in Origin._fields if key in about})] if about else []
    if any(origin != origins[0] for origin in origins):
        raise UserError(f"{folder} holds the shards of different runs. Keep one run's.")
    return Corpus(examples, origins[0] if origins else None)
