"""GLM-5.2's files at their real size, without their weights: holes under real headers, and slices at real widths.

python -m tests.rehearsal FOLDER    # writes a 2-bit slice and a drafter for it, to time
"""

import csv
import functools
import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
from gguf import GGUFValueType as Value
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.files import Hole, packed, port_layout, random_matrix, tiny, write_gguf, write_safetensors
from tests.support import shared

VOCAB, ORDINARY, MERGES = 154880, 154820, 321649
ADDED = {0: "<|endoftext|>", 2: "[gMASK]", 4: "<sop>", 6: "<|system|>", 7: "<|user|>", 8: "<|assistant|>"}
ADDED |= {9: "<|observation|>", 21: "<think>", 22: "</think>"}
# layers, sliding, taps, sample_from_anchor, draft vocabulary
DRAFTERS = {
    "current": (3, True, [2, 20, 39, 58, 75], True, VOCAB),
    "early": (5, False, [8, 23, 39, 55, 70], None, VOCAB),
    "preview": (5, False, [8, 23, 39, 55, 70], None, 32000),
}
WORDS = "the of def return self import for in if else print x_1 __init__ don't It'S we'll naïve Straße café".split()
PIECES = [
    *(WORDS, list("0123456789"), ["12345678", "3.14159", "1,000,000", "0xFF", "٣٤٥", "½"]),
    list("的一是不了人我在有他这中大来上国个到说们为子和你地出道也时年\uff0c。"),
    [*"😀🚀🎉🙈", "👩\u200d👩\u200d👧", "🇩🇪", "e\u0301"],
    *([" ", "  ", "    ", " " * 17, "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0"], list("(){}[]:;=+-*/<>#\"'\\_.")),
    [" ", " ", " ", "<think>", "<|user|>", "<|user", "[gMASK]", "[PAD154870]", "<unused_154870>", "\x00"],
]  # fmt: skip


def strings(count, seed=0):
    """Code, digits, Chinese, emoji and runs of spaces."""
    rng = random.Random(seed)
    return [
        "".join("".join(rng.choices(rng.choice(PIECES), k=rng.randint(1, 4))) for _ in range(rng.randint(1, 12)))
        for _ in range(count)
    ]


def real(name):
    return shared(f"golden/glm-5.2/{name}")


def real_config(name="config.json"):
    return json.loads(real(name).read_text())


def parser():
    return Tokenizer.from_file(str(tiny() / "tokenizer.json")).pre_tokenizer


@functools.cache
def vocabulary():
    """As many tokens and merges as GLM's. They are the substrings of generated words, and some have no merge."""
    tokens, cut = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet())), parser()
    for word in (word for text in strings(60000, seed=1) for word, _ in cut.pre_tokenize_str(text)):
        tokens |= dict.fromkeys(word[a : a + n] for n in range(2, 15) for a in range(min(len(word), 16) - n + 1))
        if len(tokens) >= ORDINARY:
            break
    tokens = sorted(list(tokens)[:ORDINARY], key=len)
    known = set(tokens)
    merges = [f"{t[:n]} {t[n:]}" for t in tokens for n in range(1, len(t)) if t[:n] in known and t[n:] in known]
    merges = [merges[n] for n in sorted(random.Random(0).sample(range(len(merges)), MERGES))]
    tokens += [ADDED.get(n, f"<|added_{n}|>") for n in range(36)] + [f"[PAD{n}]" for n in range(ORDINARY + 36, VOCAB)]
    assert len(tokens) == VOCAB
    return tokens, merges


def tokenizer_json():
    tokens, merges = vocabulary()
    ids = {token: id for id, token in enumerate(tokens[:ORDINARY])}
    tokenizer = Tokenizer(models.BPE(ids, [tuple(merge.split(" ")) for merge in merges], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = parser(), decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(t, special="think" not in t, normalized=False) for t in tokens[ORDINARY:][:36]])
    return tokenizer


