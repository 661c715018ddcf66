"""In place of FlashInfer's FP8 product and its tuner. Weights are ``[B, K, N]``."""

from collections.abc import Collection
from contextlib import AbstractContextManager

from .. import _plans
from .._experts import batched_mm
from .._frameworks import Array, DType
from . import _common

__all__ = ["autotune", "bmm_fp8"]

_BACKENDS = ("cublas", "cudnn", "cutlass", "cute-dsl", "auto")


def bmm_fp8(
    A: Array,
    B: Array,
    A_scale: Array,
    B_scale: Array,
    dtype: DType,
    out: Array | None = None,
    backend: str = "cublas",
    *,
    batch_invariant: bool = False,
    bias: Array | None = None,
) -> Array:
    """``(A * A_scale) @ (B * B_scale) + bias``, in one launch. Every ``backend`` means gemm8's choice."""
    function = "bmm_fp8"
    if backend not in _BACKENDS:
        raise ValueError(f"{function}: backend is {backend!r}: expected one of {', '.join(_BACKENDS)}")
    _common.expect_rank(function, "A", A, "B", "M", "K")
    _common.expect_rank(function, "B", B, "B", "K", "N")
    batch, m, k = A.shape
    if list(B.shape[:2]) != [batch, k]:
        raise ValueError(
            f"{function}: B has shape {list(B.shape)}, but A is {[batch, m, k]}: expected [{batch}, {k}, N]"
        )
    scale_a, scale_b = _common.by_row(function, "A_scale", A_scale, 1), _common.by_row(function, "B_scale", B_scale, 1)
    shape, name = [batch, m, B.shape[2]], _common.result_type(function, dtype)
    if out is None:
        out = _common.empty(function, A, shape, name)
    elif list(out.shape) != shape:
        raise ValueError(f"{function}: out has shape {list(out.shape)}: expected {shape}")
    if batch == 1:  # the dense kernels can split K, which few tokens need
        _common.product(
            function, A[0], B[0].T, scale_a, scale_b, bias, name, out=out[0], batch_invariant=batch_invariant
        )
    else:
        _common.refuse_e5m2(function, A.dtype, B.dtype)
        bias = _common.flat_bias(bias, shape[2])
        batched_mm(
            A, B.mT, scale_a, scale_b, bias, out=out, fast_accum=_common.fast_accum(), batch_invariant=batch_invariant
        )
    return out


def autotune(
    tune_mode: bool = True,
    cache: _plans.StrPath | None = None,
    tuning_buckets: Collection[int] | None = None,
    round_up: bool | None = None,
    skip_ops: Collection[str] | None = None,
    cuda_graph_profile_replays: int | None = None,
    tie_tolerance: float | None = None,
) -> AbstractContextManager[_plans.Plan]:
    """``gemm8.autotune(tune_mode, cache)``. The file holds a gemm8 plan, not FlashInfer's.

    The last two arguments have no effect: gemm8's tuner sets its own repeats, and keeps its default kernel unless
    another is 2% faster.
    """
    if tie_tolerance is not None and not 0 <= tie_tolerance < 1:
        raise ValueError(f"autotune: tie_tolerance is {tie_tolerance}: expected at least 0, and less than 1")
    if tuning_buckets is not None or round_up is not None or skip_ops:
        raise _common.unsupported("autotune", "tuning_buckets, round_up or skip_ops: its buckets of M are fixed")
    return _plans.autotune(tune_mode, cache)
