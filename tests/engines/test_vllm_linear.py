"""vLLM's linear layers choose gemm8, and compute what their checkpoints stand for."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from checkpoints import SCHEMES, assert_near
from vllm_support import (
    BF16,
    DEVICE,
    engine,
    finish,
    linear_kernel,
    load_linear,
    make,
    pretend_an_untuned_card,
    reported,
)

# isort: split
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, get_input_quant_key
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

import gemm8
from gemm8_vllm import _vllm

every_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
K = 256


def some_schemes(*names):
    return pytest.mark.parametrize("scheme", [SCHEMES[name] for name in names], ids=names)


each_kernel = some_schemes("ct-fp8-channel", "fp8-block", "ct-int8-channel", "ct-int8-channel-static-azp")


def activations(scheme, *shape, dtype=BF16):
    """With zero points they are lopsided, so that a wrong one shows."""
    return (torch.randn(shape).clamp(-3, 3) + 2 * scheme.zero_points).to(DEVICE, dtype)


def checkpoint(scheme, widths, k=K):
    """The tensors of each part, whose sizes differ twofold; and the fused weight and bias."""
    parts, weights = {}, []
    for i, (shard, n) in enumerate(widths.items()):
        parts[shard], weight = scheme.tensors(n, k, (-1, 5) if scheme.zero_points else (-3, 3), gain=2.0**i)
        parts[shard]["bias"] = torch.randn(n).to(BF16)
        weights.append(weight)
    return parts, torch.cat(weights), torch.cat([part["bias"] for part in parts.values()])


def expected(x, weight, bias):
    return x.float().cpu() @ weight.T + bias


def loaded(layer, parts):
    load_linear(layer, parts)
    finish(layer)
    assert type(linear_kernel(layer)).__module__ == "gemm8_vllm._linear"
    return layer


def gate_up(config, scheme):
    parts, weight, bias = checkpoint(scheme, {0: 128, 1: 128})
    layer = make(config, linear.MergedColumnParallelLinear, K, [128, 128], prefix="layers.3.mlp", return_bias=False)
    return loaded(layer, parts), weight, bias


@every_scheme
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_fused_qkv(scheme, dtype):
    parts, weight, bias = checkpoint(scheme, {"q": 256, "k": 128, "v": 128})
    with engine(scheme, dtype) as config:
        layer = loaded(make(config, linear.QKVParallelLinear, K, 64, 4, 2, return_bias=False), parts)
        for shape in (19, K), (2, 70, K), (0, K):
            x = activations(scheme, *shape, dtype=dtype)
            y = layer(x)
            assert (y.dtype, y.shape) == (dtype, (*shape[:-1], 512))
            if y.numel():
                assert_near(y, expected(x, weight, bias), scheme.dtype)


@every_scheme
def test_tensor_parallel_shards(scheme):
    x = activations(scheme, 33, K)
    columns, column_weight, column_bias = checkpoint(scheme, {0: 256, 1: 256})
    rows, row_weight, row_bias = checkpoint(scheme, {None: 128})
    halves, partial_sums = [], []
    for rank in range(2):
        with engine(scheme, rank=rank, ranks=2) as config:
            layer = make(config, linear.MergedColumnParallelLinear, K, [256, 256], return_bias=False)
            halves.append(loaded(layer, columns)(x).view(33, 2, 128))
            layer = make(config, linear.RowParallelLinear, K, 128, return_bias=False)
            layer.reduce_results = False
            partial_sums.append(loaded(layer, rows)(x.chunk(2, -1)[rank]).float())
    assert_near(torch.cat(halves, -1).view(33, 512), expected(x, column_weight, column_bias), scheme.dtype)
    assert_near(sum(partial_sums), expected(x, row_weight, row_bias), scheme.dtype)


@some_schemes("fp8-tensor-static", "ct-fp8-channel", "fp8-block", "ct-int8-channel")
def test_sizes_that_are_no_multiple_of_16(scheme):
    parts, weight, bias = checkpoint(scheme, {None: 156}, k=200)
    with engine(scheme) as config:
        layer = loaded(make(config, linear.ReplicatedLinear, 200, 156, return_bias=False), parts)
        x = activations(scheme, 40, 200)
        assert_near(layer(x), expected(x, weight, bias), scheme.dtype)


@some_schemes("ct-fp8-tensor-static", "ct-fp8-channel", "fp8-block", "ct-fp8-block", "ct-int8-channel")
def test_activations_that_come_quantized(scheme):
    with engine(scheme) as config:
        layer, _, _ = gate_up(config, scheme)
        x = activations(scheme, 2, 5, K)
        if scheme.weights == "block":  # vLLM's producers write these scales by columns
            columns = torch.empty(2, 10, device=DEVICE).t().view(2, 5, 2)
            codes, scale = gemm8.quantize(x, scheme.dtype, "group", out_scale=columns)
        else:
            codes, scale = gemm8.quantize(x, scheme.dtype, scale=layer.input_scale)
        quantized = QuantizedActivation(codes, scale, x.dtype, x.shape, get_input_quant_key(layer))
        assert torch.equal(layer(quantized), layer(x))


# vLLM's reload loses fbgemm's input_scale_ub, which is in no checkpoint, whichever kernel reads it.
@some_schemes(*(name for name in SCHEMES if name != "fbgemm"))
def test_reloading_keeps_the_storage_and_uses_the_new_weights(scheme):
    with engine(scheme) as config:
        layer, _, _ = gate_up(config, scheme)
        addresses = {name: parameter.data_ptr() for name, parameter in layer.named_parameters()}
        parts, weight, bias = checkpoint(scheme, {0: 128, 1: 128})
        start_reload(layer)
        load_linear(layer, parts)
        finish_reload(layer, config.model_config, torch.device(DEVICE))
        assert {name: parameter.data_ptr() for name, parameter in layer.named_parameters()} == addresses
        assert not any(isinstance(value, torch.Tensor) for value in vars(linear_kernel(layer)).values())
        x = activations(scheme, 20, K)
        assert_near(layer(x), expected(x, weight, bias), scheme.dtype)


@each_kernel
def test_one_compiled_graph_serves_every_number_of_tokens(scheme):
    """With the settings of vLLM's compiler, and on a GPU also inside a CUDA graph."""
    torch._dynamo.reset()
    with engine(scheme) as config, torch._dynamo.config.patch(error_on_recompile=True):
        layer, _, _ = gate_up(config, scheme)
        backend = "inductor" if DEVICE == "cuda" else "aot_eager"
        with torch._inductor.config.patch(enable_auto_functionalized_v2=False):
            compiled = torch.compile(lambda x: layer(x) * 2, fullgraph=True, backend=backend)
            for tokens in 7, 300, 32:
                x = activations(scheme, tokens, K)
                torch._dynamo.mark_dynamic(x, 0)
                assert torch.equal(compiled(x), layer(x) * 2)
        if DEVICE == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = compiled(x)
            x.copy_(activations(scheme, 32, K))
            graph.replay()
            assert torch.equal(y, layer(x) * 2)


