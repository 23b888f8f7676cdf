"""The page, its table, and the generated text."""

import json
import random
import re
import shutil
from html.parser import HTMLParser

import pytest

from experiments.report import bench, sweep
from experiments.report.charts import interval_chart
from experiments.report.merged import write_merged
from experiments.report.page import Chart, Section, write_page
from experiments.report.table import Table
from experiments.report.text import MOST_TEXTS, marked, text_section
from spec import Engine, Fixed, Run, Tree
from spec.results.folder import generation
from target.base.files import write_json
from target.text.tokenizer import Tokenizer
from tests.released.cases import STORED
from tests.support import GOLDEN, PAIR

HOSTILE = "</pre><script>alert(1)</script> &amp; {{ 1 }}"
SECONDS = dict.fromkeys(("draft", "target", "observe", "host"), 0.0)


class Page(HTMLParser):
    """A page as a parser that is not ours reads it."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name == "href"]

    def handle_data(self, data):
        self.text += data


def record(tokens, *rounds, domain="all"):
    """Each round is its drafts, how many were accepted, and a tree's parents. The ids are bytes."""
    stored = [
        {"draft": [*draft], "accepted": accepted, "length": accepted + 1, "seconds": SECONDS}
        | ({"parents": parents[0]} if parents else {})
        for draft, accepted, *parents in rounds
    ]
    return {"domain": domain, "prompt_ids": [], "token_ids": [*tokens], "rounds": stored}


def spans(record):
    return [tuple(span) for span in marked(record, lambda token: bytes([token])) if span.text]


def test_a_chain():
    assert spans(record(b"abcdefghi", (b"bcX\n", 2), (b"ef", 2), (b"", 0), (b"ijZ", 2))) == [
        *[("plain", "a"), ("accepted", "bc"), ("rejected", "X\u21b5"), ("corrected", "d")],
        *[("accepted", "ef"), ("plain", "g"), ("plain", "h"), ("accepted", "i")],
    ]


def test_a_tree_shows_a_branch_that_follows_the_accepted_drafts():
    forked = b"bQXYZ", 1, [-1, -1, 0, 0, 2]  # Q is b's rival, X and Y follow b, and Z follows X
    leaf = b"dQR", 1, [-1, -1, 1]  # nothing follows d, so e corrects nothing
    assert spans(record(b"abcde", forked, leaf)) == [
        *[("plain", "a"), ("accepted", "b"), ("rejected", "XZ"), ("more", "+2"), ("corrected", "c")],
        *[("accepted", "d"), ("more", "+2"), ("plain", "e")],
    ]


def test_a_character_that_is_split_over_tokens_stays_whole():
    day, other = "日".encode(), "旦".encode()  # they differ in their last byte
    found = spans(record(b"a" + day + b"b", (other + b"\xe6", 2), (b"", 0)))
    assert found == [("plain", "a"), ("rejected", "旦\\xe6"), ("corrected", "日"), ("plain", "b")]


def test_the_kept_spans_spell_the_text_however_it_was_drafted():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices("a <é日😀\n", k=rng.randint(1, 20)))
        tokens, rounds, at = text.encode(), [], 1
        while at < len(tokens):
            right = tokens[at : at + rng.randrange(4)]
            rounds.append((right + rng.randbytes(rng.randrange(3)), len(right)))
            at += len(right) + 1
        kept = (part for kind, part in spans(record(tokens, *rounds)) if kind != "rejected")
        assert "".join(kept) == text


@pytest.mark.parametrize("policy", [Fixed(3), Tree(nodes=9)])
def test_the_marks_of_a_real_generation_add_up(policy):
    case = GOLDEN.with_name("methods") / "e2e_dflash2"
    request = Engine.load(case / "target", case, policy=policy).generate([1, 2], max_new_tokens=40, ignore_eos=True)
    request.rounds.pop()  # which the limit cuts short
    found = text_section([json.loads(json.dumps(generation(request, "all")))], None).texts[1].spans

    def numbers(*kinds):
        return [int(word) for kind, text in found if kind in kinds for word in text.split()]

    assert numbers("plain", "accepted", "corrected") == request.token_ids
    assert len(numbers("accepted")) == sum(round.accepted for round in request.rounds) > 0
    lost = sum(len(round.draft) - round.accepted for round in request.rounds)
    assert len(numbers("rejected")) + sum(numbers("more")) == lost > 0
    assert bool(numbers("more")) == policy.needs_trees


