"""Expert layers, gated MLPs, and grouped and batched products, as Python passes them. Kernels are tested in C++."""

import json
from enum import Enum
from types import SimpleNamespace

import numpy as np
import pytest
import reference as ref
import torch
from reference import FP8, INT8
from torch.nn.functional import gelu, silu

import gemm8
from gemm8.compat import flashinfer, vllm
from gemm8.compat.torch import _scaled_grouped_mm

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SCHEMES = [(FP8, "block"), (FP8, "row"), (FP8, "tensor"), (INT8, "row"), (INT8, "group")]


def stack(dtype, granularity, count, rows, k, device):
    codes = ref.random_codes(dtype, count, rows, k, device=device)
    size = 64 / (codes.float().std() * k**0.5)
    return codes, torch.stack([ref.random_scale(granularity, rows, k, device) for _ in range(count)]) * size


class Layer:
    def __init__(self, device="cpu", dtype=FP8, granularity="row", tokens=9, experts=4, k=2, hidden=272, inner=144):
        self.granularity = granularity
        self.x = torch.randn(tokens, hidden, dtype=BF16, device=device)
        self.weights = (
            *stack(dtype, granularity, experts, 2 * inner, hidden, device),
            *stack(dtype, granularity, experts, hidden, inner, device),
        )
        gates, ids = torch.rand(tokens, experts, device=device).topk(k)
        self.route = ids, gates
        self.operands = self.x, *self.weights, *self.route

    def assert_result(self, got, activation=silu, bias13=None, bias2=None, x=None):
        """Within what quantizing the hidden values costs."""
        w13, scale13, w2, scale2 = self.weights
        if x is None:
            cell = "group" if self.granularity in ("group", "block") else "row"
            scale = ref.dynamic_scale(self.x, w13.dtype, cell)
            codes = torch.tensor(ref.code_values(self.x, w13.dtype, scale, cell))
            x = ref.real(codes, torch.tensor(scale), cell)
        expected = np.zeros(self.x.shape)
        ids, gates = map(ref.numbers, self.route)
        for expert in range(len(w13)):
            both = x @ ref.real(w13[expert], scale13[expert], self.granularity).T
            gate, up = torch.tensor(both + (0 if bias13 is None else ref.numbers(bias13[expert]))).chunk(2, -1)
            down = (activation(gate) * up).numpy() @ ref.real(w2[expert], scale2[expert], self.granularity).T
            down += 0 if bias2 is None else ref.numbers(bias2[expert])
            expected += down * (gates * (ids == expert)).sum(1, keepdims=True)
        errors = np.linalg.norm(ref.matrix(got) - expected, axis=1)
        assert (errors <= 0.06 * np.linalg.norm(expected, axis=1)).all()


def gelu_tanh(x):
    return gelu(x, approximate="tanh")


@pytest.mark.parametrize(("dtype", "granularity"), SCHEMES)
def test_moe(device, dtype, granularity):
    layer = Layer(device, dtype, granularity)
    got = gemm8.moe(*layer.operands)
    assert (got.dtype, got.shape, got.device) == (BF16, layer.x.shape, layer.x.device)
    layer.assert_result(got)


def test_moe_with_biases_and_gelu(device):
    layer = Layer(device)
    biases = {"bias13": torch.randn(4, 288, device=device), "bias2": torch.randn(4, 272, dtype=F16, device=device)}
    got = gemm8.moe(*layer.operands, activation="gelu_tanh", out_dtype="float32", **biases)
    assert got.dtype == F32
    layer.assert_result(got, gelu_tanh, **biases)


@pytest.mark.parametrize(("granularity", "shape"), [("row", (4, -1)), ("tensor", (4,)), ("tensor", (4, 1))])
def test_scales_may_lack_their_last_sides(device, granularity, shape):
    layer = Layer(device, granularity=granularity)
    w13, scale13, w2, scale2 = layer.weights
    got = gemm8.moe(layer.x, w13, scale13.view(shape), w2, scale2.view(shape), *layer.route)
    ref.assert_identical(got, gemm8.moe(*layer.operands))


@pytest.mark.parametrize("layout", ref.LAYOUTS)
def test_any_layout(device, layout):
    layer = Layer(device, granularity="block")
    out = ref.laid_out(torch.zeros_like(layer.x), layout)
    assert gemm8.moe(*(ref.laid_out(operand, layout) for operand in layer.operands), out=out) is out
    layer.assert_result(out)
    ref.assert_surroundings_untouched(out)


