"""Expert layers that gemm8 also routes, against the same layers with vLLM's routing."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from checkpoints import SCHEMES
from test_vllm_experts import HIDDEN, checkpoint, loaded
from vllm_support import BF16, DEVICE, engine, gpu_routers, make

# isort: split
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, GateLinear

from gemm8_vllm._routing import take_routing

EXPERTS, SCHEME = 16, SCHEMES["ct-int8-channel"]
GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}


def layer(config, name, tensors, **keywords):
    return loaded(make(config, FusedMoEFactory, EXPERTS, 3, HIDDEN, 128, prefix=name, **keywords), tensors)


def expected_routes(logits, renormalize=True, scoring_func="softmax", routed_scaling_factor=1.0, **keywords):
    """By vLLM's grouped top-k in PyTorch, to which no groups are one group."""
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk

    groups = keywords.get("num_expert_group", 1), keywords.get("topk_group", 1)
    rest = scoring_func, routed_scaling_factor, keywords.get("e_score_correction_bias")
    with patch("vllm.envs.VLLM_USE_FUSED_MOE_GROUPED_TOPK", False):
        return grouped_topk.__wrapped__(logits, logits, 3, renormalize, *groups, *rest)


@pytest.mark.parametrize("holds_gate", [False, True])
@pytest.mark.parametrize(
    ("keywords", "corrected"),
    [
        ({}, False),
        ({"renormalize": False}, False),
        ({"scoring_func": "sigmoid"}, False),
        ({"scoring_func": "sigmoid", "routed_scaling_factor": 2.5}, True),
        (GROUPS | {"renormalize": False, "routed_scaling_factor": 16.0}, False),
        (GROUPS | {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5}, True),
    ],
)
def test_it_routes_as_vllm_does(keywords, corrected, holds_gate, log):
    tensors, x = checkpoint(SCHEME, 128, EXPERTS)[0], torch.randn(40, HIDDEN).to(DEVICE, BF16)
    keywords = keywords | {"e_score_correction_bias": torch.randn(EXPERTS, device=DEVICE) / 4 if corrected else None}
    padding = torch.arange(40, device=DEVICE) >= 33
    with engine(SCHEME) as config, gpu_routers():
        gate = GateLinear(HIDDEN, EXPERTS, params_dtype=torch.float32 if corrected else BF16).to(DEVICE)
        logits = x.float() @ gate.weight.normal_(0, HIDDEN**-0.5).float().T
        ours = layer(config, "ours.experts", tensors, gate=gate if holds_gate else None, **keywords)
        routes = expected_routes(logits, **keywords)
        theirs = layer(config, "theirs.experts", tensors, custom_routing_function=lambda **_: routes)
        take_routing(ours)
        with set_forward_context(None, config, is_padding=padding):
            got, expected = ours(x, x if holds_gate else logits).float(), theirs(x, logits).float()
    assert [message for _, message in log] == [
        f"gemm8 fuses ours.experts (x1): {'router, ' * holds_gate}top-k, experts"
    ]
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1))[:33].max() < 0.02
    assert not got[33:].any()


def test_expert_parallel_shards_sum_to_the_layer():
    tensors, x = checkpoint(SCHEME, 128, EXPERTS)[0], torch.randn(40, HIDDEN).to(DEVICE, BF16)
    logits, results = torch.randn(40, EXPERTS, device=DEVICE), []
    for rank, ranks in (0, 1), (0, 2), (1, 2):
        with engine(SCHEME, rank=rank, ranks=ranks) as config, gpu_routers():
            config.parallel_config.enable_expert_parallel = True
            take_routing(shard := layer(config, "experts", tensors, reduce_results=False))
            with set_forward_context(None, config):
                results.append(shard(x, logits).float())
    assert (results[1] + results[2] - results[0]).norm() < 0.01 * results[0].norm()


@pytest.mark.parametrize("reason", ["CustomRoutingRouter", "records", "balances", "exchanged", "multiply", "sqrtsoft"])
def test_what_it_leaves_to_vllm(reason, log):
    keywords = {
        "CustomRoutingRouter": {"custom_routing_function": print},
        "multiply": {"apply_router_weight_on_input": True},
        "sqrtsoft": {"scoring_func": "sqrtsoftplus", "e_score_correction_bias": torch.zeros(EXPERTS)},
    }
    with engine(SCHEME) as config, gpu_routers():
        runner = layer(config, "experts", checkpoint(SCHEME, 128, EXPERTS)[0], **keywords.get(reason, {}))
        config.aux_output_config.enable_return_routed_experts = reason == "records"
        runner.router.eplb_state = object() if reason == "balances" else None
        if reason == "exchanged":
            runner.moe_config.moe_parallel_config = replace(runner.moe_config.moe_parallel_config, dp_size=2)
        take_routing(runner)
    assert "_forward_impl" not in vars(runner)
    [(_, message)] = log
    assert message.startswith("gemm8 does not fuse experts (x1): vLLM routes the tokens, since ")
    assert reason in message
