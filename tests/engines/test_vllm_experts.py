"""vLLM's expert layers choose gemm8, and compute what their checkpoints stand for."""

from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from checkpoints import SCHEMES, assert_near
from torch.nn.functional import gelu, silu
from vllm_support import BF16, DEVICE, engine, finish, make, pretend_an_untuned_card, reported

# isort: split
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.platforms import current_platform

import gemm8
from gemm8_vllm._experts import Gemm8Experts

NAMES = "fp8-block", "fp8-tensor", "fp8-tensor-static", "ct-fp8-block", "ct-fp8-channel", "ct-int8-channel"
NAMES += "fp8-32x32", "mxfp8", "ct-mxfp8"
every_scheme = pytest.mark.parametrize("scheme", [SCHEMES[name] for name in NAMES], ids=NAMES)
EXPERTS, HIDDEN, INNER = 4, 256, 256


def swiglu(gate, up, limit=torch.inf, alpha=1.0, beta=0.0):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


# vLLM's name and parameters, and the formula. The limits are within reach of the projections' results.
ACTIVATIONS = {
    "silu": ({}, swiglu),
    "silu, clamped": ({"swiglu_limit": 3.0}, partial(swiglu, limit=3.0)),
    "gelu": ({}, lambda gate, up: gelu(gate) * up),
    "gelu_tanh": ({}, lambda gate, up: gelu(gate, approximate="tanh") * up),
    "swigluoai_uninterleave": (
        {"swiglu_limit": 4.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
        partial(swiglu, limit=4.0, alpha=1.702, beta=1.0),
    ),
    "swigluoai": ({}, lambda *rows: swiglu(*torch.cat(rows).view(-1, 2).T, 7.0, 1.702, 1.0)),
    "swiglustep": ({}, lambda gate, up: silu(gate).clamp(max=7) * up.clamp(-7, 7)),
    "situ": (
        {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 3.0},
        lambda gate, up: 4 * torch.tanh(gate / 4) * gate.sigmoid() * 3 * torch.tanh(up / 3),
    ),
    "relu2": ({}, lambda gate, up: gate.relu() ** 2 * up),
    "relu2_no_mul": ({}, lambda _, up: up.relu() ** 2),
    "silu_no_mul": ({}, lambda _, up: silu(up)),
    "gelu_no_mul": ({}, lambda _, up: gelu(up)),
}


def route(hidden_states, gating_output, topk, renormalize):
    """In place of vLLM's own top-k, which is in its binaries."""
    weights, ids = gating_output.float().softmax(-1).topk(topk)
    return weights, ids.int()


def checkpoint(scheme, inner=INNER, count=EXPERTS):
    tensors, weights = [], []
    for expert in range(count):
        weights.append([])
        for name in "gate_proj", "up_proj", "down_proj":
            part, weight = scheme.tensors(*((HIDDEN, inner) if name == "down_proj" else (inner, HIDDEN)))
            tensors += [(f"{expert}.{name}.{key}", tensor.squeeze(0)) for key, tensor in part.items()]
            weights[-1].append(weight)
    # A reload counts elements to know when a layer is whole, and counts gate's and up's one input scale twice.
    return sorted(tensors, key=lambda named: named[1].numel()), weights


def experts(config, top_k=2, inner=INNER, **keywords):
    return make(
        config, FusedMoEFactory, EXPERTS, top_k, HIDDEN, inner, prefix="layers.0.mlp.experts",
        custom_routing_function=route, reduce_results=False, **keywords,
    )  # fmt: skip


def chosen(layer):
    return layer.routed_experts.quant_method.experts_cls


def loaded(layer, tensors):
    assert chosen(layer) is Gemm8Experts
    list(layer.load_weights(tensors))
    finish(layer)
    return layer


def run(config, layer, x, logits):
    with set_forward_context(None, config):
        return layer(x, logits)


def inputs(tokens):
    return torch.randn(tokens, HIDDEN).to(DEVICE, BF16), torch.randn(tokens, EXPERTS).to(DEVICE)


def expected(x, logits, weights, top_k=2, activation="silu", on_input=False):
    x, y = x.float().cpu(), torch.zeros(x.shape)
    for token, slots in enumerate(zip(*route(x, logits.cpu(), top_k, False), strict=True)):
        for share, expert in zip(*slots, strict=True):
            gate, up, down = weights[expert]
            row = x[token] * (share if on_input else 1)
            y[token] += down @ (ACTIVATIONS[activation][1](gate @ row, up @ row)) * (1 if on_input else share)
    return y


@every_scheme
def test_values_before_and_after_a_reload(scheme):
    x, logits = inputs(37)
    with engine(scheme) as config:
        tensors, weights = checkpoint(scheme)
        layer = loaded(experts(config), tensors)
        assert_near(run(config, layer, x, logits), expected(x, logits, weights), scheme.dtype, products=1.5)
        tensors, weights = checkpoint(scheme)
        start_reload(layer)
        list(layer.load_weights(tensors))
        finish_reload(layer, config.model_config, torch.device(DEVICE))
        assert_near(run(config, layer, x, logits), expected(x, logits, weights), scheme.dtype, products=1.5)


@every_scheme
@pytest.mark.parametrize("by_expert", [False, True], ids=["tensor-parallel", "expert-parallel"])
def test_shards_sum_to_the_layer(scheme, by_expert):
    (x, logits), (tensors, weights), y = inputs(37), checkpoint(scheme), 0
    for rank in range(2):
        with engine(scheme, rank=rank, ranks=2) as config:
            config.parallel_config.enable_expert_parallel = by_expert
            layer = loaded(experts(config), tensors)
            assert (layer.routed_experts.expert_map is not None) == by_expert
            y += run(config, layer, x, logits).float()
    assert_near(y, expected(x, logits, weights), scheme.dtype, products=1.5)


@pytest.mark.parametrize(
    ("inner", "ranks", "backend", "width"), [(384, 2, "auto", 192), (256, 4, "auto", 64), (384, 4, "gemm8", 128)]
)
def test_shards_that_cut_a_scale_block(inner, ranks, backend, width):
    """Halves run as they are, as in Qwen3-235B and Qwen3-Next on 8 ranks. Naming gemm8 pads smaller pieces."""
    scheme = SCHEMES["fp8-block"]
    (x, logits), (tensors, weights), y = inputs(37), checkpoint(scheme, inner=inner), 0
    for rank in range(ranks):
        with engine(scheme, rank=rank, ranks=ranks) as config:
            config.kernel_config.moe_backend = backend
            layer = loaded(experts(config, inner=inner), checkpoint(scheme, inner=inner)[0])
            start_reload(layer)
            list(layer.load_weights(tensors))
            finish_reload(layer, config.model_config, torch.device(DEVICE))
            assert layer.routed_experts.w2_weight.shape[-1] == width
            y += run(config, layer, x, logits).float()
    assert_near(y, expected(x, logits, weights), scheme.dtype, products=1.5)


@pytest.mark.parametrize("name", ["ct-int8-channel", "fp8-block", "mxfp8"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation, name, monkeypatch):
    gpu = Mock(wraps=current_platform, is_cuda_alike=lambda: True)  # vLLM builds ungated experts only for GPUs
    monkeypatch.setattr("vllm.model_executor.layers.fused_moe.config.current_platform", gpu)
    scheme, keywords = SCHEMES[name], {"activation": activation.partition(",")[0], **ACTIVATIONS[activation][0]}
    (x, logits), (tensors, weights) = inputs(37), checkpoint(scheme)
    if activation.endswith("no_mul"):
        tensors, keywords["ckpt_names"] = (
            [item for item in tensors if "gate" not in item[0]],
            ("up_proj", "down_proj", None),
        )
    with engine(scheme) as config:
        y = run(config, loaded(experts(config, **keywords), tensors), 5 * x, logits)
    assert_near(y, expected(5 * x, logits, weights, 2, activation), scheme.dtype, products=1.5)


def test_routing_weights_on_the_input():
    scheme = SCHEMES["ct-int8-channel"]
    (x, logits), (tensors, weights) = inputs(37), checkpoint(scheme)
    with engine(scheme) as config:
        layer = loaded(experts(config, 1, apply_router_weight_on_input=True), tensors)
        y = run(config, layer, x, logits)
    assert_near(y, expected(x, logits, weights, 1, on_input=True), scheme.dtype, products=1.5)


def check_batch_invariance(config, layer):
    x, logits = inputs(150)
    assert layer.routed_experts.quant_method.moe_kernel.fused_experts.options["batch_invariant"]
    assert torch.equal(run(config, layer, x, logits)[99:100], run(config, layer, x[99:100], logits[99:100]))


@every_scheme
def test_batch_invariance(scheme, monkeypatch):
    with engine(scheme) as config:
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        check_batch_invariance(config, loaded(experts(config), checkpoint(scheme)[0]))


@pytest.mark.skipif(DEVICE == "cpu", reason="no GPU")
@every_scheme
def test_a_cuda_graph_of_the_compiled_layer_follows_the_routing(scheme):
    torch._dynamo.reset()
    (x, logits), (tensors, weights) = inputs(24), checkpoint(scheme)
    with engine(scheme) as config:
        layer = loaded(experts(config), tensors)
        compiled = torch.compile(lambda x, logits: layer(x, logits), fullgraph=True)
        run(config, compiled, x, logits)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = run(config, compiled, x, logits)
    for old, new in zip((x, logits), inputs(24), strict=True):
        old.copy_(new)
    graph.replay()
    assert_near(y, expected(x, logits, weights), scheme.dtype, products=1.5)


@pytest.mark.parametrize("name", ["fp8-block", "ct-int8-channel"])
@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"swiglu_alpha": 1.702}, "gemm1_alpha with activation 'silu'"),
        ({"activation": "swigluoai", "swiglu_limit": 5.0}, "gemm1_clamp_limit with activation 'swigluoai'"),
        ({"activation": "situ"}, "expected activation_situ_beta"),
        ({}, "no tuned kernels"),
        ({}, "combines"),
    ],
)
def test_it_passes_on_what_it_should_not_run(name, keywords, reason, log, monkeypatch):
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    with engine(SCHEMES[name]) as config:
        monkeypatch.setattr(TritonExperts, "is_supported_config", lambda *_: (True, None))  # even without a GPU
        if "tuned" in reason:
            pretend_an_untuned_card(monkeypatch)
        if "combines" in reason:
            config.model_config.hf_text_config.model_type = "ergo"
        layer = experts(config, **keywords)
        assert chosen(layer) is not Gemm8Experts
        [line] = reported(log, layer)
    assert line.startswith("gemm8 passes by layers.*.mlp.experts (x1): ")
    assert reason in line


