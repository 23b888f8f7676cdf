"""The names in a run folder, which writing and reading share."""

import re
from typing import Any

FORMAT_VERSION = 1
SETTINGS, SUMMARY, GENERATIONS, SWEEP = "settings.json", "summary.json", "generations.jsonl", "sweep.csv"
JOURNAL = "unfinished.jsonl"
FAILED = ".failed.txt"  # follows a job's name, for a file with the job's overrides and its error
# A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")


def flatten(settings: dict[str, Any]) -> dict[str, Any]:
    """Adds a dotted key for each setting in a group, and for each of a plug-in's options."""
    groups = {group: values for group, values in settings.items() if isinstance(values, dict)}
    groups |= {f"{group}.options": values["options"] for group, values in groups.items() if values.get("options")}
    return settings | {f"{group}.{key}": value for group, values in groups.items() for key, value in values.items()}
