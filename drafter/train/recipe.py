"""The settings of a training run. docs/training.md says what each does, and what the defaults were compared with."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, make_dataclass
from typing import Any

from drafter.base import LONGEST_BLOCK
from drafter.dspark.formats import MOST_SHORTLIST
from drafter.train.loss import LOSSES
from target.base.errors import UserError, check_choice, check_range
from target.models.architecture import MOST_LAYERS


@dataclass(frozen=True)
class Recipe:
    """Every choice of a run. The defaults are those for a DSpark drafter of a small target, trained from nothing."""

    method: str = "dspark"
    start: str | None = None  # a drafter to go on from
    minutes: float | None = None
    device: str = "auto"
    precision: str = "auto"
    seed: int = 0
    portable: bool = True  # whether a reduced vocabulary gets its rows of the head, which vLLM needs

    corpus: str | None = None  # another run's, to use instead of writing one
    any_corpus: bool = False  # whether that may be another target's
    conversations: int | None = 4096  # None follows `minutes`, or takes all of `corpus`
    answer_tokens: int = 144
    domains: list[str] = field(default_factory=list)  # by default all
    states: str = "auto"
    held_out: int = 128  # prompts, and at most a tenth of them

    steps: int | None = 1800  # None follows `minutes`
    batch: int = 8  # conversations in a step
    anchors: int = 96  # blocks sampled from each conversation
    scored: int = 2048  # how many tokens of the draft vocabulary a step scores; 0 for all
    loss: str = "distill"
    loss_options: dict[str, Any] = field(default_factory=dict)
    optimizer: str = "muon"
    lr: float = 0.012  # Muon's; the rates of the other parameters follow it

    taps: list[int] = field(default_factory=list)  # by default they are spread over the target
    layers: int = 5
    heads: int = 4
    kv_heads: int = 4
    head_dim: int = 64
    mlp: int = 384
    block: int = 7
    window: int = 1024  # causal sliding layers; 0 for full layers, as in the paper
    theta: float = 1e6
    draft_vocab: int | None = 8192  # None keeps the tokens of `start`
    markov: str = "vanilla"
    rank: int = 64  # of the Markov head, the selector, or DSpine's messages
    conv: int = 2  # DFlash2's kernel size
    shortlist: int = 16  # how many tokens DFlash2 or DSpine scores again
    head: str | None = None  # a user's class
    head_options: dict[str, Any] = field(default_factory=dict)


# The defaults of version 1, and what its runs did where it had no setting.
VERSION_1 = asdict(Recipe(precision="f32", domains=["math", "code", "chat"], states="disk", held_out=32))
VERSION_1 |= {"conversations": 4096, "answer_tokens": 144, "steps": 1800, "batch": 6, "anchors": 96, "scored": 0}
VERSION_1 |= {"loss": "distill", "optimizer": "muon", "lr": 0.012, "portable": False}
VERSION_1 |= {"mlp": 384, "window": 256, "theta": 10000.0, "draft_vocab": 8192, "markov": "vanilla", "rank": 64}
NEVER_CHOSEN = "start", "minutes", "corpus", "head", "device", "loss_options", "head_options"
CHOICES = {
    "method": ["dspark", "dflash2", "dspine", "eagle3"],
    "precision": ["auto", "bf16", "f32"],
    "states": ["auto", "disk", "computed"],
    "optimizer": ["muon", "adamw"],
    "markov": ["vanilla", "gated", "rnn", "none"],
}
MOST = 1e9
RANGES = dict.fromkeys(["window", "scored", "lr", "portable", "any_corpus"], (0.0, MOST)) | {
    **dict.fromkeys(["conversations", "answer_tokens", "draft_vocab"], (2, MOST)),
    "minutes": (0.01, 1e6),
    "seed": (0, 2**63 - 1),
    "layers": (1, MOST_LAYERS),
    "block": (1, LONGEST_BLOCK),
    "shortlist": (1, MOST_SHORTLIST),
}


def given(settings: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(settings).items() if value not in (None, [], {})}


def check(settings: Any) -> None:
    for name, value in (values := given(settings)).items():
        if name in CHOICES:
            check_choice(f"train.{name}", value, CHOICES[name])
        elif isinstance(value, int | float):
            check_range(f"train.{name}", value, *RANGES.get(name, (1, MOST)))
    if not {".", ":"} & set(values.get("loss", ".")):  # which would name a user's class
        check_choice("train.loss", values["loss"], LOSSES)
    if {"minutes", "steps"} <= values.keys():
        raise UserError("train.minutes and train.steps each set the length of training. Drop one.")


def unset(own: Any) -> tuple[str, Any, Any]:
    if own.default is MISSING:
        return own.name, own.type, field(default_factory=own.default_factory)
    return own.name, own.type | None, None


# The `train.*` settings: a recipe in which None leaves the choice to the run.
TrainSettings: Any = make_dataclass("TrainSettings", [*map(unset, fields(Recipe))], namespace={"__post_init__": check})
TrainSettings.__module__ = __name__


def inherit(settings: Any, earlier: Mapping[str, Any]) -> None:
    """Gives the unset settings the values that an earlier attempt at the run chose."""
    known = vars(settings).keys() - given(settings).keys() - {*NEVER_CHOSEN}
    vars(settings).update({name: value for name, value in {**VERSION_1, **earlier}.items() if name in known})
