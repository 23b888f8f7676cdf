"""The tokens that structure a chat: which of them end a turn, and how a message's text is kept from becoming one."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import tokenizers

# Converters often leave turn ends undeclared, so llama.cpp knows these by their text.
TURN_ENDS = """
    <|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|ifm|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|> </s> <eos>
    <|endoftext|> <|end_of_text|> <end_of_turn> <end_of_utterance> <turn|> <|tool_response> <EOT> _<EOT> [EOT] [EOS]
    <\uff5cend\u2581of\u2581sentence\uff5c> [e~[
""".split()
# It also stops at these fill-in-the-middle tokens, by their GGUF key or else by their text.
FIM_ENDS = {
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]".split(),
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>".split(),
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>".split(),
}
# The tags that a model writes inside its own turn.
MARKUP = frozenset(
    f"<{slash}{name}>" for name in "think tool_call arg_key arg_value function parameter".split() for slash in ("", "/")
) | {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'}
BREAK = "\ufdd0\ufdef"  # two of the code points that Unicode keeps for a program's own use
BREAKS = BREAK + r"|\\ufdd0\\ufdef"  # a template may write them as JSON in ASCII


def turn_ends(has: Callable[[str], bool]) -> set[str]:
    """Returns the texts that end a turn, in a vocabulary that `has` some tokens."""
    ends = set(filter(has, TURN_ENDS))
    if ends & {"<|call|>", "<|calls|>"} and ends & {"<|return|>", "<|flush|>"}:
        ends.discard("<|end|>")  # in the harmony format it ends only one part of a turn
    if any(map(has, ("<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="'))):
        ends.discard("</s>")  # there it is the HTML tag
    return ends


def control_tokens(backend: tokenizers.Tokenizer, writes: Callable[[str], bool]) -> frozenset[str]:
    """Returns the special tokens, and the other added tags that the template writes, such as Qwen's <tool_response>."""
    added = backend.get_added_tokens_decoder().values()
    texts = (
        t.content for t in added if t.special or (t.content.startswith(("<", "[", "\uff5c")) and writes(t.content))
    )
    return frozenset(text for text in texts if len(text.strip()) > 1)


def escaped(value: Any, tokens: Collection[str]) -> Any:
    """Puts a `BREAK` into each of these tokens, in every string of a message or a tool."""
    if isinstance(value, str):
        for token in tokens:
            if token[0] in value and token in value:
                value = re.sub(f"(?={re.escape(token)}).", rf"\g<0>{BREAK}", value, flags=re.DOTALL)
        return value
    if isinstance(value, Mapping):
        return {escaped(key, tokens): escaped(item, tokens) for key, item in value.items()}
    return [escaped(item, tokens) for item in value] if isinstance(value, list | tuple) else value


def for_escaped_text(backend: tokenizers.Tokenizer, controls: Collection[str]) -> tokenizers.Tokenizer:
    """Returns a copy that drops each `BREAK` after it has found the control tokens, and cannot build one from text."""
    described = json.loads(backend.to_str())
    for added in described["added_tokens"]:
        added["normalized"] &= added["content"] not in controls
    dropping = {"type": "Replace", "pattern": {"Regex": BREAKS}, "content": ""}
    described["normalizer"] = {"type": "Sequence", "normalizers": [dropping, *filter(None, [described["normalizer"]])]}
    model = described["model"]
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if "".join(pair) not in controls]
    elif model["type"] == "Unigram":
        model["vocab"] = [[piece, -1e9 if piece in controls else score] for piece, score in model["vocab"]]
    return tokenizers.Tokenizer.from_str(json.dumps(described))
