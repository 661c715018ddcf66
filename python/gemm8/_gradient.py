"""Makes a backward pass through an operator fail, where it would else leave the operator out without a word."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ._native import PARAMETERS, public_name

_CARRIERS = torch.float16, torch.bfloat16, torch.float32
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_NO_GRADIENT = "gemm8 is for inference, and has no gradient: use the float model"


# An operator, so that a compiled graph raises when its backward pass runs and not when it is traced.
@torch.library.custom_op("gemm8::refuse_gradient", mutates_args=())
def _refuse(gradient: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError(_NO_GRADIENT)


_refuse.register_fake(torch.empty_like)


class Zero(torch.autograd.Function):
    """A scalar that depends on its argument, and refuses its gradient. It is negative, so adding it changes no bit."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        context.shape = x.shape
        return x.new_full((), -0.0, dtype=torch.float32)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        refused: torch.Tensor = _refuse(gradient)
        return refused.expand(context.shape)


def refuse_tangents(arguments: Sequence[Any]) -> None:
    """Forward-mode differentiation has no later pass in which to raise."""
    if forward_ad._current_level < 0 or torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD):
        return  # the second holds while a subclass, such as a layer's weight, handles an operation
    for value in arguments:
        if isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise NotImplementedError(_NO_GRADIENT)


def zero_for(operator: str, arguments: Sequence[Any]) -> torch.Tensor | None:
    """What to add to each of a call's results, if an argument needs a gradient.

    Quantizing a parameter makes a new weight, which is no step of a forward pass.
    """
    sources = [value for value in arguments if isinstance(value, torch.Tensor) and value.requires_grad]
    if operator == "quantize":
        sources = [value for value in sources if not isinstance(value, torch.nn.Parameter)]
    if not sources or operator.endswith("candidates"):
        return None
    if operator.endswith("quantize") and not carriers(operator, arguments):
        raise NotImplementedError(
            f"{public_name(operator)}: an input needs a gradient, which gemm8 lacks and codes with a static scale "
            "could not refuse later: use torch.no_grad(), or detach it"
        )
    zeros = [Zero.apply(source) for source in sources]  # type: ignore[no-untyped-call]
    return sum(zeros[1:], zeros[0])  # type: ignore[no-any-return]


def carriers(operator: str, arguments: Sequence[Any]) -> list[torch.Tensor]:
    """The results that autograd can follow."""
    return [
        value
        for value, (_, written) in zip(arguments, PARAMETERS[operator], strict=True)
        if written and isinstance(value, torch.Tensor) and value.dtype in _CARRIERS
    ]


def refuse_later(zero: torch.Tensor, results: Sequence[torch.Tensor]) -> None:
    for result in results:
        if not isinstance(result, torch.nn.Parameter):  # its old values are gone, and it is a leaf again
            result.add_(zero)
