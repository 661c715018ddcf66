"""The operators. Here results are allocated; the binding checks the arguments and folds their leading dimensions."""

from collections.abc import Sequence
from math import prod
from numbers import Real
from typing import Any, Literal

from ._dispatch import dispatch
from ._frameworks import CODES, FLOATS, Array, DType, Framework, codes_of, type_name
from ._parts import RmsNorm, fields_of

Granularity = Literal["tensor", "row", "group", "block"]


def cells_along(length: int) -> int:
    return (length + 127) // 128


def shape_of(operator: str, argument: str, array: Array) -> Sequence[int]:
    try:
        shape: Sequence[int] = array.shape
    except AttributeError:
        raise TypeError(f"{operator}: {argument} is {type(array).__name__}: expected an array") from None
    return shape or (1,)  # where a scalar will not do, the binding refuses it


def _scale_shape(shape: Sequence[int], granularity: Granularity, stacks: bool = False) -> Sequence[int]:
    *leading, k = shape
    if granularity == "tensor":
        return (1,)
    if granularity == "row":
        return (*leading, 1)
    groups = cells_along(k)
    if granularity == "group":
        return (*leading, groups)
    if stacks and len(leading) == 2:
        return leading[0], cells_along(leading[1]), groups
    return cells_along(prod(leading)), groups


def _tensor_and_number(limit: float | Array) -> tuple[Array, float | None]:
    return (None, float(limit)) if isinstance(limit, (float, Real)) else (limit, None)


def float_type(framework: Framework, operator: str, out_dtype: DType, source: Array) -> DType:
    """``out_dtype``, else the type of a float ``source``, else the framework's default."""
    if out_dtype is not None:
        return framework.dtype(operator, "out_dtype", out_dtype, FLOATS)
    name = type_name(getattr(codes_of(source), "dtype", None))
    return framework.dtype(operator, "out_dtype", name, FLOATS) if name in FLOATS else framework.default_type


def product_result(framework: Framework, operator: str, a: Array, w: Array, dtype: DType) -> Array:
    """With no ``dtype``, of ``a``'s type."""
    with framework.allocating():
        shape = [*a.shape] or [1]
        shape[-1] = (1, *shape_of(operator, "w", w))[-2]
        return framework.empty(a, shape, a.dtype if dtype is None else dtype)


def with_rows(w: Array, scale_w: Array) -> Array:
    """Whichever has the weight's rows: of packed MXFP4, only the scales do."""
    return scale_w if type_name(getattr(codes_of(w), "dtype", None)) == "uint8" else w


def sum_for_query(framework: Framework, like: Array, residual: Array) -> Array:
    if residual is None:
        return None
    return framework.empty(like, shape_of("candidates", "residual", residual), residual.dtype)


def _quantize(
    operator: str,
    argument: str,
    inputs: tuple[Any, ...],
    dtype: DType,
    granularity: Granularity,
    scale: Array,
    amax_limit: float | Array,
    min_scale: float | None,
    out: Array,
    out_scale: Array,
    symmetric: bool,
    zero_point: Array,
    out_zero_point: Array,
    residual: Array = None,
) -> tuple[Array, ...]:
    x = inputs[0]
    framework, like = dispatch(operator, argument, x, out)
    name = type_name(dtype)
    if name not in CODES:
        raise TypeError(f"{operator}: dtype is {name}: expected {' or '.join(CODES)}")
    for written in out, out_scale, out_zero_point, residual:
        if written is not None:
            framework.note_write(written)
    if out is None or (scale is None and out_scale is None):
        with framework.allocating():
            shape = shape_of(operator, argument, x)
            if out is None:
                out = framework.empty(like, shape, framework.dtype(operator, "dtype", name, CODES))
            if scale is None and out_scale is None:
                scale_type = framework.dtype(operator, "out_scale", "float32", FLOATS)
                out_scale = framework.empty(like, _scale_shape(shape, granularity, operator == "quantize"), scale_type)
    if not symmetric and zero_point is None and out_zero_point is None:
        with framework.allocating():
            shape = _scale_shape(shape_of(operator, argument, x), "row")
            out_zero_point = framework.empty(
                like, shape, framework.dtype(operator, "out_zero_point", "int32", ["int32"])
            )
    limit = (None, None) if amax_limit is None else _tensor_and_number(amax_limit)
    framework.run(
        operator, like, *inputs, name != "int8", out, scale, out_scale, granularity, *limit, min_scale,
        zero_point, out_zero_point,
    )  # fmt: skip
    if zero_point is not None:
        return out, scale, zero_point
    if out_zero_point is not None:
        return out, out_scale, out_zero_point
    return out, out_scale if scale is None else scale


