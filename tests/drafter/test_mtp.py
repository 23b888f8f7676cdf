import json
import random

import pytest
import torch
from safetensors.torch import load_file

from spec import Engine, Fixed, Run, Sampling, UserError
from tests.files import tiny
from tests.support import BEST_FIRST, altered, fixed_engine, forward

pytestmark = pytest.mark.slow

PROMPT = random.Random(0).choices(range(300), k=45)  # past the top-k of 32


def recorded(engine):
    """Collects each proposal's logits."""
    logits, draft = [], engine.drafter.draft

    def spy(*inputs):
        outputs = draft(*inputs)
        logits.append(torch.cat(outputs[1]))
        return outputs

    engine.drafter.draft = spy
    return logits


@pytest.mark.parametrize("kernels", [*BEST_FIRST, "torch"])
@pytest.mark.parametrize("name", ["hf", "glm-tiny-bf16.gguf"])
def test_golden_drafts(name, kernels):
    golden = json.loads(tiny("expected.json").read_text())
    engine = Engine.load(tiny(name), "mtp", policy=Fixed(4), dtype="float32", kernels=kernels, prefill_chunk=3)
    logits, request = recorded(engine), engine.generate(golden["prompts"]["short"]["ids"], max_new_tokens=2)
    assert (request.token_ids[0], request.rounds[0].draft) == (
        golden["mtp"]["target_token"],
        golden["mtp"]["transformers"],
    )
    torch.testing.assert_close(logits[0], torch.tensor(golden["mtp"]["draft_logits"]), atol=1e-3, rtol=0)


def plain_drafts(target, tokens, k, shared):
    """The MTP layer with explicit keys and masks, run afresh over the whole text for each draft."""
    stored, sizes = load_file(tiny() / "model.safetensors"), target.architecture.latent
    w = {n.removeprefix("model.layers.4.").removesuffix(".weight"): t.double() for n, t in stored.items()}

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], w[name], 1e-5)

    def turn(x):
        angles = torch.arange(len(x))[:, None, None] * 8e6 ** -(torch.arange(0, sizes.rope, 2).double() / sizes.rope)
        pairs = torch.view_as_complex(x[..., : sizes.rope].contiguous().unflatten(-1, (-1, 2))) * torch.exp(1j * angles)
        return torch.cat([torch.view_as_real(pairs).flatten(-2), x[..., sizes.rope :]], -1)

    def mlp(x, name):
        return (torch.nn.functional.silu(w[f"{name}.gate_proj"] @ x) * (w[f"{name}.up_proj"] @ x)) @ w[
            f"{name}.down_proj"
        ].T

    states, following = norm(forward(target, tokens[:-1], [4])[1].double(), "model.norm"), tokens[1:]
    seen, logits = None, []
    for _ in range(k):
        x = torch.cat([norm(w["model.embed_tokens"][following], "enorm"), norm(states, "hnorm")], 1) @ w["eh_proj"].T
        a, n = norm(x, "input_layernorm"), len(x)
        r = norm(a @ w["self_attn.q_a_proj"].T, "self_attn.q_a_layernorm")
        keys = torch.layer_norm(
            a @ w["self_attn.indexer.wk"].T,
            [64],
            w["self_attn.indexer.k_norm"],
            w["self_attn.indexer.k_norm.bias"],
            1e-6,
        )
        matches = turn((r @ w["self_attn.indexer.wq_b"].T).view(n, 8, 64))[-1] @ turn(keys[:, None])[:, 0].T
        best = ((w["self_attn.indexer.weights_proj"] @ a[-1]) @ matches.relu()).topk(32).indices.tolist()
        seen = [*seen, n - 1] if shared and seen else best
        q = (r @ w["self_attn.q_b_proj"].T).view(n, 4, 48)
        latent, rope = (a @ w["self_attn.kv_a_proj_with_mqa"].T).split([128, 16], 1)
        kv = (norm(latent, "self_attn.kv_a_layernorm") @ w["self_attn.kv_b_proj"].T).view(n, 4, 96)[seen]
        scores = (
            torch.einsum("hd,phd->hp", q[-1, :, :32], kv[..., :32])
            + turn(q[..., 32:])[-1] @ turn(rope[:, None])[seen, 0].T
        )
        y = (
            x[-1]
            + w["self_attn.o_proj"] @ torch.einsum("hp,phd->hd", (scores / 48**0.5).softmax(1), kv[..., 32:]).flatten()
        )
        b = norm(y, "post_attention_layernorm")
        s = (w["mlp.gate"] @ b).sigmoid()
        chosen = (s + w["mlp.gate.e_score_correction_bias"]).topk(2).indices
        y = (
            y
            + mlp(b, "mlp.shared_experts")
            + sum(2.5 * s[e] / s[chosen].sum() * mlp(b, f"mlp.experts.{e}") for e in chosen)
        )
        states = torch.cat([states, norm(y, "shared_head.norm")[None]])
        logits.append(w["lm_head"] @ states[-1])
        following = [*following, int(logits[-1].argmax())]
    return torch.stack(logits).float()