@pytest.mark.parametrize("reason", ["the checkpoint leaves", "--quantization-config leaves"])
def test_mxfp8_with_float_activations_stays_with_vllm(reason, log, monkeypatch):
    from vllm.config.quantization import QuantizationConfigArgs
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts

    monkeypatch.setattr(MarlinExperts, "is_supported_config", lambda *_: (True, None))  # even without a GPU
    with engine(replace(SCHEMES["ct-mxfp8"], float_inputs="checkpoint" in reason)) as config:
        if "--" in reason:
            config.model_config.quantization_config = QuantizationConfigArgs(moe={"activation": None})
        [line] = reported(log, experts(config))
    assert line.startswith(f"gemm8 passes by layers.*.mlp.experts (x1): {reason}")


def test_mxfp8_rows_of_very_different_sizes_keep_their_values(log):
    scheme = SCHEMES["ct-mxfp8"]
    (x, logits), (tensors, weights) = inputs(37), checkpoint(scheme)
    for name, tensor in tensors:
        if name.endswith("down_proj.weight_scale"):
            tensor[32:64] -= 20
            weights[int(name[0])][2][32:64] *= 2**-20
    with engine(scheme) as config:
        layer = loaded(experts(config), tensors)
        assert_near(run(config, layer, x, logits), expected(x, logits, weights), scheme.dtype, products=1.5)
        assert "MXFP8 as FP8 by group" in reported(log, layer)[0]


