"""In place of ``vllm._custom_ops``. Weights are ``[K, N]``."""

from .._frameworks import Array, DType, type_name
from .._operators import Granularity, cells_along, quantize, shape_of
from . import _common
from ._experts import fused_experts
from ._vllm_fused import (
    cutlass_group_gemm_supported,
    cutlass_scaled_mm_supports_block_fp8,
    cutlass_scaled_mm_supports_fp8,
    rms_norm_dynamic_per_token_quant,
    rms_norm_per_block_quant,
    silu_and_mul_per_block_quant,
)

__all__ = [
    "cutlass_group_gemm_supported",
    "cutlass_scaled_mm",
    "cutlass_scaled_mm_azp",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_scaled_mm_supports_fp8",
    "flashinfer_scaled_fp8_mm",
    "fused_experts",
    "per_token_group_quant_fp8",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
    "scaled_fp8_quant",
    "scaled_int8_quant",
    "silu_and_mul_per_block_quant",
]

_MIN_TOKEN_SCALE = 1 / (448 * 512)


def cutlass_scaled_mm(
    a: Array, b: Array, scale_a: Array, scale_b: Array, out_dtype: DType, bias: Array | None = None
) -> Array:
    """``(a * scale_a) @ (b * scale_b) + bias``, with tensor, token, channel or block scales."""
    function = "cutlass_scaled_mm"
    _common.expect_rank(function, "b", b, "K", "N")
    m, (k, n) = _common.rows_of(function, "a", a), b.shape
    scale_a, scale_b = _common.widened(function, "scale_a", scale_a), _common.widened(function, "scale_b", scale_b)
    by_token = _common.is_vector(scale_a, 1, m)
    if by_token:
        scale_a = _common.by_row(function, "scale_a", scale_a, 1, m)

    # A grid of blocks can have N elements too, and then only scale_a tells the two apart.
    blocks = [cells_along(k), cells_along(n)]
    by_channel = _common.is_vector(scale_b, 1, n)
    if list(scale_b.shape) == blocks and not (by_token and by_channel):
        return _common.product(function, a, b.T, scale_a, scale_b.T, bias, out_dtype, granularity_w="block")
    if not by_channel:
        raise ValueError(
            f"{function}: scale_b has shape {list(scale_b.shape)}, but b has K = {k} and N = {n}: "
            f"expected one element, {n} elements or {blocks}"
        )
    return _common.product(
        function, a, b.T, scale_a, _common.by_row(function, "scale_b", scale_b, 1, n), bias, out_dtype
    )


