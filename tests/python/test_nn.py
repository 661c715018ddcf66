"""The 8-bit layers as PyTorch modules."""

import copy
import io
from contextlib import nullcontext

import pytest
import torch
from model_support import FP8, SCHEMES, by_cell, error, same_state
from torch.export import export
from torch.fx.experimental.proxy_tensor import make_fx

import gemm8
from gemm8.compat import vllm
from gemm8.nn import Embedding, Experts, Linear
from gemm8.nn._weight import Weight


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
    assert layer.bias.dtype == layer.weight.dtype == torch.bfloat16
    for name in ("weight", "weight_scale", "input_scale"):
        now = layer.state_dict()[name]
        assert (now.dtype, now.device.type) == (before[name].dtype, device)
        assert torch.equal(now.float().cpu(), before[name].float())
    assert layer(torch.ones(3, 200, dtype=torch.bfloat16, device=device)).dtype == torch.bfloat16


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_fills_an_empty_layer(assign):
    source, empty = linear(), linear(seed=1).to("meta")
    target = empty if assign else empty.to_empty(device="cpu")
    target.load_state_dict(source.state_dict(), assign=assign)
    same_state(source, target)


def quantize_into(layer, other):
    gemm8.quantize(other.dequantize(), "int8", out=layer.weight.data, out_scale=layer.weight_scale)


def through_state_dict(layer, other):
    for name, tensor in layer.state_dict().items():
        tensor.data.copy_(other.state_dict()[name])


def by_rows(layer, other):
    layer.weight[:100], layer.weight[100:] = other.state_dict()["weight"].split(100)
    layer.weight_scale = other.weight_scale


