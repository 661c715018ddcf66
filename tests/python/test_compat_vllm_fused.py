"""vLLM's fused quantizers keep its shapes, layouts and floors."""

import pytest
import reference as ref
import torch
from reference import FP8, INT8

from gemm8.compat import vllm

FLOORS = {FP8: 1 / (448 * 512), INT8: torch.finfo(torch.float32).eps}


def rms_norm(h, weight):
    return h * (h.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


def assert_stands_for(result, expected, dtype, granularity, **limits):
    codes, scale = result
    assert (codes.dtype, codes.shape) == (dtype, expected.shape)
    scales = ref.dynamic_scale(expected, dtype, granularity, min_scale=FLOORS[dtype], **limits)
    assert ref.numbers(scale).ravel() == pytest.approx(scales, rel=1e-5)
    if not limits:
        assert ref.real(codes, scale, granularity) == pytest.approx(ref.matrix(expected), rel=2**-4, abs=0.05)


def tokens(device):
    x = torch.randn(2, 3, 256, device=device)
    x[0, 1] = 0
    return x, torch.rand(256, device=device) + 0.5


@pytest.mark.parametrize("dtype", [FP8, INT8])
def test_rms_norm_by_token(device, dtype):
    x, weight = tokens(device)
    result = vllm.rms_norm_dynamic_per_token_quant(x, weight, 1e-5, dtype)
    assert result[1].shape == (6, 1)
    assert_stands_for(result, rms_norm(x, weight), dtype, "row")

    residual, limit = torch.randn_like(x), torch.tensor([2.0], device=device)
    total = x + residual
    result = vllm.rms_norm_dynamic_per_token_quant(x, weight, 1e-5, dtype, limit, residual)
    assert torch.equal(residual, total)
    assert_stands_for(result, rms_norm(total, weight), dtype, "row", amax_limit=2)


@pytest.mark.parametrize(
    ("transposed", "alignment", "shape", "strides"),
    [(False, 4, (6, 2), (2, 1)), (True, 0, (6, 2), (1, 6)), (True, 4, (2, 3, 2), (8, 1, 4))],
)
def test_rms_norm_by_group(device, transposed, alignment, shape, strides):
    x, weight = tokens(device)
    result = vllm.rms_norm_per_block_quant(x, weight, 1e-5, FP8, [1, 128], None, None, transposed, alignment)
    assert (result[1].shape, result[1].stride()) == (shape, strides)
    assert_stands_for(result, rms_norm(x, weight), FP8, "group")


@pytest.mark.parametrize(("transposed", "strides"), [(False, (2, 1)), (True, (1, 5))])
def test_silu_and_mul(device, transposed, strides):
    x = torch.randn(5, 512, device=device)
    result = vllm.silu_and_mul_per_block_quant(x, 128, FP8, is_scale_transposed=transposed)
    assert result[1].stride() == strides
    assert_stands_for(result, torch.nn.functional.silu(x[:, :256]) * x[:, 256:], FP8, "group")


def test_refusals():
    x, weight = tokens("cpu")
    with pytest.raises(NotImplementedError, match="groups of"):
        vllm.rms_norm_per_block_quant(x, weight, 1e-5, FP8, [1, 64])
    with pytest.raises(NotImplementedError, match="groups of"):
        vllm.silu_and_mul_per_block_quant(x[0], 64, FP8)
    with pytest.raises(ValueError, match="even number"):
        vllm.silu_and_mul_per_block_quant(x[0, :, 1:], 128, FP8)
    with pytest.raises(TypeError, match="quant_dtype is float16"):
        vllm.rms_norm_dynamic_per_token_quant(x, weight, 1e-5, torch.float16)


def test_which_cards_have_fp8_products():
    for supports in vllm.cutlass_scaled_mm_supports_fp8, vllm.cutlass_scaled_mm_supports_block_fp8:
        assert [supports(capability) for capability in (-1, 75, 80, 90, 120)] == [False, False, True, True, True]
    assert not vllm.cutlass_group_gemm_supported(90)