def quantize(
    x: Array,
    dtype: DType,
    granularity: Granularity = "row",
    *,
    scale: Array | None = None,
    amax_limit: float | Array | None = None,
    min_scale: float | None = None,
    out: Array | None = None,
    out_scale: Array | None = None,
    symmetric: bool = True,
    zero_point: Array | None = None,
    out_zero_point: Array | None = None,
) -> tuple[Array, ...]:
    """Turns ``x`` of ``[..., K]`` into 8-bit codes and float32 scales, so that ``x ≈ codes * scale``.

    ``dtype`` is ``"fp8"`` or ``"int8"``. Each cell of ``granularity`` gets the scale
    ``max(min(amax, amax_limit) / qmax, min_scale)``. A given ``scale`` is used and returned instead.
    Block scales of a stack ``[E, R, K]`` are each matrix's own, with E in front.

    With ``symmetric=False``, INT8 codes span each row's range, and there is a third result, of int32:
    ``x ≈ (codes - zero_point) * scale``. Giving ``zero_point`` beside ``scale``, or ``out_zero_point``, implies it.
    """
    return _quantize(
        "quantize", "x", (x,), dtype, granularity, scale, amax_limit, min_scale, out, out_scale,
        symmetric, zero_point, out_zero_point,
    )  # fmt: skip


def rms_norm_quantize(
    x: Array,
    weight: Array,
    dtype: DType,
    granularity: Granularity = "row",
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: Array | None = None,
    scale: Array | None = None,
    amax_limit: float | Array | None = None,
    min_scale: float | None = None,
    out: Array | None = None,
    out_scale: Array | None = None,
    symmetric: bool = True,
    zero_point: Array | None = None,
    out_zero_point: Array | None = None,
) -> tuple[Array, ...]:
    """:func:`quantize` of ``h / sqrt(mean(h²) + eps) * (offset + weight)``, in one pass.

    ``h`` is ``x``, or ``x + residual``, which then replaces the contents of ``residual``.
    """
    inputs = x, weight, residual, eps, offset
    return _quantize(
        "rms_norm_quantize", "x", inputs, dtype, granularity, scale, amax_limit, min_scale, out, out_scale,
        symmetric, zero_point, out_zero_point, residual,
    )  # fmt: skip


def silu_mul_quantize(
    gate: Array,
    up: Array,
    dtype: DType,
    granularity: Granularity = "row",
    *,
    scale: Array | None = None,
    amax_limit: float | Array | None = None,
    min_scale: float | None = None,
    out: Array | None = None,
    out_scale: Array | None = None,
    symmetric: bool = True,
    zero_point: Array | None = None,
    out_zero_point: Array | None = None,
) -> tuple[Array, ...]:
    """:func:`quantize` of ``silu(gate) * up``, in one pass. The two may be halves of one array."""
    return _quantize(
        "silu_mul_quantize", "gate", (gate, up), dtype, granularity, scale, amax_limit, min_scale, out, out_scale,
        symmetric, zero_point, out_zero_point,
    )  # fmt: skip


def dequantize(
    codes: Array,
    scale: Array,
    out_dtype: DType | None = None,
    *,
    granularity: Granularity | None = None,
    out: Array | None = None,
) -> Array:
    """``codes * scale``, each code with the scale of its cell."""
    framework, like = dispatch("dequantize", "codes", codes, out)
    if out is None:
        with framework.allocating():
            shape = shape_of("dequantize", "codes", codes)
            out = framework.empty(like, shape, float_type(framework, "dequantize", out_dtype, None))
    else:
        framework.note_write(out)
    framework.run("dequantize", like, codes, scale, out, granularity)
    return out


def scaled_mm(
    a: Array,
    w: Array,
    scale_a: Array,
    scale_w: Array,
    bias: Array | None = None,
    *,
    out_dtype: DType | None = None,
    out: Array | None = None,
    fast_accum: bool = False,
    constant_weight: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
    granularity_a: Granularity | None = None,
    granularity_w: Granularity | None = None,
    zero_point: Array | None = None,
    weight_sums: Array | None = None,
) -> Array:
    """``(a * scale_a) @ (w * scale_w).T + bias``, for codes ``a`` of ``[..., K]`` and ``w`` of ``[N, K]``.

    Args:
        out_dtype: The result's type, bfloat16 by default. The type of ``out`` comes first.
        fast_accum: Allows Hopper's short FP8 accumulator over all of K.
        constant_weight: Promises that no queued work writes ``w`` or ``scale_w``, so they may be read early.
        batch_invariant: Makes a row's bits depend on that row alone.
        kernel: Runs this one of :func:`candidates`, or raises.
        granularity_a, granularity_w: State what is otherwise read off a scale's shape.
        zero_point: For asymmetric INT8 activations: ``a`` stands for ``a - zero_point``. int32, one or one a row.
        weight_sums: Comes with ``zero_point``: ``w.sum(1)`` as int32, computed once for a weight.
    """
    framework, like = dispatch("scaled_mm", "a", a, out)
    if out is None:
        dtype = framework.default_type if out_dtype is None else float_type(framework, "scaled_mm", out_dtype, None)
        out = product_result(framework, "scaled_mm", a, w, dtype)
    else:
        framework.note_write(out)
    framework.run(
        "scaled_mm", like, a, w, scale_a, scale_w, bias, out,
        granularity_a, granularity_w, fast_accum, constant_weight, batch_invariant, kernel, zero_point, weight_sums,
    )  # fmt: skip
    return out