@pytest.mark.parametrize("shorthand", ["experts_int8", "int8_per_channel_weight_only"])
def test_activations_that_are_to_stay_float_do(shorthand, log):
    from vllm.config.quantization import resolve_quantization_config
    from vllm.model_executor.layers.quantization import get_quantization_config

    with engine(SCHEMES["ct-int8-channel"]) as config:
        arguments = resolve_quantization_config(shorthand, None)
        config.quant_config = get_quantization_config(shorthand)(*([arguments] if arguments else []))
        layer = experts(config)
        for name, rows in ("w13_weight", 2 * INNER), ("w2_weight", HIDDEN):
            weight = torch.randn(EXPERTS, rows, HIDDEN).to(DEVICE, BF16)
            setattr(layer.routed_experts, name, torch.nn.Parameter(weight, requires_grad=False))
        finish(layer)
        kernel = layer.routed_experts.quant_method.moe_kernel.fused_experts
        assert (type(kernel).__name__, kernel.quant_dtype) == ("TritonExperts", None)
        [line] = reported(log, layer)
    assert line.endswith("(x1): their activations are to stay in 16 bits")


@pytest.mark.parametrize("name", ["fp8-block", "ct-fp8-channel", "ct-int8-channel", "fp8-tensor"])
def test_tokens_for_other_ranks_travel_as_codes(name):
    scheme = SCHEMES[name]
    (x, logits), (tensors, weights) = inputs(37), checkpoint(scheme)
    with engine(scheme) as config:
        stack = loaded(experts(config), tensors).routed_experts
        kernel = stack.quant_method.moe_kernel.fused_experts
        assert kernel.expects_unquantized_inputs
        kernel.moe_config.moe_parallel_config = replace(kernel.moe_config.moe_parallel_config, dp_size=2, use_ep=True)
        assert kernel.expects_unquantized_inputs == (scheme.weights == "tensor")
        codes, scale = gemm8.quantize(x, scheme.dtype, "group" if scheme.weights == "block" else "row")
        y, routes = torch.empty_like(x), route(x, logits, 2, False)
        matrices = stack.w13_weight, stack.w2_weight
        kernel.apply(y, codes, *matrices, *routes, stack.activation, EXPERTS, None, scale, *[None] * 4, False)
    assert_near(y, expected(x, logits, weights), scheme.dtype, products=1.5)


def test_the_moe_backend_option_decides(monkeypatch):
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    monkeypatch.setattr(TritonExperts, "is_supported_config", lambda *_: (True, None))
    for name, backend in ("fp8-block", "gemm8"), ("fp8-block", "triton"), ("ct-int8-channel", "triton"):
        with engine(SCHEMES[name]) as config:
            config.kernel_config.moe_backend = backend
            assert chosen(experts(config)) is (Gemm8Experts if backend == "gemm8" else TritonExperts)
    with engine(replace(SCHEMES["fp8-block"], block=64)) as config:
        config.kernel_config.moe_backend = "gemm8"
        with pytest.raises(ValueError, match=r"'gemm8' does not support .* quantization scheme"):
            experts(config)
