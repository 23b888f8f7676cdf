"""A checkpoint's tokenizer, chat template and stop tokens."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from gguf.vocab import bytes_to_unicode

from target import template
from target.errors import TooLong, UserError
from target.files import read_bytes, read_json

Messages = Sequence[Mapping[str, Any]]
LONGEST_TOKEN = 64  # characters, on average over a prompt
BYTES = {character: byte for byte, character in bytes_to_unicode().items()}  # as byte-level vocabularies spell them


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


class Tokenizer:
    """A Hugging Face folder's tokenizer. Without tokenizer.json the model still has stop tokens, and runs on ids."""

    def __init__(self, folder: Path) -> None:
        self.path, self.lack = folder, "has no tokenizer.json. Add it"
        settings = optional_json(folder / "tokenizer_config.json")
        self.special = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self.backend = self._read_backend(folder / "tokenizer.json")
        self.stop_ids = self._read_stop_ids()
        self.source = self._read_source(settings.get("chat_template"))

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
        for path in (self.path / "config.json", self.path / "generation_config.json"):
            declared = optional_json(path).get("eos_token_id")
            ids += declared if isinstance(declared, list) else [declared]
        if self.backend and self.special.get("eos_token"):
            ids.append(self.backend.token_to_id(str(self.special["eos_token"]).encode(errors="replace").decode()))
        return frozenset(token for token in ids if isinstance(token, int))

    def _read_source(self, declared: Any) -> str:
        """Returns the chat template's text, or an empty string if there is none."""
        if (file := self.path / "chat_template.jinja").exists():
            return read_bytes(file).decode(errors="replace").replace("\r\n", "\n")
        if isinstance(declared, list):
            named = {entry.get("name"): entry.get("template") for entry in declared if isinstance(entry, dict)}
            declared = named.get("default")
        if not isinstance(declared, str | None):
            raise UserError(f"{self.path}: 'chat_template' in tokenizer_config.json should be text. Correct it.")
        return declared or ""

    def render(
        self, prompt: str | Messages, thinking: bool | None = None, variables: Mapping[str, Any] | None = None
    ) -> str:
        """Returns the prompt as the model expects it. A model with no chat template gets the bare text."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        variables = dict(variables or {}) | ({} if thinking is None else {"enable_thinking": thinking})
        try:
            if not self.source:
                return "\n".join(str(message["content"]) for message in messages)
            given = {"messages": messages, "add_generation_prompt": True}
            return template.render(self.source, variables | self.special | given)
        except (jinja2.TemplateError, TypeError, KeyError, RecursionError) as error:
            raise UserError(
                f"The chat template of {self.path.name} failed: {error}. Change the messages or target.template."
            ) from error

    def chat(self, prompt: str | Messages, thinking: bool | None = None) -> list[int]:
        return self.encode(self.render(prompt, thinking))

    def encode(self, text: str, context: int | None = None, bare: bool = False) -> list[int]:
        """Tokenizes text, but refuses unread what could never fit `context`. `bare` text has had no chat template."""
        if self.backend is None:
            raise UserError(f"{self.path} {self.lack}, or give token ids with prompt_ids=[...].")
        if context and len(text) > LONGEST_TOKEN * context:
            raise TooLong(
                f"The prompt has {len(text):,} characters, far more than a context of {context} holds. Shorten it."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError("The prompt is not valid Unicode. Save or type it as UTF-8.") from error
        try:  # A template writes its own start tokens. Only the batch form lets other threads run meanwhile.
            return list(self.backend.encode_batch_fast([text], add_special_tokens=bare or not self.source)[0].ids)
        except Exception as error:  # the library raises no narrower type
            raise UserError(f"The tokenizer of {self.path.name} cannot read the prompt: {error}") from error

    def bytes_of(self, token: int) -> bytes:
        """Returns a token's bytes, which may be only a part of a character."""
        text, piece = self.decode([token]), (self.backend and self.backend.id_to_token(token)) or ""
        if "\ufffd" not in text:
            lost_space = piece.startswith("\u2581") and not text.startswith(" ")
            return (" " + text if lost_space else text).encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(BYTES[character] for character in piece) if set(piece) <= BYTES.keys() else text.encode()

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False) if self.backend else ""
