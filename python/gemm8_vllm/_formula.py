"""Recognizes the activation between two linear layers.

By now PyTorch has taken it apart into arithmetic, differently in each release and for each model's way of writing it.
So it is recognized by its values, in float64 and over all the magnitudes that it could meet.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import _disable_current_modes

from gemm8 import Activation
from gemm8._formula import WITHOUT_CAPS, evaluate

from ._graph import arguments, keeps_rows, name_of, producer, value

# The kernels that vLLM calls in place of arithmetic when its custom operators are enabled.
_KERNELS = {
    "_C.silu_and_mul": Activation("silu"),
    "_C.gelu_and_mul": Activation("gelu"),
    "_C.gelu_tanh_and_mul": Activation("gelu_tanh"),
}
_CUTS = "aten.slice", "aten.split", "aten.split_with_sizes"
_FLOATS = torch.bfloat16, torch.float16, torch.float32
_PROBES = 1 << 14


def _apply(activation: Activation, h: Tensor) -> Any:
    if not activation.gated:
        return evaluate(activation, h, h)
    return evaluate(activation, *((h[:, ::2], h[:, 1::2]) if activation.interleaved else h.chunk(2, -1)))


def _operands(node: Any) -> list[fx.Node] | None:
    """What a step of an activation reads. None if the node mixes rows, or is no such step for another reason."""
    name = name_of(node)
    if name in _KERNELS:
        return [arguments(node)["input"]]
    if node.target is operator.getitem:
        return [node.args[0]] if name_of(node.args[0]) in _CUTS or name_of(producer(node, 1)) in _KERNELS else None
    if name in _CUTS:
        along_rows = arguments(node).get("dim", 0) in (-1, value(node.args[0]).dim() - 1)
        return [node.args[0]] if along_rows and len(node.all_input_nodes) == 1 else None
    if keeps_rows(node) or (name == "prims.convert_element_type" and value(node).dtype in _FLOATS):
        return [node.args[0]]
    if name == "aten.full" and not value(node).dim() and not node.all_input_nodes:
        return []
    pointwise = name.startswith("aten.") and torch.Tag.pointwise in node.target.tags
    return list(node.all_input_nodes) if pointwise else None


def steps_before(last: fx.Node) -> tuple[set[fx.Node], set[fx.Node]]:
    """The steps of an activation that lead to ``last``, and the nodes that they start from."""
    steps: set[fx.Node] = set()
    sources: set[fx.Node] = set()
    waiting = [last]
    while waiting:
        if (node := waiting.pop()) not in steps:
            operands = _operands(node)
            (sources if operands is None else steps).add(node)
            waiting += operands or []
    return steps, sources


def _evaluate(node: Any, known: dict[fx.Node, Any]) -> Any:
    if node not in known:
        name, operands = name_of(node), [_evaluate(operand, known) for operand in _operands(node) or []]
        if name in _KERNELS:
            known[node] = None, _apply(_KERNELS[name], operands[0])
        elif name in _CUTS:
            known[node] = node.target(*(arguments(node) | {"self": operands[0], "dim": -1}).values())
        elif name == "aten.full":
            known[node] = torch.tensor(node.args[1], dtype=torch.float64, device="cpu")
        elif keeps_rows(node) or name == "prims.convert_element_type":
            known[node] = operands[0].double()
        else:
            given, named = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*given, **named)
    return known[node]


def _candidates(gated: bool, steps: set[fx.Node]) -> Iterator[Activation]:
    yield from (Activation(function, gated) for function in WITHOUT_CAPS)
    arithmetic = [node for node in steps if name_of(node) not in _CUTS and node.target is not operator.getitem]
    numbers = sorted({float(abs(item)) for node in arithmetic for item in node.args if isinstance(item, int | float)})
    choices = [None, *filter(None, numbers)], [1.0, *numbers], [0.0, *numbers], (False, True), (False, True)
    for limit, alpha, beta, interleaved, after in itertools.product(*choices) if gated else ():
        yield Activation("silu", limit=limit, alpha=alpha, beta=beta, interleaved=interleaved, clamp_after=after)


def recognize(source: fx.Node, steps: set[fx.Node], last: fx.Node) -> Activation | None:
    """The activation that the steps from ``source`` to ``last`` compute, if gemm8 has it."""
    width, inner = value(source).shape[-1], value(last).shape[-1]
    if width not in (inner, 2 * inner):
        return None
    with _disable_current_modes():
        generator = torch.Generator().manual_seed(0)
        shape = 2, -(-_PROBES // inner), width
        magnitudes, signs = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        h = 10 ** (10 * magnitudes - 5) * (signs - 0.5).sign()
        got = _evaluate(last, {source: h})
        for candidate in _candidates(width != inner, steps):
            if torch.allclose(got, _apply(candidate, h), rtol=1e-5, atol=1e-5):
                return candidate
    return None
