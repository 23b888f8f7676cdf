"""Fills in a recipe for a target, and gives the drafter that it describes."""

import math
import sys
from dataclasses import replace
from typing import Any

from drafter.config import TrainedConfig
from drafter.dspark.config import AttentionMask, DSparkConfig
from drafter.dspine.config import RELEASED, DSpineConfig
from drafter.eagle3.config import Eagle3Config
from drafter.train.recipe import Recipe, given
from target.base.errors import UserError
from target.layers.gqa import Heads
from target.models.architecture import Architecture

LARGE = 2048  # the hidden size from which a target gets the next line's defaults, which are nearer the published ones
FOR_LARGE = {"rank": 256, "draft_vocab": 32768, "scored": 8192, "window": 2048, "answer_tokens": 512}
FOR_LARGE |= {"conversations": 16384, "steps": 6000, "batch": 16}
FOR_REFIT = {"conversations": 1024, "steps": 400, "lr": 0.004, "draft_vocab": None}
CHANGEABLE = "block", "window", "theta"  # what may differ from the drafter that a run starts from
CONV_GROUP = 16
CODES = 2  # DSpine's codes are this many times as wide as its messages, as in the published ones


def rounded(size: float, unit: int) -> int:
    return max(1, round(size / unit)) * unit


def sized(method: str, target: Architecture) -> dict[str, Any]:
    """Returns the defaults that follow the method and the target's size."""
    large, heads = target.hidden >= LARGE, rounded(target.hidden / 128, 4)
    sizes = {"heads": heads, "mlp": rounded(target.hidden * (2 if large else 2 / 3), 128)}
    if method == "eagle3":  # its one layer runs for each draft
        sizes |= {"layers": 1, "mlp": 2 * sizes["mlp"]}
    sizes |= FOR_LARGE if large else {}
    return sizes | ({"rank": rounded(target.hidden / 8, 32)} if method == "dspine" else {})


def shape_of(config: TrainedConfig) -> dict[str, Any]:
    """Returns the settings that describe a drafter."""
    heads = config.heads
    shape: dict[str, Any] = {"layers": config.depth, "mlp": config.width, "block": config.block}
    shape |= {"heads": heads.queries, "kv_heads": heads.keys, "head_dim": heads.dim}
    shape |= {"taps": list(config.taps), "theta": config.theta, "window": config.window}
    if isinstance(config, Eagle3Config):
        return shape | {"method": "eagle3"}
    assert isinstance(config, DSparkConfig)
    if isinstance(config, DSpineConfig):
        return shape | {"method": "dspine", "rank": config.message, "shortlist": config.candidates}
    if config.shortlist:
        sizes = {"rank": config.selector_rank, "conv": config.conv_taps, "shortlist": config.shortlist}
        return shape | sizes | {"method": "dflash2"}
    shape |= {"method": "dspark", "markov": config.markov or "none"}
    return shape | ({"rank": config.rank} if config.markov else {})


def fill(settings: Any, target: Architecture, start: TrainedConfig | None) -> Recipe:
    """Returns the recipe: the `train.*` settings, then the shape of `start`, and then the defaults."""
    asked, theirs = given(settings), shape_of(start) if start else {}
    for name in theirs.keys() & asked.keys() - {*CHANGEABLE}:
        if asked[name] != theirs[name]:
            raise UserError(f"train.start={asked['start']} has {name} = {theirs[name]}. Drop train.{name}.")
    defaults: dict[str, Any] = sized((theirs | asked).get("method", Recipe.method), target) | (
        FOR_REFIT if start else {}
    )
    defaults["kv_heads"] = math.gcd(asked.get("heads", defaults["heads"]), 8)
    if "minutes" in asked:
        defaults |= {"conversations": None, "steps": None}
    if "corpus" in asked:
        defaults["conversations"] = None
    recipe = Recipe(**defaults | theirs | asked)
    if recipe.heads % recipe.kv_heads or recipe.head_dim % 2:
        raise UserError("train.heads must be a multiple of train.kv_heads, and train.head_dim must be even.")
    if recipe.head and recipe.method != "dspark":
        raise UserError(f"train.head goes on a DSpark drafter, and this one is {recipe.method}. Drop it.")
    return recipe


