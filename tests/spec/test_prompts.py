import bz2
import csv
import gzip
import io
import json
import lzma
import random
import re
from itertools import count

import openpyxl
import pandas as pd
import pytest

from experiments.report.comparison import parts_of
from spec import Engine, Run, UserError
from spec.prompts.files import read_prompts
from spec.prompts.messages import prepare_messages
from tests.damage import mutated, scrambled
from tests.support import fixed_engine

RECORDS = [
    {"category": " Math", "turns": ["Zoë, 1+1?\u2028", "And then?"]},
    {"Prompt": 'Say "hi"'},
    {"prompt_ids": [1, 2]},
]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [LINES, "\r\n" + LINES.replace("\n", "\r\n\r\n"), json.dumps(RECORDS, indent=1)])
def test_json_forms(tmp_path, text, encoding):
    (path := tmp_path / "prompts.jsonl").write_bytes(text.encode(encoding))
    found = [(prompt.content, prompt.domain) for prompt in read_prompts(path)]
    assert found == [("Zoë, 1+1?\u2028", "math"), ('Say "hi"', "all"), ([1, 2], "all")]


def test_plain_text(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("[one], two\n\nthree\n")
    assert [prompt.content for prompt in read_prompts(path)] == ["[one], two", "three"]


@pytest.mark.parametrize(
    "data, message",
    [
        (b"", "no prompts"),
        (b'{"prompt": "a"}\n{"prompt": ', "line 2 is not valid JSON"),
        (b'{"text": "a"}', "line 1 has no usable prompt"),
        (b'{"prompt_ids": [1.5]}', "no usable prompt"),
        ('{"prompt": "é"}'.encode("latin-1"), "not UTF-8"),
    ],
)
def test_bad_files(tmp_path, data, message):
    (path := tmp_path / "prompts.jsonl").write_bytes(data)
    with pytest.raises(UserError, match=message):
        read_prompts(path)


def read(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
    return [(prompt.content, prompt.domain, *prompt.later) for prompt in read_prompts(folder / name)]


ROWS = [("One, two; three|four\tfive", "math"), ('Zoë said "hi"', "chat"), ("def f():\n    pass\n", "code")]


def test_spreadsheets_in_every_form(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        case, order, text = rng.choice([str.lower, str.upper, str.title]), rng.choice([1, -1]), io.StringIO()
        rows = [[case("prompt"), "id", case("category")], *([p, n, case(d)] for n, (p, d) in enumerate(ROWS))]
        rows.insert(rng.randrange(5), rng.choice([[], ["", "", ""]]))
        rows = rng.choice([[], [["Prompt"]], [["My prompts, v2", "", ""], []], [["sep=;"]]]) + rows
        form = {"lineterminator": rng.choice(["\n", "\r\n"]), "quoting": rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])}
        csv.writer(text, delimiter=rng.choice(",;\t|"), **form).writerows(row[::order] for row in rows)
        name, encoding = rng.choice(["p.csv", "p.tsv", "P.CSV"]), rng.choice(["utf-8", "utf-8-sig", "utf-16"])
        assert read(tmp_path, name, text.getvalue(), encoding) == ROWS, text.getvalue()


def said(role, content):
    return {"role": role, "content": content}


TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {"type": "string"}}}}}
SHAREGPT = [{"from": who, "value": text} for who, text in zip(["human", "gpt", "Human", "gpt"], "a-b-", strict=True)]


