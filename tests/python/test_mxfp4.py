"""MXFP4 experts, as Python passes them. Kernels are tested in C++."""

import json

import numpy as np
import pytest
import reference as ref
import torch
from reference import FP8, INT8, mxfp4_values, swiglu
from test_experts import assert_one_graph_serves_any_routing

import gemm8

BF16, F32, BYTES = torch.bfloat16, torch.float32, torch.uint8


def checkpoint(experts, rows, k, device="cpu", span=2):
    """Bytes and exponents."""
    exponents = 127 - int(2 * k**0.5).bit_length() - torch.randint(span + 1, (experts, rows, k // 32))
    return torch.randint(256, (experts, rows, k // 2)).to(device, BYTES), exponents.to(device, BYTES)


class Layer:
    def __init__(self, device="cpu", tokens=9, experts=4, hidden=288, inner=96):
        self.x = torch.randn(tokens, hidden, dtype=BF16, device=device)
        self.stored = checkpoint(experts, 2 * inner, hidden, device), checkpoint(experts, hidden, inner, device)
        self.weights = [part for pair in self.stored for part in gemm8.pack_mxfp4(*pair)]
        gates, ids = torch.rand(tokens, experts, device=device).topk(2)
        self.route = ids, gates
        self.operands = self.x, *self.weights, *self.route

    def assert_result(self, got, activation=swiglu, bias13=None, bias2=None):
        """Within what quantizing the hidden values costs."""
        scale = ref.dynamic_scale(self.x, FP8, "group")
        codes = ref.code_values(self.x, FP8, scale, "group")
        x = torch.tensor(ref.real(torch.tensor(codes), torch.tensor(scale), "group"))
        w13, w2 = (mxfp4_values(*pair) for pair in self.stored)
        hidden = activation(x @ w13.mT + (0 if bias13 is None else bias13.cpu()[:, None]))
        results = hidden @ w2.mT + (0 if bias2 is None else bias2.cpu()[:, None])
        ids, gates = (part.cpu() for part in self.route)
        expected = sum(result * (gates * (ids == expert)).sum(1, True) for expert, result in enumerate(results))
        assert ((got.cpu() - expected).norm(dim=1) <= 0.06 * expected.norm(dim=1)).all()


def read_back(w, scale):
    """The weights that the GEMM sees."""
    experts, k, device = len(w), 2 * w.shape[2] // 33, w.device
    identity = torch.eye(k, device=device).repeat(experts, 1).to(FP8)
    ends = torch.arange(1, experts + 1, dtype=torch.int32, device=device) * k
    got = gemm8.grouped_mm(identity, w, torch.ones(1, device=device), scale, ends, out_dtype=F32)
    return got.view(experts, k, -1).mT.cpu().double()


def grouped(device, n=36):
    """a, w, scale_a, scale_w and offsets, and the weights' values."""
    stored = checkpoint(3, n, 160, device)
    w, scale_w = gemm8.pack_mxfp4(*stored)
    a, scale_a = gemm8.quantize(torch.randn(20, 160, device=device), FP8, "group")
    return (a, w, scale_a, scale_w, torch.tensor([5, 5, 18], dtype=torch.int32, device=device)), mxfp4_values(*stored)


@pytest.mark.parametrize("rows", [1, 37, 64])
def test_packing_keeps_the_values_in_the_stated_bytes(device, rows):
    stored = checkpoint(2, rows, 416, device, span=11)
    w, scale = gemm8.pack_mxfp4(*stored)
    assert (w.dtype, scale.dtype, w.device, scale.device) == (BYTES, F32, stored[0].device, stored[0].device)
    assert (w.nbytes, scale.nbytes) == (2 * -(-rows // 32) * 32 * 416 * 33 // 64, 2 * rows * 4)
    assert torch.equal(read_back(w, scale), mxfp4_values(*stored))


@pytest.mark.parametrize("layout", ref.LAYOUTS)
def test_any_layout_and_device_packs_to_the_same_pair(device, layout):
    stored = checkpoint(3, 40, 96, span=20)
    got = gemm8.pack_mxfp4(*(ref.laid_out(part.to(device), layout) for part in stored))
    for part, expected in zip(got, gemm8.pack_mxfp4(*stored), strict=True):
        ref.assert_identical(part, expected)


@pytest.mark.parametrize("tokens", [1, 9, 150])
def test_moe(device, tokens):
    layer = Layer(device, tokens)
    got = gemm8.moe(*layer.operands)
    assert (got.dtype, got.shape, got.device) == (BF16, layer.x.shape, layer.x.device)
    layer.assert_result(got)
    ref.assert_identical(gemm8.moe(*layer.operands, granularity_a="group"), got)


def test_gpt_oss_activation_and_biases(device):
    def formula(both):
        gate, up = both[..., ::2].clamp(max=1), both[..., 1::2].clamp(-1, 1)
        return gate * (1.702 * gate).sigmoid() * (up + 1)

    layer = Layer(device)
    biases = {"bias13": torch.randn(4, 192, device=device), "bias2": torch.randn(4, 288, device=device) / 4}
    activation = gemm8.Activation(limit=1, alpha=1.702, beta=1, interleaved=True)
    layer.assert_result(gemm8.moe(*layer.operands, activation=activation, **biases), formula, **biases)


def test_codes_give_the_bits_of_their_floats(device):
    layer = Layer(device)
    codes, scale = gemm8.quantize(layer.x, FP8, "group")
    ref.assert_identical(
        gemm8.moe(codes, *layer.weights, *layer.route, scale_x=scale, batch_invariant=True),
        gemm8.moe(*layer.operands, batch_invariant=True),
    )


def test_slices_by_expert_sum_to_the_layer(device):
    layer = Layer(device)
    first = gemm8.moe(layer.x, *(part[1:3] for part in layer.weights), *layer.route, first_expert=1, out_dtype=F32)
    expert_map = torch.tensor([0, -1, -1, 1], device=device)
    rest = gemm8.moe(layer.x, *(part[::3] for part in layer.weights), *layer.route, expert_map=expert_map)
    none = gemm8.moe(layer.x, *(part[:0] for part in layer.weights), *layer.route)
    layer.assert_result(first + rest + none)


@pytest.mark.parametrize("n", [36, 67])
def test_grouped_mm(device, n):
    operands, w = grouped(device, n)
    a, bias = torch.tensor(ref.real(operands[0], operands[2], "group")), torch.randn(3, n, device=device)
    for given in bias, bias[0]:
        got = gemm8.grouped_mm(*operands, given, out_dtype=F32).cpu()
        assert got.shape == (20, n)
        for group, rows in (0, slice(0, 5)), (2, slice(5, 18)):
            error = got[rows] - a[rows] @ w[group].T - given.expand(3, n)[group].cpu()
            assert (error.abs() <= 2**-9 * a[rows].abs() @ w[group].abs().T).all()
        assert not got[18:].any()


def test_numpy():
    layer = Layer()
    weights = [part for pair in layer.stored for part in gemm8.pack_mxfp4(*(each.numpy() for each in pair))]
    got = gemm8.moe(layer.x.float().numpy(), *weights, *(part.numpy() for part in layer.route))
    assert all(isinstance(array, np.ndarray) for array in (*weights, got))
    layer.assert_result(torch.tensor(got))


def test_compile(device):
    layer, (groups, _) = Layer(device), grouped(device)

    def everything(x, ids, gates):
        second = gemm8.pack_mxfp4(*layer.stored[1])
        return gemm8.moe(x, *layer.weights[:2], *second, ids, gates), gemm8.grouped_mm(*groups)

    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in 7, 6:
            inputs = [part[:tokens].clone() for part in (layer.x, *layer.route)]
            for got, expected in zip(compiled(*inputs), everything(*inputs), strict=True):
                ref.assert_identical(got, expected)


@pytest.mark.parametrize("tokens", [2, 200])
def test_one_graph_serves_any_routing(gpu, tokens):
    assert_one_graph_serves_any_routing(Layer(gpu, tokens, experts=8))


def test_candidates_and_a_saved_plan(device, tmp_path):
    layer, (groups, _) = Layer(device), grouped(device)
    names = {
        "moe": gemm8.expert_candidates(*layer.operands),
        "grouped_mm": gemm8.candidates(*groups[:4], offsets=groups[4]),
    }
    for name in names["moe"]:
        layer.assert_result(gemm8.moe(*layer.operands, kernel=name))
    with gemm8.autotune(path=tmp_path / "plan.json"):
        layer.assert_result(gemm8.moe(*layer.operands))
        gemm8.grouped_mm(*groups)
    saved = json.loads((tmp_path / "plan.json").read_text())
    found = {(*entry["options"], entry["input"], entry["n"], entry["k"]) for entry in saved["entries"]}
    assert found == {("moe", "bfloat16 x mxfp4", 192, 288), ("grouped_mm", "float8_e4m3fn x mxfp4", 36, 160)}

    for entry in saved["entries"]:
        assert entry["kernel"] in names[entry["options"][0]]
        entry["kernel"] = names[entry["options"][0]][-1]
        entry.pop("kernel_us", None), entry.pop("default_us", None)
    gemm8.use_plan(gemm8.Plan.deserialize(json.dumps(saved).encode()))
    assert gemm8.expert_candidates(*layer.operands)[0] == names["moe"][-1]
    assert gemm8.candidates(*groups[:4], offsets=groups[4])[0] == names["grouped_mm"][-1]


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (TypeError, "blocks has type int8: expected uint8", lambda b, e: (b.view(INT8), e)),
        (TypeError, "exponents has type float32: expected uint8", lambda b, e: (b, e.float())),
        (ValueError, r"blocks has shape \[8, 32\]: expected \[E, R, K / 2\]", lambda b, e: (b[0], e[0])),
        (ValueError, r"blocks has shape \[2, 8, 2, 16\]: expected", lambda b, e: (b.view(2, 8, 2, 16), e)),
        (ValueError, r"blocks is \[2, 8, 24\]: .* K a multiple of 32", lambda b, e: (b[..., :24], e)),
        (ValueError, r"exponents is \[2, 8, 4\], but blocks .* \[2, 8, 2\]", lambda b, e: (b, e.repeat(1, 1, 2))),
    ],
)
def test_mistakes_in_packing_are_named(error, message, change):
    with pytest.raises(error, match=f"^pack_mxfp4: {message}"):
        gemm8.pack_mxfp4(*change(*checkpoint(2, 8, 64)))


def test_mistakes_in_layers_are_named():
    layer, out = Layer(), torch.zeros(9, 288)
    (w13, scale13, w2, scale2), (blocks, exponents) = layer.weights, layer.stored[0]
    fp8 = gemm8.quantize(torch.randn(4, 288, 96), FP8)
    shifted = torch.empty(w13.numel() + 8, dtype=BYTES)[8:].view_as(w13)
    for error, message, weights in [
        (TypeError, "scale13 has type uint8: expected float32, from pack_mxfp4", (blocks, exponents, w2, scale2)),
        (ValueError, "w13 .* to be the results of pack_mxfp4", (blocks, exponents.float(), w2, scale2)),
        (ValueError, "w13 .* to be the results of pack_mxfp4", (w13, scale2, w2, scale13)),
        (ValueError, "w13 .* to start on 16 bytes", (shifted, scale13, w2, scale2)),
        (TypeError, "w2 has type float8_e4m3fn, but w13 has mxfp4", (w13, scale13, *fp8)),
    ]:
        with pytest.raises(error, match=f"^moe: {message}"):
            gemm8.moe(layer.x, *weights, *layer.route, out=out)
    codes, scale = gemm8.quantize(layer.x, INT8)
    with pytest.raises(TypeError, match=r"^moe: x has type int8, but w13 is MXFP4"):
        gemm8.moe(codes, *layer.weights, *layer.route, scale_x=scale, out=out)
    assert not out.any()


def test_mistakes_in_products_are_named():
    (a, w, scale_a, scale_w, offsets), _ = grouped("cpu")
    blocks, exponents = checkpoint(3, 36, 160)
    with pytest.raises(TypeError, match=r"^grouped_mm: scale_w has type uint8: expected float32, from pack_mxfp4"):
        gemm8.grouped_mm(a, blocks, scale_a, exponents, offsets)
    with pytest.raises(TypeError, match=r"^grouped_mm: a has type int8, but w is MXFP4"):
        gemm8.grouped_mm(a.view(INT8), w, scale_a, scale_w, offsets)


def test_other_operators_refuse_packed_weights():
    layer, ((a, w, scale_a, scale_w, _), _) = Layer(), grouped("cpu")
    with pytest.raises(TypeError, match=r"^mlp: w13 has type uint8"):
        gemm8.mlp(layer.x, *(part[0] for part in layer.weights))
    with pytest.raises(TypeError, match=r"^batched_mm: w has type uint8"):
        gemm8.batched_mm(a.expand(3, -1, -1), w, torch.ones(1), scale_w)
    with pytest.raises(TypeError, match=r"^scaled_mm: w has type uint8"):
        gemm8.scaled_mm(a, w[0], scale_a, scale_w[0])
