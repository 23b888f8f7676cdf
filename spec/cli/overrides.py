"""Prepares the command line for Hydra, whose grammar is not made for prose, and catches misspelt keys."""

import os
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from spec.cli.settings import Settings
from spec.results.format import flatten
from target.base.errors import UserError, suggestion

PATHS = {"prompts", "out", "target.path", "drafter.path", "selftest.logprobs"}
PATHS |= {"peer.build", "peer.drafter", "train.start", "replay.trace", "target.template", "predict.distinct_experts"}
PATHS |= {"sweep.search_prompts", "adapt.source", "adapt.source_target", "lookup.corpus", "traffic.conversations"}
LISTS = {"stop", "lookup.corpus"}  # which take one text, or a list of them
# The options of a user's own class
OPTIONS = "drafter.options.", "policy.options.", "verify.options.", "train.loss_options.", "train.head_options."
TEXTS = {"prompt", "stop", "server.api_key", "server.name", "server.host", "chat.system"}
VERBATIM = {"regex", "tune.command", "tune.url", "traffic.command"}  # texts of which even the outer quotes are a part
TEXTS |= {"json_schema", "tools", "tool_choice", "logit_bias", *VERBATIM}
# The settings that may hold a key, each with what to do in place of a multirun
SECRETS = {"server.api_key": "Set SPEC_API_KEY."}
SECRETS |= dict.fromkeys(VERBATIM - {"regex"}, "It may hold a key, so run each job by itself.")
DEFAULT_TARGET = "glm_standin"  # as in conf/config.yaml
GPUS = re.compile(r"cuda:\d+(,\d+)+")  # which Hydra would take for a sweep
MISSING = re.compile(r"\\*\?\?\?")  # OmegaConf's mark of a missing value has no escape, so it gets a backslash here
QUOTED = re.compile(r"""(["'])((?:\\.|(?!\1).)*)\1""", re.DOTALL)
TAKES_VALUE = {"--config-dir", "-cd", "--config-path", "-cp", "--config-name", "-cn", "--cfg", "-c", "--package", "-p"}


@cache
def schema() -> DictConfig:
    """Returns the defaults, which take a while to build. Merging copies them."""
    return OmegaConf.structured(Settings)


def known_keys(group: Any = Settings, prefix: str = "") -> Iterator[str]:
    for field in fields(group):
        yield prefix + field.name
        if is_dataclass(field.type):
            yield from known_keys(field.type, f"{prefix}{field.name}.")


def given_keys(config: DictConfig) -> list[str]:
    """Returns the settings that differ from their defaults. One that another interpolates is read there."""
    trees = (cast(dict, OmegaConf.to_container(tree)) for tree in (config, schema()))
    values, defaults = map(flatten, trees)
    defaults |= {"target.name": DEFAULT_TARGET, "target.preset": values["target.preset"]}
    read = re.findall(r"\$\{([\w.]+)\}", str(values))
    keys = (key for key in known_keys() if not is_group(key) and key in defaults and key not in read)
    return [key for key in keys if values.get(key, defaults[key]) != defaults[key]]


def is_group(key: str) -> bool:
    return any(field.name == key and is_dataclass(field.type) for field in fields(Settings))


def unknown_key(key: str) -> UserError:
    return UserError(f"There is no setting '{key}'.{suggestion(key, known_keys())} `task=NAME --help` lists them.")


def protect(arguments: list[str]) -> list[str]:
    """Returns the flags first, as Hydra needs, and then the overrides with their text values quoted."""
    flags, overrides = [], []
    multirun = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("-") or before in TAKES_VALUE:
            flags.append(argument)
            continue
        name, equals, value = argument.partition("=")
        key = name.lstrip("+~")
        if not equals and not name.startswith("~"):
            raise UserError(
                f"'{argument}' is not key=value. Put quotes around a value with spaces: prompt='two words'."
            )
        if key not in {*known_keys(), "experiment"} and not key.startswith(("hydra", *OPTIONS)):
            raise unknown_key(key)
        if multirun and key in SECRETS:
            raise UserError(f"A multirun records its command line, so it takes no {key}. {SECRETS[key]}")
        if key == "experiment":
            name = "+experiment"
        if name == key and key.startswith(OPTIONS):  # whether or not a config file has given it a value
            name = f"++{key}"
        literal = key in PATHS | TEXTS and equals and value != "null" and not (key in LISTS and is_list(value))
        if key == "device" and GPUS.fullmatch(value):
            value = f"'{value}'"
        if literal:
            texts = [value] if key in VERBATIM else map(unquoted, values_of(key, value, multirun))
            value = ",".join(map(quote, texts))
        overrides.append(name + equals + value)
    return flags + overrides


def is_list(value: str) -> bool:
    return value.startswith("[") and value.endswith("]")


def quote(text: str) -> str:
    """Quotes a value so that Hydra cannot alter it."""
    if re.search("[\ud800-\udfff]", text):
        raise UserError("A value on the command line is not valid UTF-8. Use a UTF-8 terminal, or a prompts file.")
    text = f"\\{text}" if MISSING.fullmatch(text) else re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return "'" + re.sub(r"(\\*)('|\Z)", lambda end: 2 * end[1] + ("\\'" if end[2] else ""), text) + "'"


def unescaped(value: Any) -> Any:
    return value[1:] if isinstance(value, str) and MISSING.fullmatch(value[1:]) and value[0] == "\\" else value


def unquoted(value: str) -> str:
    """Drops quotes around a whole value, which were meant for Hydra."""
    return quoted[2].replace("\\" + quoted[1], quoted[1]) if (quoted := QUOTED.fullmatch(value)) else value


def values_of(key: str, value: str, multirun: bool) -> list[str]:
    """Returns the paths that a multirun sweeps over, or else the one text."""
    whole = os.path.exists(value) or QUOTED.fullmatch(value) or value.startswith("{")
    swept = multirun and key in PATHS and not whole
    return value.split(",") if swept else [value]