def linear(
    x: Array,
    w: Array,
    scale_w: Array,
    bias: Array | None = None,
    *,
    norm: RmsNorm | None = None,
    residual: Array | None = None,
    scale_x: Array | None = None,
    amax_limit: float | Array | None = None,
    min_scale: float | None = None,
    out_dtype: DType | None = None,
    out: Array | None = None,
    fast_accum: bool = False,
    constant_weight: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
    granularity_a: Granularity | None = None,
    granularity_w: Granularity | None = None,
    zero_point: Array | None = None,
    weight_sums: Array | None = None,
) -> Array:
    """:func:`quantize` of ``x`` and then :func:`scaled_mm`, in one call. The result has ``x``'s type by default.

    ``x`` is quantized with ``scale_x`` if that is given; else by ``granularity_a``; else by group if the weight has
    group or block scales; else by row. With ``weight_sums`` it is quantized asymmetrically: by row, or with
    ``scale_x`` and ``zero_point``.

    With ``norm``, what is quantized is ``x`` normalized. With ``residual`` too, it is ``h = x + residual`` normalized,
    and the result is ``(y, h)``.
    """
    framework, like = dispatch("linear", "x", x, out)
    y = out
    if out is None:
        dtype = None if out_dtype is None else float_type(framework, "linear", out_dtype, None)
        y = product_result(framework, "linear", x, w, dtype)
    else:
        framework.note_write(out)
    limit_tensor, limit = (None, None) if amax_limit is None else _tensor_and_number(amax_limit)
    if norm is None and residual is None:
        framework.run(
            "linear", like, x, w, scale_x, scale_w, bias, y,
            granularity_a, granularity_w, fast_accum, constant_weight, batch_invariant, kernel,
            limit_tensor, limit, min_scale, zero_point, weight_sums,
        )  # fmt: skip
        return y
    return framework.run_fused(
        "fused_linear", like, residual, out is not None, y, x, w, scale_x, scale_w, bias, y,
        granularity_a, granularity_w, fast_accum, constant_weight, batch_invariant, kernel,
        limit_tensor, limit, min_scale, zero_point, weight_sums, *fields_of("linear", "norm", norm, RmsNorm),
    )  # fmt: skip


def candidates(
    a: Array,
    w: Array,
    scale_a: Array | None,
    scale_w: Array,
    bias: Array | None = None,
    *,
    out_dtype: DType | None = None,
    out: Array | None = None,
    fast_accum: bool = False,
    constant_weight: bool = False,
    batch_invariant: bool = False,
    kernel: str | None = None,
    granularity_a: Granularity | None = None,
    granularity_w: Granularity | None = None,
    offsets: Array | None = None,
    norm: RmsNorm | None = None,
    residual: Array | None = None,
    zero_point: Array | None = None,
    weight_sums: Array | None = None,
) -> list[str]:
    """The kernels that can run this :func:`scaled_mm`, or :func:`linear` for a float ``a``; the chosen one first.

    With ``offsets`` it answers for :func:`grouped_mm`, and with a stack in ``w`` for :func:`batched_mm`.
    """
    framework, like = dispatch("candidates", "a", a, out)
    if out is None:
        dtype = float_type(framework, "candidates", out_dtype, a)
        out = product_result(framework, "candidates", a, with_rows(w, scale_w), dtype)
    stacked = offsets is not None or len(getattr(w, "shape", ())) == 3
    operator, rest = ("grouped_candidates", (offsets, bias)) if stacked else ("candidates", (bias,))
    if stacked and any(option is not None for option in (zero_point, weight_sums, norm, residual)):
        raise ValueError("candidates: grouped and batched products take no zero_point, weight_sums, norm or residual")
    normed = *fields_of("candidates", "norm", norm, RmsNorm), residual, sum_for_query(framework, like, residual)
    last = () if stacked else (zero_point, weight_sums, *normed)
    names: str = framework.run(
        operator, like, a, w, scale_a, scale_w, *rest, out,
        granularity_a, granularity_w, fast_accum, constant_weight, batch_invariant, kernel, *last,
    )  # fmt: skip
    return names.splitlines()


def embedding(
    ids: Array,
    table: Array,
    scale: Array | None = None,
    *,
    first_id: int = 0,
    out_dtype: DType | None = None,
    out: Array | None = None,
    check_ids: int | None = None,
    granularity: Granularity | None = None,
) -> Array:
    """The rows of ``table`` for ``ids`` of any shape. A table of 8-bit codes comes with its ``scale``.

    The table holds the ids from ``first_id`` on. Any other id gives zeros, so the shards of a vocabulary sum to the
    whole lookup. ``check_ids=V`` waits for the device, and raises for an id outside ``0 .. V - 1``.
    """
    framework, like = dispatch("embedding", "ids", ids, out)
    if out is None:
        with framework.allocating():
            shape = *ids.shape, shape_of("embedding", "table", table)[-1]
            out = framework.empty(like, shape, float_type(framework, "embedding", out_dtype, table))
    else:
        framework.note_write(out)
    framework.run("embedding", like, ids, table, scale, out, granularity, first_id, check_ids)
    return out