def cutlass_scaled_mm_azp(
    a: Array,
    b: Array,
    scale_a: Array,
    scale_b: Array,
    out_dtype: DType,
    azp_adj: Array,
    azp: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """:func:`cutlass_scaled_mm` of INT8 codes, less ``azp * azp_adj``. Without ``azp``, ``azp_adj`` has it in it."""
    function = "cutlass_scaled_mm_azp"
    _common.expect_rank(function, "b", b, "K", "N")
    m, n = _common.rows_of(function, "a", a), b.shape[1]
    scale_a, scale_b = (
        _common.by_row(function, "scale_a", scale_a, 1, m),
        _common.by_row(function, "scale_b", scale_b, 1, n),
    )
    sums = _common.by_row(function, "azp_adj", azp_adj, n).reshape([n])
    if azp is None:
        azp = _common.empty(function, a, [1], "int32")
        azp[...] = 1
    azp = _common.by_row(function, "azp", azp, 1, m)
    return _common.product(function, a, b.T, scale_a, scale_b, bias, out_dtype, zero_point=azp, weight_sums=sums)


def flashinfer_scaled_fp8_mm(
    a: Array, b: Array, scale_a: Array, scale_b: Array, out_dtype: DType, bias: Array | None = None
) -> Array:
    """The same product as :func:`cutlass_scaled_mm`. The bias is added before the result is rounded."""
    return cutlass_scaled_mm(a, b, scale_a, scale_b, out_dtype, bias)


def _static_grid(x: Array, scale: Array, group_shape: tuple[int, int] | None) -> tuple[Array, Granularity]:
    """vLLM's static scale as a grid over ``x``."""
    function, (rows, k) = "scaled_fp8_quant", x.shape
    scale = _common.widened(function, "scale", scale)
    if _common.is_vector(scale, 1):
        return scale, "tensor"
    stated = group_shape and (
        rows if group_shape[0] == -1 else group_shape[0],
        k if group_shape[1] == -1 else group_shape[1],
    )
    if len(scale.shape) == 1:
        if stated is None:
            raise ValueError(f"{function}: scale has shape {list(scale.shape)}: expected a group_shape with it")
        scale = scale.reshape([scale.shape[0], 1] if stated[1] == k else [1, scale.shape[0]])
    _common.expect_rank(function, "scale", scale, "rows", "columns")
    if list(scale.shape) == [rows, 1] and stated in (None, (1, k)):
        return scale, "row"
    if 0 in scale.shape or rows % scale.shape[0] or k % scale.shape[1]:
        raise ValueError(f"{function}: scale has shape {list(scale.shape)}: expected one that divides {[rows, k]}")
    cell = rows // scale.shape[0], k // scale.shape[1]
    if stated not in (None, cell):
        raise ValueError(f"{function}: group_shape is {group_shape}, but the cells of scale are {cell}")
    if cell not in ((1, 128), (128, 128)):
        raise _common.unsupported(
            function, f"static scales over cells of {cell}: only tensors, rows, 1x128 and 128x128"
        )
    return scale, "group" if cell[0] == 1 else "block"


def scaled_fp8_quant(
    input: Array,
    scale: Array | None = None,
    num_token_padding: int | None = None,
    scale_ub: Array | None = None,
    use_per_token_if_dynamic: bool = False,
    output: Array | None = None,
    group_shape: tuple[int, int] | None = None,
) -> tuple[Array, Array]:
    """FP8 codes and their scale: the given one, else one for each token or for the whole tensor."""
    function = "scaled_fp8_quant"
    _common.expect_rank(function, "input", input, "M", "K")
    if output is not None:
        _common.refuse_e5m2(function, output.dtype)
        if num_token_padding is not None:
            raise ValueError(f"{function}: both output and num_token_padding are given: expected one at most")
    if scale is not None:
        grid, granularity = _static_grid(input, scale, group_shape)
        return _common.padded_fp8(function, input, granularity, num_token_padding, scale=grid, out=output)[0], scale
    if not use_per_token_if_dynamic:
        return _common.padded_fp8(function, input, "tensor", num_token_padding, out=output)
    limit = _common.widened(function, "scale_ub", scale_ub) if hasattr(scale_ub, "__dlpack__") else scale_ub
    return _common.padded_fp8(
        function, input, "row", num_token_padding, amax_limit=limit, min_scale=_MIN_TOKEN_SCALE, out=output
    )


def scaled_int8_quant(
    input: Array, scale: Array | None = None, azp: Array | None = None, symmetric: bool = True
) -> tuple[Array, Array, Array | None]:
    """INT8 codes, their scale, and unless ``symmetric`` their zero point: the given ones, else one for each token."""
    function = "scaled_int8_quant"
    if scale is not None:
        if symmetric != (azp is None):
            raise ValueError(f"{function}: symmetric is {symmetric}: expected {'no' if symmetric else 'an'} azp")
        zero_point = None if azp is None else _common.by_row(function, "azp", azp, 1)
        static = _common.by_row(function, "scale", scale, 1)
        return quantize(input, "int8", scale=static, zero_point=zero_point)[0], scale, azp
    codes, scale, *found = quantize(input, "int8", symmetric=symmetric)
    column = [_common.rows_of(function, "input", input), 1]
    return codes, scale.reshape(column), found[0].reshape(column) if found else None


def per_token_group_quant_fp8(
    x: Array,
    group_size: int,
    eps: float = 1e-10,
    dtype: DType | None = None,
    column_major_scales: bool = False,
    tma_aligned_scales: bool = False,
    out_q: Array | None = None,
    use_ue8m0: bool | None = None,
) -> tuple[Array, Array]:
    """FP8 codes, and a scale for each 128 values of a token."""
    function = "per_token_group_quant_fp8"
    if group_size != 128:
        raise _common.unsupported(function, f"groups of {group_size}: group_size must be 128")
    if use_ue8m0:
        raise _common.unsupported(function, "UE8M0 scales: use_ue8m0 must be False or None")
    if dtype is not None and type_name(dtype) != "float8_e4m3fn":
        raise _common.unsupported(function, f"{type_name(dtype)} codes here: dtype must be float8_e4m3fn")
    scale = None
    if column_major_scales and len(shape_of(function, "x", x)) > 1:
        *leading, m, k = x.shape
        pitch = (m + 3) // 4 * 4 if tma_aligned_scales else m
        scale = _common.empty(function, x, (*leading, cells_along(k), pitch), "float32").mT[..., :m, :]
    return quantize(x, "fp8", "group", min_scale=eps / 448 if eps else None, out=out_q, out_scale=scale)
