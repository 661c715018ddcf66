"""What Python adds to each operator: shapes, defaults and the reading of scales."""

import numpy as np
import pytest
import reference as ref
import torch
from reference import FP8, INT8

import gemm8


@pytest.mark.parametrize(
    ("shape", "scale_shapes"),
    [
        ((300,), [(1,), (1,), (3,), (1, 3)]),
        ((130, 300), [(1,), (130, 1), (130, 3), (2, 3)]),
        ((2, 1, 3, 1, 25, 129), [(1,), (2, 1, 3, 1, 25, 1), (2, 1, 3, 1, 25, 2), (2, 2)]),
        ((0, 300), [(1,), (0, 1), (0, 3), (0, 3)]),
        ((4, 0), [(1,), (4, 1), (4, 0), (1, 0)]),
    ],
)
def test_scale_shapes(device, shape, scale_shapes):
    x = torch.randn(shape, device=device)
    for granularity, scale_shape in zip(ref.GRANULARITIES, scale_shapes, strict=True):
        codes, scale = gemm8.quantize(x, "fp8", granularity)
        assert scale.shape == scale_shape
        ref.assert_quantized((codes, scale), x, FP8, granularity)
        expected = ref.real(codes, scale, granularity).astype(np.float32)
        np.testing.assert_array_equal(ref.matrix(gemm8.dequantize(codes, scale, "float32")), expected)


@pytest.mark.parametrize("granularity", ref.GRANULARITIES)
def test_a_static_scale_is_read_off_its_shape_and_returned(device, granularity):
    x, scale = torch.randn(130, 300, device=device), ref.random_scale(granularity, 130, 300, device)
    codes, returned = gemm8.quantize(x, INT8, scale=scale)
    assert returned is scale
    np.testing.assert_array_equal(ref.matrix(codes), ref.code_values(x, INT8, ref.numbers(scale), granularity))


def test_row_scales_may_be_flat_or_folded(device):
    a, w, scale_a, scale_w = ref.random_product(INT8, 6, 5, 64, device=device)
    expected = gemm8.scaled_mm(a, w, scale_a, scale_w).view(2, 3, 5)
    for shape in (6,), (6, 1), (2, 3, 1):
        ref.assert_identical(gemm8.scaled_mm(a.view(2, 3, 64), w, scale_a.view(shape), scale_w.flatten()), expected)


def test_a_stated_granularity_settles_rows_or_blocks(device):
    granularities = "group", "block"
    operands = a, w, _, scale_w = ref.random_product(INT8, 3, 2, 256, granularities, device)
    ref.assert_product(gemm8.scaled_mm(*operands, granularity_w="block"), *operands, None, granularities)
    weight = gemm8.dequantize(w, scale_w, torch.float32, granularity="block")
    np.testing.assert_array_equal(ref.matrix(weight), ref.real(w, scale_w, "block").astype(np.float32))
    ids = torch.arange(2, device=a.device)
    ref.assert_identical(gemm8.embedding(ids, w, scale_w, out_dtype="float32", granularity="block"), weight)


def test_limits(device):
    x = torch.randn(9, 70, device=device) * torch.logspace(-4, 2, 9, device=device)[:, None]
    for limit in 3, 3.0, np.float32(3), torch.tensor(3.0, device=device):
        result = gemm8.quantize(x, INT8, amax_limit=limit, min_scale=1e-4)
        ref.assert_quantized(result, x, INT8, "row", amax_limit=3, min_scale=1e-4)


@pytest.mark.parametrize(
    ("granularity_w", "options", "granularity_x"),
    [
        ("tensor", {}, "row"),
        ("row", {"amax_limit": 1.5, "min_scale": 0.01}, "row"),
        ("group", {}, "group"),
        ("block", {}, "group"),
        ("block", {"granularity_a": "tensor"}, "tensor"),
    ],
)
def test_linear_quantizes_and_multiplies(device, granularity_w, options, granularity_x):
    x, bias = torch.randn(2, 3, 300, device=device), torch.randn(140, device=device)
    w, scale_w = gemm8.quantize(torch.randn(140, 300, device=device), INT8, granularity_w)
    limits = {name: value for name, value in options.items() if name != "granularity_a"}
    a, scale_a = gemm8.quantize(x, INT8, granularity_x, **limits)
    for got in gemm8.linear(x, w, scale_w, bias, **options), gemm8.linear(x, w, scale_w, bias, scale_x=scale_a):
        ref.assert_product(got, a, w, scale_a, scale_w, bias, (granularity_x, granularity_w))


def test_result_types(device):
    a, w, scale_a, scale_w = operands = ref.random_product(FP8, 2, 3, 16, device=device)
    x, ids = torch.ones(2, 16, dtype=torch.float16, device=device), torch.tensor(1, device=device)
    assert gemm8.scaled_mm(*operands).dtype == gemm8.embedding(ids, w, scale_w).dtype == torch.bfloat16
    assert gemm8.linear(x, w, scale_w).dtype == gemm8.embedding(ids, x).dtype == torch.float16
    assert gemm8.linear(x, w, scale_w, out_dtype="float32").dtype == torch.float32
    assert gemm8.dequantize(a, scale_a, torch.float16).dtype == torch.float16
    out = torch.empty(2, 3, device=device)
    assert gemm8.scaled_mm(*operands, out=out, out_dtype="float16") is out