def test_leading_dimensions_fold(device):
    layer = Layer(device, tokens=6)
    expected = gemm8.moe(*layer.operands).view(2, 3, -1)
    x = layer.x.view(2, 3, -1).transpose(0, 1).contiguous().transpose(0, 1)
    for route in layer.route, [part.view(2, 3, 2) for part in layer.route]:
        ref.assert_identical(gemm8.moe(x, *layer.weights, *route), expected)


def test_shards_sum_to_the_layer(device):
    layer = Layer(device)
    first = gemm8.moe(layer.x, *(part[1:3] for part in layer.weights), *layer.route, first_expert=1, out_dtype=F32)
    expert_map = torch.tensor([0, -1, -1, 1], device=device)
    rest = gemm8.moe(layer.x, *(part[::3] for part in layer.weights), *layer.route, expert_map=expert_map)
    none = gemm8.moe(layer.x, *(part[:0] for part in layer.weights), *layer.route)
    layer.assert_result(first + rest + none)


def test_codes_or_a_static_scale(device):
    layer, scale = Layer(device), torch.tensor([0.02], device=device)
    codes, _ = gemm8.quantize(layer.x, FP8, scale=scale)
    got = gemm8.moe(codes, *layer.weights, *layer.route, scale_x=scale)
    layer.assert_result(got, x=ref.real(codes, scale, "tensor"))
    ref.assert_identical(
        gemm8.moe(*layer.operands, scale_x=scale, batch_invariant=True),
        gemm8.moe(codes, *layer.weights, *layer.route, scale_x=scale, batch_invariant=True),
    )


def test_mlp(device):
    layer = Layer(device, granularity="block", tokens=6, experts=1, k=1)
    layer.route[1].fill_(1)
    bias2 = torch.randn(1, 272, device=device)
    got = gemm8.mlp(layer.x.view(3, 2, -1), *(part[0] for part in layer.weights), bias2=bias2[0])
    assert got.shape == (3, 2, 272)
    layer.assert_result(got, bias2=bias2)


def test_numpy():
    layer = Layer(dtype=INT8)
    got = gemm8.moe(*(operand.numpy() for operand in (layer.x.float(), *layer.weights, *layer.route)))
    assert isinstance(got, np.ndarray)
    layer.assert_result(torch.tensor(got))