@pytest.mark.parametrize(
    "name, text, expected",
    [
        ("p.csv", 'prompt\nHello, you\n"a; b"\n', [("Hello, you", "all"), ("a; b", "all")]),
        ("p.csv", 'turns\n"[""a"", ""b""]"', [("a", "all", "b")]),
        ("p.csv", "```csv\nprompt\na\n```\n", [("a", "all")]),
        ("p.csv", "\ufeffprompt\na\n\ufeffprompt\nb", [("a", "all"), ("b", "all")]),
        ("p.txt", "Prompt\tDomain\na\tE\u0301", [("a", "é")]),
        ("p.json", json.dumps([{"conversations": SHAREGPT}]), [("a", "all", "b")]),
        ("p.json", json.dumps({"prompts": ["a", "b"]}, indent=1), [("a", "all"), ("b", "all")]),
        ("p.json", json.dumps({"system": "s", "prompt": "a"}), [([said("system", "s"), said("user", "a")], "all")]),
        ("p.json", json.dumps([said("User", "a"), said("assistant", "b")]), [([said("user", "a")], "all")]),
    ],
)
def test_other_forms(tmp_path, name, text, expected):
    assert read(tmp_path, name, text) == expected


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("p.csv", "text,answer\na,b", "no header with a column named 'prompt'.*'text,answer'"),
        ("p.csv", "prompt,category\na,b,c", "line 2 has more cells than the header"),
        ("p.csv", 'prompt,category\na,b\n"c,d\ne,f', "line 3 has unmatched quotes"),
        ("p.csv", "prompt,Prompt\na,b", "two columns named 'prompt'"),
        ("p.csv", "prompt,category\n,b", "line 2 has no usable prompt"),
        ("p.json", '{"conversations": [{"from": "Ann", "value": "a"}]}', "speaker 'ann'"),
        ("p.json", "[" * 100_000, "not valid JSON"),
        ("p.xlsx", "", "Save it as CSV"),
        ("p.parquet", "PAR1", "cannot be read as Parquet"),
        ("p.jsonl.gz", gzip.compress(b'"a"' * 99, mtime=0)[:-9], "cannot be decompressed"),
        ("p.csv", "prompt\nНазови три реки".encode("cp1251"), "not UTF-8"),  # noqa: RUF001
        ("p.csv", 'prompt,id\n"a\nb",1\n\n"c" d,2\ne,3', "line 5 has unmatched quotes"),
        ("p.csv", 'text\n"Convert:\nprompt,category\nHello,chat"', "no header"),
        ("p.csv", "text,type\na,prompt\nb,answer\nc,prompt", "no header"),
        ("p.csv", "text,type\na,question\nb,order", "no header"),
        ("p.jsonl", '"a"\n{"messages": [{"role": "usr", "content": "a"}]}', "line 2 has the speaker 'usr'"),
        ("p.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "line 1: 'content'"),
        ("p.jsonl", '{"prompt": "a", "system": ["b", "c"]}', "line 1: 'system'"),
        ("p.jsonl", '{"prompt": "a", "tools": [{"name": "f"}]}', "line 1: 'tools'.*OpenAI's form"),
        ("p.jsonl", json.dumps({"prompt_ids": [1], "tools": [TOOL]}), "take no template"),
        ("p.txt", '["a",\n"b",]', "line 1 is not valid JSON"),
        ("p.txt", "prompts:\n  - a", "YAML is not read"),
        ("p.yaml", "- a\n- b", "YAML is not read"),
        *((f"p.{kind}", "# Prompts\n\na", f"a .{kind} file is not read") for kind in ("md", "markdown", "rst", "tex")),
        ("p.MD.gz", gzip.compress(b"# Prompts\n\na"), "a .md file is not read"),
        *((name, '"a"\r\n"b\0"', "line 2 has a NUL byte") for name in ("p.txt", "p.csv", "p.jsonl")),
        ("p.txt", "ab".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ("p.json", '[["a", "math"], ["b", "code"]]', "item 1 is a list with no column names"),
        ("p.json", '{"prompt": {"system": "a", "user": "b"}}', "one prompt's parts or a column"),
        ("p.json", '{"prompt": ["a", "b"]}', "Name it 'turns'"),
        ("p.json", '{"columns": ["prompt"], "data": [["a", "b"]]}', "a row of 'data'"),
        ("p.json", '{"prompt": "a", "regex": "b", "json_schema": {}}', "'json_schema' and 'regex'. Give only one"),
        ("p.json", '{"prompt": "a", "response_format": {"type": "xml"}}', "line 1: 'response_format'"),
        ("p.csv", "prompt,json_schema\na,{", "line 2: 'json_schema' is not valid JSON"),
    ],
    ids=count(),
)
def test_what_is_ambiguous_is_named(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, text)