def taps_for(recipe: Recipe, depth: int) -> tuple[int, ...]:
    """EAGLE-3 has its usual three, and the others have five that are evenly spread."""
    spread = {round(1 + i * max(depth - 2, 0) / 4) for i in range(5)}
    usual = {min(2, depth - 1), depth // 2, max(depth - 3, 0)} if recipe.method == "eagle3" else spread
    taps = recipe.taps or sorted(usual)
    if not 0 <= min(taps) <= max(taps) <= depth:
        raise UserError(f"train.taps={taps} lies outside the target. Use depths from 0 to {depth}.")
    return tuple(taps)


def masks_for(recipe: Recipe) -> tuple[AttentionMask, ...]:
    if recipe.method == "dspine":  # every layer is causal, and in Tencent's format a window ends at each slot
        return (AttentionMask(recipe.window or None, causal=True, trailing=bool(recipe.window)),) * recipe.layers
    return (AttentionMask(recipe.window, causal=True) if recipe.window else AttentionMask(),) * recipe.layers


def new_config(recipe: Recipe, target: Architecture) -> TrainedConfig:
    """The mask token is left at 0, as it is chosen from the corpus."""
    eagle, selects = recipe.method == "eagle3", recipe.method in ("dflash2", "dspine")
    common: dict[str, Any] = {
        "format": "speculators",
        "heads": Heads(target.hidden, recipe.heads, recipe.kv_heads, recipe.head_dim, normed=not eagle, biased=False),
        "width": recipe.mlp,
        "eps": 1e-6,
        "theta": recipe.theta,
        "context": sys.maxsize if eagle else target.context,
        "vocab": target.vocab,
        "draft_vocab": target.vocab if selects else min(recipe.draft_vocab or target.vocab, target.vocab),
        "taps": taps_for(recipe, target.depth),
        "target_depth": target.depth,
    }
    if eagle:
        windows = (recipe.window or None,) * recipe.layers
        switches: dict[str, Any] = {"norm_before_residual": True, "norm_output": True}
        return Eagle3Config(**common, **switches, windows=windows, usual_block=recipe.block, tap_width=target.hidden)
    markov = None if selects or recipe.markov == "none" else recipe.markov
    config = DSparkConfig(
        **common,
        masks=masks_for(recipe),
        slots=recipe.block + 1 if selects else recipe.block,
        anchor_first=not selects,
        mask_token=0,
        markov=markov,
        rank=recipe.rank if markov else 0,
        confidence=not selects,
        confidence_with_markov=bool(markov),
    )
    if not selects:
        return config
    group, shortlist = math.gcd(target.hidden, CONV_GROUP), min(recipe.shortlist, target.vocab)
    if recipe.method == "dspine":
        code = min(CODES * recipe.rank, target.hidden)
        return DSpineConfig.around(replace(config, format=RELEASED), code, recipe.rank, shortlist)
    return replace(config, conv_taps=recipe.conv, conv_group=group, selector_rank=recipe.rank, shortlist=shortlist)


def changed_config(recipe: Recipe, start: TrainedConfig) -> TrainedConfig:
    """Returns the config of a drafter that goes on from `start`."""
    config, same_window = replace(start, theta=recipe.theta), recipe.window == start.window
    if recipe.draft_vocab and not config.whole_vocabulary:
        config = replace(config, draft_vocab=min(recipe.draft_vocab, config.vocab))
    if isinstance(config, Eagle3Config):
        windows = config.windows if same_window else (recipe.window or None,) * config.depth
        return replace(config, usual_block=recipe.block, windows=windows)
    assert isinstance(config, DSparkConfig)
    masks = config.masks if same_window else masks_for(recipe)
    return replace(config, slots=recipe.block + config.first_slot, masks=masks)
