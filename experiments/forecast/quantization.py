"""The bits for each weight, scales included, that a config's quantization gives each part of a model."""

import re
from collections.abc import Iterable
from fnmatch import translate

from target.checkpoint.config import Config

FLOAT_BITS = 16
# What families call one large matrix of each part. A config's lists of modules are matched against these.
NAMES = {
    "attention": "self_attn.o_proj attn.wo_b mixer.o_proj",
    "recurrent": "linear_attn.out_proj mixer.out_proj mamba.out_proj conv.out_proj",
    "mlp": "mlp.down_proj feed_forward.down_proj feed_forward.w2 mixer.down_proj",
    "shared": "mlp.shared_experts.down_proj mlp.shared_expert.down_proj ffn.shared_experts.w2 "
    "mixer.shared_experts.down_proj feed_forward.shared_expert.down_proj block_sparse_moe.shared_experts.down_proj",
    "routed": "mlp.experts.0.down_proj ffn.experts.0.w2 mixer.experts.0.down_proj block_sparse_moe.experts.0.w2 "
    "feed_forward.experts.down_proj moe.experts.0.down_proj",
    "head": "lm_head head",
    "table": "model.embed_tokens",
}
# These differ from the usual names, which patterns that are meant for a dense MLP would match.
MLX_NAMES = NAMES | {"routed": "mlp.switch_mlp.down_proj block_sparse_moe.switch_mlp.down_proj mixer.switch_mlp.fc2"}
GEMMA_NAMES = NAMES | {"routed": "experts.0.down_proj moe.experts.0.down_proj"}
EXCLUDED = "ignore exclude exclude_modules ignored_layers modules_to_not_convert llm_int8_skip_modules".split()
FORMATS = {"mxfp4": 4.25, "nvfp4": 4.5, "fp4": 4.25, "mxfp8": 8.25, "fp8": 8, "int8": 8, "int4": 4.125, "eetq": 8}


class Modules:
    """A config's list of modules. Each is a part of a name, a glob, or `re:` and a regular expression."""

    def __init__(self, config: Config, patterns: Iterable[object]) -> None:
        self.spans, expressions = set(), []
        for pattern in map(str, patterns):
            plain = re.sub(r"^[\w.]*\.(?=layers\.|lm_head|embed_tokens)", "", pattern)
            if pattern.startswith("re:"):
                expressions.append(pattern.removeprefix("re:"))
            elif "*" in pattern:
                expressions += [translate(f"{start}{plain}{end}") for start in ("", "*.") for end in ("", ".*")]
            else:
                self.spans.add(plain)
        try:
            self.expressions = [*map(re.compile, expressions)]
        except re.error as error:
            raise config.error(f"its quantization lists a module as {error.pattern!r}: {error}. Correct it.") from error

    def hold(self, names: str, layer: int | None) -> bool:
        for name in names.split():
            words = (name := name if layer is None else f"model.layers.{layer}.{name}").split(".")
            spans = {".".join(words[start:stop]) for stop in range(len(words) + 1) for start in range(stop)}
            if spans & self.spans or any(expression.match(name) for expression in self.expressions):
                return True
        return False


def named_bits(name: object) -> float | None:
    return next((bits for known, bits in FORMATS.items() if known in str(name).lower()), None)


def scheme_bits(scheme: Config) -> float | None:
    """An integer format has a 16-bit scale for each group, and a float format an 8-bit one."""
    if scheme.values.get("load_in_4bit"):
        return 4.127 if scheme.values.get("bnb_4bit_use_double_quant") else 4.5
    if scheme.values.get("load_in_8bit"):
        return 8
    if not (key := next((key for key in ("bits", "num_bits", "w_bit", "nbits") if key in scheme), None)):
        names = "moe_quant_algo", "quant_algo", "dtype", "quant_method"
        return next(filter(None, (named_bits(scheme.values.get(name)) for name in names)), None)
    bits, group = scheme.get(key, float), scheme.get("group_size", int, scheme.get("q_group_size", int, 0))
    if not 1 <= bits <= 32:
        raise scheme.error(f"its quantization has {bits:g} bits. Correct it.")
    if scheme.values.get("type") == "float" or named_bits(scheme.values.get("mode")):
        return bits + (8 / group if group > 0 else 0)
    zero = bits if "quant_method" in scheme else 0 if "num_bits" in scheme else FLOAT_BITS  # MLX keeps a float's bias
    return bits + ((FLOAT_BITS + zero) / group if group > 0 else 0)


class Quantization:
    """Reads FP8, MXFP4, GPTQ, AWQ, bitsandbytes, MLX, Quark, ModelOpt and compressed-tensors, with their exceptions."""

    def __init__(self, config: Config) -> None:
        section = config.section("quantization" if "quantization" in config else "quantization_config")
        self.excluded = Modules(config, (name for key in EXCLUDED for name in section.get(key, list, [])))
        self.everywhere = not {"quant_method", "quant_algo"} & set(section.values)  # MLX rounds the head and table too
        self.names = MLX_NAMES if self.everywhere else GEMMA_NAMES if "enable_moe_block" in config else NAMES
        general = section.section("global_quant_config").section("weight")
        self.usual = scheme_bits(general if general.values else section)
        self.experts = named_bits(config.values.get("expert_dtype"))
        if "moe_quant_algo" in section:  # the rest keeps its first quantization, whatever is listed
            self.experts, self.usual, self.excluded = self.usual, 8, Modules(config, ())
        groups, listed = section.section("config_groups"), dict[float | None, list[object]]()
        for group in map(groups.section, () if self.experts else groups.values):
            targets, bits = group.get("targets", list, []), scheme_bits(group.section("weights"))
            if "Linear" in targets:
                self.usual = bits
            listed.setdefault(bits, []).extend(targets)
        for owner in (section, section.section("quantized_layers")):
            for name in (name for name, value in owner.values.items() if isinstance(value, dict) and "." in name):
                listed.setdefault(scheme_bits(owner.section(name)), []).append(name)
        self.listed = [(bits, Modules(config, names)) for bits, names in listed.items() if bits]
        if section.values and not (self.usual or self.listed):
            method = section.values.get("quant_method")
            raise config.error(f"a forecast does not know the size of its quantization, {method!r}. Give predict.bits.")

    def bits(self, role: str, layer: int | None = None) -> float:
        if role == "other" or self.excluded.hold(self.names[role], layer):
            return FLOAT_BITS
        if role == "routed" and self.experts:
            return self.experts
        usual = self.usual if layer is not None or self.everywhere else None
        return next(
            (bits for bits, modules in self.listed if modules.hold(self.names[role], layer)), usual or FLOAT_BITS
        )