QUOTED_TABLE = "Convert:\nprompt,category\nHello,chat"
DEFINE = "Define: kernel; prompt; system"


@pytest.mark.parametrize(
    "name, text, expected",
    [
        ("p.csv", f'prompt\nName a river\nName a sea\n"{QUOTED_TABLE}"', ["Name a river", "Name a sea", QUOTED_TABLE]),
        ("p.csv", f'id;prompt\n1;"{QUOTED_TABLE}"', [QUOTED_TABLE]),
        ("p.csv", f"prompt\nName a river\n{DEFINE}", ["Name a river", DEFINE]),
        ("p.csv", f"prompt\n{DEFINE}\na; b; c", [DEFINE, "a; b; c"]),
        ("p.csv", "prompt\nmodel, prompt, system\na", ["model, prompt, system", "a"]),
        ("p.csv", "prompt,answer\na,b\nprompt,system\nc,d", ["a", "prompt", "c"]),
        ("p.csv", "Prompt\nExported today\nprompt,category\na,b", ["a"]),
        ("p.csv", '"My list\n"An\nid",prompt\n1,a', ["a"]),
        ("p.csv", 'prompt,id\nNA,1,,\n007\nnull,\n1.50,2\n5" nail,3', ["NA", "007", "null", "1.50", '5" nail']),
        ("p.csv", "| prompt | id |\n|---|---|\n| a | 1 |", ["a"]),
        ("p.txt", "x → y ± 2".encode(), ["x → y ± 2"]),
        ("p.csv", "prompt\nZoë\u2019s “café”, 5 €".encode("cp1252"), ["Zoë\u2019s “café”, 5 €"]),
        ("p.csv", "question,answer\na,b", ["a"]),
        ("p.csv", 'prompt\n"    return x"\n "Say: " ', ["    return x", "Say: "]),
        ("p.csv", 'id, prompt\n1, a \n2, "  b, c "', ["a", "  b, c "]),
        ("p.csv", " prompt ,id\n  a,1\nb,2\nc,3", ["  a", "b", "c"]),
        ("p.txt", "def f():\n    return x \n", ["def f():", "    return x"]),
        ("p.csv", "prompt\na\nPrompt\nb", ["a", "Prompt", "b"]),
        ("p.csv", "question\na\nPrompt\nb", ["a", "Prompt", "b"]),
        ("p.csv", "prompt,id\na,1\nprompt,id\nPrompt,2", ["a", "Prompt"]),
        ("p.json", pd.Series(["a", "b"]).to_json(), ["a", "b"]),
        ("p.json", pd.DataFrame({"prompt": ["a", "b"]}).to_json(), ["a", "b"]),
        ("p.csv", "question,prompt,question\na,b,c", ["b"]),
        ("p.txt", "ÃƒÂ©€€€±±\x1b", ["ÃƒÂ©€€€±±\x1b"]),
        ("p.txt", '[\n "a",\n "b"\n]', ["a", "b"]),
        ("p.txt", '["a", "b"]', ["a", "b"]),
        ("p.txt", '["b", "a"] is sorted?\nAnd [1]', ['["b", "a"] is sorted?', "And [1]"]),
        ("p.txt", 'prompt,category\n"a, b",c', ["a, b"]),
        ("p.txt", f"{DEFINE}\nquestion", [DEFINE, "question"]),
        ("p.json", '{"instruction": "a", "input": "b"}{"instruction": "c", "input": ""}', ["a\n\nb", "c"]),
        ("p.json", '{"instruction": "a", "data": ["b"]}', ["b"]),
    ],
    ids=count(),
)
def test_data_is_not_taken_for_syntax_nor_syntax_for_data(tmp_path, name, text, expected):
    assert [content for content, _ in read(tmp_path, name, text)] == expected


