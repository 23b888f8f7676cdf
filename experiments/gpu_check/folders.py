"""Models with random weights in folders, for the stages that run whole commands."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from experiments.gpu_check.stage import Setup
from spec.loading.options import presets
from target.base.files import atomic, locked
from target.checkpoint.config import Config
from target.models.registry import FAMILIES

SMALL = dict(hidden_size=32, num_hidden_layers=4, vocab_size=320, intermediate_size=64)
SMALL |= dict(num_attention_heads=4, num_key_value_heads=2)
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


def write_tokenizer(folder: Path, size: int) -> None:
    """It has a token for each byte, and the others are never merged."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"w{n}" for n in range(size))][:size]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))


def random_folder(setup: Setup, name: str, config: dict[str, Any]) -> Path:
    with locked(setup.scratch):
        if not (folder := setup.scratch / name).exists():
            with atomic(folder) as partial:
                partial.mkdir()
                (partial / "config.json").write_text(json.dumps(config))
                write_tokenizer(partial, config["vocab_size"])
                shapes = FAMILIES[config["model_type"]].architecture(Config(config, partial)).shapes()
                torch.manual_seed(0)
                made = {n: torch.randn(s) * s[-1] ** -0.5 if len(s) > 1 else torch.ones(s) for n, s in shapes.items()}
                save_file({key: tensor.bfloat16() for key, tensor in made.items()}, partial / "model.safetensors")
    return folder


def random_smollm2(setup: Setup) -> Path:
    """It has SmolLM2-135M's config, and so takes the shipped drafter."""
    return random_folder(setup, "smollm2", presets()["smollm2"].config)


def small_llama(setup: Setup) -> Path:
    return random_folder(setup, "small", presets()["smollm2"].config | SMALL)
