"""Prepares the command line for Hydra, whose grammar is not made for prose, and catches misspelt keys."""

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from spec.cli.settings import Settings
from target.errors import UserError, suggestion

PATHS = {"prompts", "out", "target.path", "drafter.path", "selftest.logprobs"}
PATHS |= {"peer.build", "peer.drafter", "train.start", "replay.trace", "target.template"}
OPTIONS = "drafter.options.", "policy.options.", "verify.options."  # of a user's own class
TEXTS = {"prompt", "stop", "server.api_key", "server.name", "server.host"}
GPUS = re.compile(r"cuda:\d+(,\d+)+")  # which Hydra would take for a sweep
WRAPPED = "hex-text-"  # then the value's bytes, which neither Hydra's grammar nor interpolation can alter
QUOTED = re.compile(r"""(["'])((?:\\.|(?!\1).)*)\1""", re.DOTALL)
TAKES_VALUE = {"--config-dir", "-cd", "--config-path", "-cp", "--config-name", "-cn", "--cfg", "-c", "--package", "-p"}


def known_keys(schema: Any = Settings, prefix: str = "") -> Iterator[str]:
    for field in fields(schema):
        yield prefix + field.name
        if is_dataclass(field.type):
            yield from known_keys(field.type, f"{prefix}{field.name}.")


def unknown_key(key: str) -> UserError:
    return UserError(f"There is no setting '{key}'.{suggestion(key, known_keys())} Run with --help to list them.")


def protect(arguments: list[str]) -> list[str]:
    """Returns the flags first, as Hydra needs, and then the overrides with their text values wrapped."""
    flags, overrides = [], []
    multirun = bool({"-m", "--multirun"} & set(arguments))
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
        if key == "experiment":
            name = "+experiment"
        if name == key and key.startswith(OPTIONS):  # whether or not a config file has given it a value
            name = f"++{key}"
        literal = key in PATHS | TEXTS and equals and value != "null" and not (key == "stop" and is_list(value))
        if key == "device" and GPUS.fullmatch(value):
            value = f"'{value}'"
        if literal:
            swept = multirun and key in PATHS and not Path(value).exists() and not QUOTED.fullmatch(value)
            value = ",".join(map(wrap, value.split(",") if swept else [value]))
        overrides.append(name + equals + value)
    return flags + overrides


def is_list(value: str) -> bool:
    return value.startswith("[") and value.endswith("]")


def wrap(value: str) -> str:
    """Encodes a value so that Hydra cannot alter it. Quotes around the whole value were for Hydra, and are dropped."""
    if quoted := QUOTED.fullmatch(value):
        value = quoted[2].replace("\\" + quoted[1], quoted[1])
    return WRAPPED + value.encode(errors="surrogateescape").hex()


def unwrap(value: Any) -> Any:
    if not (isinstance(value, str) and value.startswith(WRAPPED)):
        return value
    try:
        return bytes.fromhex(value.removeprefix(WRAPPED)).decode()
    except ValueError as error:
        raise UserError(
            "A value on the command line is not valid UTF-8. Use a UTF-8 terminal, or a prompts file."
        ) from error
