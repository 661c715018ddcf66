"""In place of ``torch._scaled_mm`` and ``torch._scaled_grouped_mm``. Weights are ``[K, N]``."""

from .._frameworks import Array, DType
from .._operators import cells_along
from . import _common
from ._experts import scaled_grouped_mm as _scaled_grouped_mm

__all__ = ["_scaled_grouped_mm", "_scaled_mm", "scaled_mm"]


def scaled_mm(
    input: Array,
    mat2: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array | None = None,
    scale_result: Array | None = None,
    out_dtype: DType | None = None,
    use_fast_accum: bool = False,
    *,
    out: Array | None = None,
) -> Array:
    """``(input * scale_a) @ (mat2 * scale_b) + bias``. PyTorch's default result is FP8, so ``out_dtype`` is needed."""
    function = "scaled_mm"
    _common.expect_rank(function, "input", input, "M", "K")
    _common.expect_rank(function, "mat2", mat2, "K", "N")
    if scale_result is not None:
        raise _common.unsupported(function, "8-bit results, which scale_result is for")
    if out_dtype is None:
        out_dtype = (input if out is None else out).dtype
    scale_a, scale_b = _common.widened(function, "scale_a", scale_a), _common.widened(function, "scale_b", scale_b)
    blocks = list(scale_b.shape) == [cells_along(length) for length in mat2.shape]
    scale_w = scale_b.T if len(scale_b.shape) == 2 else scale_b
    options = {"granularity_w": "block" if blocks else None, "fast_accum": use_fast_accum, "out": out}
    return _common.product(function, input, mat2.T, scale_a, scale_w, bias, out_dtype, **options)


_scaled_mm = scaled_mm
