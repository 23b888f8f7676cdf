"""An agent's turn reads only what is new, whatever its client does to the history, and gets a cold run's bits."""

import json
import random
import uuid
from dataclasses import dataclass, replace
from itertools import takewhile

import pytest
import tokenizers
import torch

from spec import Drafter, Engine, Fixed, Proposal, Sampling
from spec.engine import loop
from spec.prompts.chat import Chat
from spec.prompts.order import order_mark
from spec.prompts.tools import as_text
from target.step.batch import PAGE_SIZE
from tests.spec.reply.templates import TEMPLATES, json_call, xml_call
from tests.spec.reply.test_round_trip import ENDS, TAGS
from tests.support import GEMMA4, GLM5, QWEN35, V4, save_model, slow

FAMILIES = {"Llama": {}, "GlmMoeDsa": {}, "Qwen3_5": QWEN35, "Glm5Next": GLM5, "Gemma4": GEMMA4, "DeepseekV4": V4}
FIRST_ONLY = "{{ raise_exception('at the start') if m.role == 'system' and not loop.first }}"
# As in Qwen's and GLM's, the thoughts from before the user's last message are dropped.
FORGETFUL = """
{%- set user = namespace(last=0) %}
{%- for m in messages %}{% if m.role == "user" %}{% set user.last = loop.index %}{% endif %}{% endfor %}
{{- tools | tojson if tools }}
{%- for m in messages %}CHECK
    {%- if m.role != "assistant" %}<|user|>{{ m.role }} {{ m.tool_call_id }} {{ m.content }}{% continue %}{% endif -%}
    <|bot|>{{ "<think>" ~ m.reasoning_content | default("") ~ "</think>" if loop.index > user.last }}{{ m.content }}
    {%- for call in m.tool_calls or [] %}{% set f = call.function %}CALL{% endfor -%}
    <|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|bot|><think>{% endif %}"""
TURN = "<|{{ 'bot' if m.role == 'assistant' else 'user' }}|>{{ m.content }}<|end|>"
OTHERS = "messages | rejectattr('role', 'eq', 'system')"
SYSTEMS = "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join }}"
IN_TURNS = "{{ raise_exception('in turns') if (m.role == 'user') != (loop.index is odd) }}"
TOOLLESS = {
    "anywhere": f"{{% for m in messages %}}{TURN}{{% endfor %}}<|bot|>",  # as SmolLM2's
    "hoisting": f"{SYSTEMS}{{% for m in {OTHERS} %}}{TURN}{{% endfor %}}<|bot|>",  # as DeepSeek V3's
    "dropping": f"{{% for m in {OTHERS} %}}{TURN}{{% endfor %}}<|bot|>",
    "alternating": f"{{% for m in messages %}}{IN_TURNS}{TURN}{{% endfor %}}<|bot|>",  # as Gemma 2's
    "moving": f"{{% for m in {OTHERS} %}}{IN_TURNS}"
    f"{{% if loop.last %}}{SYSTEMS}{{% endif %}}{TURN}{{% endfor %}}<|bot|>",  # as Mistral's older ones
}
FORGETTING = {
    "refusing": FORGETFUL.replace("CHECK", FIRST_ONLY).replace("CALL", xml_call()),
    "keeping": FORGETFUL.replace("CHECK", "").replace("CALL", json_call()),
}
ALL = TOOLLESS | FORGETTING | {name: TEMPLATES[name] for name in ("glm", "gemma", "v4")}
WORDS = "the file has a test that fails when it runs and we must read edit it first".split()
TEXT, STEP = {"type": "string", "description": "Text"}, {"type": "object", "properties": {"do": {}, "at": {}}}
EDIT = {"type": "object", "properties": {"path": TEXT, "old": TEXT, "new": TEXT}, "required": ["path", "old"]}
PLAN = {"type": "object", "properties": {"steps": {"type": "array", "items": STEP}, "why": TEXT}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Acts", "parameters": schema}}
    for name, schema in (("edit", EDIT), ("plan", PLAN))
]
checkpointed = pytest.mark.parametrize("cold", [*FAMILIES][2:], indirect=True)


