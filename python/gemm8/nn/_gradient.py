"""Makes a backward pass through an 8-bit layer fail, where it would else leave the layer out without a word."""

import torch

from gemm8._gradient import Zero as _Zero


def without_gradient(y: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    """`y`, which was computed from `inputs` out of autograd's sight."""
    for x in inputs:
        if x.requires_grad and torch.is_grad_enabled():
            y = y + _Zero.apply(x).to(y.dtype)  # type: ignore[no-untyped-call]
    return y
