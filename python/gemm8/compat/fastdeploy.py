"""In place of FastDeploy's quantization operators, for Paddle's tensors or any others. Weights are ``[N, K]``."""

from .._frameworks import Array, DType
from . import _common, vllm

__all__ = ["cutlass_scaled_mm", "scaled_fp8_quant"]


def cutlass_scaled_mm(
    a: Array, b: Array, scale_a: Array, scale_b: Array, out_dtype: DType, bias: Array | None = None
) -> Array:
    """``(a * scale_a) @ (b * scale_b).T + bias``, with tensor, token, channel or block scales.

    As in FastDeploy, block scales are ``[K / 128, N / 128]`` although ``b`` is ``[N, K]``: that is vLLM's product.
    """
    _common.expect_rank("cutlass_scaled_mm", "b", b, "N", "K")
    return vllm.cutlass_scaled_mm(a, b.T, scale_a, scale_b, out_dtype, bias)


def scaled_fp8_quant(
    input: Array,
    scale: Array | None = None,
    num_token_padding: int | None = None,
    scale_ub: float = 0,
    use_per_token_if_dynamic: bool = False,
) -> tuple[Array, Array]:
    """FP8 codes and their scale: the given one, else one for each token or for the whole tensor."""
    function = "scaled_fp8_quant"
    _common.expect_rank(function, "input", input, "M", "K")
    if scale is not None:
        static = _common.by_row(function, "scale", scale, 1)
        return _common.padded_fp8(function, input, "tensor", num_token_padding, scale=static)[0], scale
    if not use_per_token_if_dynamic:
        return _common.padded_fp8(function, input, "tensor", num_token_padding)
    return _common.padded_fp8(function, input, "row", num_token_padding, amax_limit=None if scale_ub <= 0 else scale_ub)
