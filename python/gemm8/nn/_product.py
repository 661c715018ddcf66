"""What surrounds a layer's product: its type, its gradient, its row sums, and the shortest way to the binding."""

from typing import Any

import torch

import gemm8
from gemm8._dispatch import dispatch
from gemm8._gradient import Zero, refuse_tangents
from gemm8._native import FUNCTIONS
from gemm8._torch import EAGER
from gemm8.nn._weight import SUMS, Weight

_PUBLIC, _NATIVE = gemm8.linear, FUNCTIONS["linear"]
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def result_type(x: torch.Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def without_gradient(y: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    """`y`, which was computed from `inputs` out of autograd's sight, so that a backward pass through it raises."""
    refuse_tangents(inputs)
    for x in inputs:
        if x.requires_grad and torch.is_grad_enabled():
            y = y + Zero.apply(x).to(y.dtype)  # type: ignore[no-untyped-call]
    return y


def may_wait(operator: str, argument: str, tensor: torch.Tensor) -> bool:
    """Whether a call with this argument runs now, and is not being recorded in a graph."""
    eager = dispatch(operator, argument, tensor, None)[0] is EAGER
    return eager and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def direct(layer: Any, x: torch.Tensor) -> torch.Tensor | None:
    """The usual eager call, straight to the binding; or None, with nothing run, if the call needs more than that.

    An eager model waits for the host, and the general way costs it more than a float layer does.
    """
    if dispatch("linear", "x", x, None)[0] is not EAGER or x.requires_grad:
        return None
    try:
        w, buffers = layer._parameters["weight"], layer._buffers
        bias = buffers["bias"]
        watched = gemm8.linear is not _PUBLIC or type(w) is not Weight or w.requires_grad
        if watched or (bias is not None and bias.requires_grad) or _is_any_autocast_enabled():
            return None
        sums = None if layer.symmetric else layer._row_sums(w)
        shape = [*x.shape] or [1]
        shape[-1] = layer.out_features
        y: torch.Tensor = EAGER.empty(x, shape, x.dtype)
        answer = _NATIVE(
            x, w.codes, buffers["input_scale"], w.scale, bias, y, layer.granularity_a, w.granularity,
            layer.fast_accum, layer.constant_weight, layer.batch_invariant, None,
            None, layer.amax_limit, None, buffers["input_zero_point"], sums,
        )  # fmt: skip
    except (KeyError, BufferError, RuntimeError, MemoryError):
        return None
    return y if answer is None else None


def row_sums(codes: torch.Tensor) -> Any:
    """The int32 sum of each row. It is kept only while no other tensor or process can write the codes."""
    now = may_wait("linear", "w", codes)
    if now:
        version = 0 if codes.is_inference() else codes._version
        if (kept := vars(codes).get(SUMS)) is not None and kept[0] == version:
            return kept[1]
    # A product with ones is exact up to the largest K. PyTorch's own sum would first widen every code.
    one = codes.new_ones(1, dtype=torch.float32)
    sums = gemm8.scaled_mm(codes.new_ones(1, codes.shape[1]), codes, one, one, out_dtype=torch.float32)[0].int()
    alone = now and torch._C._storage_Use_Count(codes.untyped_storage()._cdata) <= 2  # the codes, and that object
    if alone and not (codes.is_cpu and codes.is_shared()):
        vars(codes)[SUMS] = version, sums
    return sums
