"""A tensor is left unread as a copy only if it is one."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from spec import Engine, Fixed
from target.models.load import open_checkpoint
from tests.deepseek import tiny_v4
from tests.files import altered_gguf, packed, tiny
from tests.support import GOLDEN, altered, fixed_engine, forward, open_target

EMBEDDING, HEAD, TOKENS = "model.embed_tokens.weight", "lm_head.weight", [5, 6, 7, 8]
MTP_EMBEDDING, MTP_HEAD = (f"model.layers.4.{name}.weight" for name in ("embed_tokens", "shared_head.head"))


def drafts(target, drafter, **options):
    engine = Engine.load(target, drafter, policy=Fixed(3), dtype="float32", **options)
    return engine.generate(TOKENS, max_new_tokens=2, ignore_eos=True).rounds[0].draft


@pytest.mark.parametrize("head", ["another", "one row differs", "a copy", "alone"])
def test_a_tied_head_is_read_as_in_transformers(llama, tmp_path, head):
    from transformers import AutoModelForCausalLM

    table = load_file(llama / "model.safetensors")[EMBEDDING]
    tensors = {
        "another": {},
        "one row differs": {HEAD: torch.cat([table[:-1], -table[-1:]])},
        "a copy": {HEAD: table.double()},
        "alone": {EMBEDDING: None},
    }
    target = open_target(folder := altered(llama, tmp_path / "m", {"tie_word_embeddings": True}, tensors[head]))
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(forward(target, TOKENS)[0], expected, atol=1e-2, rtol=0)
    assert target.architecture.tied == (head in ("a copy", "alone"))


def test_the_index_chooses_between_two_tensors_of_one_name(llama, tmp_path):
    tensors, folder = load_file(llama / "model.safetensors"), altered(llama, tmp_path / "m")
    save_file({HEAD: tensors[HEAD] * 2, EMBEDDING: tensors[EMBEDDING] * 2}, folder / "new.safetensors")
    places = dict.fromkeys(tensors, "model.safetensors") | {HEAD: "new.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    found = open_checkpoint(folder)
    assert torch.equal(found[HEAD], tensors[HEAD] * 2) and torch.equal(found[EMBEDDING], tensors[EMBEDDING])


@pytest.mark.slow
def test_an_mtp_layers_own_head_and_embedding_are_used_and_converted(cli, tmp_path):
    stored, usual = load_file(tiny() / "model.safetensors"), drafts(tiny(), "mtp")
    copies = altered(tiny(), tmp_path / "copies", tensors={MTP_EMBEDDING: stored[EMBEDDING], MTP_HEAD: stored[HEAD]})
    engine = fixed_engine(copies, "mtp")
    assert engine.drafter.head is engine.target.head and engine.drafter.embedding is engine.target.embedding
    # The head gives each token the logit of the one before it, and the embedding undoes that.
    moved = {MTP_EMBEDDING: stored[EMBEDDING].clone(), MTP_HEAD: stored[HEAD].roll(1, 0)}
    moved[MTP_EMBEDDING][[token + 1 for token in usual]] = stored[EMBEDDING][usual]
    assert drafts(own := altered(tiny(), tmp_path / "own", tensors=moved), "mtp") == [token + 1 for token in usual]
    assert cli("task=convert", f"target.path={own}", "convert.experts=q8_0", "out=own.gguf") is None
    assert drafts("own.gguf", "mtp")[0] == usual[0] + 1


@pytest.mark.slow
def test_a_v4_drafters_own_head_is_used_unless_it_is_a_rounded_copy(tmp_path):
    target, source = tiny_v4("v4-tiny.gguf"), tiny_v4("v4-tiny-mtp.gguf")
    head = open_checkpoint(target)[HEAD]
    own = altered_gguf(source, tmp_path / "own.gguf", tensors={"output.weight": packed(head.roll(1, 0))})
    assert drafts(target, "mtp", drafter_path=own)[0] == drafts(target, "mtp", drafter_path=source)[0] + 1
    rounded = altered_gguf(source, tmp_path / "rounded.gguf", tensors={"output.weight": packed(head, "Q4_0")})
    engine = fixed_engine(target, "mtp", drafter_path=rounded)
    assert engine.drafter.head is engine.target.head


def test_a_whole_vocabulary_in_another_order_drafts_the_same(tmp_path):
    stored = load_file((case := GOLDEN / "e2e_deepspec") / "model.safetensors")
    ids = torch.randperm(len(stored[HEAD]), generator=torch.Generator().manual_seed(0))
    tensors = {name: stored[name][ids] for name in (HEAD, "markov_head.markov_w2.weight")}
    shuffled = altered(case, tmp_path / "d", tensors=tensors | {"d2t": ids - torch.arange(len(ids))})
    assert drafts(case / "target", shuffled) == drafts(case / "target", case)