@pytest.mark.parametrize("shared", [True, False])
def test_every_round_past_the_top_k_equals_a_plain_reference(tmp_path, shared):
    folder = altered(tiny(), tmp_path / "model", {"index_share_for_mtp_iteration": shared})
    engine = fixed_engine(folder, "mtp", dtype="float32", prefill_chunk=7)
    logits, request, length = recorded(engine), engine.generate(PROMPT, max_new_tokens=8, ignore_eos=True), 46
    for round, ours in zip(request.rounds, logits, strict=True):
        torch.testing.assert_close(
            ours, plain_drafts(engine.target, request.tokens[:length], 3, shared), atol=1e-3, rtol=0
        )
        length += round.length


def drafts(request):
    return [round.draft for round in request.rounds]


def test_the_text_is_the_baselines_and_drafts_ignore_neighbours():
    """At this temperature the shared noise gets drafts accepted, even from random weights."""
    path, sampling = tiny("glm-tiny-q2k.gguf"), Sampling(max_new_tokens=40, temperature=12, seed=1, ignore_eos=True)
    engine, prompts = fixed_engine(path, "mtp", prefill_chunk=11), [PROMPT, PROMPT[:5], [7]]
    together = [engine.add(prompt, sampling) for prompt in prompts]
    while engine.step():
        pass
    assert {round.accepted for request in together for round in request.rounds} == {0, 1, 2, 3}
    for prompt, request in zip(prompts, together, strict=True):
        assert request.tokens == Engine.load(path, None).generate(prompt, **vars(sampling)).tokens
        alone = fixed_engine(path, "mtp").generate(prompt, **vars(sampling))
        assert drafts(alone) == drafts(request)
        # A draft depends on the committed text alone, not on how rounds happened to cut it.
        cut = len(prompt) + sum(round.length for round in request.rounds[:5])
        resumed = fixed_engine(path, "mtp").generate(request.tokens[:cut], **vars(sampling))
        assert drafts(resumed)[0] == drafts(request)[5]
    assert engine.generate(PROMPT, max_new_tokens=9, temperature=1, rule="ratio").finish_reason


def test_a_row_is_shared_only_if_the_token_after_it_is_too():
    warm, cold = (fixed_engine(tiny(), "mtp", share_prefixes=share) for share in (True, False))
    warm.generate(PROMPT, max_new_tokens=2)
    logits = [recorded(engine) for engine in (warm, cold)]
    for prompt, shared in (([*PROMPT[:32], 1, 2], 31), ([*PROMPT[:33], 2], 32), (PROMPT[:32], 16)):
        assert [engine.generate(prompt, max_new_tokens=2).shared for engine in (warm, cold)] == [shared, 0]
        assert torch.equal(logits[0][-1], logits[1][-1])


def test_what_cannot_work_is_named(cli, glm, tmp_path):
    assert "has none" in cli(f"target.path={glm}", "drafter=mtp")
    assert "drafter=mtp for its own MTP layer" in cli("task=bench", "drafter=dspark", f"target.path={tiny()}")
    assert "confidence head" in cli("task=plan", f"target.path={tiny()}", "drafter=mtp", "policy=threshold")
    assert "Drop drafter.path" in cli(f"target.path={tiny()}", "drafter=mtp", f"drafter.path={glm}")
    with pytest.raises(UserError, match=r"missing: model\.layers\.4\.hnorm"):
        fixed_engine(altered(tiny(), tmp_path / "model", tensors={"model.layers.4.hnorm.weight": None}), "mtp")


def test_the_main_job_draws_mtp_beside_dspark(cli, tmp_path, capsys):
    train = "task=train", "train.conversations=6", "train.answer_tokens=12", "train.steps=1", "train.draft_vocab=64"
    target = f"target.path={tiny('glm-tiny-iq2mix-00003-of-00003.gguf')}"
    assert cli(*train, target, "prompt_ids=[1,2]", "out=trained") is None
    sweep = "+experiment=glm_dspark", "drafter.path=trained/drafter", "prompt=Hi", "max_new_tokens=8", "repeats=2"
    assert cli(*sweep, target, "policy.k=2", "ignore_eos=true", "out=o") is None
    run = Run(tmp_path / "o")
    assert set(run.sweep["curve"]) == {"glm-tiny-iq2mix", "glm-tiny-iq2mix with MTP"}
    assert [(c["drafter"]["name"], c["k"], c["identical"]) for c in run.summary["curves"]] == [
        ("DSpark", 2, True),
        ("MTP", 2, True),
    ]
    page = (tmp_path / "o" / "report.html").read_text()
    assert "with MTP" in page and "stand-in" not in page + capsys.readouterr().out
