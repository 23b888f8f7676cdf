"""A checkpoint's config.json or GGUF metadata, read with types and with errors that name the key."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from target.base.errors import Unsupported, UserError

T = TypeVar("T")
LARGEST = 3e38


@dataclass(frozen=True)
class Config:
    """A checkpoint's settings, with getters that check each value's type and range."""

    values: dict[str, Any]
    path: Path
    prefix: str = ""  # what precedes these keys in the file, for error messages

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.path}: {problem}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value: Any = self.values[key] if key in self else default
        if value is None:
            raise self.error(f"'{self.prefix}{key}' is missing. Restore it from the model's published config.")
        if kind is float and type(value) in (int, float):
            if not abs(value) < LARGEST:
                raise self.error(f"'{self.prefix}{key}' is {value!r:.20}, which float32 cannot hold. Correct it.")
            value = float(value)
        if type(value) is not kind:
            raise self.error(f"'{self.prefix}{key}' should be of type {kind.__name__}, not {value!r:.60}. Correct it.")
        return value

    def size(self, key: str, default: int | None = None, least: int = 1, most: int | None = None) -> int:
        value = self.get(key, int, default)
        if value < least:
            raise self.error(f"'{self.prefix}{key}' is {value}, and should be {least} or more. Correct it.")
        if most is not None and value > most:
            raise self.error(f"'{self.prefix}{key}' is {value}, and should be at most {most:,}. Correct it.")
        return value

    def items(self, key: str, kind: type[T], default: list[T] | None = None, count: int | None = None) -> list[T]:
        values = [Config({key: item}, self.path, self.prefix).get(key, kind) for item in self.get(key, list, default)]
        if count is not None and len(values) != count:
            raise self.error(f"'{self.prefix}{key}' has {len(values)} entries, and should have {count}. Correct it.")
        return values

    def flags(self, key: str, yes: str, no: str, count: int) -> list[bool]:
        """Reads a list that names `yes` or `no` for each layer, as booleans."""
        kinds = self.items(key, str, count=count)
        if unknown := set(kinds) - {yes, no}:
            raise self.error(f"'{self.prefix}{key}' holds {min(unknown)!r}. Only '{yes}' and '{no}' are supported.")
        return [kind == yes for kind in kinds]

    def section(self, key: str) -> "Config":
        return Config(self.get(key, dict, {}), self.path)

    def under(self, prefix: str) -> "Config":
        values = {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}
        return Config(values, self.path, self.prefix + prefix)

    def require(self, key: str, *supported: object, remedy: str = "") -> None:
        """Refuses a feature that would otherwise be ignored in silence."""
        if key in self and self.values[key] not in supported:
            works = " or ".join(map(repr, supported)) or "leaving it out"
            found = f"'{self.prefix}{key}' is {self.values[key]!r}"
            raise Unsupported(f"{self.path}: {found}, which is not supported. Only {works} is. {remedy}".rstrip())
