"""The drop-in modules keep each peer's conventions."""

import numpy as np
import pytest
import reference as ref
import torch
import torch.distributed as dist
from reference import FP8, INT8

import gemm8
from gemm8.compat import fastdeploy, flashinfer, set_fast_accum, trtllm, vllm
from gemm8.compat.torch import _scaled_mm, scaled_mm

BF16 = torch.bfloat16


@pytest.mark.parametrize("dtype", [FP8, INT8])
def test_square_weights_are_read_each_peers_way(device, dtype):
    a, w, scale_a, scale_w = ref.random_product(dtype, 32, 32, 32, device=device)
    scale_a, scale_w, bias = scale_a.half(), scale_w.bfloat16(), torch.randn(32, dtype=BF16, device=device)
    for got in (
        vllm.cutlass_scaled_mm(a, w.T, scale_a.T, scale_w.flatten(), BF16, bias),
        vllm.cutlass_scaled_mm(a, w.T.contiguous(), scale_a, scale_w.T, BF16, bias[None]),
        fastdeploy.cutlass_scaled_mm(a, w, scale_a.flatten(), scale_w, BF16, bias),
        _scaled_mm(a, w.T, scale_a, scale_w.T, bias, out_dtype=BF16),
    ):
        ref.assert_product(got, a, w, scale_a, scale_w, bias)
    gemm = trtllm.fp8_rowwise_gemm if dtype == FP8 else trtllm.smooth_quant_gemm
    got = gemm(a.view(4, 8, 32), w, scale_a.view(4, 8, 1), scale_w.T, True, True)
    assert got.dtype == torch.float16
    ref.assert_product(got.view(32, 32), a, w, scale_a, scale_w)


# In the last three the grid of blocks has N elements, as a scale for each channel has.
@pytest.mark.parametrize(("m", "n", "k"), [(3, 256, 256), (1, 130, 100), (2, 2, 256), (1, 128, 16384), (2, 256, 16384)])
def test_block_scales(device, m, n, k):
    granularities = "group", "block"
    a, w, scale_a, scale_w = operands = ref.random_product(FP8, m, n, k, granularities, device)
    for got in (
        vllm.cutlass_scaled_mm(a, w.T, scale_a, scale_w.T, BF16),
        scaled_mm(a, w.T, scale_a, scale_w.T, out_dtype=BF16),
    ):
        ref.assert_product(got, *operands, granularities=granularities)


def test_dynamic_fp8(device):
    x = torch.randn(5, 64, device=device) * torch.tensor([0, 1e-7, 1, 1, 100], device=device)[:, None]
    limit = torch.tensor([2.0], device=device)
    ref.assert_quantized(vllm.scaled_fp8_quant(x, scale_ub=limit), x, FP8, "tensor")
    ref.assert_quantized(fastdeploy.scaled_fp8_quant(x, scale_ub=2.0), x, FP8, "tensor")
    ref.assert_quantized(fastdeploy.scaled_fp8_quant(x, None, None, 2.0, True), x, FP8, "row", amax_limit=2)
    ref.assert_quantized(fastdeploy.scaled_fp8_quant(x, None, None, -1, True), x, FP8, "row")
    codes, scale = vllm.scaled_fp8_quant(x, None, 17, limit, True)
    assert (codes.shape, scale.shape) == ((17, 64), (17, 1))
    ref.assert_quantized((codes[:5], scale[:5]), x, FP8, "row", amax_limit=2, min_scale=1 / (448 * 512))
    output = torch.empty(5, 64, dtype=FP8, device=device)
    assert vllm.scaled_fp8_quant(x, output=output)[0] is output


@pytest.mark.parametrize(
    ("granularity", "shape", "group_shape"),
    [("tensor", (), None), ("row", (256,), (1, -1)), ("group", (256, 2), None), ("block", (2, 2), (128, 128))],
)
def test_static_fp8(device, granularity, shape, group_shape):
    x, scale = torch.randn(256, 256, device=device), ref.random_scale(granularity, 256, 256, device).half().view(shape)
    codes, returned = vllm.scaled_fp8_quant(x, scale, 300, group_shape=group_shape)
    assert returned is scale
    assert codes.shape == (300, 256)
    np.testing.assert_array_equal(ref.matrix(codes[:256]), ref.code_values(x, FP8, ref.numbers(scale), granularity))


