"""Nothing in a chart overlaps or is cut off, whatever the data, and its files suit a paper."""

import random
import re
import subprocess
import sys
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_pdf import FigureCanvasPdf
from matplotlib.text import Text

from experiments.curves import Point
from experiments.report.charts import interval_chart, position_chart, training_chart
from experiments.report.figures import FORMATS, for_print, rendered
from experiments.report.round_charts import PARTS, cost_chart, domain_chart, time_chart
from experiments.report.speed_charts import replay_chart, speedup_chart
from spec import Run
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("error")


def drawn_texts(figure, monkeypatch):
    """Returns the texts that drawing reaches, as an axis also holds labels that it never shows."""
    texts, draw = [], Text.draw
    with monkeypatch.context() as patch:
        patch.setattr(Text, "draw", lambda text, renderer: texts.append(text) or draw(text, renderer))
        figure.draw_without_rendering()
    return [text for text in dict.fromkeys(texts) if text.get_visible() and text.get_text().strip()]


def touch(a, b):
    """Boxes may share a pixel."""
    return min(a.x1, b.x1) - max(a.x0, b.x0) > 1 and min(a.y1, b.y1) - max(a.y0, b.y0) > 1


def within(box, outer):
    return outer.x0 - 1 <= box.x0 and box.x1 <= outer.x1 + 1 and outer.y0 - 1 <= box.y0 and box.y1 <= outer.y1 + 1


def faults(figure, monkeypatch):
    with for_print():
        texts = [(text.get_text(), text.get_window_extent()) for text in drawn_texts(figure, monkeypatch)]
        legends = [("a legend", legend.get_window_extent()) for legend in figure.legends]
    keys = {text.get_text() for legend in figure.legends for text in legend.get_texts()}
    found = [f"{name} is cut off" for name, box in texts + legends if not within(box, figure.bbox)]
    apart = [texts, legends + [(name, box) for name, box in texts if name not in keys]]
    for axes in figure.axes:
        bars = [("a bar", bar.get_window_extent()) for bar in axes.patches]
        lines = [line for line in axes.lines if line.get_clip_on() and len(line.get_xydata())]
        data = bars + [(line.get_gid(), line.get_window_extent()) for line in lines]
        found += [f"{name} leaves its plot" for name, box in data if not within(box, axes.bbox)]
        found += [f"{name} covers data" for name, box in texts + legends if any(touch(box, b) for _, b in data)]
        found += ["a plot is squeezed"] * bool(axes.bbox.width < 4 * figure.dpi or axes.bbox.height < 0.25 * figure.dpi)
        apart += [[mark for mark in data if mark[0] == kind] for kind in ("point", "interval")]
        bands = [line for line in lines if line.get_gid() == "break-even"]
        apart.append([("a band", band.get_window_extent().padded(band.get_lw() * figure.dpi / 144)) for band in bands])
    return found + [f"{a} covers {b}" for boxes in apart for (a, x), (b, y) in combinations(boxes, 2) if touch(x, y)]


def name(rng):
    return "".join(rng.choices(rng.choice(["W", "il ", "Llama-3 $_\\", "日本"]), k=rng.choice([1, 8, 30, 300]))) + "x"


def ratio(rng, spread):
    """Returns a ratio with no interval, or one of up to `spread` decades each way."""
    value, factor = 10 ** rng.uniform(-0.6, 0.6), 10 ** (spread * rng.random())
    return (value, None, None) if rng.random() < 0.15 else (value, value / factor, value * factor)


def intervals(rng):
    spread = rng.choice([1e-5, 0.1, 0.7, 3, 30])
    rows = [(name(rng), *ratio(rng, spread)) for _ in range(rng.choice([0, 1, 2, 7, 40]))]
    return interval_chart([*rows, *[("failed", None, None, None)] * rng.randrange(2)], name(rng), name(rng))