@pytest.mark.parametrize(
    "record, expected, warning",
    [
        ({"messages": [said("user", "a"), said("user", "b")]}, ([said("user", "a")], "all", "b"), "run as 'turns'"),
        ({"conversations": []}, None, "skipped"),
        ({"conversations": SHAREGPT[1:2]}, None, "skipped"),
        ({"prompt": "a", "input": "b"}, ("a", "all"), "'input' is no part of 'prompt'"),
        ({"prompt": "a", "messages": [said("user", "b")]}, ("a", "all"), "'messages' is no part"),
        ({"question": "a", "choices": ["b"]}, ("a", "all"), "'choices' is no part"),
        ({"prompt": "a", "max_tokens": 5}, ("a", "all"), "'max_tokens' is no part"),
        ({"prompt_ids": [1], "system": "s"}, ([1], "all"), "'system' is no part"),
        ({"prompt": "a", "tools": "hammer"}, ("a", "all"), "'tools' is not a JSON list"),
    ],
)
def test_a_choice_of_reading_is_told_once(tmp_path, caplog, record, expected, warning):
    found = read(tmp_path, "p.jsonl", "\n".join(map(json.dumps, ["z", record, record])))
    assert found[1:] == ([expected] * 2 if expected else [])
    (message,) = caplog.messages
    assert "p.jsonl, line 2: " in message and warning in message and "(2 records)" in message


def test_a_record_means_what_it_would_to_the_server(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": "y"}'}}]}
    records = [
        {"prompt": "a", "system": [{"type": "text", "text": "s"}], "tools": [TOOL], "tool_choice": "required"},
        {"messages": [said("developer", "s"), said("user", "a"), call, said("tool", "b")], "tools": json.dumps([TOOL])},
    ]
    (path := tmp_path / "p.json").write_text(json.dumps(records))
    first, second = read_prompts(path)
    assert first.content == second.content[:2] == [said("system", "s"), said("user", "a")]
    assert (first.tools, first.tool_choice, second.tools, second.tool_choice) == ([TOOL], "required", [TOOL], "auto")
    assert prepare_messages(second.content)[2]["tool_calls"][0]["function"]["arguments"] == {"x": "y"}


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "csv.gz", "csv.bz2", "csv.xz", "jsonl.gz"])
def test_what_pandas_writes(tmp_path, suffix):
    rows = [*ROWS, ("NA", "null"), ("007", "1"), ("    return x", "0"), ("\tSay: ", "code")]
    frame, path = pd.DataFrame(rows, columns=["Question", "category"]), tmp_path / f"p.{suffix}"
    writers = {"xlsx": frame.to_excel, "parquet": frame.to_parquet}
    writers["jsonl.gz"] = lambda path: frame.to_json(path, orient="records", lines=True)
    writers.get(suffix, frame.to_csv)(path)
    assert read(tmp_path, path.name, path.read_bytes()) == rows