def test_int8(device):
    x, static = torch.randn(2, 3, 40, device=device), torch.tensor([0.01], device=device)
    codes, scale, zero_point = vllm.scaled_int8_quant(x)
    assert (scale.shape, zero_point) == ((6, 1), None)
    ref.assert_quantized((codes, scale), x, INT8, "row")
    codes, scale, _ = vllm.scaled_int8_quant(x, static)
    assert scale is static
    np.testing.assert_array_equal(ref.matrix(codes), ref.code_values(x, INT8, ref.numbers(static), "tensor"))


@pytest.mark.parametrize(
    ("leading", "column_major", "aligned", "strides"),
    [((), False, False, (3, 1)), ((), True, False, (1, 5)), ((), True, True, (1, 8)), ((2,), True, True, (24, 1, 8))],
)
def test_group_scales(device, leading, column_major, aligned, strides):
    x = torch.randn(*leading, 5, 384, device=device)
    x[..., :128] = 0
    result = vllm.per_token_group_quant_fp8(x, 128, column_major_scales=column_major, tma_aligned_scales=aligned)
    assert result[1].stride() == strides
    ref.assert_quantized(result, x, FP8, "group", min_scale=np.float32(1e-10) / np.float32(448))


@pytest.mark.parametrize("source", ref.FLOATS)
def test_trtllm_quantize_per_token(device, source):
    x = torch.randn(3, 40, device=device).to(source)
    x[0] = 0
    floor = np.float32(torch.tensor(1e-6, dtype=source).item()) / np.float32(127)
    ref.assert_quantized(trtllm.quantize_per_token(x), x, INT8, "row", min_scale=floor)
    _, scales, sums = trtllm.quantize_per_token(x, scale_dtype="float16", sum_per_token=True)
    assert scales.dtype == torch.float16
    np.testing.assert_allclose(ref.numbers(sums), ref.numbers(x).sum(1, keepdims=True), atol=1e-4)


def test_bmm(device):
    a, w = ref.random_codes(FP8, 3, 5, 48, device=device), ref.random_codes(FP8, 3, 20, 48, device=device)
    scale_a, scale_w = torch.tensor(0.5, device=device), torch.tensor([0.125], device=device)
    got = flashinfer.bmm_fp8(a, w.mT, scale_a, scale_w, BF16, backend="auto")
    for entry in range(3):
        ref.assert_product(got[entry], a[entry], w[entry], scale_a, scale_w, granularities=("tensor", "tensor"))


def test_fast_accumulation_is_asked_for():
    a, w, scale_a, scale_w = ref.random_product(FP8, 4, 16, 32)

    def is_fast(multiply, *arguments, **options):
        gemm8.use_plan(None)
        with flashinfer.autotune() as plan:
            multiply(a, w.T, scale_a, scale_w.T, *arguments, out_dtype=BF16, **options)
        return b"fast_accum" in plan.serialize()

    assert not is_fast(vllm.cutlass_scaled_mm)
    assert is_fast(scaled_mm, use_fast_accum=True)
    set_fast_accum(True)
    try:
        assert is_fast(vllm.cutlass_scaled_mm)
        assert not is_fast(scaled_mm)
    finally:
        set_fast_accum(False)


@pytest.mark.parametrize("granularities", [("tensor", "tensor"), ("row", "row"), ("group", "block")], ids="-".join)
def test_beside_torch_scaled_mm(gpu, granularities):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("PyTorch has all three kinds of scale on Hopper")
    a, w, scale_a, scale_w = operands = ref.random_product(FP8, 128, 256, 512, granularities, gpu)
    arguments = a, w.T, scale_a.T.contiguous().T, scale_w.T
    ref.assert_product(torch._scaled_mm(*arguments, out_dtype=BF16), *operands, granularities=granularities)
    ref.assert_product(scaled_mm(*arguments, out_dtype=BF16), *operands, granularities=granularities)


def test_fastdeploy_takes_the_grid_of_blocks_transposed(device):
    granularities = "group", "block"
    a, w, scale_a, scale_w = operands = ref.random_product(FP8, 8, 256, 384, granularities, device)
    ref.assert_product(fastdeploy.cutlass_scaled_mm(a, w, scale_a, scale_w.T, BF16), *operands, None, granularities)