def glm_keys():
    """The dump of unsloth's header has only some values. The others are the released config's."""
    tokens, merges = vocabulary()
    known = json.loads(real("gguf-ud-iq2_xxs-header.json").read_text())["known_values"]
    keys = {key.removeprefix("glm-dsa"): value for key, value in known.items() if key != "general.architecture"}
    return keys | {
        ".attention.key_length": 576,
        ".attention.value_length": 512,
        ".attention.layer_norm_rms_epsilon": 1e-5,
        ".expert_gating_func": 2,
        ".expert_group_count": 1,
        ".expert_group_used_count": 1,
        ".expert_weights_norm": True,
        ".expert_weights_scale": 2.5,
        ".leading_dense_block_count": 3,
        ".nextn_predict_layers": 1,
        "tokenizer.chat_template": real("chat_template.jinja").read_text(),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "glm4",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * ORDINARY + [4 if n in (21, 22) else 3 for n in range(36)] + [5] * 24,
        "tokenizer.ggml.merges": merges,
        **{f"tokenizer.ggml.{key}_token_id": ORDINARY + n for key, n in dict(eos=0, bos=2, eot=7, eom=9).items()},
    }


def table(name):
    with real(name).open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def sizes(text):
    return tuple(map(int, text.split("x")))


def unsloth(folder):
    """Returns the six shards."""
    rows, paths = table("gguf-ud-iq2_xxs-tensors.tsv"), []
    for n in range(1, 7):
        split = {"split.no": (n - 1, Value.UINT16), "split.count": (6, Value.UINT16)}
        split["split.tensors.count"] = len(rows), Value.INT32
        holes = {row["name"]: Hole(row["type"], sizes(row["ne"])[::-1]) for row in rows if int(row["shard"]) == n}
        layout, keys = ("glm-dsa", glm_keys() | split) if n == 1 else (None, split)
        paths.append(write_gguf(folder / f"GLM-5.2-UD-IQ2_XXS-{n:05}-of-00006.gguf", layout, keys, holes))
    return paths


def port(folder):
    return write_gguf(folder / "glm52_ds4.gguf", "deepseek4", *port_layout(real_config(), *vocabulary()))


def safetensors(folder, fp8, changes=None, shards=141, fill=lambda kind, shape: Hole(kind, shape)):
    """The release, or with `changes` to its config the part of it that remains."""
    config, tensors = real_config("config-fp8.json" if fp8 else "config.json") | (changes or {}), {}
    depth, dense = config["num_hidden_layers"], config["first_k_dense_replace"]
    for row in table("hf-tensors.tsv"):
        first, _, last = row["layers"].partition("-")
        layers = set(range(int(first), int(last) + 1) if last else map(int, first.split(",")) if first else [0])
        for layer in range(depth + config["num_nextn_predict_layers"]):
            like = 78 if layer == depth else layer if "mlp" not in row["name"] else 0 if layer < dense else 3
            for expert in range(config["n_routed_experts"] if "{E}" in row["name"] else 1) if like in layers else ():
                name, shape = row["name"].format(L=layer, E=expert), sizes(row["shape"])
                shape = (config["n_routed_experts"], *shape[1:]) if "mlp.gate." in name else shape
                tensors[name] = fill(row["dtype_fp8_repo" if fp8 else "dtype_bf16_repo"], shape)
                if fp8 and row["fp8_scale_inv_shape"] != "-":
                    tensors[f"{name}_scale_inv"] = fill("F32", sizes(row["fp8_scale_inv_shape"]))
    folder.mkdir()
    files = {
        name: f"model-{n * shards // len(tensors) + 1:05}-of-{shards:05}.safetensors" for n, name in enumerate(tensors)
    }
    contents = {}
    for name, file in files.items():
        contents.setdefault(file, {})[name] = tensors[name]
    for file, part in contents.items():
        write_safetensors(folder / file, part)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(real("chat_template.jinja").read_text())
    tokenizer_json().save(str(folder / "tokenizer.json"))
    return folder


def drafter_tensors(layers, taps, draft_vocab, keys=64, ends=True):
    shapes = {"fc": (6144, taps * 6144), "hidden_norm": (6144,), "norm": (6144,), "confidence_head.proj": (1, 6400)}
    shapes |= {"markov_head.markov_w1": (VOCAB, 256), "markov_head.markov_w2": (draft_vocab, 256)}
    shapes |= {"embed_tokens": (VOCAB, 6144), "lm_head": (draft_vocab, 6144)} if ends else {}
    layer = {"input_layernorm": (6144,), "post_attention_layernorm": (6144,), "mlp.down_proj": (6144, 12288)}
    layer |= {"mlp.gate_proj": (12288, 6144), "mlp.up_proj": (12288, 6144)}
    attention = {
        "q_proj": (4096, 6144),
        "k_proj": (keys * 64, 6144),
        "v_proj": (keys * 64, 6144),
        "o_proj": (6144, 4096),
    }
    layer |= {f"self_attn.{name}": shape for name, shape in (attention | {"q_norm": (64,), "k_norm": (64,)}).items()}
    shapes |= {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()} | {"confidence_head.proj.bias": (1,)}