@some_schemes("fp8-tensor", "fp8-tensor-static", "ct-fp8-channel", "fp8-block", "ct-int8-channel")
def test_batch_invariance(scheme, monkeypatch):
    with engine(scheme) as config:
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        monkeypatch.setattr("vllm.model_executor.layers.quantization.fp8.cutlass_fp8_supported", lambda: True)
        layer, _, _ = gate_up(config, scheme)
        x = activations(scheme, 200, K)
        with patch("gemm8.linear", wraps=gemm8.linear) as called:
            assert torch.equal(layer(x)[130:131], layer(x[130:131]))
        assert [call.kwargs["batch_invariant"] for call in called.call_args_list] == [True, True]


@each_kernel
@pytest.mark.parametrize("feature", [None, "offload", "prefetch", "eplb", "fast"])
def test_options(scheme, feature, monkeypatch):
    with engine(scheme) as config:
        config.offload_config.uva.cpu_offload_gb = int(feature == "offload")
        config.offload_config.prefetch.offload_group_size = int(feature == "prefetch")
        config.parallel_config.enable_eplb = feature == "eplb"
        monkeypatch.setenv("GEMM8_VLLM_FAST_ACCUM", str(int(feature == "fast")))
        layer, _, _ = gate_up(config, scheme)
        with patch("gemm8.linear", wraps=gemm8.linear) as called:
            layer(activations(scheme, 1, K))
    options = called.call_args.kwargs
    assert options["constant_weight"] == (feature in (None, "fast"))
    assert (options["fast_accum"], options["batch_invariant"]) == (feature == "fast", False)


def test_mxfp8_weights_that_outgrow_their_scales_are_refused_on_a_reload():
    scheme = SCHEMES["ct-mxfp8"]
    with engine(scheme) as config:
        layer, _, _ = gate_up(config, scheme)
        parts, _, _ = checkpoint(scheme, {0: 128, 1: 128})
        parts[0]["weight_scale"][5] -= 20
        start_reload(layer)
        with pytest.raises(ValueError, match="Start vLLM on the new weights"):
            load_linear(layer, parts)
            finish_reload(layer, config.model_config, torch.device(DEVICE))


