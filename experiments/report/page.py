"""Self-contained HTML pages of text, charts and tables."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from experiments.report.figures import FORMATS, save
from experiments.report.table import Table
from target.base.files import write_text

CODE = re.compile(r"(?<![\w`])`([^`]+)`(?![\w`])")


class Chart(NamedTuple):
    """A figure, and the name of its files."""

    name: str
    figure: Figure


class Span(NamedTuple):
    """A stretch of a passage. Its kind is plain, prompt, accepted, corrected, rejected or more."""

    kind: str
    text: str


class Passage(NamedTuple):
    """Text that keeps its line breaks, under a title that folds it away."""

    title: str
    spans: Sequence[Span]
    folded: bool = False


class Section(NamedTuple):
    """A part of a page. With no title it continues the part before."""

    title: str
    text: str = ""  # each line is a paragraph, in which a setting may stand in backticks
    chart: Chart | None = None
    table: Table | None = None
    texts: Sequence[Passage | str] = ()  # a string, such as a command, is shown as it is


def prose(text: str) -> Markup:
    """Escapes a paragraph, and sets what stands in backticks as code."""
    parts = CODE.split(text)
    return Markup().join(Markup("<code>%s</code>") % part if n % 2 else escape(part) for n, part in enumerate(parts))


def write_page(path: Path, title: str, sections: Sequence[Section], notes: Sequence[str] = (), lead: str = "") -> None:
    """Writes the page with its `lead` and `notes` on top, and each chart beside it as a PNG, a PDF and an SVG."""
    charts = [section.chart for section in sections if section.chart]
    if len({chart.name for chart in charts}) < len(charts):
        raise ValueError(f"The charts of a page need different names, not {[chart.name for chart in charts]}.")
    images = {name: base64.b64encode(save(figure, path.parent, name)).decode() for name, figure in charts}
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["prose"] = prose
    template = environment.get_template("page.html.jinja")
    page = template.render(title=title, lead=lead, notes=notes, sections=sections, images=images, formats=FORMATS)
    write_text(path, page)
