"""The ways of quantizing a layer, and the shapes of their scales."""

import math
from typing import NamedTuple

import torch

from gemm8._frameworks import codes_of
from gemm8._operators import Granularity, cells_along

CELL = 128
CODES = {torch.float8_e4m3fn: "fp8", torch.int8: "int8"}
MXFP4 = torch.uint8  # the type of its bytes, in a checkpoint and from gemm8.pack_mxfp4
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


def shaped(codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """A tensor with the shape of the weight that these stand for."""
    if codes.dtype != MXFP4:
        return codes
    if scale.dtype != torch.float32 or not codes.ndim == scale.ndim == 3:
        raise TypeError(f"a uint8 weight has a {list(scale.shape)} {scale.dtype} scale: expected pack_mxfp4's pair")
    return torch.empty((len(codes), scale.shape[1], codes.shape[2] * 2 // 33), device="meta")


def fit_scale(
    name: str, scale: torch.Tensor, weight: torch.Tensor, allowed: tuple[Granularity, ...] = GRANULARITIES
) -> tuple[torch.Tensor, Granularity]:
    """Gives `scale` in float32 and its usual shape, with the first allowed granularity that it fits."""
    if scale.dtype not in FLOATS:
        raise TypeError(f"{name} is {scale.dtype}: expected float32, float16 or bfloat16")
    scale, (*stack, rows, columns) = scale.detach().float().contiguous(), weight.shape
    across = cells_along(columns)
    grids = {"tensor": (1,), "row": (rows, 1), "group": (rows, across), "block": (cells_along(rows), across)}
    shapes = {granularity: (*stack, *grids[granularity]) for granularity in allowed}
    for granularity, shape in shapes.items():
        if granularity == "tensor" and scale.numel() == 1:
            return scale.reshape(1).expand(shape).contiguous(), granularity
        if (
            scale.shape == shape
            or (granularity == "tensor" and scale.numel() == math.prod(stack))
            or (granularity == "row" and scale.shape == shape[:-1])
        ):
            return scale.reshape(shape), granularity
    expected = " or ".join(f"{list(shape)} ({granularity})" for granularity, shape in shapes.items())
    raise ValueError(
        f"{name} has shape {list(scale.shape)}, but the weight is {list(weight.shape)}: expected {expected}"
    )


def by_rows(scale: torch.Tensor, granularity: Granularity, rows: int) -> torch.Tensor:
    """A scale with a row for each row of codes, so that it can be cut, joined and permuted as they are."""
    if granularity == "block":
        return scale.repeat_interleave(CELL, -2)[..., :rows, :]
    return scale[..., None].expand(*scale.shape[:-1], rows, 1) if granularity == "tensor" else scale


def from_rows(scale: torch.Tensor, granularity: Granularity) -> tuple[torch.Tensor, Granularity]:
    """Undoes `by_rows` if the rows still agree within each cell. Else they keep their own scales."""
    if granularity not in ("tensor", "block"):
        return scale.contiguous(), granularity
    coarse = scale[..., ::CELL, :] if granularity == "block" else scale[..., 0, :]
    if torch.equal(by_rows(coarse, granularity, scale.shape[-2]), scale):
        return coarse.clone(memory_format=torch.contiguous_format), granularity
    return scale.contiguous(), "group" if granularity == "block" else "row"


def _is_transformers(module: torch.nn.Module, name: str) -> bool:
    return type(module).__name__ == name and type(module).__module__.startswith("transformers.")


def is_conv1d(module: torch.nn.Module) -> bool:
    """Recognizes GPT-2's linear layer, which stores [K, N], without importing transformers."""
    return _is_transformers(module, "Conv1D")


def is_plain_linear(module: torch.nn.Module) -> bool:
    # MultiheadAttention reads the weight of its NonDynamicallyQuantizableLinear, and never calls it.
    if isinstance(module, torch.nn.modules.linear.NonDynamicallyQuantizableLinear):
        return False
    if getattr(codes_of(getattr(module, "weight", None)), "dtype", None) in CODES:
        return False
    # Falcon's class spells the same product out.
    plain = type(module).forward is torch.nn.Linear.forward or _is_transformers(module, "FalconLinear")
    return plain or is_conv1d(module)


def is_plain_embedding(module: torch.nn.Module) -> bool:
    return type(module).forward is torch.nn.Embedding.forward and module.max_norm is None


def float_matrix(module: torch.nn.Module) -> torch.Tensor:
    """A float layer's weight as [N, K], sharing its memory."""
    weight: torch.Tensor = getattr(module, "weight").detach()  # noqa: B009 - Module types attributes as a union
    return weight.t() if is_conv1d(module) else weight
