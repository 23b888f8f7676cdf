"""The error for mistakes that a user can put right."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Its message names the cause and the remedy; the command line prints it without a traceback."""


def suggestion(word: str, choices: Iterable[str], most: int = 1) -> str:
    near = difflib.get_close_matches(word, list(choices), n=most)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def check_choice(setting: str, value: str, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise UserError(f"{setting}={value} is not available. Choose from: {', '.join(choices)}.")


def check_least(setting: str, value: float | None, least: float) -> None:
    if value is not None and not value >= least:
        raise UserError(f"{setting}={value} is out of range. Use {least} or more.")


def check_range(setting: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise UserError(f"{setting}={value} is out of range. Use a number from {least:g} to {most:g}.")
