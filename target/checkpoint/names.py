"""GGUF's tensor names and Hugging Face's. Models know only the latter."""

import re
from dataclasses import dataclass

EXPERTS = {f"ffn_{part}_exps.weight": f"{part}_proj.weight" for part in ("gate", "up", "gate_up", "down")}


@dataclass(frozen=True)
class Names:
    """Tables from GGUF's names to Hugging Face's. They omit `.weight` and `.bias` unless the two differ in that."""

    layers: str  # Hugging Face's prefix for GGUF's `blk`
    top: dict[str, str]
    layer: dict[str, str]

    def from_gguf(self, name: str) -> str:
        """Returns the Hugging Face name. One that is not in the tables keeps its ending, so it can be reported."""
        if match := re.fullmatch(r"blk\.(\d+)\.(.+)", name):
            return f"{self.layers}.{match[1]}.{rename(match[2], self.layer)}"
        return rename(name, self.top)

    def to_gguf(self, name: str) -> str:
        """Returns the GGUF name. All of a layer's experts share one, as GGUF stacks them."""
        if not (match := re.fullmatch(rf"{re.escape(self.layers)}\.(\d+)\.(.+)", name)):
            return rename(name, reverse(self.top))
        if expert := re.fullmatch(r"mlp\.experts\.\d+\.(.+)", match[2]):
            return f"blk.{match[1]}.{rename(expert[1], reverse(EXPERTS))}"
        return f"blk.{match[1]}.{rename(match[2], reverse(self.layer))}"


def reverse(table: dict[str, str]) -> dict[str, str]:
    return {theirs: ours for ours, theirs in table.items()}


def rename(name: str, table: dict[str, str]) -> str:
    stem, dot, ending = name.rpartition(".")
    return table.get(name) or table.get(stem, stem) + dot + ending


TOP = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
GROUPED = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
}
LATENT = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_k_b": "self_attn.k_b_proj",  # these two are the halves of kv_b_proj, the first transposed
    "attn_v_b": "self_attn.v_b_proj",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}
SPARSE = {
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
}
MTP = {
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.shared_head_norm": "shared_head.norm",
}
# An MTP layer's own embedding and head, in safetensors and in GGUF. Each keeps its name, as fingerprints hold those.
MTP_ENDS = (
    ("embed_tokens.weight", "nextn.embed_tokens.weight"),
    ("shared_head.head.weight", "nextn.shared_head_head.weight"),
)
HYPER = {f"hc_{part}_{mix}.weight": f"{part}_hc.{mix}" for part in ("attn", "ffn") for mix in ("fn", "base", "scale")}
QWEN35 = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkvz",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_beta_alpha": "linear_attn.in_proj_ba",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
GLM5 = {
    **{f"ssm_conv1d_{part}": f"self_attn.{part}_conv1d" for part in "qkv"},
    **{f"ssm_{part}": f"self_attn.{part}_proj" for part in ("f_a", "f_b", "g_a", "g_b")},
    "ssm_beta": "self_attn.b_proj",
    "ssm_a": "self_attn.A_log",
    "ssm_dt.bias": "self_attn.dt_bias",
    "ssm_norm": "self_attn.o_norm",
    "indexer_compressor_gate": "self_attn.indexer.pool_gate",
    "indexer_compressor_ape.weight": "self_attn.indexer.position_bias",
}
GEMMA4_TOP = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
GEMMA4 = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm{ending}": f"post_feedforward_layernorm{ending}" for ending in ("", "_1", "_2")},
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp.scale": "router_norm.weight",
    "ffn_down_exps.scale": "mlp.gate.per_expert_scale",
}
PORT = {
    "attn_kv": "self_attn.kv_a_proj_with_mqa",
    "attn_output_a": "self_attn.v_b_proj",
    "attn_output_b": "self_attn.o_proj",
}
DRAFTER = {
    "token_embd": "embed_tokens",
    "enc.output_norm": "hidden_norm",
    "output_norm": "norm",
    "output": "lm_head",
    "markov_w1": "markov_head.markov_w1",
    "markov_w2": "markov_head.markov_w2",
    "conf_proj": "confidence_head.proj",
    "selector_hidden": "candidate_selector.hidden_projection",
    **{f"selector_{part}.weight": f"candidate_selector.{part}_codebook" for part in ("predecessor", "successor")},
}
CONVOLUTIONS = {
    f"{theirs}_conv_{part}": f"{ours}_conv.{name}"
    for theirs, ours in (("attn", "attention"), ("ffn", "mlp"))
    for part, name in (("base", "base_kernel"), ("proj", "kernel_projection"))
}
EAGLE3 = {"token_embd": "embed_tokens", "enc.output_norm": "input_norm", "output_norm": "norm", "output": "lm_head"}

# By `general.architecture`.
NAMES = {
    "glm-dsa": Names("model.layers", TOP, LAYER | LATENT | SPARSE | MTP),
    "deepseek2": Names("model.layers", TOP, LAYER | LATENT | SPARSE | MTP | {"attn_kv_b": "self_attn.kv_b_proj"}),
    "deepseek32": Names("model.layers", TOP, LAYER | LATENT | SPARSE | MTP),
    "deepseek4": Names("model.layers", TOP, LAYER | LATENT | SPARSE | PORT),
    "llama": Names("model.layers", TOP, LAYER | GROUPED),
    "qwen2": Names("model.layers", TOP, LAYER | GROUPED),
    "qwen3": Names("model.layers", TOP, LAYER | GROUPED),
    "qwen3moe": Names("model.layers", TOP, LAYER | GROUPED | SPARSE),
    "qwen35": Names("model.layers", TOP, LAYER | GROUPED | MTP | QWEN35),
    "qwen35moe": Names("model.layers", TOP, LAYER | GROUPED | SPARSE | MTP | QWEN35),
    **dict.fromkeys(
        ["glm5-next", "glm5next"], Names("model.layers", TOP, LAYER | GROUPED | LATENT | SPARSE | MTP | HYPER | GLM5)
    ),
    "gemma4": Names("model.layers", TOP | GEMMA4_TOP, LAYER | GROUPED | SPARSE | GEMMA4),
    "granitemoe": Names("model.layers", TOP, LAYER | GROUPED | SPARSE),
    "dflash": Names("layers", DRAFTER, LAYER | GROUPED | CONVOLUTIONS),
    "eagle3": Names("layers", EAGLE3, LAYER | GROUPED | {"attn_norm_2": "hidden_norm"}),
}
