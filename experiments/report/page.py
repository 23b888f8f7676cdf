"""Self-contained HTML pages of text, charts and tables."""

import base64
import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from target.base.files import write_text

TEMPLATES = Path(__file__).parent


class Section(NamedTuple):
    """A heading of a page, with its text and an optional PNG chart and table."""

    title: str
    text: str = ""
    chart: bytes | None = None
    table: pd.DataFrame | None = None


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables have the name whole
        figure.savefig(buffer, format="png", metadata={"Software": None})
    return buffer.getvalue()


def fixed(value: Any, digits: int = 2) -> str:
    """Formats a table's cell, with a dash for a missing value."""
    if value is None or value != value:
        return "-"
    return f"{value:.{digits}f}" if isinstance(value, float) else str(value)


def render(template: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(TEMPLATES)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["fixed"] = fixed
    environment.filters["inline"] = lambda image: "data:image/png;base64," + base64.b64encode(image).decode()
    return environment.get_template(template).render(**values)


def write_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    write_text(path, render("page.html.jinja", title=title, sections=sections))
