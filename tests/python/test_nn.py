"""The 8-bit layers as PyTorch modules."""

import copy

import pytest
import torch
from model_support import FP8, SCHEMES, by_cell, error, same_state

import gemm8
from gemm8.nn import Embedding, Linear


def linear(scheme="fp8", seed=0, device="cpu"):
    torch.manual_seed(seed)
    return Linear.from_float(torch.nn.Linear(200, 144).to(device), scheme)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_linear_computes_its_scheme(scheme, device):
    torch.manual_seed(0)
    dense, x = torch.nn.Linear(200, 144).requires_grad_(False), torch.randn(6, 200)
    dtype, (rows, columns) = torch.int8 if scheme == "int8" else FP8, (128, 128) if "block" in scheme else (1, 200)
    expected = by_cell(x, 1, columns, dtype)[2] @ by_cell(dense.weight, rows, columns, dtype)[2].T + dense.bias
    got = Linear.from_float(dense.to(device), scheme)(x.view(2, 3, 200).to(device).requires_grad_())
    assert error(got, expected.view(2, 3, 144)) < (1e-6 if device == "cpu" else 1e-3)


def test_any_input_takes_the_same_product(device):
    layer, x = linear(device=device), torch.randn(2, 4, 200, device=device)
    for each in (x, x[0, 0], x[:, 1:], x[:0], torch.nn.Parameter(x, False)):
        assert torch.equal(layer(each), gemm8.linear(each, layer.weight, layer.weight_scale, layer.bias))
    with pytest.raises(ValueError, match="linear: "):
        layer(x[..., 1:])


def test_casts_and_moves_keep_codes_and_scales(device):
    source = linear()
    layer = Linear(source.weight, source.weight_scale, source.bias, input_scale=torch.tensor(0.0123))
    before = copy.deepcopy(layer.state_dict())
    layer.half().to(device, torch.bfloat16).type(torch.bfloat16)
    assert layer.bias.dtype == torch.bfloat16
    for name in ("weight", "weight_scale", "input_scale"):
        now = layer.get_buffer(name)
        assert (now.dtype, now.device.type) == (before[name].dtype, device)
        assert torch.equal(now.float().cpu(), before[name].float())
    assert layer(torch.ones(3, 200, dtype=torch.bfloat16, device=device)).dtype == torch.bfloat16


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_fills_an_empty_layer(assign):
    source, empty = linear(), linear(seed=1).to("meta")
    target = empty if assign else empty.to_empty(device="cpu")
    target.load_state_dict(source.state_dict(), assign=assign)
    same_state(source, target)


@pytest.mark.parametrize("assign", [False, True])
def test_the_weight_sums_of_asymmetric_inputs_follow_the_weight(assign, device):
    layer, other = (
        Linear(each.weight, each.weight_scale, symmetric=False) for each in (linear("int8"), linear("int8", 1))
    )
    layer.to(device).type(torch.float32).load_state_dict(other.to(device).state_dict(), assign=assign)
    x = torch.rand(4, 200, device=device) + 3
    assert error(layer(x), x @ other.dequantize().T) < 1e-3


def test_float_weights_are_not_loaded_as_codes():
    layer = linear()
    with pytest.raises(RuntimeError, match=r"weight is torch\.float32, but the layer holds"):
        layer.load_state_dict(torch.nn.Linear(200, 144).state_dict(), strict=False)
    same_state(layer, linear())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.ones(4, 8)}, "weight is torch.float32"),
        ({"weight": torch.ones(4, dtype=torch.int8)}, "two dimensions"),
        ({"weight_scale": torch.ones(3, 1)}, r"weight_scale has shape \[3, 1\]"),
        ({"weight_scale": torch.ones(4, 1, dtype=torch.int32)}, "weight_scale is torch.int32"),
        ({"bias": torch.ones(5)}, "bias has shape"),
        ({"input_scale": torch.ones(2)}, "input_scale has shape"),
        ({"input_scale": torch.ones(1), "granularity_a": "row"}, "static"),
        ({"granularity_a": "block"}, "granularity_a is 'block'"),
        ({"amax_limit": 0}, "amax_limit is 0"),
        ({"symmetric": False, "granularity_a": "group"}, "static, or by row"),
        ({"symmetric": False, "input_scale": torch.ones(1)}, "both input_scale and input_zero_point"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Linear(**{"weight": torch.ones(4, 8, dtype=torch.int8), "weight_scale": torch.ones(4, 1)} | changes)


def test_embedding_follows_casts_and_checks_ids(device):
    dense = torch.nn.Embedding(50, 40).requires_grad_(False)
    table, ids = Embedding.from_float(dense, "int8").to(device, torch.float16), torch.tensor([[49, 0, 7]])
    assert torch.equal(table(ids.to(device)).cpu(), by_cell(dense.weight, 1, 40, torch.int8)[2][ids].half())
    outside = torch.tensor([50], device=device)
    with pytest.raises(ValueError, match="50"):
        table(outside)
    table.check_ids = False
    assert not table(outside).any()


def test_one_compiled_graph_serves_every_length(device):
    model = torch.nn.Sequential(Embedding.from_float(torch.nn.Embedding(50, 200)), linear()).to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 17):
        ids = torch.arange(tokens, device=device)
        with torch.compiler.set_stance("default" if tokens == 3 else "fail_on_recompile"):
            assert torch.equal(compiled(ids), model(ids))


@pytest.mark.parametrize("quantized", [False, True], ids=["floats", "codes"])
def test_opcheck(device, quantized):
    """On INT8, since opcheck compares arguments with allclose, which has no FP8."""
    layer, x = linear("int8", device=device), torch.randn(2, 3, 200, device=device)
    activation = gemm8.quantize(x, "int8") if quantized else (x, None)
    weight = layer.weight, layer.weight_scale, layer.bias.detach()
    options = "row", "row", None, torch.bfloat16, False, False
    torch.library.opcheck(torch.ops.gemm8.layer_product.default, (*activation, *weight, *options))


@pytest.mark.usefixtures("gpu")
def test_a_graph_sees_new_inputs_and_weights():
    layer, other, x = linear(device="cuda"), linear(seed=1, device="cuda"), torch.zeros(4, 200, device="cuda")
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    x.normal_()
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(y, other(x))


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("inference", [False, True])
def test_constant_weight_is_promised_once_writes_are_over_and_nothing_waits_for_that(inference, monkeypatch):
    with torch.inference_mode(inference):
        layer, x = linear(device="cuda"), torch.ones(4, 200, device="cuda")
    layer(x)
    layer.weight_scale.mul_(1)  # each kernel's first launch loads it, which waits
    written, calls, real = torch.cuda.Event(), [], gemm8.linear

    def spy(*arguments, **options):
        calls.append((options["constant_weight"], torch.cuda.is_current_stream_capturing() or written.query()))
        return real(*arguments, **options)

    monkeypatch.setattr(gemm8, "linear", spy)
    torch.cuda._sleep(500_000_000)
    layer.weight_scale.mul_(2)
    written.record()
    layer(x)
    layer(x)
    torch.cuda.synchronize()
    layer(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(x)
        layer.weight_scale.mul_(2)
        layer(x)
    assert calls == [(False, False), (False, False), (True, True), (True, True), (False, True)]
