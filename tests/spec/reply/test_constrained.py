"""Constrained output from random models, which would write anything that a mask let through."""

import functools
import json
import random
import re
import shutil

import jsonschema
import pydantic
import pytest
import tokenizers

from spec import Accepted, Auto, Drafter, Engine, Fixed, Proposal, Rule, Sampling, Tree, UserError
from tests.spec.reply import templates
from tests.support import Scripted, fixed_engine, save_model, shared, slow

TEXT = {"type": "string", "maxLength": 6}
LEAVES = [
    TEXT,
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "pattern": "^[a-c]{2}\\d/$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "integer", "minimum": -5, "maximum": 300},
    {"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.25},
    {"type": "boolean"},
    {"type": ["string", "null"], "maxLength": 4},
    {"anyOf": [TEXT, {"type": "integer", "minimum": 100, "maximum": 120}, {"const": True}]},
    {"enum": ["1.10", "<|user|>", "é</think>", 7, None]},
    {"const": "true"},
    {"$ref": "#/$defs/pair"},
    {"allOf": [{"$ref": "#/$defs/text"}, {"minLength": 5}]},
]
DEFINITIONS = {"text": TEXT, "pair": {"type": "array", "items": {"$ref": "#/$defs/text"}, "minItems": 1, "maxItems": 2}}
TEMPLATES = {name: templates.TEMPLATES[name] for name in ("json", "xml", "spaced", "glm", "gemma")}
TEMPLATES["none"] = "{{ messages[-1].content[-9:] }}<|bot|>"


def random_object(rng, depth=2):
    parts = [random_object(rng, depth - 1) if depth and rng.random() < 0.2 else rng.choice(LEAVES) for _ in range(3)]
    required = rng.sample(names := ["name", "nämlich", "n"], rng.randint(1, 3))
    schema = {"properties": dict(zip(names, parts, strict=True)), "required": required, "additionalProperties": False}
    return {"type": "object", **schema} | ({"$defs": DEFINITIONS} if depth == 2 else {})


def check_valid(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def tool(name, schema, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokens straddle JSON's punctuation and the tags. Only a few of the tags have tokens of their own."""
    folder = tmp_path_factory.mktemp("constrained")
    save_model(folder, "Llama", vocab_size=300, max_position_embeddings=2048, initializer_range=0.05)
    described = json.loads((folder / "tokenizer.json").read_text())
    merges = '" : | { " | " , | n a | m e | na me | Ġ " | > Ċ | > { | < / | a r | ar g | " } | 1 0 | > <'
    model = described["model"]
    model["merges"] = [pair.split() for pair in merges.split(" | ")]
    model["vocab"] |= {added["content"]: added["id"] for added in described["added_tokens"]}
    model["vocab"] |= {"".join(pair): 260 + n for n, pair in enumerate(model["merges"])}
    backend = tokenizers.Tokenizer.from_str(json.dumps(described))
    backend.add_tokens(["</think>", "<tool_call>", "<channel|>", "<|tool_call>"])
    backend.save(str(folder / "tokenizer.json"))
    return folder


class Noisy(Drafter):
    """Drafts the right text with a few wrong tokens, of which most break the grammar."""

    block, tokens, branches = 6, (), True

    def propose(self, texts, k):
        rng = random.Random(len(texts[0].tokens))
        drafts = [self.tokens[len(text.tokens) :][:k] for text in texts]
        return [Proposal([token if rng.random() < 0.8 else rng.randrange(300) for token in draft]) for draft in drafts]

    def propose_tree(self, texts, k, nodes):
        """Each draft has a random sibling before it."""
        (chain,), rng = self.propose(texts, k), random.Random(len(texts[0].tokens))
        pairs = [((token + rng.randrange(1, 300)) % 300, token) for token in chain.tokens]
        return [
            Proposal(
                [token for pair in pairs for token in pair], parents=[n // 2 * 2 - 1 for n in range(2 * len(pairs))]
            )
        ]


@functools.cache
def engines(folder, template):
    found = [fixed_engine(folder, drafter) for drafter in (None, Noisy(), "ngram")]
    for engine in found:
        engine.tokenizer.source = TEMPLATES[template]
    return found


def tags_of(engine):
    """What ends a thought, and what starts a call."""
    return ("<channel|>", "<|tool_call>") if engine.tokenizer.source == templates.GEMMA else ("</think>", "<tool_call>")


def same_from_all(found, rng, **options):
    plain, *others = found
    closer, opener = map(plain.tokenizer.backend.token_to_id, tags_of(plain))
    options |= dict(max_new_tokens=700, seed=rng.getrandbits(30), temperature=1.0, logit_bias={closer: 3, opener: 2})
    expected = plain.generate("Hi", **options)
    others[0].drafter.tokens = expected.tokens
    for engine in others:
        engine.policy = rng.choice([Fixed(1), Fixed(3), Fixed(), Auto(), Tree(), Tree(nodes=5)])
        request = engine.generate("Hi", draft_forced=rng.random() < 0.7, **options)
        assert (request.tokens, request.message) == (expected.tokens, expected.message)
    return expected


@pytest.mark.parametrize("count", [8, slow(30)])
@pytest.mark.parametrize("template", ["json", "xml", "none", "gemma"])
def test_json_is_valid_and_the_same_from_any_drafter(folder, template, count):
    rng, found, ended = random.Random(count), engines(folder, template), 0
    for _ in range(count):
        request = same_from_all(found, rng, json_schema=(schema := random_object(rng)))
        if request.finish_reason == "stop":
            check_valid(request.message["content"], schema)
            ended += 1
    assert ended > 0.7 * count


@pytest.mark.slow
@pytest.mark.parametrize("count", [8, slow(30)])
@pytest.mark.parametrize("template", TEMPLATES)
def test_calls_are_valid_and_the_same_from_any_drafter(folder, template, count):
    rng, found, made = random.Random(count), engines(folder, template), 0
    for _ in range(count):
        schemas, choice = {name: random_object(rng) for name in ("f", "f.g")}, rng.choice(["auto", "required", "f.g"])
        tools, parallel = [tool(*pair) for pair in schemas.items()], rng.random() < 0.5
        request = same_from_all(found, rng, tools=tools, tool_choice=choice, parallel_tool_calls=parallel)
        calls = [call["function"] for call in request.message.get("tool_calls", ())]
        for call in calls:
            check_valid(call["arguments"], schemas[call["name"]])
        if request.finish_reason == "stop" and choice != "auto":
            assert calls and request.message["content"] is None, request.text
            assert choice == "required" or [call["name"] for call in calls] == [choice]
        if request.finish_reason == "stop" and template != "none":
            assert tags_of(found[0])[1] not in (request.message["content"] or "")
        assert parallel or len(calls) < 2
        made += len(calls)
    assert made >= count / 2


@pytest.mark.parametrize("regex", [r"\d{3}-[a-f]+/", "yes|no|é{2}", r"^\n\n?x$", r"<th[a-z]{2}", ""])
def test_a_regular_expression(folder, regex):
    rng = random.Random(0)
    for template in ("json", "xml", "glm"):
        request = same_from_all(engines(folder, template), rng, regex=regex)
        assert request.finish_reason == "stop" and re.fullmatch(regex, request.message["content"])


def test_a_thought_is_not_constrained(folder):
    plain = engines(folder, "glm")[0]
    options = dict(temperature=1, seed=2, max_new_tokens=400, logit_bias={256: -99, 257: -99, 258: -99, 262: 1})
    free, bound = plain.generate("Hi", **options), plain.generate("Hi", regex="a", **options)
    thought = free.message["reasoning_content"]
    assert len(thought) > 20 and bound.message == {"role": "assistant", "content": "a", "reasoning_content": thought}


def test_forced_tokens_are_free_drafts(folder):
    class Answer(pydantic.BaseModel, extra="forbid"):
        a_rather_long_property: bool

    engine = fixed_engine(folder, Scripted([0] * 99, 7, right=0))
    with_them, without = (engine.generate([1], json_schema=Answer, draft_forced=on) for on in (True, False))
    assert Answer.model_validate_json(with_them.text) and with_them.text == without.text
    assert len(without.rounds) == len(without.token_ids) - 1 > 3 * len(with_them.rounds)
    assert all(round.accepted == len(round.draft) for round in with_them.rounds)


@pytest.mark.slow
def test_rejection_sampling_stays_unbiased(folder):
    """The drafter always proposes `a`, which is allowed, and then a token that is not."""
    plain = Engine.load(folder, None, batch_size=64)
    a, x = plain.tokenizer.encode("ax")
    engine = fixed_engine(folder, Scripted([1, 0, a, x, x, x], 3), batch_size=64)
    shares = []
    for loop, rule in ((plain, "match"), (engine, "ratio")):
        options = dict(regex="-[ab][ab]=", temperature=1, rule=rule, logit_bias={a: 0.5})
        requests = [loop.add([1], Sampling(seed=seed, **options)) for seed in range(1200)]
        while loop.step():
            pass
        shares.append([sum(r.text == text for r in requests) / 1200 for text in ("-aa=", "-ab=", "-ba=", "-bb=")])
    assert shares[1] == pytest.approx(shares[0], abs=0.06) and sum(shares[1]) == pytest.approx(1)


def test_a_lossy_rule_cannot_break_the_grammar(folder):
    class Anything(Rule):
        def accept(self, entry, samples, tested):
            return Accepted(len(entry.draft), 0)

    engine = fixed_engine(folder, Scripted([0] * 99, 3))
    assert re.fullmatch("[a-z]{9}", engine.generate([1], regex="[a-z]{9}", rule=Anything()).text)


@pytest.mark.slow
def test_glms_own_template(folder):
    engine = fixed_engine(folder, "ngram")
    engine.tokenizer.source = shared("golden/glm-5.2/chat_template.jinja").read_text()
    tools = [tool("f", {"properties": {"x": {"const": "1.10"}}, "required": ["x"]})]
    request = engine.generate("Hi", thinking=False, tools=tools, tool_choice="f")
    assert request.text == "<tool_call>f<arg_key>x</arg_key><arg_value>1.10</arg_value></tool_call>"
    turns = [{"role": "user", "content": "Hi"}, request.message, {"role": "tool", "content": "ok"}]
    following = engine.generate(turns, thinking=False, tools=tools, max_new_tokens=0)
    assert engine.tokenizer.decode(following.prompt_ids).startswith(engine.tokenizer.decode(request.tokens[:-1]))


def test_a_sentence_piece_vocabulary(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "model")
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<|end|>", "a", "\u2581", "b", "\u2581a", "ab"]
    merges = [("\u2581", "a"), ("a", "b")]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, merges, byte_fallback=True)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("\u2581", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    backend.save(str(tmp_path / "model" / "tokenizer.json"))
    for name in ("generation_config.json", "tokenizer_config.json"):
        (tmp_path / "model" / name).unlink()
    engine = fixed_engine(tmp_path / "model", "ngram")
    assert [engine.generate([1], regex=text).text for text in (" ab é", "ab a")] == [" ab é", "ab a"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"json_schema": {"type": "text"}}, "text"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {"const": 1}, "x-guidance": {"lenient": True}}}, 'it has "not"'),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "may overlap. Use anyOf"),
        ({"json_schema": {"type": "array", "items": {"$ref": "#"}, "minItems": 1}}, "Unsatisfiable"),
        ({"json_schema": {"properties": dict.fromkeys(map(str, range(2001)), True)}}, "more than 2,000 properties"),
        ({"regex": "a\ud800"}, "not valid Unicode"),
        ({"regex": r"a[^\s\S]"}, "no text matches"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"enum": list(range(30000))}}, "the limit is 100,000"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": [1]}, "should be a JSON Schema"),
        ({"regex": "(a"}, "regex cannot be enforced"),
        ({"regex": "(?=a)a"}, "look-around"),
        ({"regex": "a", "json_schema": {}}, "only one"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"tools": [tool("f", {"properties": {"a": {"uniqueItems": True}}})]}, "strict tool 'f'.*uniqueItems"),
        ({"tools": [tool("f", {"type": "string"})]}, "type 'object'"),
        ({"tools": [tool("f", {})] * 2}, "Two tools"),
        ({"tools": [tool("f", {})], "tool_choice": "g"}, "not among"),
        ({"tool_choice": "required"}, "needs tools"),
    ],
)
def test_refusals(folder, options, message):
    engine = engines(folder, "spaced")[0]
    with pytest.raises(UserError, match=message):
        engine.generate("Hi", **options)
    assert engine.generate("Hi", regex="ok").text == "ok"


