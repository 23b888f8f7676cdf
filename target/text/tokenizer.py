"""A checkpoint's tokenizer, chat template and stop tokens."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from gguf.vocab import bytes_to_unicode

from target.base.errors import TooLong, UserError
from target.base.files import read_bytes, read_json
from target.text import template
from target.text.control_tokens import BREAK, BREAKS, MARKUP, control_tokens, escaped, for_escaped_text, turn_ends
from target.text.traits import Traits, traits_of

Messages = Sequence[Mapping[str, Any]]
LONGEST_TOKEN = 64  # characters, on average over a prompt
NO_TOKEN = 2**32 - 1
BYTES = {character: byte for byte, character in bytes_to_unicode().items()}  # as byte-level vocabularies spell them


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


class Tokenizer:
    """A Hugging Face folder's tokenizer. Without tokenizer.json the model still has stop tokens, and runs on ids."""

    parse_special = False  # whether a control token's text in a message becomes that token
    starts_chats = False  # whether a chat gets the start token even if its template writes none

    def __init__(self, folder: Path) -> None:
        self.path, self.lack = folder, "has no tokenizer.json. Add it"
        settings = optional_json(folder / "tokenizer_config.json")
        extra = settings.get("extra_special_tokens")
        named = optional_json(folder / "special_tokens_map.json") | (extra if isinstance(extra, dict) else {})
        self.special = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in (named | settings).items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self.backend = self._read_backend(folder / "tokenizer.json")
        self.declared_stops = self._read_stop_ids()
        self.templates = self._read_templates(settings.get("chat_template"))

    @property
    def source(self) -> str:
        """The chat template, or an empty string if there is none. Setting it replaces that for tools too."""
        return self.templates.get("default", "")

    @source.setter
    def source(self, source: str) -> None:
        self.templates = {"default": source}
        for name in ("stop_ids", "controls", "escaping_backend"):
            vars(self).pop(name, None)

    def source_for(self, tools: object) -> str:
        """Returns the template for a chat that offers these tools, as some checkpoints have one just for that."""
        return self.templates.get("tool_use", self.source) if tools else self.source

    def traits(self, tools: object = None) -> Traits:
        """Returns what the template for a chat with these tools does."""
        return traits_of(self.source_for(tools), tuple((name, str(text)) for name, text in self.special.items()))

    @functools.cached_property
    def added(self) -> dict[str, int]:
        """The ids of the tokens that were added to the tokenizer's model."""
        added = self.backend.get_added_tokens_decoder() if self.backend else {}
        return {token.content: id for id, token in added.items()}

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        """The declared stop tokens, and the undeclared turn ends that the template writes."""
        ends = (end for end in turn_ends(self.added.__contains__) if self.added[end] not in self.declared_stops)
        return self.declared_stops | {self.added[end] for end in ends if self.ends_turns_with(end)}

    def ends_turns_with(self, end: str) -> bool:
        return end in self.source or end in self.traits().turn_end

    @functools.cached_property
    def controls(self) -> frozenset[str]:
        return control_tokens(self.backend, self._writes) if self.backend else frozenset()

    def _writes(self, tag: str) -> bool:
        """The source shows tags that no trial render reaches, and the renders show those that are built of pieces."""
        if any(tag in source for source in self.templates.values()):
            return True
        return any(tag in text for text in (self.traits().plain, self.traits().turn_end, self.traits(True).history))

    @functools.cached_property
    def escaping_backend(self) -> tokenizers.Tokenizer:
        assert self.backend
        return for_escaped_text(self.backend, self.controls)

    @staticmethod
    def _read_backend(path: Path) -> tokenizers.Tokenizer | None:
        if not path.exists():
            return None
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises no narrower type
            raise UserError(f"{path} is damaged ({error}). Fetch it again.") from error
        backend.no_truncation()
        backend.no_padding()
        return backend

    def _read_stop_ids(self) -> frozenset[int]:
        """Collects the stop tokens. Models spread them over three files, and leaving one out makes the text run on."""
        ids: list[Any] = []
        config = optional_json(self.path / "config.json")
        for section in (config, config.get("text_config"), optional_json(self.path / "generation_config.json")):
            declared = section.get("eos_token_id") if isinstance(section, dict) else None
            ids += declared if isinstance(declared, list) else [declared]
        if self.backend and self.special.get("eos_token"):
            ids.append(self.backend.token_to_id(str(self.special["eos_token"]).encode(errors="replace").decode()))
        return frozenset(token for token in ids if isinstance(token, int))

    def _read_templates(self, declared: Any) -> dict[str, str]:
        """Returns the chat templates by name. Files take the place of those in tokenizer_config.json."""
        files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
        if found := {name: self.path / file for name, file in files.items() if (self.path / file).exists()}:
            return {name: read_bytes(p).decode(errors="replace").replace("\r\n", "\n") for name, p in found.items()}
        if isinstance(declared, list):
            declared = {str(entry.get("name")): entry.get("template") for entry in declared if isinstance(entry, dict)}
        named = declared if isinstance(declared, dict) else {"default": declared}
        if not all(isinstance(named.get(name), str | None) for name in files):
            raise UserError(f"{self.path}: 'chat_template' in tokenizer_config.json should be text. Correct it.")
        return {name: named[name] for name in files if named.get(name)}

    def render(
        self, prompt: str | Messages, thinking: bool | None = None, variables: Mapping[str, Any] | None = None
    ) -> str:
        """Returns the prompt as the model expects it, for `encode_chat`. With no template that is the bare text."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        given = {**template.DEFAULTS, **(variables or {})}
        given |= {} if thinking is None else self.traits(given["tools"]).switched(thinking)
        try:
            if not (source := self.source_for(given["tools"])):
                return "\n".join(str(message["content"]) for message in messages)
            if not self.parse_special:
                given, messages = escaped(given, self.controls), [*map(self._escaped, messages)]
            return template.render(source, given | self.special | {"messages": messages})
        except (jinja2.TemplateError, TypeError, KeyError, RecursionError) as error:
            raise UserError(
                f"The chat template of {self.path.name} failed: {error}. Change the messages or target.template."
            ) from error

    def _escaped(self, message: Mapping[str, Any]) -> Any:
        """The model's own earlier text keeps its thought and calls, which templates look for there."""
        own = message.get("role") == "assistant" and "content" in message
        kept = {"content": escaped(message["content"], self.controls - MARKUP)} if own else {}
        return escaped(message, self.controls) | kept

    def chat(self, prompt: str | Messages, thinking: bool | None = None) -> list[int]:
        return self.encode_chat(self.render(prompt, thinking))

    def encode_chat(self, text: str, context: int | None = None) -> list[int]:
        """Tokenizes what `render` returned."""
        ids = self._encode(text, context, escapes=bool(self.source and re.search(BREAKS, text)))
        if self.source:  # a template writes its own start and end tokens
            return joined_once(self._affixes[0], ids) if self.starts_chats else ids
        return self._with_affixes(ids)

    def encode(self, text: str, context: int | None = None, bare: bool = False) -> list[int]:
        """Tokenizes text, whose special tokens stay special. `bare` text has had no chat template."""
        ids = self._encode(text, context)
        return self._with_affixes(ids) if bare or not self.source else ids

    def _encode(self, text: str, context: int | None, escapes: bool = False) -> list[int]:
        """Refuses unread what could never fit `context`."""
        if self.backend is None:
            raise UserError(f"{self.path} {self.lack}, or give token ids with prompt_ids=[...].")
        if context and (length := len(text) - len(BREAK) * text.count(BREAK)) > LONGEST_TOKEN * context:
            raise TooLong(
                f"The prompt has {length:,} characters, far more than a context of {context} holds. Shorten it."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError("The prompt is not valid Unicode. Save or type it as UTF-8.") from error
        try:  # Only the batch form lets other threads run meanwhile.
            backend = self.escaping_backend if escapes else self.backend
            return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        except Exception as error:  # the library raises no narrower type
            raise UserError(f"The tokenizer of {self.path.name} cannot read the prompt: {error}") from error

    @functools.cached_property
    def _affixes(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after any text."""
        assert self.backend
        (stand_in := tokenizers.Encoding()).pad(1, pad_id=NO_TOKEN)
        ids = self.backend.post_process(stand_in).ids
        at = ids.index(NO_TOKEN) if NO_TOKEN in ids else len(ids)
        return ids[:at], ids[at + 1 :]

    def _with_affixes(self, ids: list[int]) -> list[int]:
        before, after = self._affixes
        ended = joined_once(after[::-1], joined_once(before, ids)[len(before) :][::-1])
        return before + ended[::-1]

    @functools.cached_property
    def bytes_of(self) -> Callable[[int], bytes]:
        """Gives the bytes that a token adds to a text, which may be only a part of a character."""
        return functools.cache(self._bytes_of)

    def _bytes_of(self, token: int) -> bytes:
        """Decoders drop a space at the very start of a text, so the token is decoded after a letter."""
        if not (self.backend and (piece := self.backend.id_to_token(token))):
            return b""
        text = decoder.decode(["a", piece])[1:] if (decoder := self.backend.decoder) else f" {piece}"
        if "\ufffd" not in text:
            return text.encode()
        if re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if not set(piece) <= BYTES.keys():
            return text.encode()
        return piece.encode() if piece in self.added else bytes(BYTES[character] for character in piece)

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False) if self.backend else ""


def joined_once(start: list[int], ids: list[int]) -> list[int]:
    """Puts the start tokens before the ids, but for those that the ids already begin with."""
    written = 0
    for token in start:
        written += ids[written : written + 1] == [token]
    return start + ids[written:]
