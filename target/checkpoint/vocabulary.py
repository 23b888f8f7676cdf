"""Rebuilds a GGUF file's tokenizer with `tokenizers`, and writes a tokenizer as GGUF metadata."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from target.base.errors import UserError
from target.checkpoint.config import Config
from target.checkpoint.gguf import is_v4
from target.text.control_tokens import FIM_ENDS, turn_ends
from target.text.tokenizer import Tokenizer

WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
THREE_DIGITS, ONE_DIGIT = WORDS % r"\p{N}{1,3}", WORDS % r"\p{N}"
MARKED_WORDS = ONE_DIGIT.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")  # marks as letters
DEEPSEEK_FIRST = r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+"  # what it cuts out before the words
DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A file only names its pre-tokenizer. For each name: the pattern that cuts words (None for GPT-2's), and whether a
# word that is in the vocabulary is one token whatever the merges say.
SPLITS: dict[str, tuple[str | None, bool]] = {
    **dict.fromkeys(["glm4", "glm5", "llama-bpe", "llama3", "llama-v3", "falcon3"], (THREE_DIGITS, True)),
    **dict.fromkeys(["chatglm-bpe", "smaug-bpe", "dbrx"], (THREE_DIGITS, False)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], (ONE_DIGIT, False)),
    "qwen35": (MARKED_WORDS, False),
    **dict.fromkeys(["gpt-2", "smollm", "starcoder", "refact"], (None, False)),
    **dict.fromkeys(["deepseek-v3", "joyai-llm"], (DEEPSEEK_WORDS, False)),
}
LONE_DIGITS = {"smollm", "starcoder", "refact"}
RANKED_PIECES = "gemma4"  # the kind of tokenizer that has SentencePiece's pieces and a list of merges
GLM_STOPS = {"eos": "<|endoftext|>", "eot": "<|user|>", "eom": "<|observation|>"}
SPECIALS = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
GLM_TEMPLATE = Path(__file__).with_name("glm.jinja")
SPACE = "\u2581"  # SentencePiece's mark for a space


class GgufTokenizer(Tokenizer):
    """The tokenizer in GGUF metadata. If it cannot be rebuilt, the model still has stop tokens, and runs on ids."""

    starts_chats = True  # as in llama.cpp, for which some converters take the start token out of the template

    def __init__(self, metadata: Config) -> None:
        self.metadata, self.path, keys = metadata, metadata.path, metadata.under("tokenizer.ggml.")
        layout, tokens = metadata.get("general.architecture", str), keys.get("tokens", list, [])
        port = layout == "deepseek4" and not is_v4(metadata)
        if layout == "deepseek4":
            keys = Config((ports_defaults if port else v4_defaults)(tokens) | keys.values, keys.path, keys.prefix)
        kinds = keys.get("token_type", list, [TokenType.NORMAL] * len(tokens))
        if len(kinds) != len(tokens) or not all(type(token) is str for token in tokens):
            raise keys.error("its tokens and their types do not pair up. The file is damaged; fetch it again.")
        ids = {
            name: keys.size(f"{name}_token_id", -1, least=-1) for name in (*GLM_STOPS, *FIM_ENDS, *SPECIALS.values())
        }
        ids = {name: id for name, id in ids.items() if id >= 0 and (id < len(tokens) or not tokens)}
        self.special = {name: tokens[ids[key]] for name, key in SPECIALS.items() if key in ids and tokens}

        glm = port or layout in ("glm-dsa", "glm5-next", "glm5next")
        supplied = GLM_TEMPLATE.read_text(encoding="utf-8") if port else ""
        self.source = metadata.get("tokenizer.chat_template", str, supplied)
        self.templates["tool_use"] = metadata.get("tokenizer.chat_template.tool_use", str, self.source)

        id_of = {token: id for id, token in enumerate(tokens)}
        ends = turn_ends(id_of.__contains__) | {end for key in FIM_ENDS.keys() - ids for end in FIM_ENDS[key]}
        ends = (ends | set(GLM_STOPS.values() if glm or keys.get("pre", str, "") == "flint" else ())) & id_of.keys()
        self.declared_stops = frozenset(
            [*map(id_of.__getitem__, ends), *(ids[key] for key in {*GLM_STOPS, *FIM_ENDS} & ids.keys())]
        )
        mistyped = (end for end in ends if kinds[id_of[end]] != TokenType.CONTROL)
        written = {id_of[end] for end in mistyped if self.ends_turns_with(end)}  # which are control tokens even so
        kinds = [TokenType.CONTROL if id in written else kind for id, kind in enumerate(kinds)]
        self.backend, self.lack = None, "has no tokenizer. Use a file with one"
        if tokens:
            self._build(keys, tokens, kinds, ids.get("bos") if not glm else None)  # GLM's template writes its own

    def _build(self, keys: Config, tokens: list[str], kinds: list[int], bos: int | None) -> None:
        model, split = keys.get("model", str, "none"), keys.get("pre", str, "default")
        if model not in ("gpt2", "llama", RANKED_PIECES) or (model == "gpt2" and split not in SPLITS):
            unknown = f"pre-tokenizer '{split}'" if model == "gpt2" else f"tokenizer '{model}'"
            self.lack = f"has the {unknown}, which is not supported. Use the model's safetensors"
            return
        vocab = {token: id for id, token in enumerate(tokens) if kinds[id] != TokenType.UNUSED}
        try:
            backend = byte_level(keys, vocab, split) if model == "gpt2" else sentence_piece(keys, vocab, model)
        except Exception as error:  # the library raises no narrower type
            raise keys.error(f"its tokenizer is damaged ({error}). Fetch it again.") from error
        gemma = (
            model == RANKED_PIECES
        )  # its converter retypes the special tokens of thoughts and calls, to have them shown
        backend.add_tokens(
            [
                AddedToken(token, special=kind != TokenType.USER_DEFINED or (gemma and "|" in token), normalized=False)
                for token, kind in zip(tokens, kinds, strict=True)
                if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
            ]
        )
        starts = keys.get("add_bos_token", bool, model == "llama" or split.startswith("llama"))
        if bos is not None and (starts or gemma):  # Gemma 4 needs it, and its first files say otherwise
            backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[("bos", bos)])
        self.backend = backend


def ports_defaults(tokens: list[str]) -> dict[str, Any]:
    """The ds4 port keeps only tokens and merges. GLM's added tokens follow the rest, from its first stop token on."""
    first = tokens.index(GLM_STOPS["eos"]) if GLM_STOPS["eos"] in tokens else len(tokens)
    added = [TokenType.UNUSED if str(token).startswith("<unused_") else TokenType.CONTROL for token in tokens[first:]]
    return {"model": "gpt2", "pre": "glm4", "token_type": [TokenType.NORMAL] * first + added}


