"""The error for mistakes that a user can put right."""

import difflib
import re
import reprlib
from collections.abc import Iterable

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class UserError(ValueError):
    """Its message names the cause and the remedy; the command line prints it without a traceback."""


class Unsupported(UserError):
    """A checkpoint asks for a feature that the engine lacks."""


class DeviceLost(UserError):
    """A GPU has failed, and this process cannot use it again."""

    @classmethod
    def of(cls, error: Exception) -> "DeviceLost":
        reason = str(error).strip().partition("\n")[0]
        return cls(
            f"The GPU has failed ({reason}), and this process cannot use it again. Check nvidia-smi, and run again. "
            "If it recurs, task=selftest writes a report, and device=cpu avoids the GPU."
        )


class NotFinite(UserError):
    """The target has computed NaN or infinity, so whatever it sampled would mean nothing."""

    @classmethod
    def after(cls, tokens: int, cache: str, what: str = "logits") -> "NotFinite":
        found = f"The target's {what} are not finite (NaN or infinity) after {tokens} tokens."
        if cache == "f32":
            return cls(
                f"{found} Its weights are damaged, or a value overflowed. Fetch the checkpoint again, or try "
                "target.dtype=float32."
            )
        return cls(
            f"{found} A key or value may be too large for the 16-bit KV cache: use cache.dtype=f32, or "
            "target.dtype=float32. If that fails too, its weights are damaged. Fetch the checkpoint again."
        )


class TooLong(UserError):
    """The text does not fit the context."""


def mistake_of(plugin: object, problem: str) -> UserError:
    """Returns the error for a drafter, policy or rule that has broken its contract."""
    return UserError(f"{type(plugin).__name__} {problem}")


def shown(value: object) -> str:
    """Abbreviates a value that a plug-in returned, for an error message."""
    if shape := getattr(value, "shape", None):
        return f"an array of shape {list(shape)}"
    return reprlib.repr(value)


def printable(text: str) -> str:
    """Replaces the control characters by which a model's text or a file's name could steer a terminal."""
    return CONTROL.sub("\ufffd", text)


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


def last_line(error: Exception) -> str:
    """Triton's errors quote the source first, and end with the reason."""
    return f"{type(error).__name__}: {(str(error).strip() or '?').splitlines()[-1]}"
