"""A layer's product, which promises `constant_weight` only when that is true."""

from typing import Any

import torch

import gemm8


def settled(tensor: torch.Tensor) -> bool:
    """Makes sure that no queued work writes `tensor`, if that can be done.

    PyTorch counts writes, so the stream is waited for once after each. The mark is kept on the tensor, where a compiled
    call finds it too, and holds the address so that a copy does not inherit it.
    """
    if tensor.is_inference():  # its writes are not counted
        return False
    state = (tensor.data_ptr(), tensor._version)
    if tensor.__dict__.get("_gemm8_settled") != state:
        with torch.cuda.device(tensor.device):
            if torch.cuda.is_current_stream_capturing():
                return False
            torch.cuda.current_stream().synchronize()
        tensor.__dict__["_gemm8_settled"] = state
    return True


def unsettle(tensor: torch.Tensor) -> None:
    tensor.__dict__.pop("_gemm8_settled", None)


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
) -> torch.Tensor:
    options: dict[str, Any] = {
        "out_dtype": out_dtype,
        "granularity_a": granularity_a,
        "granularity_w": granularity_w,
        "fast_accum": fast_accum,
        "batch_invariant": batch_invariant,
        "constant_weight": w.is_cuda and settled(w) and settled(scale_w),
    }
    y: torch.Tensor = (
        gemm8.scaled_mm(a, w, scale_a, scale_w, bias, **options)
        if scale_a is not None and a.dtype == w.dtype
        else gemm8.linear(a, w, scale_w, bias, scale_x=scale_a, amax_limit=amax_limit, **options)
    )
    return y


# An operator of its own, so that a compiled graph decides on the promise when it runs and not when it is traced.
_traced = torch.library.custom_op("gemm8::layer_product", _product, mutates_args=())


@_traced.register_fake
def _(a: torch.Tensor, scale_a: torch.Tensor | None, w: torch.Tensor, *rest: Any) -> torch.Tensor:
    *_, out_dtype, _fast_accum, _batch_invariant = rest
    return a.new_empty((*a.shape[:-1], w.shape[0]), dtype=out_dtype)


def product(a: torch.Tensor, *rest: Any) -> torch.Tensor:
    """Takes `_product`'s arguments: `a` is floats, with a static scale or none, or codes with theirs."""
    y: torch.Tensor = _traced(a.detach(), *rest) if torch.compiler.is_compiling() else _product(a, *rest)
    return y