def assert_one_graph_serves_any_routing(layer):
    gemm8.moe(*layer.operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = gemm8.moe(*layer.operands, constant_weight=True)
    for highest in 8, 2, 16:
        layer.route[0].random_(-1, highest)
        graph.replay()
        layer.assert_result(got)


def test_one_graph_serves_any_routing(gpu):
    assert_one_graph_serves_any_routing(Layer(gpu, granularity="block", tokens=40, experts=8, hidden=256, inner=128))


def grouped(device, dtype=FP8, cells=("row", "row")):
    """a, w, scale_a, scale_w and offsets."""
    w, scale_w = stack(dtype, cells[1], 3, 136, 144, device)
    offsets = torch.tensor([5, 5, 18], dtype=torch.int32, device=device)
    return (
        ref.random_codes(dtype, 20, 144, device=device),
        w,
        ref.random_scale(cells[0], 20, 144, device),
        scale_w,
        offsets,
    )


def batched(device, cells=("row", "row")):
    (a, scale_a), (w, scale_w) = stack(FP8, cells[0], 3, 5, 144, device), stack(FP8, cells[1], 3, 136, 144, device)
    return a, w, scale_a, scale_w


@pytest.mark.parametrize("cells", [("row", "row"), ("group", "block"), ("tensor", "tensor")])
def test_grouped_and_batched_mm(device, cells):
    a, w, scale_a, scale_w, offsets = grouped(device, cells=cells)
    bias, out = torch.randn(3, 136, device=device), torch.full((20, 136), 7.0, device=device)
    gemm8.grouped_mm(a, w, scale_a, scale_w, offsets, bias, out=out)
    for group, rows in (0, slice(0, 5)), (2, slice(5, 18)):
        scale = scale_a if cells[0] == "tensor" else scale_a[rows]
        ref.assert_product(out[rows], a[rows], w[group], scale, scale_w[group], bias[group], cells)
    assert (out[18:] == 7).all()

    operands = batched(device, cells)
    for given in bias, bias[0]:
        got = gemm8.batched_mm(*operands, given)
        assert got.dtype == BF16
        for entry in range(3):
            ref.assert_product(got[entry], *(part[entry] for part in operands), given.expand(3, -1)[entry], cells)


def test_candidates_and_plans(device):
    layer, groups, batch = Layer(device), grouped(device), batched(device)
    one = layer.x, *(part[0] for part in layer.weights)
    calls = {
        gemm8.moe: (layer.operands, gemm8.expert_candidates(*layer.operands)),
        gemm8.mlp: (one, gemm8.expert_candidates(*one)),
        gemm8.grouped_mm: (groups, gemm8.candidates(*groups[:4], offsets=groups[4])),
        gemm8.batched_mm: (batch, gemm8.candidates(*batch)),
    }
    for operator, (operands, names) in calls.items():
        ref.assert_identical(operator(*operands, kernel=names[0])[:3], operator(*operands)[:3])
        with gemm8.autotune() as plan:
            operator(*operands)
        entries = json.loads(plan.serialize())["entries"]
        assert [entry["kernel"] in names for entry in entries if operator.__name__ in entry["options"]] == [True]


def test_compile(device):
    layer, groups, batch = Layer(device), grouped(device), batched(device)

    def everything(x, ids, gates):
        y = gemm8.moe(x, *layer.weights, ids, gates, first_expert=1)
        z = gemm8.mlp(y, *(part[0] for part in layer.weights), activation="gelu_tanh")
        return z, gemm8.grouped_mm(*groups)[:18], gemm8.batched_mm(*batch)

    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in 7, 6:
            inputs = [part[:tokens].clone() for part in (layer.x, *layer.route)]
            for got, expected in zip(compiled(*inputs), everything(*inputs), strict=True):
                ref.assert_identical(got, expected)


NAMES = "x", "w13", "scale13", "w2", "scale2", "topk_ids", "topk_weights"
MISTAKES = [
    (ValueError, r"w13 has shape \[288, 272\]: expected \[E, 2 I, H\]", {"w13": lambda w: w[0]}),
    (ValueError, r"w2 is \[3, 272, 144\], but w13", {"w2": lambda w: w[:3], "scale2": lambda scale: scale[:3]}),
    (
        ValueError,
        r"scale13 .*one element, \[4\], \[4, 288, 1\], \[4, 288, 3\] or \[4, 3, 3\]",
        {"scale13": lambda s: s[0]},
    ),
    (ValueError, r"topk_ids is \[8, 2\], but x", {"topk_ids": lambda ids: ids[:8], "topk_weights": lambda w: w[:8]}),
    (ValueError, r"topk_ids has shape \[18\]", {"topk_ids": torch.flatten}),
    (ValueError, r"topk_weights has shape \[9, 1\]", {"topk_weights": lambda weights: weights[:, :1]}),
    (TypeError, "topk_ids has type float32", {"topk_ids": torch.Tensor.float}),
    (TypeError, "topk_ids is None", {"topk_ids": lambda _: None}),
    (TypeError, "scale_x is None", {"x": lambda x: x.to(FP8)}),
    (ValueError, 'activation is "tanh"', {"activation": lambda _: "tanh"}),
    (ValueError, "scale_x is dynamic and by tensor", {"granularity_a": lambda _: "tensor"}),
    (ValueError, r"bias2 has shape \[272\]", {"bias2": lambda _: torch.zeros(272)}),
    (ValueError, "expert_map has shape", {"expert_map": lambda _: torch.zeros(2, 2, dtype=torch.int32)}),
]


@pytest.mark.parametrize(("error", "message", "changes"), MISTAKES, ids=[mistake[1] for mistake in MISTAKES])
def test_mistakes_are_named(error, message, changes):
    arguments = dict(zip(NAMES, Layer().operands, strict=True))
    arguments |= {name: change(arguments.get(name)) for name, change in changes.items()}
    out = torch.zeros(9, 272)
    with pytest.raises(error, match=f"^moe: {message}"):
        gemm8.moe(**arguments, out=out)
    assert not out.any()


def test_mistakes_in_products_are_named():
    a, w, scale_a, scale_w, offsets = grouped("cpu")
    with pytest.raises(TypeError, match="grouped_mm: offsets has type int64"):
        gemm8.grouped_mm(a, w, scale_a, scale_w, offsets.long())
    with pytest.raises(ValueError, match=r"grouped_mm: offsets has shape \[2\]: expected \[3\]"):
        gemm8.grouped_mm(a, w, scale_a, scale_w, offsets[:2])
    with pytest.raises(ValueError, match=r"batched_mm: a has shape \[20, 144\]: expected \[B, M, K\]"):
        gemm8.batched_mm(a, w, scale_a, scale_w)
    with pytest.raises(ValueError, match=r"batched_mm: out has shape .* so elements overlap"):
        gemm8.batched_mm(*batched("cpu"), out=torch.zeros(5, 136).expand(3, -1, -1))


class MoEActivation(Enum):
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"


def test_fused_experts(device):
    layer = Layer(device, granularity="block")
    (w1, w1_scale, w2, w2_scale), (ids, gates) = layer.weights, layer.route
    fields = {"w1_scale": w1_scale, "w2_scale": w2_scale, "block_shape": [128, 128], "use_fp8_w8a8": True}
    config = SimpleNamespace(**fields, use_int8_w8a16=False, w1_zp=None)
    operands = layer.x, w1, w2, gates, ids
    layer.assert_result(vllm.fused_experts(*operands, MoEActivation.GELU_TANH, quant_config=config), gelu_tanh)
    ref.assert_identical(vllm.fused_experts(*operands, **fields), gemm8.moe(*layer.operands))

    got = vllm.fused_experts(layer.x, w1, w2, gates[:, :1], ids[:, :1], "silu", True, quant_config=config)
    layer.x, layer.route = (layer.x * gates[:, :1]).to(BF16), (ids[:, :1], torch.ones(9, 1))
    layer.assert_result(got)

    for message, change in {
        "activation 'tanh'": {"activation": "tanh"},
        "gemm1_clamp_limit with activation 'gelu'": {"activation": MoEActivation.GELU, "gemm1_clamp_limit": 7.0},
        "several slots": {"apply_router_weight_on_input": True},
        "weight-only": {"use_int8_w8a16": True},
        "zero points": {"w1_zp": w1_scale},
        "block_shape": {"block_shape": [64, 64]},
    }.items():
        with pytest.raises(NotImplementedError, match=message):
            vllm.fused_experts(*operands, quant_config=config, **change)


def swiglu(gate, up, limit, alpha=1, beta=0):
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta)


