"""What the table times. A case gives the rows that share its turns, and a group's cases share their loaded models."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from tests.speed import passes, speculation, starts
from tests.speed.batches import FEW, MANY, Batches, batch
from tests.speed.rows import COMMAND, PYTHON, SERVER
from tests.speed.speculation import Replies


class Group(NamedTuple):
    """Cases by name. Each is given what `open` makes of the `Setup`, and yields rows."""

    cases: dict[str, Callable]
    open: Callable = nullcontext


def alone(name, case, **options):
    return Group({name: partial(case, **options)})


def replies(key, cases, small=None):
    return Group({f"{name} {key}": case for name, case in cases.items()}, partial(Replies, key=key, small=small))


GROUPS = [
    *(alone(f"decode {key}", passes.decoding, key=key) for key in ("q4", "granite")),
    *(alone(f"decode {key}", passes.decoding, key=key, widths=(4,), tokens=16) for key in ("q8", "bf16", "standin")),
    alone("decode and prefill slice", passes.decoding, key="slice", widths=(4,), tokens=64),
    *(alone(f"prefill {key}", passes.prefill, key=key) for key in ("q4", "granite", "bf16", "standin")),
    alone("prefill q8", passes.prefill, key="q8", tokens=128),
    *(alone(f"long {key}", passes.long_context, key=key, tokens=4000) for key in ("q4", "granite")),
    alone("long standin", passes.long_context, key="standin", tokens=1800, drafts=True),
    alone("long slice", passes.long_context, key="slice", tokens=8000),
    replies(
        "q4",
        {"speculation": partial(speculation.default, prompts=9), "drafter model": speculation.small_model},
        small="small-file",
    ),
    replies("granite", {"speculation": partial(speculation.default, prompts=6, served=False)}),
    replies("standin", {"speculation": partial(speculation.default, prompts=15, served=False)}),
    replies(
        "small",
        {
            "speculation": partial(speculation.default, prompts=6),
            "drafter tree": speculation.tree,
            "drafter lookup": speculation.editing,
            "sampling temperature": speculation.temperature,
            "sampling top_p": partial(speculation.sampled, temperature=0.7, top_p=0.9),
            "sampling penalty": partial(speculation.sampled, repetition_penalty=1.1),
            "constraint json": speculation.constrained,
        },
    ),
    Group(
        {
            f"batch {count} granite": partial(batch, requests=count, turns=turns)
            for count, turns in ((FEW, 5), (MANY, 2))
        },
        partial(Batches, key="granite"),
    ),
    alone("start help", starts.word, feature="Help", ours="--help", theirs="--help"),
    alone(
        "start mistake", starts.word, feature="A mistake", ours="temprature=1", theirs="--temprature", statuses=(1, 2)
    ),
    alone("start token q4", starts.start, key="q4", interfaces=[COMMAND, PYTHON, SERVER]),
    alone("start token safetensors", starts.start, key="safetensors", interfaces=[COMMAND]),
    alone("start reply small", starts.start, key="small", interfaces=[COMMAND], prompt=512, reply=128, turns=3),
    alone("adapt granite", starts.adapting, key="granite", minutes=0.5),
]