def test_mxfp8_with_float_activations_stays_with_vllm(log, monkeypatch):
    with engine(replace(SCHEMES["ct-mxfp8"], float_inputs=True)) as config:
        kernels, platform = _vllm.MXFP8_KERNELS, _vllm.platform._enum
        monkeypatch.setitem(kernels, platform, [kernels[platform][0], NextKernel])
        [line] = reported(log, make(config, linear.RowParallelLinear, K, 128, prefix="w2"))
    assert line == "gemm8 passes by w2 (x1): the checkpoint leaves MXFP8 activations in 16 bits"


def test_a_plan_applies():
    scheme = SCHEMES["ct-fp8-channel"]
    with engine(scheme) as config:
        layer, _, _ = gate_up(config, scheme)
        with gemm8.autotune() as plan:
            layer(activations(scheme, 4, K))
    gemm8.use_plan(None)
    assert b'"n": 256, "k": 256, "m": 4' in plan.serialize()


def test_what_it_takes_is_logged_once(log):
    scheme = SCHEMES["ct-int8-channel"]
    parts, _, _ = checkpoint(scheme, {None: 128})
    with engine(scheme) as config:
        layers = [make(config, linear.RowParallelLinear, K, 128, prefix=f"layers.{i}.w2") for i in range(3)]
        lines = reported(log, *(loaded(layer, parts) for layer in layers), linear.RowParallelLinear(K, 128))
    assert lines == ["gemm8 runs layers.*.w2 (x3): INT8, activations with dynamic scales"]


def test_a_layer_that_vllm_never_offers_to_the_plugin_is_logged(log):
    class FourBitMethod:
        pass

    layer = torch.nn.Module()
    layer.qweight = torch.nn.Parameter(torch.zeros(8, 8, dtype=torch.int32), requires_grad=False)
    layer.prefix, layer.quant_method = "w2", FourBitMethod()
    with engine(SCHEMES["fp8-block"]):
        assert reported(log, layer) == [
            "gemm8 passes by w2 (x1): it has no kernel for FourBitMethod as it is configured"
        ]


class NextKernel:
    """Stands for vLLM's kernels, which without a GPU may all refuse."""

    is_supported = can_implement = staticmethod(lambda *_: (True, None))
    executed_activation_key = staticmethod(lambda key: key)
    _supports_quant_scheme = staticmethod(lambda *_: True)
    input_quant_key = staticmethod(lambda: None)

    def __init__(self, config):
        self.config = config

    def process_weights_after_loading(self, layer):
        layer.prepared_by = self


@pytest.fixture
def next_kernel(monkeypatch):
    with engine(SCHEMES["fp8-block"]):
        kernels, platform = _vllm.FP8_BLOCK_KERNELS, _vllm.platform._enum
        monkeypatch.setitem(kernels, platform, [kernels[platform][0], NextKernel])


@pytest.mark.parametrize("reason", ["it has no kernel for weights", "it has no tuned", "--linear-backend is machete"])
def test_it_passes_on_what_it_should_not_run(reason, log, monkeypatch, next_kernel):
    with engine(replace(SCHEMES["fp8-block"], block=64 if "weights" in reason else 128)) as config:
        if "tuned" in reason:
            pretend_an_untuned_card(monkeypatch)
        if "machete" in reason:  # which has no FP8 kernel, so that vLLM goes back to its whole list
            config.kernel_config.linear_backend = "machete"
        layer = make(config, linear.RowParallelLinear, K, 128, prefix="layers.7.w2")
        assert isinstance(linear_kernel(layer), NextKernel)
        [line] = reported(log, layer)
    assert line.startswith(f"gemm8 passes by layers.*.w2 (x1): {reason}")


@some_schemes("fp8-block", "ct-fp8-block")
def test_a_weight_that_the_model_reads_itself_keeps_the_layout_of_vllm(scheme, log, next_kernel):
    with engine(scheme) as config:
        layers = [make(config, linear.RowParallelLinear, K, 128, prefix=name) for name in ("wo_a", "wo_b")]
        layers[0].is_bmm = True  # as DeepSeek-V4 does
        for layer in layers:
            loaded(layer, checkpoint(scheme, {None: 128})[0])
        assert [hasattr(layer, "prepared_by") for layer in layers] == [True, False]
        own, taken = reported(log, *layers)
    assert own.startswith("gemm8 passes by wo_a (x1): the model reads this weight itself")
    assert taken.startswith("gemm8 runs wo_b")
