"""In place of ``tensorrt_llm``'s quantized functions, run eagerly. Weights are ``[N, K]``, their scales ``[1, N]``."""

from typing import Any

from .. import _operators
from .._frameworks import FLOATS, Array, DType, type_name
from . import _common

__all__ = ["embedding", "fp8_rowwise_gemm", "quantize_per_token", "smooth_quant_gemm"]

# TensorRT-LLM starts a token's amax at 1e-6, rounded to the input's type.
_MIN_AMAX = {"float32": 8796093 * 2.0**-43, "float16": 17 * 2.0**-24, "bfloat16": 134 * 2.0**-27}


def _gemm(
    function: str,
    input: Array,
    weights: Array,
    scales_a: Array,
    scales_b: Array,
    per_token: bool,
    per_channel: bool,
    dtype: DType,
) -> Array:
    _common.expect_rank(function, "weights", weights, "N", "K")
    rows = _common.rows_of(function, "input", input)
    scales_a = _common.by_row(function, "scales_a", scales_a, rows if per_token else 1)
    scales_b = _common.by_row(function, "scales_b", scales_b, weights.shape[0] if per_channel else 1)
    return _common.product(function, input, weights, scales_a, scales_b, None, dtype)


def fp8_rowwise_gemm(
    input: Array,
    weights: Array,
    scales_a: Array,
    scales_b: Array,
    per_token_scaling: bool,
    per_channel_scaling: bool,
    dtype: DType = "float16",
) -> Array:
    """``(input * scales_a) @ (weights.T * scales_b)`` for FP8 codes."""
    return _gemm("fp8_rowwise_gemm", input, weights, scales_a, scales_b, per_token_scaling, per_channel_scaling, dtype)


def smooth_quant_gemm(
    input: Array,
    weights: Array,
    scales_a: Array,
    scales_b: Array,
    per_token_scaling: bool,
    per_channel_scaling: bool,
    dtype: DType = "float16",
) -> Array:
    """``(input * scales_a) @ (weights.T * scales_b)`` for INT8 codes."""
    return _gemm("smooth_quant_gemm", input, weights, scales_a, scales_b, per_token_scaling, per_channel_scaling, dtype)


def quantize_per_token(
    x: Array,
    clamp_val: Array | None = None,
    scale_dtype: DType = "float32",
    sum_per_token: bool = False,
    sum_dtype: DType = "float32",
) -> tuple[Array, ...]:
    """INT8 codes and a scale for each token; with ``sum_per_token``, the sum of each token of ``x`` too."""
    function = "quantize_per_token"
    if clamp_val is not None:
        raise _common.unsupported(function, "clamp_val: clamp x first")
    scale_type, sum_type = _common.result_type(function, scale_dtype), _common.result_type(function, sum_dtype)
    floor = _MIN_AMAX.get(type_name(getattr(x, "dtype", None)))
    codes, scales = _operators.quantize(x, "int8", min_scale=floor and floor / 127)
    if scale_type != "float32":
        scales = _common.cast(scales, scale_type)
    if not sum_per_token:
        return codes, scales
    return codes, scales, _common.cast(_common.cast(x, "float32").sum(-1)[..., None], sum_type)


def embedding(
    input: Array,
    weight: Array,
    tp_size: int = 1,
    tp_group: Any = None,
    sharding_dim: int = 0,
    tp_rank: int | None = None,
    per_token_scale: Array | None = None,
    padding: Array | None = None,
) -> Array:
    """The rows of ``weight``, which is this rank's shard. ``tp_group`` is a ``torch.distributed`` group.

    An 8-bit table has a ``per_token_scale`` for each of its rows, whose type the result takes.
    """
    function = "embedding"
    if padding is not None:
        raise _common.unsupported(function, "padding: leave it out, since ids past the table give zeros anyway")
    if sharding_dim not in (0, 1) or tp_size < 1:
        raise ValueError(f"{function}: sharding_dim is {sharding_dim} and tp_size {tp_size}: expected 0 or 1, and >= 1")
    _common.expect_rank(function, "weight", weight, "V", "D")
    scale = dtype = None
    if per_token_scale is not None:
        scale = _common.by_row(function, "per_token_scale", per_token_scale, weight.shape[0])
        dtype = type_name(per_token_scale.dtype)
    elif type_name(weight.dtype) not in FLOATS:
        raise TypeError(f"{function}: weight is {type_name(weight.dtype)}: expected floats, or a per_token_scale")
    if tp_size == 1:
        return _operators.embedding(input, weight, scale, out_dtype=dtype)

    import torch
    import torch.distributed as dist

    if tp_group is not None and not isinstance(tp_group, dist.ProcessGroup):
        raise TypeError(f"{function}: tp_group is {type(tp_group).__name__}: expected a torch.distributed group")
    if dist.get_world_size(tp_group) != tp_size:
        raise ValueError(f"{function}: tp_size is {tp_size}, but tp_group has {dist.get_world_size(tp_group)} ranks")
    rank = dist.get_rank(tp_group) if tp_rank is None else tp_rank
    first_id = rank * weight.shape[0] if sharding_dim == 0 else 0
    part = _operators.embedding(input, weight, scale, first_id=first_id, out_dtype=dtype)
    if sharding_dim == 0:
        dist.all_reduce(part, group=tp_group)
        return part
    parts = [torch.empty_like(part) for _ in range(tp_size)]
    dist.all_gather(parts, part, group=tp_group)
    return torch.cat(parts, -1)