def test_a_tool_that_is_not_strict_is_called_whatever_its_schema(folder):
    tools = [tool("f", {"properties": {"a": {"uniqueItems": True}}}, strict=False)]
    engine = engines(folder, "none")[0]
    bias = {engine.tokenizer.encode(text)[0]: amount for text, amount in (("}", 9), ('{"', -9))}
    request = engine.generate("Hi", tools=tools, tool_choice="required", logit_bias=bias)
    assert request.message["tool_calls"][0]["function"] == {"name": "f", "arguments": "{}"}


@pytest.fixture
def command(cli, folder, tmp_path):
    """Runs a command on the random model. Returns its error, or its first text."""

    def call(*arguments):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        given = [] if any(word.startswith("prompts=") for word in arguments) else ["prompt=Hi"]
        error = cli(f"target.path={folder}", "drafter=ngram", "max_new_tokens=200", "out=out", *given, *arguments)
        return error or json.loads((tmp_path / "out" / "generations.jsonl").read_text().splitlines()[0])["text"]

    return call


@pytest.mark.slow
@pytest.mark.parametrize("task", ["task=generate", "task=bench", "task=sweep policy.k=2 sweep.speeds=[900]"])
def test_the_command_line_takes_a_schema_as_text_a_file_or_a_config(command, tmp_path, task):
    schema = random_object(random.Random(1))
    (tmp_path / "schema.json").write_text(json.dumps(schema, indent=2, ensure_ascii=False), "utf-8-sig", newline="\r\n")
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(f"# @package _global_\njson_schema: {json.dumps(schema)}")
    ways = [f"json_schema={json.dumps(schema)}"], ["json_schema=schema.json"], ["--config-dir", ".", "+experiment=mine"]
    (text,) = {command(*task.split(), *way) for way in (ways if task == "task=generate" else ways[:1])}
    check_valid(text, schema)


