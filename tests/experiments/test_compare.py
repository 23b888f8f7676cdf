"""task=compare."""

import csv
import json
import shutil

import pytest

from experiments.report.comparison import table_of
from spec import Engine, Run, Tree
from spec.bench import timing
from tests.support import GOLDEN, ROOT, altered

CASE = GOLDEN.with_name("methods") / "e2e_dflash2"
EAGLE = CASE.with_name("eagle3_deepspec")
ODD = "=a|b & <i>_$"


@pytest.fixture
def line(tmp_path):
    records = ({"prompt_ids": [n + 1], "category": [ODD, "code"][n % 2]} for n in range(10))
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    shutil.copytree(EAGLE, tmp_path / "eagle")
    pair = f"target.path={CASE / 'target'}", f"drafter.path={CASE}"
    return "task=compare", *pair, "prompts=p.jsonl", "max_new_tokens=16", "ignore_eos=true", "out=a"


@pytest.mark.slow
def test_the_table(cli, line, tmp_path, caplog):
    assert (
        cli(*line, "compare.drafters=[dspark,eagle,ngram,mix]", "compare.policies=[fixed:2,fixed:6,tree:9,auto]")
        is None
    )
    rows = {(row["drafter"], row["policy"]): row for row in Run("a").summary["rows"]}
    assert len(rows) == 13 and ("EAGLE-3", "K=6") in rows and ("DFlash2", "K=6") not in rows
    assert "Leaving out ngram with tree" in caplog.text and "past the drafter's trained block" in caplog.text
    assert len({row["baseline_tps"] for row in rows.values()}) == 1 and all(row["identical"] for row in rows.values())
    alone = Engine.load(CASE / "target", CASE, policy=Tree(nodes=9)).bench(
        tmp_path / "p.jsonl", max_new_tokens=16, ignore_eos=True
    )
    table = [*csv.DictReader((tmp_path / "a" / "table.csv").open())]
    found = {row["category"]: row for row in table if (row["drafter"], row["policy"]) == ("DFlash2", "tree 9")}
    assert [*found] == [f"'{ODD}", "code", "overall"] and len(table) == 39
    assert float(found["code"]["accepted_length"]) == alone["domains"]["code"]["accepted_length"]
    assert float(found["code"]["speedup_low"]) < float(found["code"]["speedup"]) < float(found["code"]["speedup_high"])
    assert rows["DFlash2", "tree 9"]["accepted_by_position"] == alone["accepted_by_position"]
    assert rows["n-gram", "K=2"]["draft_cost"] > 0 and len(Run("a").generations) == 130

    assert (tmp_path / "a" / "table.md").read_text().startswith(table_of([*rows.values()]).markdown())
    assert r"=a\|b \& \<i\>\_\$" in table_of([*rows.values()]).markdown()
    assert r"=a\textbar{}b \& \textless{}i\textgreater{}\_\$" in (tex := table_of([*rows.values()]).latex())
    assert {line.count(" & ") for line in tex.splitlines()[3:-2] if "midrule" not in line} == {9}
    assert "<i>" not in (page := (tmp_path / "a" / "report.html").read_text()) and page.count("<img") == 2
    assert all(f"<summary>{drafter}, {policy}, " in page for drafter, policy in rows)


@pytest.mark.slow
def test_it_resumes_unless_a_drafter_has_changed(cli, line, tmp_path, monkeypatch):
    timed, line = [], (*line, "compare.drafters=[own,eagle]", "compare.policies=[tree:4]")

    def time_job(arms, job, number, work=timing.time_job):
        timed.append(number)
        if timed == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        work(arms, job, number)

    monkeypatch.setattr(timing, "time_job", time_job)
    assert cli(*line) == 130
    (tmp_path / "eagle").rename(tmp_path / "kept")
    altered(EAGLE, tmp_path / "eagle", {"rms_norm_eps": 0.5})
    assert "for eagle, the drafter's files have changed" in cli(*line)
    shutil.rmtree(tmp_path / "eagle")
    (tmp_path / "kept").rename(tmp_path / "eagle")
    assert cli(*line) is None and timed == [0, 1, 2, 3, *range(3, 10)]
    assert cli(*line, "out=b") is None
    assert Run("a").rounds["parents"].tolist() == Run("b").rounds["parents"].tolist()


@pytest.mark.parametrize(
    "setting, message",
    [
        ("compare.policies=[trees]", "compare.policies=trees"),
        ("compare.policies=[tree:many]", "should be a number"),
        ("compare.policies=[tree:99]", "from 1 to 64"),
        ("compare.policies=[]", "No drafter can take"),
        ("compare.drafters=[none]", "baseline is always timed"),
        ("compare.drafters=[own,./absent]", "absent does not exist"),
        ("policy.k=2", "`own` means these settings"),
    ],
)
def test_mistakes_are_found_before_anything_runs(cli, line, tmp_path, setting, message):
    assert message in cli(*line, setting) and not (tmp_path / "a").exists()


@pytest.mark.slow
def test_any_number_of_plug_ins_fit_one_table(cli, line, tmp_path):
    mine = shutil.copytree(ROOT / "examples", tmp_path / "mine")
    (mine / "drafter" / "other.yaml").write_text((mine / "drafter" / "recycling.yaml").read_text())
    lists = "compare.drafters=[recycling,other,learning_drafter.Recycling,ngram]", "compare.policies=[fixed:2,likely]"
    assert cli("--config-dir", "mine", *line, *lists, "max_new_tokens=6") is None
    rows = Run("a").summary["rows"]
    assert len({row["drafter"] for row in rows}) == 4 and {row["policy"] for row in rows} == {"K=2", "likely"}
    assert all(row["identical"] for row in rows)