def test_flashinfer_takes_its_newest_arguments(device):
    a, w, scale_a, scale_w = ref.random_product(FP8, 20, 48, 96, ("tensor", "tensor"), device)
    bias = torch.randn(48, dtype=BF16, device=device)
    options = {"bias": bias, "batch_invariant": True}
    with flashinfer.autotune(False, cuda_graph_profile_replays=3, tie_tolerance=0.01):
        got = flashinfer.bmm_fp8(a.expand(2, -1, -1), w.T.expand(2, -1, -1), scale_a, scale_w, BF16, **options)
    ref.assert_product(got[1], a, w, scale_a, scale_w, bias, ("tensor", "tensor"))


X, Q, ONE = torch.ones(4, 256), torch.ones(4, 4).to(FP8), torch.ones(1)
REFUSED = [
    (NotImplementedError, "UE8M0", lambda: vllm.per_token_group_quant_fp8(X, 128, use_ue8m0=True)),
    (NotImplementedError, "UE8M0", lambda: vllm.cutlass_scaled_mm(Q, Q, ONE.to(torch.float8_e8m0fnu), ONE, BF16)),
    (NotImplementedError, "groups of 64", lambda: vllm.per_token_group_quant_fp8(X, 64)),
    (NotImplementedError, r"\(4, 1\)", lambda: vllm.scaled_fp8_quant(X, X[0], group_shape=(-1, 1))),
    (NotImplementedError, r"\(1, 64\)", lambda: vllm.scaled_fp8_quant(X, torch.ones(4, 4))),
    (NotImplementedError, "clamp_val", lambda: trtllm.quantize_per_token(X, ONE)),
    (NotImplementedError, "padding", lambda: trtllm.embedding(ONE.int(), X, padding=X)),
    (NotImplementedError, "e5m2", lambda: scaled_mm(Q.to(torch.float8_e5m2), Q, ONE, ONE, out_dtype=BF16)),
    (NotImplementedError, "float8_e4m3fn results", lambda: scaled_mm(Q, Q, ONE, ONE)),
    (NotImplementedError, "scale_result", lambda: scaled_mm(Q, Q, ONE, ONE, None, ONE, BF16)),
    (NotImplementedError, "int32 results", lambda: trtllm.smooth_quant_gemm(Q, Q, ONE, ONE, False, False, "int32")),
    (NotImplementedError, "tuning_buckets", lambda: flashinfer.autotune(tuning_buckets=[1, 2])),
    (ValueError, "scales_a", lambda: trtllm.fp8_rowwise_gemm(Q, Q, ONE, ONE, True, False)),
    (ValueError, "scale_b", lambda: vllm.cutlass_scaled_mm(Q, Q, ONE, torch.ones(2, 2), BF16)),
    (ValueError, "scale_b", lambda: fastdeploy.cutlass_scaled_mm(Q, Q, ONE, torch.ones(3), BF16)),
    (ValueError, "group_shape", lambda: vllm.scaled_fp8_quant(X, torch.ones(4))),
    (ValueError, "B has shape", lambda: flashinfer.bmm_fp8(Q[None], Q.expand(2, 4, 4), ONE, ONE, BF16)),
    (ValueError, "backend", lambda: flashinfer.bmm_fp8(Q[None], Q[None], ONE, ONE, BF16, backend="triton")),
    (TypeError, "scale_a is float", lambda: vllm.cutlass_scaled_mm(Q, Q, 1.0, ONE, BF16)),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSED, ids=[refused[1] for refused in REFUSED])
def test_what_cannot_be_honoured_raises(error, message, call):
    with pytest.raises(error, match=message):
        call()


def look_up_on_a_rank(rank, rendezvous):
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    table, scale = torch.arange(-30, 30, dtype=INT8).view(10, 6), torch.arange(1.0, 11).half()
    ids, rows, columns = torch.tensor([[9, 0], [4, 5]]), slice(5 * rank, 5 * rank + 5), slice(3 * rank, 3 * rank + 3)
    expected = (table * scale[:, None])[ids]
    ref.assert_identical(trtllm.embedding(ids, table[rows], 2, dist.group.WORLD, 0, rank, scale[rows]), expected)
    ref.assert_identical(trtllm.embedding(ids, table[:, columns], 2, sharding_dim=1, per_token_scale=scale), expected)
    dist.destroy_process_group()


@pytest.mark.slow
def test_trtllm_embedding_over_two_ranks(tmp_path):
    torch.multiprocessing.spawn(look_up_on_a_rank, (tmp_path / "rendezvous",), nprocs=2)
