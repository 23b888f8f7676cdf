"""Checks four layers of DeepSeek V4 Flash with a DSpark stage, in 2-bit types and with random weights."""

from functools import partial

from drafter.deepseek_v4.load import V4Spec
from experiments.gpu_check.model import check_start, same_text, unsound
from experiments.gpu_check.stage import Setup
from spec import Engine, Tree
from spec.selftest.v4_slice import SLICE, V4Slice
from target.kernels.ops import Kernels
from target.text.tokenizer import Tokenizer

TINY = {
    **dict(hidden_size=256, vocab_size=64, num_attention_heads=2, head_dim=32, qk_rope_head_dim=16, q_lora_rank=32),
    **dict(o_groups=1, o_lora_rank=32, sliding_window=4, index_n_heads=2, index_head_dim=32, index_topk=2),
    **dict(moe_intermediate_size=256, n_routed_experts=2, num_experts_per_tok=1, hc_sinkhorn_iters=2),
    **dict(num_hidden_layers=1, compress_ratios=[4], dspark_target_layer_ids=[0], dspark_block_size=1),
    **dict(dspark_noise_token_id=0, dspark_markov_rank=32),
}


def v4_engine(setup: Setup, ops: Kernels) -> Engine:
    checkpoint = V4Slice(SLICE | setup.sized({}, TINY), drafter=True, header_only=ops.device.type == "meta")
    target, policy = checkpoint.load(ops), Tree(nodes=setup.sized(7, 2))
    drafter = V4Spec.read(checkpoint, checkpoint, checkpoint.architecture, "dspark", None, "none").load(target)
    return Engine(target, Tokenizer(setup.scratch), drafter, policy, context=setup.sized(4096, 16), batch_size=1)


def deepseek(setup: Setup) -> None:
    engine = v4_engine(setup, setup.kernels())
    if not setup.rehearsal:
        check_start(setup, engine)
    setup.check("the same text with trees", partial(same_text, engine, *setup.sized((2300, 64), (3, 3))))
    setup.check("its kernels' trials", lambda: unsound(engine))