WRITES = {
    "load": lambda layer, other: layer.load_state_dict(other.state_dict()),
    "load-assign": lambda layer, other: layer.load_state_dict(other.state_dict(), assign=True),
    "assign": lambda layer, other: setattr(layer, "weight", other.weight),
    "assign-data": lambda layer, other: setattr(layer.weight, "data", other.weight.data),
    "copy": lambda layer, other: next(layer.parameters()).data.copy_(other.weight),
    "quantize": quantize_into,
    "state_dict": through_state_dict,
    "rows": by_rows,
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_the_row_sums_of_zero_points_follow_any_write(write, inference, device):
    with torch.inference_mode(inference):
        layer, other = (
            Linear(each.weight, each.weight_scale, symmetric=False).to(device)
            for each in (linear("int8"), linear("int8", 1))
        )
        x = torch.rand(4, 200, device=device) + 3
        layer(x)
        WRITES[write](layer, other)
        assert error(layer(x), x @ other.dequantize().T) < 1e-3


def int8(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


BUILT_ON = {
    "linear": lambda scale: Linear(int8(16, 16), scale[0]),
    "static": lambda scale: Linear(int8(16, 16), torch.rand(1), input_scale=scale[0, 0]),
    "table": lambda scale: Embedding(int8(16, 16), scale[0]),
    "experts": lambda scale: Experts(int8(2, 16, 16), scale, int8(2, 16, 16), scale, activation=torch.relu),
}


@pytest.mark.parametrize("kind", BUILT_ON)
def test_layers_that_are_built_on_one_scale_each_get_their_own(kind):
    scale = torch.ones(2, 16, 1)
    model, other = (
        torch.nn.ModuleList(BUILT_ON[kind](make()) for _ in range(3)) for make in (lambda: scale, scale.clone)
    )
    for name, tensor in other.state_dict().items():
        if name.endswith("_scale"):
            tensor.uniform_(1, 2)
    model.load_state_dict(other.state_dict())
    same_state(model, other)


def test_a_layer_shares_codes_and_their_scale_together_or_not_at_all():
    codes, scale = gemm8.quantize(torch.randn(144, 200), "int8")
    first, tied, apart = Linear(codes, scale), Embedding(codes, scale), Linear(codes, scale, symmetric=False)
    before, other = first.dequantize(), linear("int8")
    gemm8.quantize(other.dequantize(), "int8", out=codes, out_scale=scale)
    for each in (first, tied):
        assert error(each.weight.dequantize(), other.dequantize()) < 1e-6
    assert torch.equal(apart.dequantize(), before)


def test_row_sums_are_kept_only_while_nothing_else_holds_the_codes(monkeypatch):
    source, x, sums, real = linear("int8"), torch.rand(4, 200) + 3, [], gemm8.scaled_mm
    layer = Linear(source.weight, source.weight_scale, symmetric=False)
    monkeypatch.setattr(gemm8, "scaled_mm", lambda *a, **k: sums.append(1) or real(*a, **k))
    assert torch.equal(layer(x), layer(x))
    assert len(sums) == 1
    codes, compiled = layer.state_dict()["weight"].numpy(), torch.compile(layer, backend="aot_eager", fullgraph=True)
    monkeypatch.undo()
    for call in (layer, compiled):
        call(x)
        codes[:] = codes[::-1].copy()
        assert error(call(x), x @ layer.dequantize().T) < 1e-3


READS = {
    "product": lambda w: torch.nn.functional.linear(torch.eye(200, device=w.device), w).T,
    "data": lambda w: w.data.double(),
    "views": lambda w: torch.cat([each.t().contiguous().T for each in w.view(2, 72, 200).unbind()]),
    "numpy": lambda w: torch.tensor(w.detach().cpu().numpy()),
    "list": lambda w: torch.tensor(w.tolist()),
    "rows": lambda w: w[torch.arange(144)],
    "copied": lambda w: torch.empty(144, 200, device=w.device).copy_(w),
    "cloned": lambda w: copy.deepcopy(w).clone().cpu() + torch.zeros_like(w).cpu(),
    "pickled": lambda w: (
        torch.save(w, file := io.BytesIO()) or torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    ),
    "compiled": lambda w: torch.compile(lambda w: w.t() * 1, backend="aot_eager", fullgraph=True)(w).T,
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("read", READS)
def test_other_code_reads_a_weights_values(read, inference, device):
    layer = linear("fp8-block", device=device)
    torch.manual_seed(0)
    values = by_cell(torch.nn.Linear(200, 144).weight.detach(), 128, 128, FP8)[2]
    with torch.inference_mode(inference):
        assert error(READS[read](layer.weight), values) < 1e-6


@pytest.mark.parametrize("granularity", ["tensor", "row", "group", "block"])
def test_a_stack_has_the_values_of_its_matrices(granularity, device):
    matrices = [gemm8.quantize(each, "fp8", granularity) for each in torch.randn(3, 144, 200, device=device)]
    codes, scale = map(torch.stack, zip(*matrices, strict=True))
    expected = torch.stack([gemm8.dequantize(*each, torch.float32) for each in matrices])
    for held in (codes, codes.mT.contiguous().mT):
        assert torch.equal(Weight.of(held, scale, granularity, torch.float32), expected)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "misuse",
    [
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight[3].t().zero_(),
        lambda layer: layer.weight.__setitem__(0, 1.0),
        lambda layer: layer.weight.copy_(torch.ones(144, 200)),
        lambda layer: layer.weight.copy_(linear("fp8-block").weight),
        lambda layer: torch.add(torch.ones(144, 200), 1, out=layer.weight),
        lambda layer: setattr(layer.weight, "data", torch.ones(144, 200)),
        lambda layer: setattr(layer.weight, "data", layer.state_dict()["weight"].float()),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.ones(144, 200))),
        lambda layer: layer.weight.view(torch.uint8),
        lambda layer: layer.weight.sum(1, dtype=torch.int32),
    ],
)
def test_what_would_be_lost_or_garbled_is_refused(misuse, inference):
    layer = linear()
    with torch.inference_mode(inference), pytest.raises(NotImplementedError, match=r"gemm8.*codes"):
        misuse(layer)
    same_state(layer, linear())


def test_a_weight_has_no_memory_to_hand_out():
    with pytest.raises((BufferError, RuntimeError)):
        torch.from_dlpack(linear().weight)