@pytest.mark.parametrize("orient", [None, "columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("index", [[7, 3, 5], ["x", "y", "z"]])
def test_pandas_json_in_each_orient(tmp_path, orient, index):
    frame = pd.DataFrame({"prompt": ["a", None, "d"], "turns": [None, ["b", "c"], None], "category": [0, 1, 0]}, index)
    assert read(tmp_path, "p.json", frame.to_json(orient=orient)) == [("a", "0"), ("b", "1", "c"), ("d", "0")]


def test_any_cell_of_one_column_comes_back_as_it_was_written(tmp_path):
    rng, pieces = random.Random(0), [" ", "  ", "\t", '"', ",", ";", "|", "\n", "a", "Prompt", "prompt", "question"]
    for _ in range(300):
        cells = [cell for _ in range(4) if (cell := "".join(rng.choices(pieces, k=rng.randint(1, 3)))).strip()] + ["z"]
        quoting, text = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), io.StringIO()
        csv.writer(text, quoting=quoting).writerows([cell] for cell in ["prompt", *cells])
        assert [content for content, _ in read(tmp_path, "p.csv", text.getvalue())] == cells, text.getvalue()


def test_a_workbooks_sheets_titles_and_numbers(tmp_path, caplog):
    book = openpyxl.Workbook()
    for name, rows in {
        "notes": [["Hi"]],
        "a": [["Title"], [], [None, "Prompt"], [1, 42]],
        "b": [["turns"], ['["c"]']],
    }.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path := tmp_path / "p.xlsx")
    found = [(prompt.content, prompt.origin) for prompt in read_prompts(path)]
    assert found == [("42", f"{path}, sheet a, row 4"), ("c", f"{path}, sheet b, row 2")]
    assert "3 sheets" in caplog.text
    sheet["XFD1000000"] = "stray"
    book.save(path)
    with pytest.raises(UserError, match="clear its far cells"):
        read_prompts(path)


def test_parquets_nested_columns(tmp_path):
    other = {"type": "function", "function": {"name": "g", "parameters": {"properties": {"y": {"type": "number"}}}}}
    records = [{"messages": [said("user", "a")], "tools": [TOOL, other]}, {"turns": ["b", "c"]}, {"prompt_ids": [1, 2]}]
    pd.DataFrame(records).to_parquet(path := tmp_path / "p.parquet")
    found = [(prompt.content, prompt.later, prompt.tools) for prompt in read_prompts(path)]
    assert found == [([said("user", "a")], (), [TOOL, other]), ("b", ("c",), ()), ([1, 2], (), ())]


