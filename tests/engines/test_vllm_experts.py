"""vLLM's expert layers choose gemm8, and compute what their checkpoints stand for."""

from dataclasses import replace

import pytest
import torch
from checkpoints import SCHEMES, assert_near
from torch.nn.functional import gelu, silu
from vllm_support import BF16, DEVICE, engine, finish, make, pretend_an_untuned_card, reported

# isort: split
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

import gemm8
from gemm8_vllm._experts import Gemm8Experts

NAMES = "fp8-block", "fp8-tensor", "fp8-tensor-static", "ct-fp8-block", "ct-fp8-channel", "ct-int8-channel"
every_scheme = pytest.mark.parametrize("scheme", [SCHEMES[name] for name in NAMES], ids=NAMES)
EXPERTS, HIDDEN, INNER = 4, 256, 256
ACTIVATIONS = {"silu": silu, "gelu_tanh": lambda x: gelu(x, approximate="tanh")}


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
            y[token] += down @ (ACTIVATIONS[activation](gate @ row) * (up @ row)) * (1 if on_input else share)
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


def test_naming_gemm8_pads_shards_to_whole_blocks():
    scheme = SCHEMES["fp8-block"]
    (x, logits), (tensors, weights), y = inputs(37), checkpoint(scheme, inner=384), 0
    for rank in range(2):
        with engine(scheme, rank=rank, ranks=2) as config:
            config.kernel_config.moe_backend = "gemm8"
            y += run(config, loaded(experts(config, inner=384), tensors), x, logits).float()
    assert_near(y, expected(x, logits, weights), scheme.dtype, products=1.5)


@pytest.mark.parametrize(("activation", "on_input"), [("gelu_tanh", False), ("silu", True)])
def test_other_forms(activation, on_input):
    scheme = SCHEMES["ct-int8-channel"]
    (x, logits), (tensors, weights) = inputs(37), checkpoint(scheme)
    with engine(scheme) as config:
        layer = loaded(experts(config, 1, activation=activation, apply_router_weight_on_input=on_input), tensors)
        y = run(config, layer, x, logits)
    assert_near(y, expected(x, logits, weights, 1, activation, on_input), scheme.dtype, products=1.5)


@every_scheme
def test_batch_invariance(scheme, monkeypatch):
    x, logits = inputs(150)
    with engine(scheme) as config:
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        layer = loaded(experts(config), checkpoint(scheme)[0])
        assert layer.routed_experts.quant_method.moe_kernel.fused_experts.options["batch_invariant"]
        assert torch.equal(run(config, layer, x, logits)[99:100], run(config, layer, x[99:100], logits[99:100]))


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
        ({"swiglu_limit": 7.0}, "clamped"),
        ({"activation": "gelu"}, "GELU activation"),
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
