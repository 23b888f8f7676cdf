"""Tables in JSON, as pandas' `to_json` writes them in each of its orients."""

from typing import Any

from spec.prompts.fields import check_names, key_of, names_prompts
from target.base.errors import UserError

Rows = list[tuple[Any, Any]]  # each record with its label


def rows_of(value: dict[str, Any], origin: str) -> Rows | None:
    """Returns the rows of an object that is a table, or None if it is not one."""
    match value:
        case {"columns": [*names], "data": [*rows]} if all(isinstance(row, list) for row in rows):  # orient="split"
            check_names([key_of(str(name)) for name in names], origin)
            if any(len(row) != len(names) for row in rows):
                raise UserError(f"{origin} has {len(names)} 'columns', and a row of 'data' that has not. Correct it.")
            return [(n, dict(zip(map(str, names), row, strict=True))) for n, row in enumerate(rows)]
    parts = [*value.values()]
    if not names_prompts(value):  # orient="index", or a Series
        indexed = all(isinstance(part, dict) and names_prompts(part) for part in parts)
        return [*value.items()] if parts and (indexed or all(map(str.isdecimal, value))) else None
    # orient="columns"
    if parts[0] and all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        if parts[1:] or all(map(str.isdecimal, parts[0])):
            return [(label, {name: column[label] for name, column in value.items()}) for label in parts[0]]
        raise UserError(
            f"{origin} has an object as its prompt, which may be one prompt's parts or a column of prompts. "
            "Give text or messages, or have pandas write it with orient='records'."
        )
    return None
