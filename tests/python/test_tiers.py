"""The library's tier, which is the default on every card but Hopper. A process reads GEMM8_TIER once."""

import os
import subprocess
import sys

import pytest
import reference as ref
import torch
from reference import FP8, INT8

import gemm8


def test_hopper_alone_has_tuned_kernels(gpu):
    usual = "tuned" if torch.cuda.get_device_capability() == (9, 0) else os.environ.get("GEMM8_TIER") or "library"
    assert gemm8.gpu_tier() == ("library" if os.environ.get("GEMM8_TIER") == "library" else usual)


def test_a_missing_gpu_has_no_tier():
    with pytest.raises(RuntimeError, match="gpu_tier: "):
        gemm8.gpu_tier(4000)


def test_the_librarys_tier(gpu):
    subprocess.run([sys.executable, __file__], env=os.environ | {"GEMM8_TIER": "library"}, check=True)


def check_exact_panels():
    """Two panels of tokens by two of channels, the last of each shorter, against our own kernel's bits."""
    a, w, scale_a, scale_w = ref.random_product(INT8, 4301, 15004, 272, device="cuda")
    arguments = a, w, scale_a, scale_w, torch.randn(len(w), device="cuda")
    zero_point = torch.randint(-200, 200, scale_a.shape, dtype=torch.int32, device="cuda")
    for options in {}, {"zero_point": zero_point, "weight_sums": w.sum(1, dtype=torch.int32), "out_dtype": "float32"}:
        assert gemm8.candidates(*arguments, **options)[0] == "cublaslt.epilogue"
        expected = gemm8.scaled_mm(*arguments, kernel="sm80.prefill.128x128", **options)
        assert torch.equal(gemm8.scaled_mm(*arguments, **options), expected)


def check_longest_sum():
    a, one = torch.full((24, 131056), -128, dtype=INT8, device="cuda"), torch.ones(1, device="cuda")
    a[:, 0] = 1
    got = gemm8.scaled_mm(a, a, one, one, out_dtype="float32", kernel="cublaslt.epilogue")
    assert (got == torch.tensor(131055 * 128 * 128 + 1).float()).all()


def check_graphs_and_tuning(dtype, granularities, kernel):
    a, w, scale_a, scale_w = operands = ref.random_product(dtype, 77, 528, 1040, granularities, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = gemm8.scaled_mm(*operands)
    a.copy_(ref.random_codes(dtype, *a.shape))
    graph.replay()
    ref.assert_product(got, *operands, granularities=granularities)
    assert gemm8.candidates(*operands)[0] == kernel
    assert dtype == INT8 or not gemm8.candidates(*operands, batch_invariant=True)[0].startswith("cublaslt")
    with gemm8.autotune():
        ref.assert_product(gemm8.scaled_mm(a, w, scale_a, scale_w), *operands, granularities=granularities)
    gemm8.use_plan(None)


if __name__ == "__main__":
    assert gemm8.gpu_tier() == "library"
    check_graphs_and_tuning(INT8, ("row", "row"), "cublaslt.epilogue")
    if torch.cuda.get_device_capability() >= (8, 9):
        check_graphs_and_tuning(FP8, ("tensor", "tensor"), "cublaslt")
        check_graphs_and_tuning(FP8, ("row", "row"), "cublaslt.epilogue")
        check_graphs_and_tuning(FP8, ("row", "tensor"), "cublaslt.epilogue")
    check_exact_panels()
    check_longest_sum()
