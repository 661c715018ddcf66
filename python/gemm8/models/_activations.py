"""Finds the `gemm8.Activation` that a model's experts compute, by its values: models spell each in many ways."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from gemm8 import Activation
from gemm8._formula import WITHOUT_CAPS, evaluate
from gemm8.nn import _attached


class Gate:
    """The activation of float experts, without their weights."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module: Any = copy.copy(module)
        self.module._parameters = {}

    def __call__(self, x: torch.Tensor) -> Any:
        if not hasattr(self.module, "_apply_gate"):  # Llama 4
            gate, up = x.chunk(2, -1)
            return self.module.act_fn(gate) * up
        return self.module._apply_gate(x) if self.module.has_gate else self.module.act_fn(x)


def _candidates(module: torch.nn.Module, gated: bool) -> Iterator[Activation]:
    """The formulas, with the numbers that the module and its activation have under a fitting name."""
    fields = [field for each in module.modules() for field in vars(each).items()]

    def numbers(*words: str) -> list[float]:
        named = (value for name, value in fields if any(word in name for word in words))
        return [float(value) for value in named if type(value) in (int, float) and 0 < value < torch.inf]

    plain = [Activation(function, gated) for function in WITHOUT_CAPS]
    plain += [Activation("silu", gated, alpha=alpha) for alpha in numbers("alpha")]
    yield from plain
    if gated:
        for each, limit, beta in itertools.product(plain, [None, *numbers("limit")], [0.0, 1.0, *numbers("beta")]):
            yield from (each._replace(limit=limit, beta=beta, clamp_after=after) for after in {False, bool(limit)})
        caps = numbers("softcap", "beta")
        yield from (Activation("situ", softcap=gate, up_softcap=up) for gate in caps for up in (None, *caps))


def of(module: torch.nn.Module, width: int) -> Activation | Gate:
    """The activation of these float experts, which stays a function if gemm8 has no such formula."""
    function, gated = Gate(module), getattr(module, "has_gate", True)
    if not all(_attached.is_bare(each) for each in module.modules() if each is not module):
        return function
    gate = torch.linspace(-12, 12, 96, dtype=torch.float32, device="cpu").sinh() / 8  # up to 10,000, past any clamp
    up = gate[torch.arange(96, device="cpu") * 37 % 96]
    parts = torch.stack([gate, up] if gated else [gate], 1)
    for interleaved in (False, True)[: 1 + gated]:
        y = function(parts.repeat(1, width) if interleaved else parts.repeat_interleave(width, 1))
        size = 1 + up.abs() if gated else torch.ones_like(up)
        if torch.allclose(y / size[:, None], (y[:, 0] / size)[:, None], 1e-5, 1e-6):
            for each in _candidates(module, gated):
                if torch.allclose(y[:, 0] / size, evaluate(each, gate, up) / size, 1e-5, 1e-6):
                    return each._replace(interleaved=interleaved)
    return function