def speedups(rng):
    spread, base, curves, points = rng.choice([1e-5, 0.1, 0.7, 3]), 10 ** rng.uniform(-1, 4), [], []
    speeds = [base * 10 ** rng.uniform(-1, 1) for _ in range(rng.choice([0, 3, 4, 25]))]
    crossing = base * 10 ** rng.uniform(-2, 2)
    for number in range(rng.choice([1, 2, 2])):
        label, measured, wide = f"{name(rng)}{number}", ratio(rng, spread), 10 ** (spread * rng.random())
        points.append(Point(label, "measured", base, *measured))
        points += [Point(label, "paced", speed, *ratio(rng, spread)) for speed in speeds]
        if not (adaptive := rng.random() < 0.2):
            line = np.geomspace(min([base, crossing, *speeds]), 1.5 * max([base, crossing, *speeds]), 20)
            points += [Point(label, "modelled", speed, 2 / (1 + speed / crossing)) for speed in line]
        target = {"quant": "q8_0", "threads": 2, "kernels": "avx2", "caveats": [name(rng) for _ in range(number * 4)]}
        curves.append(
            {"curve": label, "k": 3, "adaptive": adaptive, "speedup": measured[0], "speedup_low": measured[1]}
            | {"break_even_tps": None if adaptive or rng.random() < 0.2 else crossing, "target": target}
            | {"break_even_low": rng.choice([None, crossing / wide]), "break_even_possible": not adaptive}
            | {"break_even_high": rng.choice([None, crossing * wide])}
        )
    return speedup_chart(pd.DataFrame(points), curves)


def replays(rng):
    speeds, ks = np.geomspace(10, 10 ** rng.uniform(1, 7), 9), range(1, 1 + rng.choice([1, 7, 32]))
    points = [Point(f"K={k}", "modelled", speed, k**0.3 / (1 + k * speed / 900)) for k in ks for speed in speeds]
    table = pd.DataFrame({"policy": f"K={k}", "break_even_tps": rng.choice([None, 900 / k])} for k in ks)
    return replay_chart(pd.DataFrame(points), table, rng.choice(speeds), name(rng))


def positions(rng):
    depth, count = rng.choice([0, 1, 7, 64]), rng.choice([1, 4, 40])
    shares = [[rng.choice([0, 1, rng.random(), None]) for _ in range(rng.randint(0, depth))] for _ in range(count)]
    return position_chart([(name(rng), own) for own in shares])


def domains(rng):
    names, most = [name(rng) for _ in range(rng.choice([1, 3, 30]))], rng.choice([1, 4, 64])

    def figures():
        return {domain: {"rounds": 9, "accepted_length": rng.choice([None, rng.uniform(1, most)])} for domain in names}

    return domain_chart([(name(rng), figures()) for _ in range(rng.choice([1, 2]))])


def costs(rng):
    widths, steep = range(1, rng.choice([1, 2, 9, 66])), rng.choice([1e-6, 0.2, 1])
    own = [{"width": width, "seconds": 1 + steep * width * rng.random()} for width in widths]
    return cost_chart([{"curve": name(rng), "verify_costs": own} for _ in range(rng.choice([1, 2]))])


def times(rng):
    def seconds(scale=10 ** rng.uniform(-6, 2)):  # noqa: B008
        return {part: scale * rng.random() for part in PARTS}

    count = rng.choice([1, 2])
    return time_chart(
        [{"curve": name(rng), "step_seconds": seconds(), "round_seconds": seconds()} for _ in range(count)]
    )


def training(rng):
    steps, change = rng.choice([1, 100, 10**6]), rng.choice([1e-4, 1, 100])
    history = [{"step": steps * n, "loss": 2 + change / n, "accepted_length": 1 + change * n / 99} for n in (1, 2, 3)]
    keys = ["step", "loss", "accepted_length"][: rng.choice([2, 3])]  # with one prompt, nothing is held out
    return training_chart([{key: entry[key] for key in keys} for entry in history], name(rng))


