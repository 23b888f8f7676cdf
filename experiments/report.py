"""speedup.png and report.html, from a run's folder alone."""

import base64
import io
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from experiments import charts, findings
from experiments.curves import WRITE_UP
from spec.results import Run
from spec.verdict import interval, label
from target.files import atomic, write_text

TEMPLATE = Path(__file__).with_name("report.html.jinja")


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", metadata={"Software": None})
    return buffer.getvalue()


def write_report(run: Run) -> None:
    curves, points = run.summary["curves"], run.sweep
    images = {name: png(getattr(charts, f"{name}_chart")(curves)) for name in ("position", "domain", "cost", "time")}
    images["speedup"] = png(charts.speedup_chart(points, curves))
    with atomic(run.folder / "speedup.png") as partial:
        partial.write_bytes(images["speedup"])
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["fixed"] = lambda value, digits=2: (
        "-" if value is None or value != value else f"{value:.{digits}f}"
    )
    page = environment.from_string(TEMPLATE.read_text(encoding="utf-8")).render(
        summary=run.summary,
        curves=curves,
        timed=points[points["kind"] != "modelled"].sort_values(["curve", "target_tps"]).to_dict("records"),
        modelled={
            (point.curve, point.target_tps): point.speedup for point in points.itertuples() if point.kind == "modelled"
        },
        generations=run.generations.to_dict("records"),
        images={name: "data:image/png;base64," + base64.b64encode(image).decode() for name, image in images.items()},
        findings=findings,
        interval=interval,
        name=label,
        write_up=WRITE_UP,
        parts=charts.PARTS,
    )
    write_text(run.folder / "report.html", page)
