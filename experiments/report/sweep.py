"""speedup.png and report.html, made from a sweep's folder alone."""

from experiments.curves import WRITE_UP
from experiments.forecast.write_up import forecast_write_up
from experiments.report import charts, findings
from experiments.report.page import png, render
from spec.bench.verdict import interval, label, too_few_sentence
from spec.results.read import Run
from target.base.files import write_bytes, write_text


def write_report(run: Run) -> None:
    curves, points = run.summary["curves"], run.sweep
    images = {name: png(getattr(charts, f"{name}_chart")(curves)) for name in ("position", "domain", "cost", "time")}
    images["speedup"] = png(charts.speedup_chart(points, curves))
    write_bytes(run.folder / "speedup.png", images["speedup"])
    page = render(
        "report.html.jinja",
        title=f"Does speculation pay on {run.summary['target']['label']}?",
        summary=run.summary,
        curves=curves,
        timed=points[points["kind"] != "modelled"].sort_values(["curve", "target_tps"]).to_dict("records"),
        modelled={
            (point.curve, point.target_tps): point.speedup for point in points.itertuples() if point.kind == "modelled"
        },
        generations=run.generations.to_dict("records"),
        images=images,
        findings=findings,
        interval=interval,
        too_few=too_few_sentence,
        name=label,
        write_up=WRITE_UP,
        parts=charts.PARTS,
        forecast=forecast_write_up(),
    )
    write_text(run.folder / "report.html", page)
