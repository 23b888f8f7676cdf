"""Text stays text, in the report, the charts, CSV cells and the terminal."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest

from experiments.report.figures import FORMATS, rendered
from experiments.report.round_charts import cost_chart
from spec import Run
from spec.results.folder import write_table
from spec.tasks.common import say
from tests.support import altered

NAME = "=_$x^$ <img src=x onerror=alert(1)> 日本 \x1b[31m" + "w" * 120
# The page allows no script, so a page around it reads its layout.
MEASURE = """<!doctype html><body onload="measure()"><script>
function measure() {
  document.body.append(JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument;
    page.querySelectorAll("details").forEach(details => details.open = true);
    return {
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      images: [...page.images].map(image => image.naturalWidth > 0 && image.width > 200),
      fetched: frame.contentWindow.performance.getEntriesByType("resource").length,
      title: page.querySelector("h1").textContent.slice(0, 60),
    };
  })));
}</script><iframe src="o/report.html" width="1280"></iframe><iframe src="o/report.html" width="360"></iframe>"""


@pytest.fixture
def run(cli, llama, tmp_path):
    (tmp_path / "p.jsonl").write_text(json.dumps({"prompt": "</pre><script>", "category": NAME}))
    options = "drafter=ngram", "prompts=p.jsonl", "repeats=1", "max_new_tokens=12", "ignore_eos=true"
    assert cli("task=sweep", f"target.path={altered(llama, tmp_path / NAME)}", *options, "out=o") is None
    return Run(tmp_path / "o")


@pytest.mark.slow
def test_a_report_in_a_browser(run, tmp_path, capsys):
    assert set(run.sweep["curve"]) == {NAME} and "\x1b" not in capsys.readouterr().err
    assert {row["curve"] for row in csv.DictReader((run.folder / "sweep.csv").open())} == {f"'{NAME}"}
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium")
    (tmp_path / "measure.html").write_text(MEASURE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    line = [browser, *(f"--{flag}" for flag in flags.split()), "--host-resolver-rules=MAP * ~NOTFOUND"]
    line += [f"--user-data-dir={tmp_path / 'browser'}", (tmp_path / "measure.html").as_uri()]
    page = subprocess.run(line, capture_output=True, text=True, timeout=120).stdout
    found = json.loads(re.search(r'\[\{"overflow".*\}\]', page)[0].replace("&lt;", "<").replace("&gt;", ">"))
    title = f"Does speculation pay on {NAME}"[:60]
    assert found == [{"overflow": 0, "images": [True] * 5, "fetched": 0, "title": title}] * 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("label", [NAME, "_hidden", "\\$a\\$", "a\ud800\nb"], ids=range(4))
def test_chart_labels(label):
    costs = [{"width": 1, "seconds": 1.0}, {"width": 2, "seconds": 1.2}]
    figure = cost_chart([{"curve": label, "verify_costs": costs}])
    assert all(rendered(figure, format) for format in FORMATS) and len(figure.legends[0].get_texts()) == 1


@pytest.mark.parametrize("name", ["NA", "007", "-1+1", "'=a", "'a", " @a", 'a,"b"\nc'])
def test_names_come_back_from_a_table(tmp_path, name):
    write_table(tmp_path / "sweep.csv", pd.DataFrame({"curve": [name], "speedup": [-1.5], "low": [None]}))
    (tmp_path / "summary.json").write_text('{"format_version": 1}')
    ((cell, number, _),) = list(csv.reader((tmp_path / "sweep.csv").open(newline="")))[1:]
    assert Run(tmp_path).sweep["curve"][0] == name and cell.strip()[0] not in "=+-@" and number == "-1.5"


def test_the_terminal(cli, capsys, monkeypatch):
    assert "\ufffd]0;x\ufffd does not exist" in cli("target.path=/\x1b]0;x\x07")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    say("a\x1b[2J\r\x9bb\tc")
    assert capsys.readouterr().out == "a\ufffd[2J\ufffd\ufffdb\tc\n"
