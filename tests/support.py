"""Small models, scripted drafters and helpers that several test files use."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from drafter.formats import read_json_config
from spec import Drafter, Engine, Fixed, Proposal
from target.base.constants import LATENT_EPS
from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint
from target.kernels.cpu.build import runnable
from target.kernels.loader import Loader
from target.kernels.ops import Kernels
from target.kernels.select import select_kernels
from target.models.load import read_architecture
from target.models.target import Target
from target.step.batch import Batch, Chunk, lay_out

ROOT = Path(__file__).parents[1]
GOLDEN = ROOT / "tests" / "golden" / "drafter"
PAIR = GOLDEN / "e2e_deepspec"  # a trained drafter, with its target in target/
RELEASES = GOLDEN.with_name("families")
TUNED = runnable()
TEMPLATE = (
    "{% for m in messages %}<|user|>{{ m.content }}{% endfor %}<|bot|>{% if enable_thinking is false %}!{% endif %}"
)
STOPS = [256, 257, 258]  # one from each of config.json, generation_config.json and tokenizer_config.json
LLAMA3 = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
DENSE = [
    ("Llama", {"tie_word_embeddings": True}),
    ("Llama", {"attention_bias": True, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
    ("Llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    ("Qwen3", {}),
]
QWEN3_MOE = dict(num_experts=6, num_experts_per_tok=3, moe_intermediate_size=32, norm_topk_prob=True)
GRANITE = dict(num_local_experts=6, num_experts_per_tok=3, intermediate_size=32, head_dim=16)
GRANITE |= dict(embedding_multiplier=3.0, residual_multiplier=0.6, attention_multiplier=0.125, logits_scaling=2.0)
YARN = dict(
    rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=64, mscale=1.0, mscale_all_dim=1.0
)
LATENT = dict(q_lora_rank=32, kv_lora_rank=64, qk_nope_head_dim=32, qk_rope_head_dim=8, v_head_dim=16, head_dim=8)
V3 = LATENT | dict(n_routed_experts=12, n_group=4, topk_group=2, num_experts_per_tok=3, moe_intermediate_size=32)
V3 |= dict(first_k_dense_replace=1, num_key_value_heads=4, rope_parameters=YARN)
V32 = V3 | dict(index_n_heads=16, index_head_dim=24, index_topk=8)
V4 = dict(head_dim=32, q_lora_rank=32, o_groups=2, o_lora_rank=16, num_key_value_heads=1, partial_rotary_factor=0.25)
V4 |= dict(n_routed_experts=6, num_experts_per_tok=2, moe_intermediate_size=32, sliding_window=20, swiglu_limit=1.0)
V4 |= dict(index_n_heads=16, index_head_dim=16, index_topk=6, compress_ratios=[0, 4, 128], num_hash_layers=0)
HYBRID = dict(layer_types=["linear_attention", "full_attention", "linear_attention"])
QWEN35 = HYBRID | dict(
    linear_num_key_heads=2, linear_num_value_heads=6, linear_key_head_dim=12, linear_value_head_dim=20
)
QWEN35_MOE = QWEN35 | dict(
    num_experts=6, num_experts_per_tok=3, moe_intermediate_size=32, shared_expert_intermediate_size=48
)
GLM5 = (
    HYBRID
    | LATENT
    | dict(qk_rope_head_dim=0, num_key_value_heads=4, linear_num_heads=2, linear_head_dim=24, swiglu_limit=1.0)
)
GLM5 |= dict(
    n_routed_experts=6, num_experts_per_tok=2, moe_intermediate_size=32, mlp_layer_types=["dense", "sparse", "sparse"]
)
GLM5 |= dict(index_n_heads=16, index_head_dim=24, index_topk=24, index_kpool=4, pad_token_id=None)
GEMMA4 = dict(
    num_hidden_layers=5,
    layer_types=["sliding_attention", *["sliding_attention", "full_attention"] * 2],
    sliding_window=37,
)
GEMMA4 |= dict(global_head_dim=32, attention_k_eq_v=True, num_global_key_value_heads=2, final_logit_softcapping=5.0)
GEMMA4 |= dict(
    num_kv_shared_layers=2, use_double_wide_mlp=True, hidden_size_per_layer_input=8, vocab_size_per_layer_input=264
)
GEMMA4 |= dict(
    enable_moe_block=True, num_experts=6, top_k_experts=2, moe_intermediate_size=32, tie_word_embeddings=False
)

fixed_engine = partial(Engine.load, policy=Fixed())  # by default it verifies every draft, whatever the clock says


def slow(*values):
    """Parameters that make a test one of the slow ones."""
    return pytest.param(*values, marks=pytest.mark.slow)


BEST_FIRST = [TUNED[0], *map(slow, TUNED[1:])]  # each instruction set compiles for seconds


def shared(name):
    """Reference data that is not part of this repository."""
    path = Path(os.environ.get("SPEC_SHARED") or ROOT.parent / "shared") / name
    if not path.exists():
        pytest.skip(f"needs {name} in the folder that SPEC_SHARED names")
    return path


def methods(name):
    """A golden case of the other drafting methods."""
    return Path(os.environ.get("SPEC_METHOD_CASES") or GOLDEN.with_name("methods")) / name


def llama_cpp_prefix():
    prefix = Path(os.environ.get("SPEC_LLAMA_CPP") or ROOT / ".venv" / "llama.cpp")
    if not (prefix / "include" / "llama.h").exists():
        pytest.skip("needs llama.cpp installed in the folder that SPEC_LLAMA_CPP names")
    return prefix


def save_model(folder, family, **overrides):
    """A random model made by transformers, with a byte-level tokenizer. Returns that model."""
    import transformers

    sizes = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=3, num_attention_heads=4, vocab_size=264)
    sizes |= dict(max_position_embeddings=256, initializer_range=0.2, eos_token_id=STOPS[0], bos_token_id=None)
    if family == "GlmMoeDsa":
        sizes |= dict(q_lora_rank=32, kv_lora_rank=64, qk_nope_head_dim=32, qk_rope_head_dim=8, v_head_dim=16)
        sizes |= dict(index_n_heads=16, index_head_dim=24, index_topk=8, indexer_types=["full", "full", "shared"])
        sizes |= dict(n_routed_experts=10, num_experts_per_tok=3, moe_intermediate_size=32, first_k_dense_replace=1)
        sizes |= dict(num_key_value_heads=4)
    else:
        sizes |= dict(num_key_value_heads=2, head_dim=24)
    torch.manual_seed(0)
    config = (getattr(transformers, f"{family}TextConfig", None) or getattr(transformers, f"{family}Config"))(
        **sizes | overrides
    )
    if family == "Glm5Next":  # which has no class for text alone
        tower = dict(
            depth=1, hidden_size=8, num_heads=1, intermediate_size=8, out_hidden_size=64, projection_intermediate_size=8
        )
        config = transformers.Glm5NextConfig(text_config=config, vision_config=tower)
        model = transformers.Glm5NextForConditionalGeneration(config).eval()
    else:
        model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:  # norms and biases start as constants, which would hide a mix-up
            tensor.add_(torch.randn_like(tensor) * (0.05 if "e_score" in name else 0.2))
    model.save_pretrained(folder)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|user|>", "<|eos|>", "<|bot|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<|eos|>"}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [STOPS[1]]}))
    return model


def altered(source, folder, config=None, tensors=None):
    """A copy of a checkpoint with these config keys and tensors replaced. A tensor of None is removed."""
    shutil.copytree(source, folder)
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | (config or {})))
    if tensors:
        merged = load_file(source / "model.safetensors") | tensors
        save_file({name: tensor for name, tensor in merged.items() if tensor is not None}, folder / "model.safetensors")
    return folder


def random_drafter(folder, case, sizes, **keys):
    """A golden drafter's config at the target's sizes, with random weights."""
    config = json.loads((case / "config.json").read_text()) | keys | {"draft_vocab_size": sizes.vocab}
    layers = config.get("transformer_layer_config", config)
    layers |= {"hidden_size": sizes.hidden, "vocab_size": sizes.vocab, "num_target_layers": sizes.depth}
    shapes, generator = read_json_config(Config(config, case), sizes.depth).shapes(), torch.Generator().manual_seed(0)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: torch.randn(shape, generator=generator) / 8 for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def open_target(folder, kernels="auto", quant="none", latent_eps=LATENT_EPS):
    checkpoint, kernels = Checkpoint(folder), select_kernels(kernels) if isinstance(kernels, str) else kernels
    return Target(read_architecture(checkpoint, latent_eps), checkpoint, Loader(checkpoint.weights, kernels, quant))


def forward(target, tokens, taps=(), chunk=None):
    """Logits and taps of every row, with the pages in reverse order to catch a position used as a slot."""
    count = len(tokens) // 16 + 1
    cache, pages, outputs = target.allocate(count), range(count)[::-1], []
    for start in range(0, len(tokens), chunk or len(tokens)):
        part = tokens[start : start + (chunk or len(tokens))]
        fields = lay_out([Chunk(part, start, pages, len(part))])
        batch = Batch(*(target.kernels.put(torch.from_numpy(field.copy())) for field in fields))
        outputs.append(target.forward(batch, cache, taps))
    logits, tapped = zip(*outputs, strict=True)
    return torch.cat(logits).cpu(), torch.cat(tapped).cpu() if taps else None


class Scripted(Drafter):
    """Knows the whole text, and gets the first `right` drafts of each block right."""

    def __init__(self, tokens, block, right=None):
        self.tokens, self.block, self.right = tokens, block, block if right is None else right

    def propose(self, texts, k):
        blocks = [(self.tokens[len(text.tokens) :] + [0] * k)[:k] for text in texts]
        return [Proposal([token ^ (n >= self.right) for n, token in enumerate(block)]) for block in blocks]


def command(*arguments, cwd, env=None):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    line = [sys.executable, "-m", "spec.run", *map(str, arguments)]
    return subprocess.run(line, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)


def reference_for(ops):
    """Reference kernels that round a product's inputs as these do."""
    reference = Kernels()
    reference.multiplies_bf16 = ops.multiplies_bf16
    return reference


class LikeCuda(TorchDispatchMode):
    """Refuses what CUDA does: two devices in one operation, but for copies, scalars and the CPU's indices."""

    def __init__(self, reads=True):
        """If it `reads`, every number on the device is 1."""
        super().__init__()
        self.reads = reads

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name, tensors = operation.overloadpacket.__name__, tree_leaves([arguments, options])
        devices = {tensor.device.type for tensor in tensors if isinstance(tensor, torch.Tensor) and tensor.ndim}
        indexed = name in ("index", "index_put", "index_put_", "_index_put_impl_") and arguments[0].is_meta
        assert len(devices) < 2 or indexed or name == "copy_", operation
        read = self.reads and name == "_local_scalar_dense" and arguments[0].is_meta
        return 1.0 if read else operation(*arguments, **options or {})
