"""One table of text, for the terminal, Markdown, LaTeX and the page."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd
from rich.cells import cell_len

from target.base.errors import printable
from target.base.files import write_text

NUMBER = re.compile(r"[-+]?\d[\d.,]*[x%]?($|[ -])")
RANGE_DASH = re.compile(r"(?<=\.\d\d)-(?=\d+\.\d\d\)?$)")
LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"\\": r"\textbackslash{}", "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
LATEX |= {"[": "{[}", "*": "{*}", "\u03c4": r"$\tau$"}  # at the start of a row, the first two would join the \\ above


def fixed(value: Any, digits: int = 2) -> str:
    """Formats a cell, with a dash for a missing value."""
    if value is None or value != value:
        return "-"
    return f"{value:.{digits}f}" if isinstance(value, float) else str(value)


def one_line(text: str) -> str:
    """Returns the text without line breaks, control characters, and the lone surrogates of a file's name."""
    return printable(" ".join(text.split())).encode(errors="replace").decode()


@dataclass(frozen=True)
class Table:
    """A header and rows of plain strings. Each format escapes them, and sets columns of numbers flush right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    groups: Sequence[str] = ()  # for each column, a heading that it shares with its neighbours, or ""

    def __post_init__(self) -> None:
        for row in (*self.rows, self.groups or self.header):
            if len(row) != len(self.header):
                raise ValueError(f"The row {row} does not have the {len(self.header)} cells of its header.")

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "Table":
        return cls([*map(str, frame.columns)], [[*map(fixed, row)] for row in frame.itertuples(index=False)])

    @property
    def numeric(self) -> list[bool]:
        """Whether each column holds numbers. The first names the rows, whatever it holds."""
        return [n > 0 and any(NUMBER.match(row[n]) for row in self.rows) for n in range(len(self.header))]

    @property
    def spans(self) -> list[tuple[str, int]]:
        """Each group's heading, and its number of columns."""
        return [(name, len([*columns])) for name, columns in groupby(self.groups)]

    def _lines(self, escape: Callable[[str], str]) -> list[list[str]]:
        """Returns the header and the rows, for a format in which a group's first column must carry its heading."""
        firsts = [name * (n == 0) for name, count in self.spans for n in range(count)] or [""] * len(self.header)
        header = [f"{group} {name}" for group, name in zip(firsts, self.header, strict=True)]
        return [[escape(one_line(cell)) for cell in row] for row in (header, *self.rows)]

    def terminal(self) -> str:
        lines, numeric = self._lines(str), self.numeric
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

        def padded(cell: str, width: int, right: bool) -> str:
            space = " " * (width - cell_len(cell))
            return space + cell if right else cell + space

        return "\n".join("  ".join(map(padded, line, widths, numeric)).rstrip() for line in lines)

    def markdown(self) -> str:
        header, *rows = self._lines(lambda cell: re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", cell))
        rule = ["---:" if right else "---" for right in self.numeric]
        return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *rows))

    def latex(self) -> str:
        """Returns a `tabular`, which needs the booktabs package."""

        def escape(cell: str) -> str:
            return "".join(LATEX.get(char, char) for char in RANGE_DASH.sub("--", one_line(cell)))

        def line(cells: Sequence[str]) -> str:
            return " & ".join(cells) + r" \\"

        spans = [f"\\multicolumn{{{count}}}{{c}}{{{escape(name)}}}" for name, count in self.spans]
        header, *rows = (line([*map(escape, row)]) for row in (self.header, *self.rows))
        begin = f"\\begin{{tabular}}{{{''.join('r' if right else 'l' for right in self.numeric)}}}"
        above = [line(spans)] if spans else []
        return "\n".join([begin, r"\toprule", *above, header, r"\midrule", *rows, r"\bottomrule", "\\end{tabular}\n"])

    def save(self, folder: Path, key: str = "") -> None:
        """Writes table.tex, and table.md with the `key` that explains it."""
        write_text(folder / "table.md", self.markdown() + (f"\n{key}\n" if key else ""))
        write_text(folder / "table.tex", self.latex())