def backbone(layers, sliding=False, keys=64):
    return {
        **dict(model_type="qwen3", hidden_size=6144, intermediate_size=12288, vocab_size=VOCAB, rms_norm_eps=1e-5),
        **dict(num_hidden_layers=layers, num_attention_heads=64, num_key_value_heads=keys, head_dim=64),
        **dict(max_position_embeddings=1 << 20, rope_parameters={"rope_type": "default", "rope_theta": 8000000}),
        **dict(use_sliding_window=sliding, sliding_window=2048 if sliding else None),
        "layer_types": ["sliding_attention" if sliding else "full_attention"] * layers,
    }


def drafter(folder, layers, sliding, taps, from_anchor, draft_vocab, ends=True, fill=Hole):
    config = {"speculators_model_type": "dspark", "architectures": ["DSparkDraftModel"], "block_size": 8}
    config |= {"mask_token_id": 154856, "aux_hidden_state_layer_ids": taps, "draft_vocab_size": draft_vocab}
    config |= {"transformer_layer_config": backbone(layers, sliding)}
    config |= {} if from_anchor is None else {"sample_from_anchor": from_anchor}
    shapes = drafter_tensors(layers, len(taps), draft_vocab, ends=ends)
    tensors = {name: fill("BF16", shape) for name, shape in shapes.items()}
    if draft_vocab < VOCAB:
        offsets = torch.arange(draft_vocab) * 3
        member = torch.zeros(VOCAB, dtype=torch.bool).index_fill(0, offsets + torch.arange(draft_vocab), True)
        tensors |= {"d2t": packed(offsets, "I64"), "t2d": packed(member, "I8")._replace(kind="BOOL")}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    write_safetensors(folder / "model.safetensors", tensors)
    return folder


def specforge(folder):
    heads = {"markov_rank": 256, "markov_head_type": "vanilla", "enable_confidence_head": True}
    own = {"projector_type": "dspark", "mask_token_id": 154856, "target_layer_ids": [1, 19, 38, 57, 76]}
    own |= heads | {"confidence_head_with_markov": True}
    folder.mkdir()
    config = backbone(5, keys=16) | {"dflash_config": own, "block_size": 7, "num_target_layers": 78}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = drafter_tensors(5, 5, VOCAB, keys=16, ends=False)
    write_safetensors(folder / "model.safetensors", {name: Hole("BF16", shape) for name, shape in shapes.items()})
    return folder


def random_fill(seed=0):
    """Norms of one, and random matrices."""
    rng = np.random.default_rng(seed)
    return lambda kind, shape: random_matrix(kind, shape, rng) if len(shape) > 1 else packed(torch.ones(shape), kind)


def two_bit_slice(path, experts=16, layers=(0, 3, 4, 5), chosen=8):
    """These layers of UD-IQ2_XXS and its MTP layer, in their real types and widths. Half share an indexer."""
    fill, tensors = random_fill(), {}
    for row in table("gguf-ud-iq2_xxs-tensors.tsv"):
        name, shape = row["name"], sizes(row["ne"])[::-1]
        if name.startswith("blk."):
            _, layer, part = name.split(".", 2)
            if int(layer) not in (*layers, 78):
                continue
            name = f"blk.{(*layers, 78).index(int(layer))}.{part}"
        routed = "_exps" in name or "ffn_gate_inp" in name or "exp_probs" in name
        tensors[name] = fill(row["type"], (experts, *shape[1:]) if routed else shape)
    changes = {".block_count": len(layers) + 1, ".expert_count": experts, ".leading_dense_block_count": 1}
    changes[".expert_used_count"] = chosen
    changes[".attention.indexer.types"] = [n < len(layers) / 2 for n in range(len(layers))]
    return write_gguf(path, "glm-dsa", glm_keys() | changes, tensors)


def slice_drafter(folder):
    """The published drafter's kind and widths, with one layer and the target's embedding and head."""
    return drafter(folder, 1, True, [1, 2], True, VOCAB, ends=False, fill=random_fill(1))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    two_bit_slice(Path(sys.argv[1], "slice.gguf"), experts=64)
    slice_drafter(Path(sys.argv[1], "drafter"))
