"""Random shapes, layouts and types, against the reference."""

import numpy as np
import reference as ref
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gemm8

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)

sizes = st.sampled_from([0, 1, 2, 15, 16, 17, 64, 127, 128, 129, 256]) | st.integers(0, 300)
leading = st.tuples(sizes) | st.lists(st.integers(0, 5), max_size=3).map(tuple)
formats = st.sampled_from([ref.FP8, ref.INT8])
floats = st.sampled_from(ref.FLOATS)
granularities = st.sampled_from(ref.GRANULARITIES)


def layouts(count):
    return st.tuples(*[st.sampled_from(ref.LAYOUTS)] * count)


@quick
@given(leading, sizes, floats, formats, granularities, st.integers(-12, 12), layouts(3))
def test_quantize(device, leading, k, source, dtype, granularity, exponent, layouts):
    x = ref.laid_out((torch.randn(*leading, k) * 2.0**exponent).to(device, source), layouts[0])
    codes, scale = gemm8.quantize(x, dtype, granularity)
    parts = zip(codes, scale, x, strict=True) if granularity == "block" and x.ndim == 3 else [(codes, scale, x)]
    for *result, matrix in parts:
        ref.assert_quantized(result, matrix, dtype, granularity)

    out, out_scale = ref.laid_out(torch.zeros_like(codes), layouts[1]), ref.laid_out(scale * 0, layouts[2])
    gemm8.quantize(x, dtype, granularity, out=out, out_scale=out_scale)
    for got, expected in (out, codes), (out_scale, scale):
        ref.assert_identical(got, expected)
        ref.assert_surroundings_untouched(got)


@quick
@given(leading, sizes, sizes, formats, st.tuples(granularities, granularities), floats, st.none() | floats, layouts(6))
def test_scaled_mm(device, leading, n, k, dtype, granularities, out_type, bias_type, layouts):
    a, *rest = ref.random_product(dtype, int(np.prod(leading)), n, k, granularities, device)
    operands = [a.view(*leading, k), *rest] + ([torch.randn(n).to(device, bias_type)] if bias_type else [])
    operands = [ref.laid_out(operand, layout) for operand, layout in zip(operands, layouts, strict=False)]
    out = ref.laid_out(torch.zeros(*leading, n, dtype=out_type, device=device), layouts[-1])
    options = {"out": out, "granularity_a": granularities[0], "granularity_w": granularities[1]}
    names = gemm8.candidates(*operands, **options)
    for name in None, names[torch.randint(len(names), ())]:
        out.fill_(float("nan"))
        gemm8.scaled_mm(*operands, kernel=name, **options)
        ref.assert_product(out, *operands, granularities=granularities)
    ref.assert_surroundings_untouched(out)


@quick
@given(leading, sizes, sizes, floats, formats, st.tuples(granularities, granularities), layouts(1))
def test_linear(device, leading, n, k, source, dtype, granularities, layouts):
    x = ref.laid_out(torch.randn(*leading, k).to(device, source), layouts[0])
    w, scale_w = ref.random_codes(dtype, n, k, device=device), ref.random_scale(granularities[1], n, k, device)
    got = gemm8.linear(x, w, scale_w, granularity_a=granularities[0], granularity_w=granularities[1])
    a, scale_a = gemm8.quantize(x.reshape(int(np.prod(leading)), k), dtype, granularities[0])
    ref.assert_product(got, a.view(x.shape), w, scale_a, scale_w, granularities=granularities)


@quick
@given(leading, sizes, sizes, formats, granularities, st.integers(0, 2**40), layouts(3))
def test_embedding(device, leading, rows, width, dtype, granularity, first_id, layouts):
    table = ref.laid_out(ref.random_codes(dtype, rows, width, device=device), layouts[0])
    scale = ref.laid_out(ref.random_scale(granularity, rows, width, device), layouts[1])
    local = torch.randint(-2, rows + 2, leading)
    out = ref.laid_out(torch.full((*leading, width), float("nan"), device=device), layouts[2])
    gemm8.embedding((local + first_id).to(device), table, scale, first_id=first_id, out=out, granularity=granularity)
    padded = np.pad(ref.real(table, scale, granularity).astype(np.float32), ((2, 2), (0, 0)))
    np.testing.assert_array_equal(ref.numbers(out), padded[local.numpy() + 2])
    ref.assert_surroundings_untouched(out)
