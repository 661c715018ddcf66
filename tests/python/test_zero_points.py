"""Asymmetric INT8 activations: the quantizers against docs/arithmetic.md, and every kernel to the bit."""

import numpy as np
import pytest
import reference as ref
import torch
from reference import FP8, INT8

import gemm8
from gemm8.compat import vllm

INT32 = torch.int32


def expected_map(x, amax_limit=np.inf, min_scale=2.0**-126):
    values = ref.matrix(x).astype(np.float32).clip(-amax_limit, amax_limit)
    low, high = values.min(1, keepdims=True), values.max(1, keepdims=True)
    steps = np.float32(np.clip((2**24 - 1) // x.shape[-1], 128, 65536))
    scale = np.maximum((high - low) / np.float32(255), np.maximum(-low, high) / steps).clip(np.float32(min_scale))
    return scale, -128 - np.rint(low / scale)


def assert_codes(codes, x, scale, zero_point):
    expected = (np.rint(ref.matrix(x).astype(np.float32) / scale) + zero_point).clip(-128, 127)
    np.testing.assert_array_equal(ref.matrix(codes), expected)


def assert_quantized(result, x, **limits):
    codes, scale, zero_point = result
    assert (codes.dtype, zero_point.dtype, zero_point.shape) == (INT8, INT32, (*x.shape[:-1], 1))
    expected = expected_map(x, **limits)
    np.testing.assert_array_equal(ref.matrix(scale), expected[0])
    np.testing.assert_array_equal(ref.matrix(zero_point), expected[1])
    assert_codes(codes, x, *expected)


def rows_of_every_kind(rows, k, dtype, device):
    """Centred, one-sided, far from zero, constant and zero."""
    spread = torch.tensor([1.0, 1, 3, 0.01, 0, 0]).repeat(rows)[:rows, None]
    centre = torch.tensor([0.0, 9, -40, 100, -2.5, 0]).repeat(rows)[:rows, None]
    return (torch.randn(rows, k) * spread + centre).to(device, dtype)


@pytest.mark.parametrize("dtype", ref.FLOATS)
@pytest.mark.parametrize(("rows", "k"), [(7, 1), (13, 72), (6, 131), (300, 520), (6, 4104), (6, 70000)])
def test_quantizing_by_token_and_statically(device, dtype, rows, k):
    x = rows_of_every_kind(rows, k, dtype, device)
    codes, scale, zero_point = result = gemm8.quantize(x, INT8, symmetric=False)
    assert_quantized(result, x)
    assert ((x.float() - (codes - zero_point) * scale).abs() <= scale * 1.01).all()
    assert_quantized(gemm8.quantize(x.T.contiguous().T, INT8, symmetric=False), x)
    limits = {"amax_limit": 8.0, "min_scale": 0.001}
    assert_quantized(gemm8.quantize(x, INT8, symmetric=False, **limits), x, **limits)

    assert torch.equal(gemm8.quantize(x, INT8, scale=scale, zero_point=zero_point)[0], codes)
    static = {"scale": torch.tensor([0.5], device=device), "zero_point": torch.tensor(-37, dtype=INT32, device=device)}
    codes, *returned = gemm8.quantize(x, INT8, **static)
    assert all(got is given for got, given in zip(returned, static.values(), strict=True))
    assert_codes(codes, x, np.float32(0.5), -37)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("k", [64, 67])
def test_garbage_stays_in_its_row_and_huge_rows_are_finite(device, k, dtype):
    x = torch.randn(6, k, dtype=dtype, device=device)
    x[0, 3], x[1, 5], x[2, 0], x[3, 1], x[3, 2] = torch.nan, -torch.inf, -torch.nan, 3e38, -3e38
    codes, scale, zero_point = gemm8.quantize(x, INT8, symmetric=False)
    assert scale.isfinite().flatten().tolist() == [False] * 3 + [True] * 3
    assert zero_point[:3].tolist() == [[0]] * 3
    assert (codes[3, 1], codes[3, 2]) == (127, -128)
    assert_quantized((codes[4:], scale[4:], zero_point[4:]), x[4:])


def test_empty_rows_and_no_rows(device):
    assert gemm8.quantize(torch.ones(0, 8, device=device), INT8, symmetric=False)[2].shape == (0, 1)
    assert gemm8.quantize(torch.ones(2, 0, device=device), INT8, symmetric=False)[2].tolist() == [[-128]] * 2


def test_after_a_producer(device):
    x, other = torch.randn(2, 2, 3, 264, device=device)
    for (codes, scale, zero_point), values in (
        (gemm8.silu_mul_quantize(x, other, INT8, symmetric=False), torch.nn.functional.silu(x) * other),
        (gemm8.rms_norm_quantize(x, other[0, 0], INT8, symmetric=False), torch.rms_norm(x, [264], other[0, 0], 1e-6)),
    ):
        torch.testing.assert_close(scale, (values.amax(-1, True) - values.amin(-1, True)) / 255)
        assert ((values - (codes - zero_point) * scale).abs() <= scale).all()


def exact_product(a, zero_point, w, scale_a, scale_w, bias, dtype):
    """With scales that are powers of two, one rounding of a float64 is the fused multiply-add."""
    sums = ((a.double() - zero_point) @ w.double().T).float()
    return (sums.double() * (scale_a * scale_w.T) + bias).float().to(dtype)


@pytest.mark.parametrize("by_token", [True, False], ids=["token", "tensor"])
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [
        (1, 1, 1, torch.float32),
        (5, 203, 1031, torch.float16),
        (16, 272, 2304, torch.float32),
        (61, 136, 400, torch.bfloat16),
        (300, 528, 1024, torch.bfloat16),
        (131, 75, 272, torch.float32),
    ],
)
def test_every_kernel_gives_the_same_bits(device, m, n, k, dtype, by_token):
    a, w = ref.random_codes(INT8, m, k, device=device), ref.random_codes(INT8, n, k, device=device)
    rows = m if by_token else 1
    scale_a, scale_w = (2.0 ** torch.randint(-12, -8, (count, 1)).to(device) for count in (rows, n))
    zero_point = torch.randint(-3000, 3000, (rows, 3), dtype=INT32, device=device)[:, 1:2]
    step = 2 if m == 61 else 1
    sums = w.sum(1, dtype=INT32).repeat_interleave(step)[::step]
    bias = torch.randn(n, device=device)
    expected = exact_product(a, zero_point, w, scale_a, scale_w, bias, dtype)
    options = {"zero_point": zero_point, "weight_sums": sums, "out_dtype": dtype}
    kernels = gemm8.candidates(a, w, scale_a, scale_w, bias, **options)
    if sums.is_contiguous():
        assert kernels[0] == gemm8.candidates(a, w, scale_a, scale_w, bias, out_dtype=dtype)[0]
    wrong = [
        kernel
        for kernel in kernels
        if not torch.equal(gemm8.scaled_mm(a, w, scale_a, scale_w, bias, kernel=kernel, **options), expected)
    ]
    assert not wrong


def test_a_weight_that_is_copied_in_panels(gpu):
    a, w = ref.random_codes(INT8, 3, 4096, device=gpu), ref.random_codes(INT8, 4096, 9000, device=gpu).T
    one, zero_point = torch.ones(1, 1, device=gpu), torch.tensor([[5], [-100], [77]], dtype=INT32, device=gpu)
    got = gemm8.scaled_mm(a, w, one, one, zero_point=zero_point, weight_sums=w.sum(1, dtype=INT32))
    assert torch.equal(got, exact_product(a, zero_point, w, one, one, 0, got.dtype))


@pytest.mark.parametrize("k", [300, 14336, 131071])
def test_a_computed_zero_point_never_overflows_the_sum(device, k):
    x, w = torch.tensor([[3.0], [-3.0]], device=device).repeat(1, k), torch.full((8, k), -128, dtype=INT8).to(device)
    got = gemm8.linear(x, w, torch.ones(1, device=device), weight_sums=w.sum(1, dtype=INT32))
    torch.testing.assert_close(got, x @ w.float().T, rtol=1e-2, atol=0)


@pytest.mark.parametrize("static", [False, True])
def test_linear_is_quantize_and_then_the_product(device, static):
    x = rows_of_every_kind(18, 264, torch.bfloat16, device).view(2, 9, 264)
    w, scale_w = gemm8.quantize(torch.randn(40, 264, device=device), INT8)
    scale, zero_point = torch.tensor([0.3], device=device), torch.tensor([-20], dtype=INT32, device=device)
    given = {"zero_point": zero_point if static else None, "weight_sums": w.sum(1, dtype=INT32)}

    def both(x):
        a, *found = gemm8.quantize(
            x, INT8, symmetric=False, scale=scale if static else None, zero_point=given["zero_point"]
        )
        in_steps = gemm8.scaled_mm(a, w, found[0], scale_w, **given | {"zero_point": found[1]})
        return in_steps, gemm8.linear(x, w, scale_w, scale_x=scale if static else None, **given)

    expected, got = both(x)
    assert torch.equal(got, expected)
    with gemm8.autotune():
        assert torch.equal(both(x)[1], expected)
    assert all(torch.equal(got, expected) for got in torch.compile(both, fullgraph=True, backend="aot_eager")(x))


def test_numpy_arrays():
    x = torch.randn(4, 40)
    assert_quantized([torch.from_numpy(array) for array in gemm8.quantize(x.numpy(), "int8", symmetric=False)], x)


def test_vllm_by_token_and_with_a_static_zero_point_folded_in(device):
    x, w = torch.rand(2, 5, 256, device=device) + 1, ref.random_codes(INT8, 48, 256, device=device)
    scale_w, bias, sums = torch.full((48, 1), 0.25).to(device), torch.randn(48).to(device), w.sum(1, dtype=INT32)[None]
    a, scale, azp = vllm.scaled_int8_quant(x, symmetric=False)
    assert_quantized((a.view(10, 256), scale, azp), x.view(10, 256))
    got = vllm.cutlass_scaled_mm_azp(a, w.T, scale, scale_w, torch.float16, sums, azp, bias)
    ref.assert_product(got, a - azp.view(2, 5, 1), w, scale, scale_w, bias)

    scale, azp = torch.tensor([[2.0**-6]], device=device), torch.tensor([-99], dtype=INT32, device=device)
    a, *returned = vllm.scaled_int8_quant(x, scale, azp, symmetric=False)
    assert returned[0] is scale
    assert returned[1] is azp
    assert_codes(a, x, np.float32(2.0**-6), -99)
    got = vllm.cutlass_scaled_mm_azp(a, w.T, scale, scale_w, torch.float32, azp * sums, bias=bias)
    assert torch.equal(got, exact_product(a, azp, w, scale, scale_w, bias, torch.float32))


X, A, ONE, Z = torch.ones(4, 256), torch.ones(4, 256, dtype=INT8), torch.ones(1), torch.zeros(4, dtype=INT32)
GROUPS = torch.ones(4, 2)
REFUSED = [
    (TypeError, "need int8", lambda: gemm8.quantize(X, FP8, symmetric=False)),
    (ValueError, "dynamic group scales", lambda: gemm8.quantize(X, INT8, "group", symmetric=False)),
    (ValueError, "dynamic tensor scales", lambda: gemm8.linear(X, A, ONE, weight_sums=Z, granularity_a="tensor")),
    (ValueError, "expected zero_point beside", lambda: gemm8.quantize(X, INT8, scale=ONE, symmetric=False)),
    (ValueError, "without scale", lambda: gemm8.quantize(X, INT8, zero_point=Z)),
    (ValueError, r"expected \[4\]", lambda: gemm8.quantize(X, INT8, out_zero_point=Z[:1])),
    (ValueError, "overlaps", lambda: gemm8.quantize(X, INT8, out_scale=Z.view(torch.float32), out_zero_point=Z)),
    (TypeError, "weight_sums is None", lambda: gemm8.scaled_mm(A, A, ONE, ONE, zero_point=Z)),
    (ValueError, "expected zero_point too", lambda: gemm8.scaled_mm(A, A, ONE, ONE, weight_sums=Z)),
    (TypeError, "zero_point has type int8", lambda: gemm8.scaled_mm(A, A, ONE, ONE, zero_point=A[0], weight_sums=Z)),
    (ValueError, "zero_point has shape", lambda: gemm8.scaled_mm(A, A, ONE, ONE, zero_point=Z[:3], weight_sums=Z)),
    (ValueError, "weight_sums has shape", lambda: gemm8.scaled_mm(A, A, ONE, ONE, zero_point=Z, weight_sums=Z[:1])),
    (ValueError, "are group scales", lambda: gemm8.scaled_mm(A, A, ONE, GROUPS, zero_point=Z, weight_sums=Z)),
    (ValueError, "computes the scales", lambda: gemm8.linear(X, A, ONE, zero_point=Z, weight_sums=Z)),
    (ValueError, "expected an azp", lambda: vllm.scaled_int8_quant(X, ONE, symmetric=False)),
    (ValueError, "expected no azp", lambda: vllm.scaled_int8_quant(X, ONE, Z[:1])),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSED, ids=[refused[1] for refused in REFUSED])
def test_refusals(error, message, call):
    with pytest.raises(error, match=message):
        call()
