"""How a chart is laid out and saved.

No text stands inside a plot, and a plot has a fixed size. The legend and the note go under it, and the figure then
grows to hold them all, so that no data can make one cover another.
"""

import io
import logging
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from experiments.report.table import one_line
from target.base.files import write_bytes

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]  # Okabe and Ito's
GREY = "#666666"
DPI = 130
MARGIN = 0.12  # inches around the figure, and between its parts
MOST_TICKS = 8
# The metadata that would differ between two savings of one figure is left out.
FORMATS: dict[str, dict[str, Any]] = {
    "png": {"Software": None},
    "pdf": {"CreationDate": None, "Creator": None, "Producer": None},
    "svg": {"Date": None, "Creator": None},
}
FOR_PRINT: Any = {
    "pdf.fonttype": 42,  # TrueType, as publishers refuse Type 3 fonts
    "svg.fonttype": "path",
    "svg.hashsalt": "spec",
    "text.hinting": "none",  # so that text is as wide in the PNG, which is measured, as in the vector files
}

logging.getLogger("fontTools").setLevel(logging.ERROR)  # it logs each table of each font that it embeds


def plain(text: str, most: int = 80) -> str:
    """Shortens and escapes a label. Matplotlib reads `$...$` as mathematics, and hides labels that start with `_`."""
    line = one_line(text)
    line = line if len(line) <= most else f"{line[: most // 2]}\u2026{line[-most // 2 + 1 :]}"
    return (" " if line.startswith("_") else "") + line.replace("$", r"\$")


def wrapped(text: str, width: int) -> str:
    """Breaks prose into escaped lines."""
    return "\n".join(plain(line, width) for line in textwrap.wrap(text.replace("`", ""), width))


def canvas(title: str, x: str, y: str, size: tuple[float, float] = (5.5, 2.8)) -> Axes:
    """Returns a plot of `size` inches, which fills its figure until `finished` makes room around it."""
    FigureCanvasAgg(figure := Figure(size, dpi=DPI))
    figure.set_layout_engine("none")
    figure.set_label(title)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlabel=wrapped(x, 80), ylabel=wrapped(y, 40))
    axes.set_title(wrapped(title, 70), loc="left", y=1, pad=10)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Labels rows 0, 1 and so on from the top."""
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.set_ylim(max(len(names), 1) - 0.5, -0.5)


def log_ticks(axis: Axis, low: float, high: float) -> None:
    """Marks a logarithmic axis with plain numbers, as densely as their labels allow."""
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        ticks = [tick for decade in decades for step in steps if low <= (tick := step * 10.0**decade) <= high]
        if len(ticks) <= MOST_TICKS:
            break
    else:
        stride = math.ceil(len(ticks) / (MOST_TICKS - 2))
        ticks = [tick for tick in ticks if round(math.log10(tick)) % stride == 0]
    axis.set_ticks(ticks, [f"{tick:,g}" for tick in ticks])
    axis.set_ticks([], minor=True)


@contextmanager
def for_print() -> Iterator[None]:
    """Holds while a figure is measured or drawn. A name may have characters that the font lacks; tables show them."""
    with warnings.catch_warnings(), matplotlib.rc_context(FOR_PRINT):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def finished(axes: Axes, legend: Sequence[Artist] = (), columns: int = 1, note: str = "") -> Figure:
    """Puts the legend and the note under the plots, and resizes the figure to hold everything."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    with for_print():
        extent = Bbox.union([box for plot in figure.axes if (box := plot.get_tightbbox())])

        def below() -> tuple[float, float]:
            return 0, axes.transAxes.inverted().transform((0, extent.y0 - MARGIN * DPI))[1]

        if legend:
            style: dict[str, Any] = {"frameon": False, "fontsize": 9, "borderaxespad": 0, "borderpad": 0}
            place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": below(), "bbox_transform": axes.transAxes}
            key = figure.legend(handles=legend, ncols=columns, **place, **style)
            extent = Bbox.union([extent, key.get_window_extent()])
        if note:
            lines = wrapped(note, int(16 * figure.get_figwidth()))
            text = figure.text(*below(), lines, transform=axes.transAxes, va="top", fontsize=8, color=GREY)
            extent = Bbox.union([extent, text.get_window_extent()])
    extent = extent.padded(MARGIN * DPI)
    boxes = [plot.bbox.frozen().translated(-extent.x0, -extent.y0) for plot in figure.axes]
    figure.set_size_inches(extent.width / DPI, extent.height / DPI)
    for plot, box in zip(figure.axes, boxes, strict=True):
        plot.set_position(box.transformed(figure.transFigure.inverted()))
    return figure


def rendered(figure: Figure, format: str) -> bytes:
    """Returns a figure's file, whose bytes depend on nothing but the figure."""
    buffer = io.BytesIO()
    with for_print():
        figure.savefig(buffer, format=format, dpi=DPI, metadata=FORMATS[format])
    return buffer.getvalue()


def save(figure: Figure, folder: Path, name: str) -> bytes:
    """Writes the figure in every format, and returns the PNG."""
    files = {format: rendered(figure, format) for format in FORMATS}
    for format, data in files.items():
        write_bytes(folder / f"{name}.{format}", data)
    return files["png"]
