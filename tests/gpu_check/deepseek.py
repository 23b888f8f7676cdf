"""Checks four layers of DeepSeek V4 Flash with a DSpark stage, in 2-bit types and with random weights."""

from drafter.deepseek_v4.load import V4Spec
from spec import Engine, Sampling
from spec.engine.precompile import capture_all
from target.text.tokenizer import Tokenizer
from tests.deepseek import SLICE, V4Slice
from tests.gpu_check.model import loaded, unsound

TINY = {
    **dict(hidden_size=256, vocab_size=64, num_attention_heads=2, head_dim=32, qk_rope_head_dim=16, q_lora_rank=32),
    **dict(o_groups=1, o_lora_rank=32, sliding_window=4, index_n_heads=2, index_head_dim=32, index_topk=2),
    **dict(moe_intermediate_size=256, n_routed_experts=2, num_experts_per_tok=1, hc_sinkhorn_iters=2),
    **dict(num_hidden_layers=1, compress_ratios=[4], dspark_target_layer_ids=[0], dspark_block_size=1),
    **dict(dspark_noise_token_id=0, dspark_markov_rank=32),
}


def deepseek(setup):
    checkpoint, ops = V4Slice(SLICE | setup.sized({}, TINY), drafter=True), setup.kernels()
    target, (context, prompt, tokens) = loaded(checkpoint, ops), setup.sized((4096, 2300, 64), (16, 3, 3))
    drafter = V4Spec.read(checkpoint, checkpoint, checkpoint.architecture, "dspark", None, "none").load(target)
    plain, spec = (
        Engine(target, Tokenizer(setup.scratch), one, context=context, batch_size=1) for one in (None, drafter)
    )
    if not setup.rehearsal:
        setup.check("compiling and batch invariance", lambda: capture_all(spec) or target.varying)

    def text_of(engine):
        request = engine.add(
            [7 * n % checkpoint.architecture.vocab for n in range(prompt)], Sampling(max_new_tokens=tokens)
        )
        while not request.finish_reason:
            engine.step()
        return request.token_ids

    setup.check("the same text", lambda: text_of(plain) != text_of(spec) and "speculation changed the text")
    setup.check("its kernels' trials", lambda: unsound(spec))
