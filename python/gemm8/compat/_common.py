"""What the drop-in modules share."""

from collections.abc import Sequence
from math import prod
from typing import Any

from .._dispatch import dispatch
from .._frameworks import CODES, FLOATS, Array, DType, type_name
from .._operators import Granularity, quantize, scaled_mm, shape_of

_fast_accum = False


def set_fast_accum(enabled: bool) -> None:
    """Makes the drop-in products allow Hopper's short FP8 accumulator, where the peer has no argument for it."""
    global _fast_accum
    _fast_accum = bool(enabled)


def fast_accum() -> bool:
    return _fast_accum


def unsupported(function: str, what: str) -> NotImplementedError:
    return NotImplementedError(f"{function}: gemm8 has no {what}")


def expect_rank(function: str, argument: str, array: Array, *dimensions: str) -> None:
    if len(shape_of(function, argument, array)) != len(dimensions):
        raise ValueError(f"{function}: {argument} has shape {list(array.shape)}: expected [{', '.join(dimensions)}]")


def empty(function: str, like: Array, shape: Sequence[int], name: str) -> Array:
    framework, _ = dispatch(function, "the input", like, None)
    return framework.empty(like, shape, framework.dtype(function, "the result", name, (*FLOATS, *CODES, "int32")))


def cast(array: Array, name: str) -> Array:
    if hasattr(array, "astype"):
        return array.astype(name)
    return array.to(dispatch("cast", "array", array, None)[0].types[name])


def widened(function: str, argument: str, scale: Array) -> Array:
    """The scale in float32, which holds every 16-bit value exactly."""
    shape_of(function, argument, scale)
    name = type_name(scale.dtype)
    if "e8m0" in name:
        raise unsupported(function, f"UE8M0 scales, which {argument} holds")
    return cast(scale, "float32") if name in ("float16", "bfloat16") else scale


def is_vector(scale: Array, *lengths: int) -> bool:
    """Whether the scale has one of these numbers of elements, and is no grid."""
    shape = list(scale.shape)
    return prod(shape) in lengths and (len(shape) < 2 or 1 in shape[-2:])


def by_row(function: str, argument: str, scale: Array, *lengths: int) -> Array:
    """A scale for the whole matrix or for each row, however the peer shapes it, as a float32 column."""
    scale = widened(function, argument, scale)
    if not is_vector(scale, *lengths):
        counts = " or ".join(str(length) for length in lengths)
        raise ValueError(f"{function}: {argument} has shape {list(scale.shape)}: expected {counts} element(s)")
    return scale.reshape([prod(scale.shape), 1])


def rows_of(function: str, argument: str, array: Array) -> int:
    return prod(shape_of(function, argument, array)[:-1])


def result_type(function: str, dtype: DType) -> str:
    name = type_name(dtype)
    if name.startswith(("float8", "int")):
        raise unsupported(function, f"{name} results: ask for float16, bfloat16 or float32")
    if name not in FLOATS:
        raise TypeError(f"{function}: the result's type is {name}: expected float16, bfloat16 or float32")
    return name


def refuse_e5m2(function: str, *dtypes: DType) -> None:
    for dtype in dtypes:
        if type_name(dtype).startswith("float8_e5m2"):
            raise unsupported(function, "e5m2 format: use float8_e4m3fn")


def flat_bias(bias: Array, channels: int) -> Array:
    return bias.reshape([-1]) if len(getattr(bias, "shape", ())) == 2 and is_vector(bias, channels) else bias


def product(
    function: str, a: Array, w: Array, scale_a: Array, scale_w: Array, bias: Array, dtype: DType, **options: Any
) -> Array:
    """``scaled_mm``, once the weight is ``[N, K]`` and the scales lie over it."""
    refuse_e5m2(function, a.dtype, w.dtype)
    bias = flat_bias(bias, w.shape[0])
    options.setdefault("fast_accum", _fast_accum)
    return scaled_mm(a, w, scale_a, scale_w, bias, out_dtype=result_type(function, dtype), **options)


def padded_fp8(
    function: str, x: Array, granularity: Granularity, padding: int | None, **options: Any
) -> tuple[Array, Array]:
    """FP8 codes with at least ``padding`` rows, and dynamic row scales likewise. The extra rows are not written."""
    rows, k = x.shape
    if padding is None or padding <= rows:
        return quantize(x, "fp8", granularity, **options)
    codes = empty(function, x, (padding, k), "float8_e4m3fn")
    if granularity != "row" or options.get("scale") is not None:
        return codes, quantize(x, "fp8", granularity, **options | {"out": codes[:rows]})[1]
    scale = empty(function, x, (padding, 1), "float32")
    quantize(x, "fp8", **options | {"out": codes[:rows], "out_scale": scale[:rows]})
    return codes, scale
