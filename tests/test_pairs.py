"""Each kind of target file, with each kind of drafter file that fits it, gives the baseline's text."""

import functools
import json

import pytest

from spec import Engine, Fixed, Run
from tests.commands import serve
from tests.deepseek import copy_of, tiny_v4
from tests.files import altered_gguf, as_dflash, as_eagle3, as_fp8, as_gguf, tiny, tiny_as_port
from tests.serving import COMPLETIONS
from tests.support import GOLDEN, methods, random_drafter, save_model

PROMPT, TOKENS, TAPS = [5, 6, 7, 5, 6], 6, [1, 2]
TRAINED = ["dspark", "dspark.gguf", "eagle3", "eagle3.gguf"]
SMALL = ["model", "model.gguf"]
V4_FILES = ["v4-tiny-dspark.gguf", "v4-tiny-mtp.gguf"]
FITTING = {
    "llama": [*TRAINED, *SMALL],
    "llama.gguf": [*TRAINED, *SMALL],
    "transformers": [*TRAINED, *SMALL],
    "glm": ["mtp", *TRAINED, *SMALL],
    "glm-fp8": ["mtp", *TRAINED, *SMALL],
    "glm-shards.gguf": ["mtp", *TRAINED, *SMALL],
    "glm-port.gguf": [*TRAINED, *SMALL],
    "v4": ["own", V4_FILES[0], *TRAINED],
    "v4-preview": ["mtp", V4_FILES[1], *TRAINED],
    "v4.gguf": [*V4_FILES, "v4", "v4-preview", *TRAINED],
}
# Pairs that hold every kind of each, and run in every interface. The others run in task=generate, as slow tests.
EVERYWHERE = [
    *[("llama", "model.gguf"), ("llama.gguf", "eagle3.gguf"), ("transformers", "dspark"), ("glm", "dspark.gguf")],
    *[("glm-fp8", "eagle3"), ("glm-shards.gguf", "mtp"), ("glm-port.gguf", "model"), ("v4", "own")],
    *[("v4-preview", "mtp"), ("v4.gguf", "v4"), *(("v4.gguf", file) for file in V4_FILES)],
]
OTHERS = [(name, kind) for name, kinds in FITTING.items() for kind in kinds if (name, kind) not in EVERYWHERE]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Returns a function that gives a target's path, or its drafter's. Each file is made when first asked for."""
    root = tmp_path_factory.mktemp("pairs")

    def llama_gguf(path):
        bare = as_gguf(save_model(root / "source", "Llama"), root / "bare.gguf")
        vocabulary = json.loads((root / "source" / "tokenizer.json").read_text())
        tokens = [*vocabulary["model"]["vocab"], *(token["content"] for token in vocabulary["added_tokens"])]
        tokens += [f"[PAD{n}]" for n in range(len(tokens), 264)]
        keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens}
        altered_gguf(bare, path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})

    makers = {
        "llama": lambda path: save_model(path, "Llama"),
        "llama.gguf": llama_gguf,
        "transformers": lambda path: save_model(path, "Mistral"),
        "glm-fp8": lambda path: as_fp8(tiny(), path, root / "widened"),
        "glm-port.gguf": tiny_as_port,
        "v4-preview": lambda path: copy_of(path, "mtp"),
    }
    shared = {"glm": tiny(), "glm-shards.gguf": tiny("glm-tiny-iq2mix-00002-of-00003.gguf")}
    shared |= {"v4": tiny_v4(), "v4.gguf": tiny_v4("v4-tiny.gguf"), **{name: tiny_v4(name) for name in V4_FILES}}

    @functools.cache
    def path_of(name, sizes=None):
        path = root / (f"{sizes.hidden}-{sizes.depth}-{name}" if sizes else name)
        if name in makers:
            makers[name](path)
        elif name == "dspark":
            random_drafter(path, GOLDEN / "deepspec_vanilla", sizes, target_layer_ids=[tap - 1 for tap in TAPS])
        elif name == "eagle3":
            random_drafter(path, methods("eagle3_speculators"), sizes, eagle_aux_hidden_state_layer_ids=TAPS)
        elif name == "dspark.gguf":
            as_dflash(path_of("dspark", sizes), path)
        elif name == "eagle3.gguf":
            as_eagle3(path_of("eagle3", sizes), path, TAPS)
        return shared.get(name, path)

    return path_of


@functools.cache
def baseline(target):
    engine = Engine.load(target, None)
    return engine.generate(PROMPT, max_new_tokens=TOKENS, ignore_eos=True), engine.sizes


def drafter_for(files, name, kind):
    """Returns the values of `drafter` and `drafter.path`."""
    if kind in SMALL:
        small = {"model": "glm", "model.gguf": "glm-shards.gguf"} if "glm" in name else {"model": "llama"}
        return "model", files(small.get(kind, "llama.gguf"))
    if kind in ("own", "mtp"):
        return "mtp" if kind == "mtp" else "dspark", None
    return "dspark", files(kind, baseline(files(name))[1]) if kind in TRAINED else files(kind)


def settings_for(target, drafter, path):
    models = f"target.path={target}", f"drafter={drafter}", f"drafter.path={path or 'null'}"
    return [*models, "policy=fixed", "policy.k=2", f"max_new_tokens={TOKENS}", "ignore_eos=true"]


def tokens_and_drafts(cli, task, *settings):
    assert cli(f"task={task}", *settings, f"prompt_ids={PROMPT}", f"out={task}") is None
    record = Run(task).generations.iloc[0]
    return record["token_ids"], record["rounds"][0]["draft"]


@pytest.mark.slow
@pytest.mark.parametrize("name, kind", EVERYWHERE)
def test_a_pair_gives_the_baselines_text_in_every_interface(cli, files, name, kind):
    (expected, _), (drafter, path) = baseline(target := files(name)), drafter_for(files, name, kind)
    engine = Engine.load(target, drafter, drafter_path=path, policy=Fixed(2))
    request = engine.generate(PROMPT, max_new_tokens=TOKENS, ignore_eos=True)
    drafts, line = request.rounds[0].draft, settings_for(target, drafter, path)
    assert request.token_ids == expected.token_ids and len(drafts) == 2
    assert tokens_and_drafts(cli, "generate", *line) == (expected.token_ids, drafts)
    assert tokens_and_drafts(cli, "bench", *line, "repeats=1") == (expected.token_ids, drafts)
    line += ["task=serve", "server.port=0", "server.requests=1", "context=32"]
    status, reply = serve(cli, line, lambda client: client(COMPLETIONS, {"prompt": PROMPT, "max_tokens": TOKENS}))
    assert (status, reply["choices"][0]["text"]) == (200, expected.text) and expected.text


@pytest.mark.slow
@pytest.mark.parametrize("name, kind", OTHERS)
def test_every_other_pair_gives_the_baselines_text(cli, files, name, kind):
    tokens, drafts = tokens_and_drafts(cli, "generate", *settings_for(files(name), *drafter_for(files, name, kind)))
    assert tokens == baseline(files(name))[0].token_ids and len(drafts) == 2
