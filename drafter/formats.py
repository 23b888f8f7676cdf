"""Tells DSpark's family, DSpine and EAGLE-3 apart by a drafter's own files."""

from drafter.base import chosen_block
from drafter.config import TrainedConfig
from drafter.corrections import Corrections
from drafter.dspark import formats as dspark
from drafter.dspark.config import DSparkConfig
from drafter.dspark.load import DSparkSpec
from drafter.dspine import formats as dspine
from drafter.dspine.config import DSpineConfig
from drafter.dspine.load import DSpineSpec
from drafter.eagle3 import formats as eagle3
from drafter.eagle3.config import Eagle3Config
from drafter.eagle3.load import Eagle3Spec
from drafter.trained import TrainedSpec, check_files, check_pair
from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint
from target.models.architecture import Architecture, stored_ends


def is_trained(config: Config) -> bool:
    """Returns whether a config.json is that of a drafter in any format, and not a language model's."""
    marked = any(key in config for key in dspark.FORMAT_KEYS)
    return marked or dspark.is_z_lab(config) or dspine.is_dspine(config) or eagle3.is_eagle3(config)


def read_json_config(config: Config, target_depth: int) -> TrainedConfig:
    if dspine.is_dspine(config):
        return dspine.read_json_config(config)
    return (
        eagle3.read_json_config(config, target_depth) if eagle3.is_eagle3(config) else dspark.read_json_config(config)
    )


def read_config(checkpoint: Checkpoint, target_depth: int) -> TrainedConfig:
    if dspine.is_dspine(checkpoint.config):
        return dspine.read_config(checkpoint)
    if eagle3.holds_eagle3(checkpoint):
        return eagle3.read_config(checkpoint, target_depth)
    return dspark.read_config(checkpoint)


def read_spec(
    checkpoint: Checkpoint,
    target: Checkpoint,
    architecture: Architecture,
    corrections: Corrections,
    k: int | None = None,
) -> TrainedSpec:
    """Checks a drafter's headers, and that it fits the target. `k` sets the block of one that can go on drafting."""
    config = corrections.apply(read_config(checkpoint, architecture.depth))
    check_files(checkpoint, config)
    check_pair(config, architecture, str(checkpoint.path))
    head = stored_ends(target, architecture)[1]
    if isinstance(config, DSparkConfig):
        kind = DSpineSpec if isinstance(config, DSpineConfig) else DSparkSpec
        return kind.of(checkpoint.label, config, checkpoint.weights, head, checkpoint)
    assert isinstance(config, Eagle3Config)
    block = chosen_block(k, config.block)
    return Eagle3Spec(
        config, checkpoint.weights, head, checkpoint, label=checkpoint.label, block=block, taps=len(config.taps)
    )
