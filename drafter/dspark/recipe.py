"""The settings of a training run, and the drafter that they describe."""

from dataclasses import asdict, dataclass, field, replace

from drafter.dspark.config import AttentionMask, DSparkConfig
from drafter.dspark.load import inspect
from drafter.dspark.loss import LOSSES
from target.checkpoint.hf import Checkpoint
from target.checkpoint.hub import locate
from target.errors import UserError, check_choice, check_least
from target.load import open_checkpoint
from target.models.decoder import Architecture
from target.models.gqa import Heads


@dataclass
class Recipe:
    """`train.*` on the command line. The defaults made the shipped drafter."""

    conversations: int = 4096
    answer_tokens: int = 144
    steps: int = 1800
    batch: int = 6  # conversations in a step
    anchors: int = 96  # blocks sampled from each conversation
    loss: str = "distill"
    optimizer: str = "muon"
    lr: float = 0.012  # Muon's; the rates of the other parameters follow it
    layers: int = 5
    heads: int = 4
    kv_heads: int = 4
    head_dim: int = 64
    mlp: int = 384
    block: int = 7
    window: int = 256  # causal sliding layers; 0 for full layers, as in the paper
    markov: str = "vanilla"
    rank: int = 64
    draft_vocab: int = 8192
    scored: int = 0  # how many tokens of the draft vocabulary a step scores; 0 for all
    start: str | None = None  # a drafter of this shape to go on from
    taps: list[int] = field(default_factory=list)  # by default five, spread over the target
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("train.loss", self.loss, LOSSES)
        check_choice("train.optimizer", self.optimizer, ["muon", "adamw"])
        check_choice("train.markov", self.markov, ["vanilla", "gated", "rnn", "none"])
        least = {"conversations": 2, "answer_tokens": 2, "window": 0, "scored": 0, "seed": 0, "lr": 0}
        for name, value in asdict(self).items():
            if isinstance(value, int | float):
                check_least(f"train.{name}", value, least.get(name, 1))
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise UserError("train.heads must be a multiple of train.kv_heads, and train.head_dim must be even.")

    def taps_for(self, target: Architecture) -> list[int]:
        taps = self.taps or sorted({round(1 + i * max(target.depth - 2, 0) / 4) for i in range(5)})
        if not 0 <= min(taps) <= max(taps) <= target.depth:
            raise UserError(f"train.taps={taps} lies outside the target. Use depths from 0 to {target.depth}.")
        return taps

    def config(self, target: Architecture, mask_token: int) -> DSparkConfig:
        markov = None if self.markov == "none" else self.markov
        return DSparkConfig(
            format="speculators",
            heads=Heads(target.hidden, self.heads, self.kv_heads, self.head_dim, normed=True, biased=False),
            width=self.mlp,
            masks=(AttentionMask(self.window, causal=True) if self.window else AttentionMask(),) * self.layers,
            eps=1e-6,
            theta=10000.0,
            context=target.context,
            vocab=target.vocab,
            draft_vocab=min(self.draft_vocab, target.vocab),
            taps=tuple(self.taps_for(target)),
            target_depth=target.depth,
            slots=self.block,
            anchor_first=True,
            mask_token=mask_token,
            markov=markov,
            rank=self.rank if markov else 0,
            confidence=True,
            confidence_with_markov=bool(markov),
        )


def read_start(path: str, wanted: DSparkConfig) -> tuple[Checkpoint, DSparkConfig]:
    """Opens the drafter that `train.start` names. Its draft vocabulary and block may differ from `wanted`."""
    checkpoint = open_checkpoint(locate(path, "train.start", download=False))
    config = inspect(checkpoint)
    free = "format", "context", "draft_vocab", "slots", "mask_token", "target_depth", "mapping"
    for name, value in vars(replace(config, **{name: getattr(wanted, name) for name in free})).items():
        if value != getattr(wanted, name):
            raise UserError(
                f"train.start={path} has {name} = {value}, and this run would have {getattr(wanted, name)}. "
                "Repeat the train.* settings in its config.json."
            )
    return checkpoint, config