@pytest.mark.parametrize("dtype", [FP8, INT8])
@pytest.mark.parametrize("quantizes", [False, True])
def test_every_candidate_can_be_forced(device, dtype, quantizes):
    x = torch.randn(19, 256, device=device)
    a, scale_a = gemm8.quantize(x, dtype)
    w, scale_w = gemm8.quantize(torch.randn(72, 256, device=device), dtype)
    arguments = (x, w, scale_w) if quantizes else (a, w, scale_a, scale_w)
    multiply = gemm8.linear if quantizes else gemm8.scaled_mm
    names = gemm8.candidates(x, w, None, scale_w) if quantizes else gemm8.candidates(*arguments)
    ref.assert_identical(multiply(*arguments, kernel=names[0]), multiply(*arguments))
    for name in names:
        ref.assert_product(multiply(*arguments, kernel=name), a, w, scale_a, scale_w)


def test_parameters_go_in(device):
    layer = torch.nn.Linear(32, 8, device=device)
    w, scale_w = gemm8.quantize(layer.weight, INT8)
    x = torch.randn(2, 5, 32, device=device, requires_grad=True)[:, 1:]
    got = gemm8.linear(x, w, scale_w, layer.bias)
    torch.testing.assert_close(got, layer(x), atol=0.03, rtol=0)


def test_pytorch_counts_the_writes():
    x, out, residual = (torch.randn(4, 4) for _ in range(3))
    codes, scale = torch.empty(4, 4, dtype=INT8), torch.empty(4, 1)
    gemm8.rms_norm_quantize(x, x[0], INT8, residual=residual, out=codes, out_scale=scale)
    gemm8.linear(x, codes, scale, out=out)
    assert [tensor._version for tensor in (x, residual, codes, scale, out)] == [0, 1, 1, 1, 1]
    with torch.inference_mode():
        gemm8.linear(x, codes, scale, out=torch.empty(4, 4))


def test_results_follow_the_input_and_not_the_default_device():
    x = torch.ones(2, 4)
    with torch.device("meta"):
        assert gemm8.linear(x, *gemm8.quantize(x, INT8)).device == x.device


def test_results_belong_to_pytorchs_allocator(device):
    assert gemm8.quantize(torch.ones(2, 2, device=device), INT8)[0].untyped_storage().resizable()


def test_ids_of_any_shape_and_layout(device):
    table, ids = torch.randn(20, 9, device=device), torch.randint(-5, 40, (3, 4, 5), device=device)
    for view in ids, ids[:, 1:, ::2], ids.mT.int(), ids[0, 0, 0], ids[:0]:
        held = (view >= 10) & (view < 30)
        expected = table[(view - 10).clamp(0, 19).long()] * held[..., None]
        ref.assert_identical(gemm8.embedding(view, table, first_id=10), expected)


@pytest.mark.parametrize("granularity", ["row", "group"])
@pytest.mark.parametrize("layout", ["contiguous", "inner"])
def test_rms_norm(device, granularity, layout):
    x, residual = torch.randn(2, 2, 3, 200, dtype=torch.float16, device=device)
    weight, residual = torch.rand(200, dtype=x.dtype, device=device), ref.laid_out(residual, layout)
    h = x + residual
    codes, scale = gemm8.rms_norm_quantize(x, weight, INT8, granularity, eps=0.5, residual=residual)
    ref.assert_identical(residual, h)
    expected = ref.matrix(h) / np.sqrt((ref.matrix(h) ** 2).mean(1, keepdims=True) + 0.5) * ref.numbers(weight)
    np.testing.assert_allclose(ref.real(codes, scale, granularity), expected, rtol=2e-3, atol=scale.max().item() / 2)
    ref.assert_identical(gemm8.rms_norm_quantize(h, weight, INT8, granularity, eps=0.5)[0], codes)


@pytest.mark.parametrize("granularity", ["row", "group"])
def test_silu_mul_of_two_halves(device, granularity):
    gate, up = torch.randn(2, 3, 400, device=device).chunk(2, -1)
    codes, scale = gemm8.silu_mul_quantize(gate, up, INT8, granularity)
    expected = ref.matrix(gate) / (1 + np.exp(-ref.matrix(gate))) * ref.matrix(up)
    np.testing.assert_allclose(ref.real(codes, scale, granularity), expected, rtol=1e-5, atol=scale.max().item() / 2)


def test_offsets_past_2_to_the_31(gpu):
    x = torch.empty(3, 2**30 + 64, dtype=torch.float16, device=gpu)[:, :256].normal_()
    codes = torch.empty(3, 2**31 + 64, dtype=INT8, device=gpu)[:, :256]
    _, scale = result = gemm8.quantize(x, INT8, out=codes)
    ref.assert_quantized(result, x, INT8, "row")
    for name in gemm8.candidates(codes, codes, scale, scale, out=x[:, :3]):
        ref.assert_product(
            gemm8.scaled_mm(codes, codes, scale, scale, out=x[:, :3], kernel=name), *[codes] * 2, scale, scale
        )
    ref.assert_identical(gemm8.embedding(torch.tensor([2], device=gpu), x), x[2:])


def test_an_infinite_gate_saturates_under_a_static_scale(device):
    gate, one = torch.full((1, 16), torch.inf, device=device), torch.ones(1, 16, device=device)
    assert (gemm8.silu_mul_quantize(gate, one, INT8, scale=one[0, :1])[0] == 127).all()
