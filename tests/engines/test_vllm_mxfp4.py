"""MXFP4 experts in each of vLLM's quantization methods: when gemm8 takes them, and what they then compute."""

import gc
import weakref
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from itertools import product
from unittest.mock import Mock, patch

import pytest
import torch
from checkpoints import FP8, MXFP4_SCHEMES, assert_near
from test_vllm_experts import (
    ACTIVATIONS,
    EXPERTS,
    HIDDEN,
    check_batch_invariance,
    checkpoint,
    chosen,
    expected,
    experts,
    inputs,
    route,
    run,
    swiglu,
)
from vllm_support import DEVICE, engine, finish, pretend_an_untuned_card, reported

# isort: split
from vllm.config import LoRAConfig
from vllm.config.quantization import QuantizationConfigArgs
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.oracle import int_wna16, mxfp4
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import direct
from vllm.platforms import current_platform

import gemm8
from gemm8_vllm._mxfp4 import Gemm8Mxfp4Experts

every_scheme = pytest.mark.parametrize("scheme", MXFP4_SCHEMES.values(), ids=MXFP4_SCHEMES)
PLAIN, ASK = MXFP4_SCHEMES["mxfp4"], "fp8_per_block_dynamic"


@contextmanager
def asked(scheme, **keywords):
    """An engine whose user asks for FP8 activations, unless the checkpoint does."""
    with engine(scheme, **keywords) as config:
        if scheme.activation_bits != 8:
            config.model_config.quantization_config = QuantizationConfigArgs(moe={"activation": ASK})
        yield config


@pytest.fixture
def _stock_back_end():
    """vLLM finds a kernel of its own, even without a GPU."""
    with (
        patch.object(mxfp4, "backend_to_kernel_cls", lambda _: [MarlinExperts]),
        patch.object(int_wna16, "backend_to_kernel_cls", lambda *_, **__: [MarlinExperts]),
        patch.object(MarlinExperts, "is_supported_config", lambda *_: (True, None)),
    ):
        yield


def loaded(layer, tensors):
    assert chosen(layer) is Gemm8Mxfp4Experts
    list(layer.load_weights(tensors))
    finish(layer)
    return layer


def load_again(config, layer, tensors):
    reload.start_reload(layer)
    list(layer.load_weights(tensors))
    reload.finish_reload(layer, config.model_config, torch.device(DEVICE))


def check(config, layer, weights, activation="silu", gain=1):
    x, logits = inputs(37)
    want = expected(gain * x, logits, weights, 2, activation)
    assert_near(run(config, layer, gain * x, logits), want, FP8, products=1.5)


def addresses(layer):
    return [parameter.data_ptr() for parameter in layer.parameters()]


@every_scheme
def test_values_before_and_after_a_reload(scheme, log):
    with asked(scheme) as config:
        tensors, weights = checkpoint(scheme)
        layer = loaded(experts(config), tensors)
        check(config, layer, weights)
        assert reported(log, layer) == [
            "gemm8 runs layers.*.mlp.experts (x1): MXFP4, FP8 activations with dynamic scales"
        ]
        (tensors, weights), before = checkpoint(scheme), addresses(layer)
        load_again(config, layer, tensors)
        check(config, layer, weights)
        assert addresses(layer) == before


@every_scheme
def test_a_direct_reload_keeps_the_addresses(scheme):
    with asked(scheme) as config:
        layer = experts(config)
        list(layer.load_weights(checkpoint(scheme)[0]))
        direct.record_checkpoint_layout(layer)
        finish(layer)
        (tensors, weights), before = checkpoint(scheme), addresses(layer)
        direct.begin_direct_reload(layer)
        list(layer.load_weights(tensors))
        finish(layer)
        check(config, layer, weights)
        assert addresses(layer) == before


@every_scheme
def test_the_checkpoints_bytes_are_freed(scheme):
    with asked(scheme) as config:
        layer = experts(config)
        storages = [weight.untyped_storage() for weight in layer.parameters() if weight.dtype == torch.uint8]
        stored, storages = sum(storage.nbytes() for storage in storages), list(map(weakref.ref, storages))
        loaded(layer, checkpoint(scheme)[0])
    gc.collect()
    assert [storage() for storage in storages] == [None] * 4
    assert sum(weight.untyped_storage().nbytes() for weight in layer.parameters()) < 1.04 * stored