def test_a_small_file_that_unpacks_past_the_limit(tmp_path, monkeypatch):
    for module in ("contents", "tables"):
        monkeypatch.setattr(f"spec.prompts.{module}.MOST_BYTES", 1 << 20)
    frame = pd.DataFrame({"prompt": ["a" * 30_000] * 40})
    frame.to_excel(tmp_path / "p.xlsx")
    frame.to_parquet(tmp_path / "p.parquet")
    for suffix, module in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        (tmp_path / f"p.csv.{suffix}").write_bytes(module.compress(frame.to_csv().encode()))
    for path in tmp_path.iterdir():
        with pytest.raises(UserError, match="unpacks to more than 1 MiB"):
            read_prompts(path)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (path := tmp_path / "p.txt").open("wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(UserError, match="larger than 1,024 MiB"):
        read_prompts(path)


@pytest.mark.slow
def test_damaged_files(tmp_path, llama):
    rng, tokenizer, outcomes = random.Random(0), Engine.load(llama, None).tokenizer, set()
    records = [*RECORDS, {"conversations": SHAREGPT}, {"messages": [said("user", [{"text": "a"}])], "system": "s"}]
    sheet = b'Title\nprompt;category;turns\n"a;""b""\nc";x;\n;y;"[""d""]"\n'
    for _ in range(1500):
        whole = json.dumps(records).encode()
        forms = [("p.json", json.dumps(mutated(records, rng))), ("p.json", scrambled(whole, rng))]
        name, data = rng.choice([*forms, ("p.csv", scrambled(sheet, rng)), ("p.txt", scrambled(sheet[6:], rng))])
        try:
            read(tmp_path, name, data)
            outcomes.add(all([prompt.ids(tokenizer, None) is not None for prompt in read_prompts(tmp_path / name)]))
        except UserError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize("task", ["generate", "bench"])
def test_turns_run_one_by_one(cli, llama, tmp_path, caplog, task):
    (tmp_path / "p.json").write_text(json.dumps([{"turns": ["a", "b", "c" * 250, "d"]}, {"turns": ["e"]}]))
    options = "drafter=ngram", "prompts=p.json", "max_new_tokens=6", "temperature=1", "ignore_eos=true"
    assert cli(f"task={task}", f"target.path={llama}", *options, "out=o") is None
    found, engine = Run("o").generations, Engine.load(llama, None)
    history = [said("user", "a"), said("assistant", found["text"][0]), said("user", "b")]
    second = engine.generate(history, max_new_tokens=6, temperature=1, ignore_eos=True, seed=found["seed"][1])
    assert found["turn"].tolist() == [0, 1, 0] and found["seed"].nunique() == 3
    assert (found["prompt_ids"][1], found["token_ids"][1]) == (second.prompt_ids, second.token_ids)
    assert "item 1: turn 3 does not fit the context" in caplog.text


def write_records(path, *records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize("task", ["generate", "bench"])
def test_a_records_schema_or_pattern_constrains_its_answer(cli, llama, tmp_path, task):
    format = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": [2]}}}
    own = {"regex": "[ab]{3}"}, {"json_schema": {"const": [1]}}, {"response_format": format}, {}
    write_records(tmp_path / "p.jsonl", *({"prompt": "a"} | more for more in own))
    line = f"task={task}", f"target.path={llama}", "drafter=ngram", "prompts=p.jsonl", "max_new_tokens=12"
    assert cli(*line, *["repeats=1"] * (task == "bench"), "out=o") is None
    first, second, third, free = Run("o").generations["text"]
    assert re.fullmatch("[ab]{3}", first) and (json.loads(second), json.loads(third)) == ([1], [2])
    assert free == Engine.load(llama, None).generate("a", max_new_tokens=12).text
    assert "line 1: It has its own json_schema or regex" in cli(*line, "regex=c", "out=other")


@pytest.mark.parametrize("task", ["train", "traffic"])
def test_a_task_with_no_grammar_refuses_a_records_pattern(cli, llama, tmp_path, task):
    write_records(tmp_path / "p.jsonl", "a", {"prompt": "b", "regex": "c"})
    line = "train.conversations=2 train.steps=1" if task == "train" else "drafter=ngram traffic.clients=[1] repeats=1"
    error = cli(f"task={task}", f"target.path={llama}", "prompts=p.jsonl", *line.split(), "out=o")
    assert "line 2 has" in error and "regex" in error


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "task=generate drafter=ngram max_new_tokens=4",
        "task=bench drafter=ngram max_new_tokens=4 repeats=1",
        "task=train train.conversations=4 train.answer_tokens=4 train.steps=1 train.layers=1 train.head_dim=8",
    ],
    ids=lambda line: line.split()[0],
)
def test_rows_past_the_context_are_skipped_and_counted(cli, llama, tmp_path, monkeypatch, caplog, line):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    line = *line.split(), f"target.path={llama}", "context=32"
    write_records(tmp_path / "p.jsonl", "a", "b" * 30, "c" * 99_999, "d" * 26)
    assert cli(*line, "prompts=p.jsonl", "out=o") is None
    assert (run := Run("o")).summary["skipped_prompts"] == 2
    assert "Skipped 2 of 4 prompts as too long. The first: p.jsonl, line 2" in caplog.text
    assert "task=train" in line or [*map(len, run.generations["prompt_ids"])] == [3, 28]
    write_records(tmp_path / "p.jsonl", "b" * 30, "c" * 31)
    assert "None of the 2 prompts fits" in cli(*line, "prompts=p.jsonl", "out=none")
    assert "leaves no room in a context of 32" in cli(*line, f"prompt={'b' * 30}", "out=lone")


def test_python_skips_and_counts_them_too(llama):
    figures = fixed_engine(llama, "ngram", context=32).bench(["a", "b" * 40], max_new_tokens=4, repeats=1)
    assert figures["skipped_prompts"] == 1


def test_a_category_named_overall_is_not_the_total():
    row = {"categories": {"overall": {"speedup": 1}, "math": {"speedup": 3}}, "speedup": 2}
    speedups = {name: part["speedup"] for name, part in parts_of(row)}
    assert speedups == {"overall (category)": 1, "math": 3, "overall": 2}
