"""A checkpoint's tokenizer, chat template and stop tokens."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from target.errors import UserError
from target.files import read_json

Messages = Sequence[Mapping[str, Any]]


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which templates do not expect."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Tokenizer:
    """A checkpoint without tokenizer.json still has stop tokens, and runs on token ids."""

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
        """Models spread these over three files, and leaving one out makes the text run on."""
        ids: list[Any] = []
        for path in (self.path / "config.json", self.path / "generation_config.json"):
            declared = optional_json(path).get("eos_token_id")
            ids += declared if isinstance(declared, list) else [declared]
        if self.backend and self.special.get("eos_token"):
            ids.append(self.backend.token_to_id(str(self.special["eos_token"])))
        return frozenset(token for token in ids if isinstance(token, int))

    def _read_source(self, declared: Any) -> str:
        """The chat template's text."""
        if (file := self.path / "chat_template.jinja").exists():
            return file.read_text(encoding="utf-8", errors="replace")
        if isinstance(declared, list):
            named = {entry.get("name"): entry.get("template") for entry in declared if isinstance(entry, dict)}
            declared = named.get("default")
        return declared or ""

    @cached_property
    def template(self) -> jinja2.Template | None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = to_json
        environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
        return environment.from_string(self.source) if self.source else None

    def render(self, prompt: str | Messages, thinking: bool | None = None) -> str:
        """The prompt as the model expects it. A model with no chat template gets the bare text."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        options = {} if thinking is None else {"enable_thinking": thinking}
        try:
            if self.template is None:
                return "\n".join(str(message["content"]) for message in messages)
            return self.template.render(messages=messages, add_generation_prompt=True, **self.special, **options)
        except (jinja2.TemplateError, TypeError, KeyError) as error:
            raise UserError(
                f"The chat template in {self.path} failed: {error}. Repair it, or give prompt_ids."
            ) from error

    def chat(self, prompt: str | Messages, thinking: bool | None = None) -> list[int]:
        return self.encode(self.render(prompt, thinking))

    def encode(self, text: str) -> list[int]:
        if self.backend is None:
            raise UserError(f"{self.path} {self.lack}, or give token ids with prompt_ids=[...].")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError("The prompt is not valid Unicode. Save or type it as UTF-8.") from error
        # A template writes its own start tokens.
        return list(self.backend.encode(text, add_special_tokens=self.template is None).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False) if self.backend else ""
