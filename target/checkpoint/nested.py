"""Releases that nest a text model beside towers for images and sound, presented as that text model alone."""

import re
from dataclasses import replace

from target.checkpoint.config import Config
from target.checkpoint.weight import DerivedWeight, Weight

TYPES = {
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5_moe",
    "glm5_next": "glm5_next",
    "gemma4": "gemma4",
    "gemma4_unified": "gemma4",
}
PREFIX = "model.language_model."
TOWERS = re.compile(r"(model\.)?(visual|(embed_)?(vision|audio))[._]")
# Parts of names, as released and here. LAST stands for the number of the MTP layer.
QWEN = [
    (".shared_expert.", ".shared_experts."),
    ("mtp.fc.", "model.layers.LAST.eh_proj."),
    ("mtp.pre_fc_norm_embedding.", "model.layers.LAST.enorm."),
    ("mtp.pre_fc_norm_hidden.", "model.layers.LAST.hnorm."),
    ("mtp.norm.", "model.layers.LAST.shared_head.norm."),
    ("mtp.layers.0.", "model.layers.LAST."),
]
RENAMED = {
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN,
    "glm5_next": [
        *((f".hc_{part}_", f".{part}_hc.") for part in ("attn", "ffn")),
        (".index_kpool_compress_gate", ".pool_gate.weight"),
        (".index_kpool_compress_ape", ".position_bias"),
    ],
    "gemma4": [
        (".experts.", ".mlp.experts."),
        (".router.proj.", ".mlp.gate."),
        (".router.per_expert_scale", ".mlp.gate.per_expert_scale"),
        (".router.scale", ".router_norm.weight"),
    ],
}


def text_config(config: Config) -> Config:
    """Returns the config of the text model, if this is a release of a family that nests one."""
    if not (family := TYPES.get(str(config.values.get("model_type")).removesuffix("_text"))):
        return config
    outer, inner = config.values, config.section("text_config").values
    values = outer | inner | {"model_type": family}
    if "tie_word_embeddings" in values:
        values["tie_word_embeddings"] = outer.get("tie_word_embeddings") or values["tie_word_embeddings"]
    if "mtp_num_hidden_layers" in values:
        values["num_nextn_predict_layers"] = values["mtp_num_hidden_layers"]
    return replace(config, values={key: value for key, value in values.items() if key != "text_config"})


class TextNames:
    """The names of one such release's tensors."""

    def __init__(self, config: Config, stored: dict[str, Weight]) -> None:
        last, self.nests = str(config.values.get("num_hidden_layers")), any(name.startswith(PREFIX) for name in stored)
        pairs = RENAMED[config.values["model_type"]]
        self.pairs, self.offsets = [(theirs, ours.replace("LAST", last)) for theirs, ours in pairs], pairs is QWEN

    def ours(self, name: str) -> str:
        name = name.replace(PREFIX, "model.")
        for theirs, ours in self.pairs:
            name = name.replace(theirs, ours)
        return name

    def theirs(self, name: str) -> str:
        for theirs, ours in self.pairs:
            name = name.replace(ours, theirs)
        return re.sub(r"^model\.", PREFIX, name) if self.nests else name

    def presented(self, stored: dict[str, Weight]) -> dict[str, Weight]:
        """Qwen's norms multiply by one more than their weights, but for that of the recurrent heads."""
        weights = {self.ours(name): weight for name, weight in stored.items() if not TOWERS.match(name)}
        for name, weight in weights.items():
            if self.offsets and name.endswith("norm.weight") and ".linear_attn." not in name:
                weights[name] = DerivedWeight(*weight.fields, lambda values: values + 1)
        return plain_shapes(weights)


def plain_shapes(weights: dict[str, Weight]) -> dict[str, Weight]:
    """Drops the axes of length one that convolutions are stored with, and gives a shared expert's gate its own."""
    for name, weight in weights.items():
        if name.endswith(("conv1d.weight", "shared_expert_gate.weight")) and weight.shape:
            weights[name] = replace(weight, shape=(weight.rows, weight.shape[-1]))
    return weights