def test_every_domain_is_among_the_texts_shown():
    records = [record(b"a", domain=domain) for domain in ["code"] * 40 + ["chat"] * 3]
    section = text_section(records, None)
    assert [passage.title for passage in section.texts[:3]] == ["Key", "code: text 1", "chat: text 1"]
    assert len(section.texts) == 1 + MOST_TEXTS and f"{MOST_TEXTS} of the 43" in section.text


def test_hostile_text_stays_text_everywhere_on_a_page(llama, tmp_path):
    ids = (tokenizer := Tokenizer(llama)).encode(HOSTILE)
    written = record([ids[0], *ids, ids[0]], (ids * 2, len(ids)), domain=HOSTILE) | {"prompt_ids": ids}
    table = Table([HOSTILE], [[HOSTILE]], [HOSTILE])
    sections = [Section(HOSTILE, f"{HOSTILE} `{HOSTILE}`", None, table, [HOSTILE]), text_section([written], tokenizer)]
    write_page(tmp_path / "p.html", HOSTILE, sections, [HOSTILE])
    page = Page(tmp_path / "p.html")
    assert "script" not in page.tags and page.text.count(HOSTILE) == 14 and "`" not in page.text


def test_charts_may_not_share_their_files(tmp_path):
    section = Section("", chart=Chart("a", interval_chart([], "", "")))
    with pytest.raises(ValueError, match="different names"):
        write_page(tmp_path / "p.html", "", [section, section])


def test_a_table_in_each_format():
    rows = [["日本\x1b", "1.50 (1.25-1.75)", "10.00", "yes"], ["*a|b\n&c", "-", "2.00", "no"]]
    table = Table(["Name", "speedup", "\u03c4", "Same"], rows, ["", "50%", "50%", ""])
    assert table.terminal().splitlines() == [
        "Name          50% speedup      \u03c4  Same",
        "日本\ufffd    1.50 (1.25-1.75)  10.00  yes",
        "*a|b &c                 -   2.00  no",
    ]
    assert table.markdown().splitlines()[1::2] == ["| --- | ---: | ---: | --- |", r"| \*a\|b \&c | - | 2.00 | no |"]
    assert table.latex().splitlines() == [
        r"\begin{tabular}{lrrl}",
        r"\toprule",
        r"\multicolumn{1}{c}{} & \multicolumn{2}{c}{50\%} & \multicolumn{1}{c}{} \\",
        r"Name & speedup & $\tau$ & Same \\",
        r"\midrule",
        "日本\ufffd & 1.50 (1.25--1.75) & 10.00 & yes \\\\",
        r"{*}a\textbar{}b \&c & - & 2.00 & no \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    with pytest.raises(ValueError, match="2 cells"):
        Table(["a", "b"], [["a"]])


@pytest.mark.slow
@pytest.mark.parametrize("drafter", [f"drafter.path={PAIR}", "drafter=none"])
def test_a_benchmark_writes_a_report(cli, tmp_path, drafter):
    line = "task=bench", f"target.path={PAIR / 'target'}", drafter, "prompt_ids=[1,2]", "max_new_tokens=12", "out=o"
    assert cli(*line) is None
    page, summary = Page(tmp_path / "o" / "report.html"), Run("o").summary
    assert f"Measured {summary['speedup']:.2f}x" in page.text and "`" not in page.text
    assert f"{summary['speedup']:.2f}" in (tmp_path / "o" / "table.tex").read_text()
    charts = {file.name for file in (tmp_path / "o").iterdir() if re.search(r"\.(png|pdf|svg)$", file.name)}
    assert set(page.links) == charts and len(charts) == 3 * page.tags.count("img") and "speedup.pdf" in charts


def test_a_multirun_shows_its_settings_unrounded(tmp_path):
    for job, threshold in enumerate([0.001, 0.002]):
        figures = {"format_version": 1, "kind": "measured", "speedup": 1.5, "settings": {"threshold": threshold}}
        write_json(tmp_path / str(job) / "summary.json", figures)
    write_merged(tmp_path)
    assert {"0.001", "0.002"} < set(re.findall(r">([\d.]+)</td>", (tmp_path / "report.html").read_text()))
    assert all((tmp_path / link).exists() for link in Page(tmp_path / "report.html").links)


@pytest.mark.slow
@pytest.mark.parametrize("task, report", [("bench", bench), ("sweep", sweep)])
def test_a_run_of_an_earlier_release_gets_a_report(tmp_path, task, report):
    report.write_report(run := Run(shutil.copytree(STORED / "finished" / task, tmp_path / "o")))
    page = Page(run.folder / "report.html")
    assert f"Measured {run.summary['speedup']:.2f}x" in page.text and page.tags.count("del") > 1