def sample_chart():
    run = Run(ROOT / "notebooks" / "sample_run")
    return speedup_chart(run.sweep, run.summary["curves"])


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 9), marks=pytest.mark.slow)], ids=["few", "more"])
@pytest.mark.parametrize("chart", [intervals, speedups, replays, positions, domains, costs, times, training])
def test_nothing_overlaps_or_is_cut_off(chart, seeds, monkeypatch):
    for seed in seeds:
        figure = chart(random.Random(seed))
        assert not faults(figure, monkeypatch), seed
        if seed % 2:  # text has other widths in a vector file
            FigureCanvasPdf(figure).figure.set_dpi(72)
            assert not faults(figure, monkeypatch), seed


@pytest.mark.parametrize(
    "spoil, fault",
    [
        (lambda figure: figure.legends[0].set_bbox_to_anchor((0.1, 0.9)), "a legend covers data"),
        (lambda figure: figure.legends[0].set_bbox_to_anchor((0.9, 0.2)), "a legend is cut off"),
        (lambda figure: figure.axes[0].set_ylim(0, 1.2), "interval leaves its plot"),
        (lambda figure: figure.axes[1].set_ylim(-20, 20), "a band covers a band"),
        (lambda figure: figure.axes[0].set_xticks([100, 101], ["100", "101"]), "100 covers 101"),
    ],
)
def test_the_check_sees_each_kind_of_fault(spoil, fault, monkeypatch):
    spoil(figure := sample_chart())
    assert fault in faults(figure, monkeypatch)


def test_points_stand_at_their_speeds_unless_they_would_touch():
    curve = Run(ROOT / "notebooks" / "sample_run").summary["curves"][0] | {"curve": "a"}
    for speeds, moved in (([20, 90, 300], False), ([20, 90, 90], True)):
        figure = speedup_chart(pd.DataFrame([Point("a", "paced", speed, 1.5, 1.4, 1.6) for speed in speeds]), [curve])
        drawn = [line.get_xdata()[0] for line in figure.axes[0].lines if line.get_gid() == "point"]
        assert drawn == pytest.approx(speeds, rel=0.05) and (drawn != speeds) == moved
        assert ("moved apart" in " ".join(figure.texts[0].get_text().split())) == moved


def test_an_interval_chart_shows_the_figures_that_it_was_given():
    (axes,) = interval_chart(
        [("a", 1.5, 1.25, 1.75), ("b", 0.8, float("nan"), None), ("c", None, None, None)], "", ""
    ).axes
    assert [text.get_text() for text in axes.texts] == ["1.50 (1.25 to 1.75)", "0.80 (no interval)", "-"]
    marks = [(line.get_gid(), line.get_xydata().tolist()) for line in axes.lines[1:]]
    assert marks == [("interval", [[1.25, 0], [1.75, 0]]), ("point", [[1.5, 0]]), ("point", [[0.8, 1]])]


@pytest.mark.slow
def test_the_files_embed_their_fonts_and_have_the_same_bytes_in_another_process(tmp_path):
    code = "from experiments.report import charts, figures; import pathlib, sys\n"
    code += "figures.save(charts.interval_chart([('a', 1.5, 1.2, 1.9)], 'T', 'x'), pathlib.Path(sys.argv[1]), 'c')"
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT, check=True)
    files = {format: rendered(interval_chart([("a", 1.5, 1.2, 1.9)], "T", "x"), format) for format in FORMATS}
    assert files == {format: (tmp_path / f"c.{format}").read_bytes() for format in FORMATS}
    assert b"/FontFile2" in files["pdf"] and not re.search(rb"/Type3|/Subtype /Image", files["pdf"])
    assert not {"text", "image"} & {node.tag.rpartition("}")[2] for node in ElementTree.fromstring(files["svg"]).iter()}
