"""Makes a backward pass through an 8-bit layer fail, where it would else leave the layer out without a word."""

from typing import Any

import torch


# An operator, so that a compiled graph raises when its backward pass runs and not when it is traced.
@torch.library.custom_op("gemm8::refuse_gradient", mutates_args=())
def _refuse(gradient: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError("gemm8's 8-bit layers are for inference, and have no gradient: use the float model")


_refuse.register_fake(torch.empty_like)


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        context.shape = x.shape
        return x.new_zeros(())

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        refused: torch.Tensor = _refuse(gradient)
        return refused.expand(context.shape)


def without_gradient(y: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    """`y`, which was computed from `inputs` out of autograd's sight."""
    for x in inputs:
        if x.requires_grad and torch.is_grad_enabled():
            y = y + _Zero.apply(x).to(y.dtype)  # type: ignore[no-untyped-call]
    return y
