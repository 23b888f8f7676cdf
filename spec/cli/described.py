"""Reads each setting's description from the docstring under its field, and sorts the settings into sections."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from drafter.train.recipe import Recipe, TrainSettings
from spec.cli.overrides import DEFAULT_TARGET
from spec.cli.settings import Settings
from spec.cli.task import Task
from spec.cli.unused import DECODING, matches

# A setting lies in the first of these that names it, or else in a section for its own group.
SECTIONS = {
    "Models": "model drafter.* policy.* lookup.* verify.* overcommit",
    "Input": "input",
    "Decoding": f"length {DECODING} seed thinking constraint",
    "Running": "task out repeats machine batch",
}
CHOSEN_AS_GROUPS = "target", "drafter", "policy", "hardware"  # drafter=ngram sets drafter.name


class Setting(NamedTuple):
    """One key of the command line."""

    key: str
    default: Any
    text: str

    @property
    def name(self) -> str:
        """The key as it is typed."""
        group, _, rest = self.key.partition(".")
        return group if rest == "name" and group in CHOSEN_AS_GROUPS else self.key

    @property
    def shown_default(self) -> str:
        """The default as it is typed. Where there is none, the description says what then happens."""
        return "" if self.default in (None, "", [], {}) else typed(self.default)


class Section(NamedTuple):
    """Settings that are shown together, after what holds for them all."""

    title: str
    text: str
    settings: list[Setting]


def typed(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(typed, value))}]"
    if isinstance(value, float):
        return f"{value:g}"
    return str(value).lower() if isinstance(value, bool) else str(value)


@cache
def docstrings(schema: type) -> dict[str, str]:
    """Python keeps no attribute's docstring, so they come from the source of the class and its bases."""
    found = {name: text for base in schema.__bases__ if is_dataclass(base) for name, text in docstrings(base).items()}
    for first, second in pairwise(ast.parse(inspect.getsource(schema)).body[0].body):  # type: ignore[attr-defined]
        match first, second:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found


def default_of(field: Field) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def every_setting() -> Iterator[Setting]:
    for top in fields(Settings):
        if not (isinstance(top.type, type) and is_dataclass(top.type)):
            yield Setting(top.name, default_of(top), docstrings(Settings).get(top.name, ""))
            continue
        group = Recipe if top.type is TrainSettings else top.type  # whose fields have the usual values
        for field in sorted(fields(group), key=lambda field: bool(field.kw_only)):
            default = None if is_dataclass(field.type) else default_of(field)
            default = DEFAULT_TARGET if (key := f"{top.name}.{field.name}") == "target.name" else default
            yield Setting(key, default, docstrings(group).get(field.name, ""))


def sections(task: Task | None = None) -> list[Section]:
    """Returns all the settings, or those that a task reads, with its own first."""
    shared = {title: Section(title, "", []) for title in SECTIONS}
    own: dict[str, Section] = {}
    for setting in every_setting():
        if task and not matches(setting.key, f"out {task.reads}"):
            continue
        if task and setting.key == "max_new_tokens":
            setting = setting._replace(default=task.tokens)
        group = setting.key.partition(".")[0]
        section = next((shared[title] for title, names in SECTIONS.items() if matches(setting.key, names)), None)
        section = section or own.setdefault(group, Section(group.title(), docstrings(Settings).get(group, ""), []))
        section.settings.append(setting)
    first, second = (own, shared) if task else (shared, own)
    return [section for section in (*first.values(), *second.values()) if section.settings]