def v4_defaults(tokens: list[str]) -> dict[str, Any]:
    """ds4 reads only tokens and merges, so its files need have no more."""
    added = (re.fullmatch("<?\uff5c.+\uff5c>?|</?think>", str(token)) for token in tokens)
    kinds = [TokenType.CONTROL if control else TokenType.NORMAL for control in added]
    return {"model": "gpt2", "pre": "joyai-llm", "token_type": kinds}


def listed_merges(keys: Config) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in keys.get("merges", list, [])]


def scored_merges(keys: Config, vocab: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece lists no merges: any two pieces that form a third may merge, the best-scoring result first."""
    scores = keys.get("scores", list)
    return [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=lambda token: -scores[vocab[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]


def byte_level(keys: Config, vocab: dict[str, int], split: str) -> tokenizers.Tokenizer:
    pattern, whole_words = SPLITS[split]
    backend = tokenizers.Tokenizer(models.BPE(vocab, listed_merges(keys), ignore_merges=whole_words))
    patterns = [*(DEEPSEEK_FIRST if pattern == DEEPSEEK_WORDS else ()), pattern]
    cuts: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns if pattern]
    if split in LONE_DIGITS:
        cuts.append(pre_tokenizers.Digits(individual_digits=True))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
    if keys.get("normalizer.nfc", bool, pattern in (ONE_DIGIT, MARKED_WORDS)):  # older files of Qwen do not say so
        backend.normalizer = normalizers.NFC()
    return backend


def sentence_piece(keys: Config, vocab: dict[str, int], model: str) -> tokenizers.Tokenizer:
    """Gemma 4 has SentencePiece's spaces and bytes, but it lists its merges, and its scores mean nothing."""
    merges = listed_merges(keys) if model == RANKED_PIECES else scored_merges(keys, vocab)
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    prefix: list[Any] = [normalizers.Prepend(SPACE)] if keys.get("add_space_prefix", bool, model == "llama") else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", len(prefix))]
    backend.decoder = decoders.Sequence(steps)
    return backend


def as_metadata(tokenizer: Tokenizer, size: int) -> dict[str, Any]:
    """Returns the GGUF keys of a byte-level tokenizer, with its vocabulary padded to `size`."""
    if isinstance(tokenizer, GgufTokenizer):
        return {key: value for key, value in tokenizer.metadata.values.items() if key.startswith("tokenizer.")}
    if tokenizer.backend is None:
        raise UserError(f"{tokenizer.path} has no tokenizer.json, and a GGUF file needs one. Add it.")
    backend = tokenizer.backend
    described = json.loads(backend.to_str())
    model, first = described["model"], described["pre_tokenizer"] or {}
    cuts = first.get("pretokenizers") or [first]
    found = cuts[0].get("pattern", {}).get("Regex"), model.get("ignore_merges", False)
    lone_digits = cuts[0].get("individual_digits", False)
    pre = next(
        (name for name, split in SPLITS.items() if split == found and (name in LONE_DIGITS) == lone_digits), None
    )
    if (
        model["type"] != "BPE"
        or cuts[-1].get("type") != "ByteLevel"
        or not pre
        or max(backend.get_vocab().values()) >= size
    ):
        raise UserError(
            f"{tokenizer.path}: tokenizer.json is not of GLM's kind, or another that can be written as GGUF. "
            "Use the one that came with the weights."
        )
    tokens, kinds = [f"[PAD{id}]" for id in range(size)], [int(TokenType.UNUSED)] * size
    for token, id in model["vocab"].items():
        tokens[id], kinds[id] = token, int(TokenType.NORMAL)
    for added in described["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = int(TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED)

    # A file has room for three stop ids. GLM's usual ones take their usual keys.
    usual = [backend.token_to_id(text) for text in GLM_STOPS.values()]
    stops = sorted(tokenizer.stop_ids, key=lambda id: (usual.index(id) if id in usual else len(usual), id))
    start = "[gMASK]" if backend.token_to_id("[gMASK]") else str(tokenizer.special.get("bos_token"))
    ids = dict(zip(GLM_STOPS, stops, strict=False)) | {"bos": backend.token_to_id(start)}
    values = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": kinds,
        "merges": [" ".join(pair) for pair in model["merges"]],
        "add_bos_token": False,
        **{f"{name}_token_id": id for name, id in ids.items() if id is not None},
    }
    templates = {
        f"tokenizer.chat_template.{name}".removesuffix(".default"): text
        for name, text in tokenizer.templates.items()
        if text
    }
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | templates
