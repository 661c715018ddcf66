"""vLLM's fused quantizers, and its questions about the card. ``gemm8.compat.vllm`` exports them."""

from collections.abc import Sequence

from .._frameworks import Array, DType, type_name
from .._operators import cells_along, rms_norm_quantize, silu_mul_quantize
from . import _common

# vLLM's floors on a dynamic scale.
_MIN_SCALE = {"float8_e4m3fn": 1 / (448 * 512), "int8": 2.0**-23}


def cutlass_scaled_mm_supports_fp8(cuda_device_capability: int) -> bool:
    """Whether a card of this compute capability (90 for 9.0) runs FP8 products: gemm8's do from Ampere on."""
    return cuda_device_capability >= 80


def cutlass_scaled_mm_supports_block_fp8(cuda_device_capability: int) -> bool:
    """Whether it runs them with block scales."""
    return cutlass_scaled_mm_supports_fp8(cuda_device_capability)


def cutlass_group_gemm_supported(cuda_device_capability: int) -> bool:
    """False: this asks about ``cutlass_moe_mm``, which the module lacks. ``fused_experts`` runs whole layers."""
    return False


def _limits(function: str, quant_dtype: DType, scale_ub: Array | None) -> dict[str, Array]:
    _common.refuse_e5m2(function, quant_dtype)
    name = type_name(quant_dtype)
    if name not in _MIN_SCALE:
        raise TypeError(f"{function}: quant_dtype is {name}: expected float8_e4m3fn or int8")
    limit = None if scale_ub is None else _common.widened(function, "scale_ub", scale_ub)
    return {"amax_limit": limit, "min_scale": _MIN_SCALE[name]}


def _group_scales(function: str, x: Array, shape: Sequence[int], transposed: bool, alignment: int = 0) -> Array:
    """Room for the scales of values of ``shape``: by rows, or by columns that start on multiples of ``alignment``."""
    *leading, m, k = shape
    if not transposed:
        return _common.empty(function, x, (*leading, m, cells_along(k)), "float32")
    pitch = -(-m // alignment) * alignment if alignment else m
    return _common.empty(function, x, (*leading, cells_along(k), pitch), "float32").mT[..., :m, :]


def rms_norm_dynamic_per_token_quant(
    input: Array,
    weight: Array,
    epsilon: float,
    quant_dtype: DType,
    scale_ub: Array | None = None,
    residual: Array | None = None,
) -> tuple[Array, Array]:
    """The codes of an RMSNorm, and a scale for each token. ``residual`` is added first, and overwritten by the sum."""
    function = "rms_norm_dynamic_per_token_quant"
    limits = _limits(function, quant_dtype, scale_ub)
    codes, scale = rms_norm_quantize(input, weight, quant_dtype, eps=epsilon, residual=residual, **limits)
    return codes, scale.reshape([_common.rows_of(function, "input", input), 1])


def rms_norm_per_block_quant(
    input: Array,
    weight: Array,
    epsilon: float,
    quant_dtype: DType,
    group_size: list[int],
    scale_ub: Array | None = None,
    residual: Array | None = None,
    is_scale_transposed: bool = False,
    tma_alignment: int = 0,
) -> tuple[Array, Array]:
    """The same, with a scale for each 128 values of a token."""
    function = "rms_norm_per_block_quant"
    if list(group_size) != [1, 128]:
        raise _common.unsupported(function, f"groups of {list(group_size)}: group_size must be [1, 128]")
    if tma_alignment not in (0, 4):
        raise ValueError(f"{function}: tma_alignment is {tma_alignment}: expected 0 or 4")
    limits = _limits(function, quant_dtype, scale_ub)
    keeps_leading = is_scale_transposed and tma_alignment
    shape = input.shape if keeps_leading else (_common.rows_of(function, "input", input), input.shape[-1])
    scale = _group_scales(function, input, shape, is_scale_transposed, tma_alignment)
    options = {"eps": epsilon, "residual": residual, "out_scale": scale} | limits
    return rms_norm_quantize(input, weight, quant_dtype, "group", **options)[0], scale


def silu_and_mul_per_block_quant(
    input: Array, group_size: int, quant_dtype: DType, scale_ub: Array | None = None, is_scale_transposed: bool = False
) -> tuple[Array, Array]:
    """The codes of ``silu(gate) * up``, the two halves of each row, and a scale for each 128 of them."""
    function = "silu_and_mul_per_block_quant"
    if group_size != 128:
        raise _common.unsupported(function, f"groups of {group_size}: group_size must be 128")
    _common.expect_rank(function, "input", input, "M", "2 * K")
    k, odd = divmod(input.shape[1], 2)
    if odd:
        raise ValueError(f"{function}: input has shape {list(input.shape)}: expected an even number of columns")
    limits = _limits(function, quant_dtype, scale_ub)
    scale = _group_scales(function, input, (input.shape[0], k), is_scale_transposed)
    return silu_mul_quantize(input[:, :k], input[:, k:], quant_dtype, "group", out_scale=scale, **limits)[0], scale
