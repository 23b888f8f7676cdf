"""python -m spec.cli.reference docs/settings.md

Writes the tables of tasks and settings into that page, between its two marks.
"""

import argparse
import re
from pathlib import Path

from spec.cli.described import sections
from spec.cli.help import pages_of
from spec.cli.task import TASKS

BEGIN = "<!-- Generated from the code by `python -m spec.cli.reference docs/settings.md`. Do not edit this part. -->"
END = "<!-- End of the generated part. -->"


def linked(text: str) -> str:
    return re.sub(r"docs/((\w[\w-]*\.md)(#[\w-]+)?)", r"[\2](\1)", text)


def row(*cells: str) -> str:
    return "| " + " | ".join(linked(cell).replace("|", r"\|") for cell in cells) + " |"


def tables() -> str:
    lines = ["## Tasks", "", row("`task`", "What it does", "See"), "|---|---|---|"]
    lines += [row(f"`{name}`", task.summary, pages_of(name)) for name, task in TASKS.items()]
    for section in sections():
        lines += ["", f"## {section.title}", "", *([linked(section.text), ""] if section.text else [])]
        lines += [row("Key", "Default", "Meaning"), "|---|---|---|"]
        for setting in section.settings:
            lines.append(row(f"`{setting.name}`", (shown := setting.shown_default) and f"`{shown}`", setting.text))
    return "\n".join(lines)


def current(page: str) -> str:
    """Returns the page with its generated part as the code now has it."""
    return f"{page[: page.index(BEGIN)]}{BEGIN}\n\n{tables()}\n\n{page[page.index(END) :]}"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("page", type=Path)
    page = parser.parse_args().page
    if not (page.is_file() and BEGIN in (text := page.read_text("utf-8")) and END in text):
        parser.error(f"{page} is not a page with the two marks. Name docs/settings.md in a checkout.")
    page.write_text(current(text), "utf-8")


if __name__ == "__main__":
    main()