def test_the_operators_take_a_weight_as_codes(device):
    layer, x, ids = linear(device=device), torch.randn(4, 200, device=device), torch.arange(3, device=device)
    a, scale_a = gemm8.quantize(x, "fp8")
    for call in (
        lambda w: gemm8.linear(x, w[:64], layer.weight_scale[:64]),
        lambda w: gemm8.dequantize(w, layer.weight_scale),
        lambda w: gemm8.embedding(ids, w, layer.weight_scale),
        lambda w: vllm.cutlass_scaled_mm(a, w.t(), scale_a, layer.weight_scale, torch.bfloat16),
    ):
        expected = call(layer.state_dict()["weight"])
        torch.testing.assert_close(call(layer.weight), expected, rtol=0, atol=0)
    compiled = torch.compile(lambda w: gemm8.linear(x, w, layer.weight_scale), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(layer.weight), gemm8.linear(x, layer.weight, layer.weight_scale))


@pytest.mark.parametrize("trace", [lambda layer, x: make_fx(layer)(x), lambda layer, x: export(layer, (x,)).module()])
def test_a_tracer_records_the_layer(trace):
    layer, x = linear(), torch.randn(4, 200)
    assert torch.equal(trace(layer, torch.zeros(4, 200))(x), layer(x))


def test_a_weight_that_asks_for_a_gradient_is_refused_one():
    for layer, x in [(linear(), torch.ones(200)), (Embedding.from_float(torch.nn.Embedding(5, 16)), torch.tensor([1]))]:
        with pytest.raises((NotImplementedError, RuntimeError), match="no gradient"):
            layer.requires_grad_()(x).sum().backward()


def test_experts_take_ids_without_weights():
    w13, w2 = (gemm8.quantize(torch.randn(4, rows, 128), "fp8") for rows in (256, 128))
    experts, x, ids = Experts(*w13, *w2), torch.randn(8, 128), torch.randint(4, (8, 2))
    assert torch.equal(experts(x, ids), gemm8.moe(x, *w13, *w2, ids, torch.ones(8, 2)))
    with pytest.raises(ValueError, match="top_k_index"):
        experts(x, None, torch.ones(8, 2))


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


def test_a_compiled_embedding_checks_ids():
    table = torch.compile(Embedding.from_float(torch.nn.Embedding(10, 16)), backend="aot_eager", fullgraph=True)
    assert table(torch.tensor([0, 9])).any()
    for outside in (-1, 10):
        with pytest.raises(RuntimeError, match="outside the embedding table"):
            table(torch.tensor([3, outside]))


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("symmetric", [True, False])
def test_a_graph_sees_new_inputs_and_weights(symmetric):
    layer, other = (
        Linear(each.weight, each.weight_scale, symmetric=symmetric).cuda()
        for each in (linear("int8"), linear("int8", 1))
    )
    layer(x := torch.zeros(4, 200, device="cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    x.normal_()
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(y, other(x))


def test_constant_weight_is_promised_only_when_the_layer_is_told_to(device, monkeypatch):
    layer, x, promises, real = linear(device=device), torch.ones(4, 200, device=device), [], gemm8.linear
    monkeypatch.setattr(gemm8, "linear", lambda *a, **k: promises.append(k["constant_weight"]) or real(*a, **k))
    for _ in range(3):
        layer(x).cpu()
    layer.constant_weight = True
    layer(x)
    assert promises == [False, False, False, True]


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize("tokens", [1, 16])
def test_a_layer_sees_the_write_just_before_it(tokens, graphed):
    """With `constant_weight`, the product would read the weight while the quantizer before it still writes there."""
    floats = torch.randn(2, 4096, 4096, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(tokens, 4096, device="cuda", dtype=torch.bfloat16)
    expected = [Linear(*gemm8.quantize(each, "int8"))(x) for each in floats]
    layer = Linear(*gemm8.quantize(floats[1], "int8"))
    for _ in range(3):
        layer(x).cpu()

    def write_and_multiply(turn):
        gemm8.quantize(floats[turn % 2], "int8", out=layer.weight.data, out_scale=layer.weight_scale.data)
        return layer(x)

    torch.cuda._sleep(50_000_000)  # so that the launches queue up, and overlap
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()) if graphed else nullcontext():
        results = [write_and_multiply(turn) for turn in range(80)]
    if graphed:
        graph.replay()
    assert [turn for turn, y in enumerate(results) if not torch.equal(y, expected[turn % 2])] == []
