"""An `Activation` in plain PyTorch, against which a model's own function is recognized by its values."""

from collections.abc import Callable

import torch
from torch.nn.functional import gelu

from ._parts import Activation, Function

WITHOUT_CAPS: tuple[Function, ...] = "silu", "gelu_tanh", "gelu", "relu2", "relu"


def _cap(x: torch.Tensor, at: float | None) -> torch.Tensor:
    return x if at is None else at * (x / at).tanh()


def evaluate(activation: Activation, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """`up` counts only if the activation is gated."""
    functions: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "silu": lambda g: g * (activation.alpha * g).sigmoid(),
        "gelu_tanh": lambda g: gelu(g, approximate="tanh"),
        "gelu": gelu,
        "relu2": lambda g: g.relu().square(),
        "relu": torch.relu,
        "situ": lambda g: _cap(g, activation.softcap) * g.sigmoid(),
    }
    function, limit = functions[activation.function], activation.limit or torch.inf
    value = function(gate).clamp(max=limit) if activation.clamp_after else function(gate.clamp(max=limit))
    if not activation.gated:
        return value
    return value * (_cap(up, activation.up_softcap).clamp(-limit, limit) + activation.beta)