# From the first GEMM's result to the second's input, as in vLLM's own activation layers.
VLLM_ACTIVATIONS = [
    ("silu", {"gemm1_clamp_limit": 5.0}, lambda h: swiglu(*h.chunk(2, -1), 5)),
    ("gelu", {}, lambda h: gelu(h[:, :128]) * h[:, 128:]),
    ("relu2", {}, lambda h: h[:, :128].relu() ** 2 * h[:, 128:]),
    ("swigluoai", {}, lambda h: swiglu(h[:, ::2], h[:, 1::2], 7, 1.702, 1)),
    (
        "swigluoai_uninterleave",
        {"gemm1_clamp_limit": 2.0, "gemm1_alpha": 0.5, "gemm1_beta": 1.0},
        lambda h: swiglu(*h.chunk(2, -1), 2, 0.5, 1),
    ),
    ("swiglustep", {}, lambda h: silu(h[:, :128]).clamp(max=7) * h[:, 128:].clamp(-7, 7)),
    (
        "situ",
        {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 9.0},
        lambda h: 4 * (h[:, :128] / 4).tanh() * h[:, :128].sigmoid() * 9 * (h[:, 128:] / 9).tanh(),
    ),
    ("silu_no_mul", {}, silu),
    ("gelu_no_mul", {}, gelu),
    ("gelu_tanh_no_mul", {}, gelu_tanh),
    ("relu2_no_mul", {}, lambda h: h.relu() ** 2),
]