@every_scheme
@pytest.mark.parametrize("by_expert", [False, True], ids=["tensor-parallel", "expert-parallel"])
def test_shards_sum_to_the_layer_without_padding(scheme, by_expert):
    (x, logits), (tensors, weights), y = inputs(37), checkpoint(scheme, inner=192), 0
    for rank in range(2):
        with asked(scheme, rank=rank, ranks=2) as config:
            config.parallel_config.enable_expert_parallel = by_expert
            layer = loaded(experts(config, inner=192), tensors)
            assert layer.moe_config.intermediate_size_per_partition == (192 if by_expert else 96)
            y += run(config, layer, x, logits).float()
    assert_near(y, expected(x, logits, weights), FP8, products=1.5)


def test_shards_of_gpt_oss_hold_whole_groups():
    """Five groups on two ranks, as its 90 are on four."""
    from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

    scheme, (x, logits), y = replace(PLAIN, method="gpt_oss_mxfp4"), inputs(37), 0
    stacks = {"w13": (320, HIDDEN), "w2": (HIDDEN, 160)}
    stored = {name: [scheme.tensors(*shape) for _ in range(EXPERTS)] for name, shape in stacks.items()}
    biases = {name: torch.randn(EXPERTS, shape[0]).bfloat16() for name, shape in stacks.items()}
    for rank in range(2):
        with asked(scheme, rank=rank, ranks=2) as config:
            config.model_config.hf_text_config.model_type = "gpt_oss"
            layer = experts(
                config, inner=160, activation="swigluoai", has_bias=True, routed_experts_cls=GptOssRoutedExperts
            )
            for name, expert in product(stacks, range(EXPERTS)):
                for key, tensor in (stored[name][expert][0] | {"bias": biases[name][expert]}).items():
                    parameter = getattr(layer.routed_experts, f"{name}_{key}")
                    parameter.weight_loader(parameter, tensor, f"{name}_{key}", f"gpt_oss_{name}", expert)
            assert loaded(layer, []).moe_config.intermediate_size_per_partition == 96
            y += run(config, layer, x, logits).float()
    shares, ids = (tensor.cpu() for tensor in route(x, logits, 2, False))
    w13, w2 = (torch.stack([weight for _, weight in stored[name]])[ids] for name in stacks)
    h = torch.einsum("tsnk,tk->tsn", w13, x.float().cpu()) + biases["w13"][ids]
    each = torch.einsum("tsnk,tsk->tsn", w2, swiglu(h[..., ::2], h[..., 1::2], 7.0, 1.702, 1.0)) + biases["w2"][ids]
    assert_near(y, (shares[..., None] * each).sum(1), FP8, products=1.5)


@pytest.mark.parametrize("activation", ["silu, clamped", "swigluoai", "situ", "relu2_no_mul"])
def test_activations(activation, monkeypatch):
    gpu = Mock(wraps=current_platform, is_cuda_alike=lambda: True)  # vLLM builds ungated experts only for GPUs
    monkeypatch.setattr("vllm.model_executor.layers.fused_moe.config.current_platform", gpu)
    scheme = MXFP4_SCHEMES["deepseek-v4"]
    tensors, weights = checkpoint(scheme)
    keywords = {"activation": activation.partition(",")[0], **ACTIVATIONS[activation][0]}
    if activation.endswith("no_mul"):
        tensors = [item for item in tensors if "gate" not in item[0]]
        keywords["ckpt_names"] = "up_proj", "down_proj", None
    with asked(scheme) as config:
        check(config, loaded(experts(config, **keywords), tensors), weights, activation, gain=5)


def test_load_balancing_may_move_experts_even_after_a_reload():
    tensors, weights = checkpoint(PLAIN)
    with asked(PLAIN) as config:
        layer = loaded(experts(config), checkpoint(PLAIN)[0])
        load_again(config, layer, tensors)
        for stack in layer.get_expert_weights():
            stack.copy_(stack.roll(1, 0))
        check(config, layer, weights[-1:] + weights[:-1])


def test_batch_invariance(monkeypatch):
    with asked(PLAIN) as config:
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        check_batch_invariance(config, loaded(experts(config), checkpoint(PLAIN)[0]))