@pytest.mark.parametrize("pattern", ['"[a-c]{2,3}"', r"\d\$\{x\}, \[[ab]\]", "Yes|No", "'a'"])
def test_a_regex_on_the_command_line_is_as_typed(command, pattern):
    assert re.fullmatch(pattern, command(f"regex={pattern}"))


@pytest.mark.slow
def test_the_command_line_takes_tools_and_biases(command, tmp_path, folder):
    tools = [tool(name, schema := random_object(random.Random(2))) for name in "fg"]
    call = json.loads(re.sub("</?tool_call>", "", command(f"tools={json.dumps(tools)}", "tool_choice=g")))
    assert call["name"] == "g"
    check_valid(json.dumps(call["arguments"]), schema)
    x = Engine.load(folder, None).tokenizer.backend.token_to_id("x")
    assert command(f'logit_bias={{"{x}": 100}}', "max_new_tokens=3") == "xxx"
    assert command("temperature=5", "min_p=1", "max_new_tokens=9") == command("max_new_tokens=9")

    (tmp_path / "p.jsonl").write_text(json.dumps({"prompt": "Hi", "tools": tools, "tool_choice": "required"}))
    assert "has its own tools" in command("prompts=p.jsonl", f"tools={json.dumps(tools[:1])}")
    assert "strict tool" in command("prompts=p.jsonl", "task=replay")
    assert "json_schema is not valid JSON" in command("json_schema={type: object}")
    assert "neither JSON nor a file" in command("tools=absent.json")
    assert "needs tools" in command("tool_choice=required") and not (tmp_path / "out").exists()


def test_the_text_is_the_same_whichever_way_it_is_masked(folder, monkeypatch):
    engine, rng = fixed_engine(folder, "ngram"), random.Random(0)
    cases = [
        dict(json_schema=random_object(rng), presence_penalty=n % 2, temperature=n % 3 / 2, seed=n) for n in range(12)
    ]
    on_host = [engine.generate("Hi", **case).tokens for case in cases]
    monkeypatch.setattr("spec.engine.logits.masks_on_host", lambda *_: False)
    assert [engine.generate("Hi", **case).tokens for case in cases] == on_host