@pytest.mark.parametrize(("name", "fields", "formula"), VLLM_ACTIVATIONS, ids=[each[0] for each in VLLM_ACTIVATIONS])
def test_fused_experts_activation(device, name, fields, formula):
    x, one = torch.randn(6, 128, device=device) * 8, torch.ones(6, 1, device=device)
    w1, scale1 = gemm8.quantize(torch.randn(1, 128 if "no_mul" in name else 256, 128, device=device) / 11, INT8)
    w2, scale2 = gemm8.quantize(torch.randn(1, 128, 128, device=device), INT8)
    config = SimpleNamespace(w1_scale=scale1, w2_scale=scale2, **fields)
    got = vllm.fused_experts(x, w1, w2, one, 0 * one.int(), name, quant_config=config)
    expected = formula(x @ (w1 * scale1)[0].T) @ (w2 * scale2)[0].T
    assert ((got - expected).norm(dim=1) < 0.04 * expected.norm(dim=1)).all()


def test_rows_past_the_last_group_are_zeros_or_left_alone(device):
    operands = grouped(device)
    torch.full((20, 136), torch.nan, dtype=BF16, device=device)  # the allocator hands this memory out next
    assert not gemm8.grouped_mm(*operands)[18:].any()
    assert (gemm8.grouped_mm(*operands, out=torch.ones(20, 136, device=device))[18:] == 1).all()


@pytest.mark.parametrize("ends", [[6, 4, 2], [-1, 4, 8], [6, 12, 21]])
def test_offsets_that_are_no_ends_are_refused_on_the_cpu(ends):
    with pytest.raises(ValueError, match=r"^grouped_mm: offsets has"):
        gemm8.grouped_mm(*grouped("cpu")[:4], torch.tensor(ends, dtype=torch.int32))


@pytest.mark.parametrize("rows", [1, 128, 200])
def test_a_stack_is_quantized_matrix_by_matrix(device, rows):
    floats = torch.randn(3, rows, 272, device=device) * torch.tensor([1, 8, 64], device=device).view(3, 1, 1)
    for granularity, out_scale in ("block", None), ("tensor", torch.empty(3, 1, 1, device=device)):
        if rows == 1 and granularity == "tensor":
            granularity = "row"
        codes, scale = gemm8.quantize(floats, FP8, granularity, out_scale=out_scale)
        for index, matrix in enumerate(floats):
            ref.assert_quantized((codes[index], scale[index]), matrix, FP8, granularity)
            ref.assert_identical(gemm8.dequantize(codes, scale)[index], gemm8.dequantize(codes[index], scale[index]))
        ref.assert_identical(gemm8.quantize(floats, FP8, scale=scale)[0], codes)


def test_quantized_stacks_go_into_moe_and_whole_blocks_into_scaled_mm(device):
    layer = Layer(device, granularity="block")
    sides = (4, 288, 272), (4, 272, 144)
    layer.weights = [part for each in sides for part in gemm8.quantize(torch.randn(each, device=device), FP8, "block")]
    layer.assert_result(gemm8.moe(layer.x, *layer.weights, *layer.route))
    a, scale_a = gemm8.quantize(torch.randn(2, 128, 272, device=device), FP8, "block")
    w, scale_w = layer.weights[0][0], layer.weights[1][0]
    ref.assert_product(gemm8.scaled_mm(a, w, scale_a, scale_w), a, w, scale_a, scale_w, None, ("block", "block"))


def test_scaled_grouped_mm(device):
    a, w, scale_a, scale_w, offsets = grouped(device)
    got = _scaled_grouped_mm(a, w.mT, scale_a.flatten(), scale_w[..., 0], offs=offsets)
    ref.assert_identical(got[:18], gemm8.grouped_mm(a, w, scale_a, scale_w, offsets)[:18])
    with pytest.raises(NotImplementedError, match="groups along N or K"):
        _scaled_grouped_mm(a, w[0].T, scale_a, scale_w, offsets)
    a, w, scale_a, scale_w = batched(device)
    got = _scaled_grouped_mm(a, w.mT, scale_a[..., 0], scale_w[..., 0], out_dtype=F16)
    ref.assert_identical(got, gemm8.batched_mm(a, w, scale_a, scale_w, out_dtype=F16))


def test_bmm_fp8_is_one_call(device):
    a, w, _, _ = batched(device)
    scale = torch.tensor(0.5, device=device)
    with flashinfer.autotune() as plan:
        flashinfer.bmm_fp8(a, w.mT, scale, scale, BF16)
    assert [entry["options"] for entry in json.loads(plan.serialize())["entries"]] == [["batched_mm"]]
