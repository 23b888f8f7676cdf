import csv
import io
import json
import random

import pytest

from spec import Engine, Run, UserError
from spec.prompts.files import read_prompts
from tests.damage import mutated, scrambled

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
        (b'{"question": "a"}', "line 1 has no usable prompt"),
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
        ("p.csv", "question,answer\na,b", "no header with a column named 'prompt'.*'question,answer'"),
        ("p.csv", "prompt,category\na,b,c", "line 2 has more cells than the header"),
        ("p.csv", 'prompt,category\na,b\n"c,d\ne,f', "line 3 has unmatched quotes"),
        ("p.csv", "prompt,Prompt\na,b", "two columns named 'prompt'"),
        ("p.csv", "prompt,category\n,b", "line 2 has no usable prompt"),
        ("p.json", '{"conversations": [{"from": "Ann", "value": "a"}]}', "speaker 'ann'"),
        ("p.json", "[" * 100_000, "not valid JSON"),
        ("p.xlsx", "", "Save it as CSV"),
    ],
    ids=range(8),
)
def test_what_is_ambiguous_is_named(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, text)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (path := tmp_path / "p.txt").open("wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(UserError, match="larger than 1,024 MiB"):
        read_prompts(path)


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