def words(rng, most):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def shuffled(value, rng):
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample([*value], len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


@pytest.fixture(scope="module")
def vocabulary():
    backend, to_bytes = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel(False)
    backend.pre_tokenizer, backend.decoder = to_bytes, tokenizers.decoders.ByteLevel()
    options = {"vocab_size": 700, "initial_alphabet": to_bytes.alphabet(), "show_progress": False}
    texts = [" " + " ".join(WORDS), "thought", json.dumps(TOOLS), *ALL.values()]
    backend.train_from_iterator(texts[:2] * 99 + texts, tokenizers.trainers.BpeTrainer(**options))
    backend.add_special_tokens([*ENDS, "<|user|>", "<|bot|>", "<\uff5cAssistant\uff5c>", *TAGS])
    return backend


@pytest.fixture(scope="module", params=FAMILIES)
def cold(request, vocabulary, tmp_path_factory):
    sizes = FAMILIES[request.param] | {"vocab_size": 728, "max_position_embeddings": 8192}
    sizes |= {"vocab_size_per_layer_input": 728} if request.param == "Gemma4" else {}
    save_model(folder := tmp_path_factory.mktemp("model"), request.param, **sizes)
    vocabulary.save(str(folder / "tokenizer.json"))
    return Engine.load(folder, None)


@pytest.fixture
def answer(monkeypatch):
    """Returns a function that has a model write these tokens. Their log-probabilities are still the model's."""
    scripts = {}

    def accept(plan, logits, sampled, *others, own=loop.accept):
        sampled = sampled.clone()
        for entry in plan.entries:
            rows, coming = sampled[entry.logit_rows], scripts[entry.request][len(entry.request.token_ids) :]
            rows.copy_(torch.tensor([*coming, *[0] * len(rows)][: len(rows)]))
        return own(plan, logits, sampled, *others)

    def run(engine, prompt, script, format=None):
        request = engine.add(prompt, Sampling(max_new_tokens=len(script), ignore_eos=True, logprobs=0, reply=format))
        scripts[request] = script
        if engine.drafter:
            engine.drafter.coming, engine.drafter.seen = prompt + script, []
        while engine.step():
            pass
        assert request.token_ids == script
        return request

    monkeypatch.setattr(loop, "accept", accept)
    return run


class Remembering(Drafter):
    """Keeps a row for each token, which depends on the next one too, and notes all that it has of a text."""

    block, taps, lookahead = 9, (1,), 1

    def allocate(self, pages):
        self.rows = torch.zeros(pages * PAGE_SIZE)

    def cache_pools(self):
        return [self.rows]

    def observe(self, chunks, taps, next_tokens):
        self.rows[[slot for chunk in chunks for slot in chunk.slots]] = taps[:, 0] + torch.tensor(next_tokens)

    def propose(self, texts, k):
        (text,) = texts
        self.seen = self.seen or self.rows[[*map(text.slot, range(len(text.tokens) - 1))]].tolist()
        right = self.coming[len(text.tokens) :][: len(text.tokens) % k]
        return [Proposal([*right, 5])]


@dataclass
class Client:
    """Keeps a conversation, and has habits in sending it."""

    rng: random.Random
    shuffles: bool = False
    keeps_thoughts: str = "always"  # or never, or within a turn
    reminds: bool = False

    def __post_init__(self):
        self.messages = [{"role": role, "content": words(self.rng, 40)} for role in ("system", "developer", "user")]

    def chat(self, plainly=False):
        """Returns what it sends, or what a client would that reorders nothing."""
        last = max(n for n, message in enumerate(self.messages) if message["role"] == "user")
        first_thought = {"always": 0, "never": len(self.messages), "within a turn": last}[self.keeps_thoughts]
        messages, tools = json.loads(json.dumps([self.messages, TOOLS]))
        for message in messages[:first_thought]:
            message.pop("reasoning_content", None)
        if self.shuffles and not plainly:
            messages, tools = shuffled([messages, tools], self.rng)
            for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
                value = shuffled(json.loads(function["arguments"]), self.rng)
                function["arguments"] = self.rng.choice([value, json.dumps(value), json.dumps(value, indent=1)])
        return Chat(messages, tools)

    def takes(self, message):
        """Adds the model's message, with ids as the server gives them, and then what follows it."""
        following = [] if "tool_calls" in message else [{"role": "user"}]
        for call in message.get("tool_calls", ()):
            call["id"] = (
                f"call_{uuid.UUID(int=self.rng.getrandbits(128)).hex[:4]}{order_mark(call['function']['arguments'])}"
            )
            following.append({"role": "tool", "tool_call_id": call["id"]})
        following += [{"role": "system"}] * self.reminds
        self.messages += [message, *(new | {"content": words(self.rng, 25)} for new in following)]


def reply_text(tokenizer, format, rng, calls):
    """Returns a reply as the template writes one, whose arguments are in any order."""
    edit = {"path": "a", "old": words(rng, 9), "new": words(rng, 9)}
    name, arguments = rng.choice([("edit", edit), ("plan", {"why": "it", "steps": [{"do": "read", "at": "a"}] * 2})])
    call = {"id": "a", "function": {"name": name, "arguments": shuffled(arguments, rng)}}
    said = {"role": "assistant", "content": "" if calls else words(rng, 20)}
    if not tokenizer.traits(True).offer:
        return (as_text(call) if calls else said["content"]) + ENDS[0]
    said |= ({"tool_calls": [call]} if calls else {}) | {"reasoning_content": words(rng, 20)}
    variables, asked = {"tools": TOOLS, "enable_thinking": True}, {"role": "user", "content": "a"}
    whole = tokenizer.render([asked, said], variables=variables | {"add_generation_prompt": False})
    text = whole.removeprefix(tokenizer.render([asked], variables=variables)).removesuffix("\n")
    return text + ENDS[-1] * (not text.endswith(tuple(ENDS)))


def converse(engine, cold, answer, client, rounds, side_requests=2):
    """Yields each request of a conversation with the one before. `rounds` counts the calls before each answer."""
    rng, tokenizer, earlier = client.rng, engine.tokenizer, None
    variables = {"enable_thinking": True} if tokenizer.traits().switch else {}
    for calls in [call for count in rounds for call in [True] * count + [False]]:
        prompt, format = replace(client.chat(), variables=variables).encode(tokenizer)
        assert prompt == replace(client.chat(plainly=True), variables=variables).encode(tokenizer)[0]
        script = tokenizer.encode(reply_text(tokenizer, format, rng, calls))
        request = answer(engine, prompt, script, format)
        yield request, earlier
        # The last token ends the turn, which these models' tokenizers do not know.
        (parser := request._parser()).feed(tokenizer.decode(script[:-1]))
        parser.close(complete=True)
        assert ("tool_calls" in parser.message()) == calls
        client.takes(parser.message())
        for _ in range(rng.randint(0, side_requests)):
            aside, format = Chat([{"role": "user", "content": words(rng, 60)}], variables={}).encode(tokenizer)
            answer(engine, aside, script[:20], format)
        earlier = request
    check_against(cold, answer, engine, request)


def check_against(cold, answer, engine, request):
    """Each turn builds on the rows of those before, so the last one's bits vouch for all."""
    again = answer(engine, request.prompt_ids, request.token_ids)
    seen, drafter = engine.drafter and engine.drafter.seen, engine.drafter and Remembering()
    fresh = Engine(cold.target, cold.tokenizer, drafter, Fixed(), batch_size=1)
    assert request.logprobs == again.logprobs == answer(fresh, request.prompt_ids, request.token_ids).logprobs
    assert not drafter or (seen == drafter.seen and seen)


def read_again(request, earlier):
    """Returns how many tokens a request computed though the one before it had their rows."""
    alike = map(int.__eq__, request.prompt_ids, earlier.tokens[:-1])
    return sum(takewhile(bool, alike)) - request.shared


def most_again(engine):
    """A checkpoint lies at the end of a span, before the opening of a reply. Other caches go on at any token."""
    store = engine.store
    return store.capacity.span * PAGE_SIZE + 10 if store.recurrent or store.windows else store.pages.lookahead


def sharing(cold, template, drafts):
    cold.tokenizer.source = ALL[template]
    sizes = {"batch_size": 1, "share_prefixes": True}  # which has the fewest checkpoints
    return Engine(cold.target, cold.tokenizer, Remembering() if drafts else None, Fixed(), **sizes)


@pytest.mark.parametrize("seed", [0, slow(1)])
def test_a_turn_reads_only_what_is_new(cold, answer, seed):
    rng = random.Random(f"{type(cold.target.architecture).__name__} {seed}")
    engine = sharing(cold, rng.choice([*ALL]), drafts=rng.random() < 0.5)
    client = Client(rng, True, rng.choice(["always", "never", "within a turn"]), reminds=rng.random() < 0.5)
    for request, earlier in converse(engine, cold, answer, client, [2, 0, 1]):
        assert not earlier or read_again(request, earlier) <= most_again(engine)


@pytest.mark.slow
@checkpointed
@pytest.mark.parametrize("dropper", ["template", "client"])
def test_dropped_thoughts_cost_only_their_turn_after_many_calls_and_side_requests(cold, answer, dropper):
    engine = sharing(cold, "keeping" if dropper == "template" else "glm", drafts=True)
    client = Client(
        random.Random(0), keeps_thoughts="always" if dropper == "template" else "within a turn", reminds=True
    )
    losses = []
    for request, earlier in converse(engine, cold, answer, client, [0, 10, 0], side_requests=1):
        assert not earlier or read_again(request, earlier) <= most_again(engine)
        losses.append(len(earlier.tokens) - request.shared if earlier else 0)
    assert losses[-1] > 700 and request.shared >= 128  # so the prompts parted at the turn's start


@pytest.mark.slow
@checkpointed
def test_a_chat_outlasts_the_many_turns_of_another(cold, answer):
    engine = sharing(cold, "keeping", drafts=True)
    parent = converse(engine, cold, answer, Client(random.Random(0)), [1], side_requests=0)
    next(parent)
    assert len([*converse(engine, cold, answer, Client(random.Random(1)), [8], side_requests=0)]) == 9
    assert read_again(*next(parent)) <= most_again(engine)


@pytest.mark.parametrize("cold", ["Qwen3_5", "Gemma4"], indirect=True)
def test_a_long_reply_whose_end_comes_back_changed_is_mostly_kept(cold, answer):
    engine, script = sharing(cold, "keeping", drafts=True), random.Random(0).choices(range(256), k=600)
    first = answer(engine, [1] * 40, script)
    later = answer(engine, first.tokens[:-60] + [2] * 30, [3] * 9)
    assert later.shared >= 512
    check_against(cold, answer, engine, later)


@pytest.mark.parametrize("cold", ["Llama"], indirect=True)
@pytest.mark.parametrize("template", ALL)
def test_each_prompt_goes_on_from_the_last_reply(cold, answer, template):
    """Though the client reorders keys and adds system messages. Only a user's message lets a template drop thoughts."""
    engine, client = sharing(cold, template, drafts=True), Client(random.Random(template), True, reminds=True)
    for request, earlier in converse(engine, cold, answer, client, [3, 0], side_requests=0):
        text, at = engine.tokenizer.decode(request.prompt_ids), 0
        for message in client.messages:
            at = text.index(message["content"], at) + len(message["content"]) if message["content"] else at
        if earlier and not (template in FORGETTING and client.messages[-2]["role"] == "user"):
            assert request.shared >= len(earlier.tokens) - 2