def test_tokens_for_other_ranks_travel_as_codes():
    (x, logits), (tensors, weights) = inputs(37), checkpoint(PLAIN)
    with asked(PLAIN) as config:
        stack = loaded(experts(config), tensors).routed_experts
        kernel = stack.quant_method.moe_kernel.fused_experts
        kernel.moe_config.moe_parallel_config = replace(kernel.moe_config.moe_parallel_config, dp_size=2, use_ep=True)
        assert not kernel.expects_unquantized_inputs
        (codes, scale), y = gemm8.quantize(x, FP8, "group"), torch.empty_like(x)
        operands = stack.w13_weight, stack.w2_weight, *route(x, logits, 2, False)
        kernel.apply(y, codes, *operands, stack.activation, EXPERTS, None, scale, *[None] * 4, False)
        kernel.moe_config.hidden_dim = HIDDEN + 64
        assert kernel.expects_unquantized_inputs
    assert_near(y, expected(x, logits, weights), FP8, products=1.5)


@pytest.mark.skipif(DEVICE == "cpu", reason="no GPU")
def test_a_cuda_graph_follows_the_routing_and_a_reload():
    (x, logits), (tensors, weights) = inputs(24), checkpoint(PLAIN)
    with asked(PLAIN) as config:
        layer = loaded(experts(config), checkpoint(PLAIN)[0])
        run(config, layer, x, logits)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = run(config, layer, x, logits)
        load_again(config, layer, tensors)
    for old, new in zip((x, logits), inputs(24), strict=True):
        old.copy_(new)
    graph.replay()
    assert_near(y, expected(x, logits, weights), FP8, products=1.5)


@pytest.mark.usefixtures("_stock_back_end")
@pytest.mark.parametrize("name", [name for name, scheme in MXFP4_SCHEMES.items() if scheme.activation_bits != 8])
def test_unasked_it_says_how_to_ask(name, log):
    with engine(MXFP4_SCHEMES[name]) as config:
        layer = experts(config)
        assert chosen(layer) is not Gemm8Mxfp4Experts
        [line] = reported(log, layer)
    assert line.startswith("gemm8 passes by layers.*.mlp.experts (x1): the checkpoint does not give")
    assert line.endswith(f"pass --quantization-config.moe.activation {ASK}")


@pytest.mark.usefixtures("_stock_back_end")
@pytest.mark.parametrize(
    "reason",
    ["--quantization-config does not", "LoRA", "no tuned kernels", "--moe-backend is marlin", "cuts", "STRICT"],
)
def test_it_passes_on_what_it_should_not_run(reason, log, monkeypatch):
    with engine(MXFP4_SCHEMES["deepseek-v4"], ranks=2 if reason == "cuts" else 1) as config:
        if "quantization-config" in reason:
            config.model_config.quantization_config = QuantizationConfigArgs(moe={"activation": None})
        if reason == "LoRA":
            config.lora_config = LoRAConfig()
        if "tuned" in reason:
            pretend_an_untuned_card(monkeypatch)
        if "marlin" in reason:
            config.kernel_config.moe_backend = "marlin"
        if reason == "STRICT":
            monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
        layer = experts(config, inner=96 if reason == "cuts" else 256)
        assert issubclass(chosen(layer), MarlinExperts)
        [line] = reported(log, layer)
    assert line.startswith("gemm8 passes by layers.*.mlp.experts (x1): ")
    assert reason in line


@pytest.mark.usefixtures("_stock_back_end")
@pytest.mark.parametrize(
    ("name", "layout", "weights"),
    [
        ("INT4", "pack-quantized", {"type": "int", "group_size": 128}),
        ("NVFP4", "nvfp4-pack-quantized", {"strategy": "tensor_group", "group_size": 16}),
    ],
)
def test_other_four_bit_experts_are_passed_by_and_named(name, layout, weights, log):
    stated = MXFP4_SCHEMES["ct-w4a16"].config() | {"format": layout}
    stated["config_groups"]["group_0"]["weights"] |= weights
    with engine(Mock(method="compressed-tensors", config=lambda: deepcopy(stated))) as config:
        [line] = reported(log, experts(config))
    assert line == f"gemm8 passes by layers.*.mlp.experts (x1): it has no kernel for {name} weights"


def test_naming_gemm8_makes_a_refusal_an_error():
    with engine(PLAIN) as config:
        config.kernel_config.moe_backend = "gemm8"
        with pytest.raises(ValueError, match=r"--moe-backend is gemm8, .* --quantization-config\.moe\.activation"):
            experts(config)
    with asked(PLAIN) as config:
        config.kernel_config.moe_backend = "gemm8"
        assert chosen(experts(config)) is Gemm8Mxfp4Experts
