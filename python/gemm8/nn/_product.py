"""A layer's product, which promises `constant_weight` only when that is true."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

import gemm8
from gemm8._native import FUNCTIONS
from gemm8._torch import EAGER
from gemm8.nn._promise import settled

_PUBLIC, _NATIVE = gemm8.linear, FUNCTIONS["linear"]


def result_type(x: torch.Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def direct(layer: Any, x: torch.Tensor) -> torch.Tensor | None:
    """The usual eager call, straight to the binding; or None, with nothing run, if the call needs more than that.

    An eager model waits for the host, and the general way costs it more than a float layer does.
    """
    if is_compiling() or type(x) is not torch.Tensor or x.requires_grad or not layer.symmetric:
        return None
    on_gpu = x.is_cuda
    if (
        torch.is_autocast_enabled("cuda" if on_gpu else "cpu") or gemm8.linear is not _PUBLIC
    ):  # a wrapper sees all calls
        return None
    w, buffers = layer._parameters["weight"], layer._buffers
    scale, shape = buffers["weight_scale"], [*x.shape] or [1]
    shape[-1] = layer.out_features
    y: torch.Tensor = EAGER.empty(x, shape, x.dtype)
    try:
        answer = _NATIVE(
            x, w, buffers["input_scale"], scale, buffers["bias"], y, layer.granularity_a, layer.granularity_w,
            layer.fast_accum, on_gpu and w.is_cuda and settled(w, scale), layer.batch_invariant, None,
            None, layer.amax_limit, None, None, None,
        )  # fmt: skip
    except (BufferError, RuntimeError, MemoryError):
        return None
    return y if answer is None else None


def _product(
    a: torch.Tensor,
    scale_a: torch.Tensor | None,
    w: torch.Tensor,
    scale_w: torch.Tensor,
    bias: torch.Tensor | None,
    granularity_a: str,
    granularity_w: str,
    amax_limit: float | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    batch_invariant: bool,
    zero_point: torch.Tensor | None = None,
    weight_sums: torch.Tensor | None = None,
) -> torch.Tensor:
    # The options are spelled out twice, since gathering them in a dict costs the host a microsecond.
    constant = w.is_cuda and settled(w, scale_w)
    if scale_a is not None and a.dtype == w.dtype:
        y: torch.Tensor = gemm8.scaled_mm(
            a, w, scale_a, scale_w, bias, out_dtype=out_dtype,
            granularity_a=granularity_a, granularity_w=granularity_w,  # type: ignore[arg-type]
            fast_accum=fast_accum, batch_invariant=batch_invariant, constant_weight=constant,
            zero_point=zero_point, weight_sums=weight_sums,
        )  # fmt: skip
    else:
        y = gemm8.linear(
            a, w, scale_w, bias, scale_x=scale_a, amax_limit=amax_limit,
            out_dtype=None if out_dtype is a.dtype else out_dtype,
            granularity_a=granularity_a, granularity_w=granularity_w,  # type: ignore[arg-type]
            fast_accum=fast_accum, batch_invariant=batch_invariant, constant_weight=constant,
            zero_point=zero_point, weight_sums=weight_sums,
        )  # fmt: skip
    return y


# An operator of its own, so that a compiled graph decides on the promise when it runs and not when it is traced.
_traced = torch.library.custom_op("gemm8::layer_product", _product, mutates_args=())


@_traced.register_fake
def _(a: torch.Tensor, scale_a: torch.Tensor | None, w: torch.Tensor, *rest: Any) -> torch.Tensor:
    out_dtype = next(each for each in rest if isinstance(each, torch.dtype))
    return a.new_empty((*a.shape[:-1], w.shape[0]), dtype=out_dtype)


def product() -> Callable[..., torch.Tensor]:
    """Takes `_product`'s arguments: `a` is floats, with a static scale or none, or codes with theirs."""
    return _traced if is_compiling() else _product
