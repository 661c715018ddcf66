"""The ways of quantizing a layer, and the shapes of their scales."""

from typing import NamedTuple

import torch

from gemm8._operators import Granularity, cells_along

CELL = 128
CODES = {torch.float8_e4m3fn: "fp8", torch.int8: "int8"}
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
GRANULARITIES: tuple[Granularity, ...] = ("tensor", "row", "group", "block")


class Scheme(NamedTuple):
    codes: torch.dtype
    granularity: Granularity  # of the weight


SCHEMES = {
    "fp8": Scheme(torch.float8_e4m3fn, "row"),
    "fp8-block": Scheme(torch.float8_e4m3fn, "block"),
    "int8": Scheme(torch.int8, "row"),
}


def scheme_named(name: str) -> Scheme:
    if name not in SCHEMES:
        raise ValueError(f"scheme is {name!r}: expected one of {', '.join(SCHEMES)}")
    return SCHEMES[name]


def scale_shape(granularity: str, rows: int, columns: int) -> tuple[int, ...]:
    return {
        "tensor": (1,),
        "row": (rows, 1),
        "group": (rows, cells_along(columns)),
        "block": (cells_along(rows), cells_along(columns)),
    }[granularity]


def fit_scale(
    name: str, scale: torch.Tensor, weight: torch.Tensor, allowed: tuple[Granularity, ...]
) -> tuple[torch.Tensor, Granularity]:
    """Gives `scale` in its usual shape, with the first allowed granularity that it fits."""
    rows, columns = weight.shape
    for granularity in allowed:
        shape = scale_shape(granularity, rows, columns)
        if (
            scale.shape == shape
            or (granularity == "tensor" and scale.numel() == 1)
            or (granularity == "row" and scale.shape == (rows,))
        ):
            return scale.reshape(shape), granularity
    expected = " or ".join(f"{list(scale_shape(each, rows, columns))} ({each})" for each in allowed)
    raise ValueError(
        f"{name} has shape {list(scale.shape)}, but the weight is [{rows}, {columns}]: expected {expected}"
    )


def is_conv1d(module: torch.nn.Module) -> bool:
    """Recognizes GPT-2's linear layer, which stores [K, N], without importing transformers."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_plain_linear(module: torch.nn.Module) -> bool:
    # MultiheadAttention reads the weight of its NonDynamicallyQuantizableLinear, and never calls it.
    if isinstance(module, torch.nn.modules.linear.NonDynamicallyQuantizableLinear):
        return False
    return type(module).forward is torch.nn.Linear.forward or is_conv1d(module)


def is_plain_embedding(module: torch.nn.Module) -> bool:
    return type(module).forward is torch.nn.Embedding.forward and module.max_norm is None


def float_matrix(module: torch.nn.Module) -> torch.Tensor:
    """A float layer's weight as [N, K], sharing its memory."""
    weight: torch.Tensor = getattr(module, "weight").detach()  # noqa: B009 - Module types attributes as a union
    return weight.t() if is_conv1d(module) else weight
