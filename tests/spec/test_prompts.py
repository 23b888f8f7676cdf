import json

import pytest

from spec import UserError
from spec.prompt_files import read_prompts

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
