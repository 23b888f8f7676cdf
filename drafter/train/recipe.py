"""The settings of a training run.

The defaults come from trials of 8 minutes on SmolLM2-135M, which favour cheap steps. A broad corpus, a high rotary base
and a small draft vocabulary each gained speed, and the loss, the optimizer, the taps and the window tied. A large
target's defaults follow the published drafters, and have not been compared.
"""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, make_dataclass
from typing import Any

from drafter.constants import LONGEST_BLOCK, LOSS_NAMES, MOST_SHORTLIST
from target.base.constants import MOST_LAYERS
from target.base.errors import UserError, check_choice, check_range


@dataclass(frozen=True)
class Recipe:
    """Every choice of a run. The defaults are those for a DSpark drafter of a small target, trained from nothing."""

    method: str = "dspark"
    """The kind of drafter: `dspark`, `dflash2`, `dspine` or `eagle3`. DFlash is `train.markov=none`."""
    start: str | None = None
    """A drafter to refit, as a path, a hub id or `shipped`. `task=adapt` takes `adapt.source` instead."""
    minutes: float | None = None
    """The length of the whole run, in place of `train.steps`. `task=adapt` takes `adapt.minutes` instead."""
    device: str = "auto"
    """Where the drafter trains, in the words of `device`. `auto` is the last GPU, or this rank's."""
    precision: str = "auto"
    """`bf16` keeps the weights in float32 and multiplies in bfloat16, and `f32` does not. `auto` takes `bf16` where
    the hardware has it."""
    seed: int = 0
    """The seed of the corpus and of training. `seed` also sets it."""
    portable: bool = True
    """Whether a reduced vocabulary gets its rows of the target's head, which only vLLM needs."""

    corpus: str | None = None
    """Another run's folder, whose corpus is used instead of a new one. The same target must have written it, with the
    same weight type."""
    any_corpus: bool = False
    """Whether `train.corpus` may be another target's."""
    conversations: int | None = 4096
    """The size of the corpus, which is 16,384 for a large target. Unless it is given, it follows `train.minutes`, or is
    all of `train.corpus`."""
    answer_tokens: int = 144
    """The most tokens in an answer of the corpus, which is 512 for a large target."""
    domains: list[str] = field(default_factory=list)
    """The kinds of prompt that the target writes, by default all of `math`, `code`, `chat`, `questions`, `translation`,
    `summaries`, `retrieval` and `editing`."""
    states: str = "auto"
    """`disk` stores the target's hidden states, and `computed` runs the target again at each step. `auto` stores up to
    100 GB, or half of the free space."""
    held_out: int = 128
    """How many prompts are kept from training, and at most a tenth of them."""

    steps: int | None = 1800
    """The number of training steps, which is 6,000 for a large target. Unless it is given, it follows
    `train.minutes`."""
    batch: int = 8
    """The conversations in a step, which are 16 for a large target."""
    anchors: int = 96
    """The blocks that a step samples from each conversation."""
    scored: int = 2048
    """How many tokens of the draft vocabulary a step scores, which is 8,192 for a large target. 0 scores all."""
    loss: str = "distill"
    """The loss: `distill`, `pace`, `overlap`, `paper`, or a class of your own as `module.Class`."""
    loss_options: dict[str, Any] = field(default_factory=dict)
    """The arguments of that class, each as `train.loss_options.NAME=VALUE`."""
    optimizer: str = "muon"
    """`muon`, or `adamw` at a tenth of the rate."""
    lr: float = 0.012
    """Muon's learning rate. The rates of the other parameters follow it."""

    taps: list[int] = field(default_factory=list)
    """The target's layers that the drafter reads. By default they are five spread evenly, or EAGLE-3's usual three."""
    layers: int = 5
    """The drafter's layers. EAGLE-3 has one by default."""
    heads: int = 4
    """The drafter's attention heads. Unless it is given, there is one for each 128 of the target's hidden size, in
    fours."""
    kv_heads: int = 4
    """The heads that have keys and values. Unless it is given, it follows `train.heads`, up to 8."""
    head_dim: int = 64
    """The size of a head."""
    mlp: int = 384
    """The width of the drafter's MLP. Unless it is given, it is two thirds of the hidden size, or twice it for a large
    target, and EAGLE-3's is double that."""
    block: int = 7
    """The drafts in a block."""
    window: int = 1024
    """The window of the drafter's causal sliding layers, which is 2,048 for a large target. 0 gives the paper's full
    layers."""
    theta: float = 1e6
    """The drafter's rotary base."""
    draft_vocab: int | None = 8192
    """How many of the commonest tokens can be drafted, which is 32,768 for a large target. DFlash2 and DSpine have all,
    and a refit keeps those of `train.start`."""
    markov: str = "vanilla"
    """DSpark's Markov head: `vanilla`, `gated`, `rnn` or `none`."""
    rank: int = 64
    """The rank of that head or of DFlash2's selector, which is 256 for a large target. For DSpine it is the width of a
    message, by default an eighth of the hidden size."""
    conv: int = 2
    """The kernel size of DFlash2's convolutions."""
    shortlist: int = 16
    """How many tokens DFlash2 or DSpine scores again."""
    head: str | None = None
    """A head class of your own, as `module.Class`. See docs/training.md#your-own-loss-or-head."""
    head_options: dict[str, Any] = field(default_factory=dict)
    """The arguments of that class, each as `train.head_options.NAME=VALUE`."""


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
        check_choice("train.loss", values["loss"], LOSS_NAMES)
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
