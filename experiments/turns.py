"""The paired timer for whole replies: arms take turns, so that the machine's drift falls on all alike."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from spec.bench.timing import no_collection

SETTLE_SECONDS = 0.03  # for one engine's threads to stop spinning before the next one's start

T = TypeVar("T")


def in_turns(arms: Mapping[str, Callable[[], T]], number: int = 0) -> dict[str, T]:
    """Runs each arm once. Odd turns go in reverse, which cancels a steady drift."""
    found = {}
    for name in [*arms][:: -1 if number % 2 else 1]:
        time.sleep(SETTLE_SECONDS)
        with no_collection():
            found[name] = arms[name]()
    return found
