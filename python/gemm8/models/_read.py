"""Reads and checks the scales of a W8A8 checkpoint, before any weight is loaded."""

from __future__ import annotations

import torch

from gemm8.models import _formats, _matrices
from gemm8.models._checkpoint import Checkpoint
from gemm8.models._layout import Group, Layout
from gemm8.models._matrices import Matrix
from gemm8.nn import _schemes

# What goes with a weight, under each name that it is published with. A scale_inv is a multiplier like the others.
_SPELLINGS = {
    "weight_scale": ("weight_scale_inv", "scale_inv", "scale", "weight_scale"),
    "input_scale": ("activation_scale", "input_scale"),
    "weight_zero_point": ("weight_zero_point",),
    "input_zero_point": ("input_zero_point",),
}
ATTENTION_SCALES = r"\.((k|v|q|kv|prob|output)_scale|[qkv]_zero_point)$"  # attention and its cache stay float


def stem(key: str) -> str:
    """What the names of a weight's scales begin with."""
    return key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"


def layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def companions(key: str) -> list[str]:
    return [stem(key) + spelling for spellings in _SPELLINGS.values() for spelling in spellings]


def _find(checkpoint: Checkpoint, key: str, role: str) -> str:
    return next((stem(key) + each for each in _SPELLINGS[role] if stem(key) + each in checkpoint), stem(key) + role)


def _scale(checkpoint: Checkpoint, key: str, may_be_zero: bool) -> torch.Tensor:
    scale = checkpoint.read(key)
    if scale.dtype == torch.uint8:  # E8M0, from before safetensors had the type
        scale = scale.view(torch.float8_e8m0fnu)
    if scale.dtype not in (*_schemes.FLOATS, torch.float8_e8m0fnu):
        raise ValueError(f"{key} is {scale.dtype}: expected float32, float16, bfloat16 or E8M0")
    scale = scale.float()
    if not (scale.isfinite() & (scale >= 0 if may_be_zero else scale > 0)).all():
        raise ValueError(f"{key} holds a value that is not a positive, finite number")
    return scale


def stored(checkpoint: Checkpoint, key: str, recipe: _formats.Recipe, transposed: bool = False) -> Matrix:
    """The matrix of one tensor, with its codes on the meta device."""
    codes = checkpoint.blank(key)
    if codes.dtype != recipe.codes:
        raise ValueError(f"{key} is {codes.dtype}, but the quantization config implies {recipe.codes}")
    for role in ("weight_zero_point", *["input_zero_point"] * recipe.symmetric):
        if (name := _find(checkpoint, key, role)) in checkpoint and checkpoint.read(name).float().any():
            raise ValueError(f"{name} is not zero, but the quantization config has no such zero point")
    scale = _scale(checkpoint, name := _find(checkpoint, key, "weight_scale"), True)
    if scale.ndim == codes.ndim + 2:  # ModelOpt's blocks are [rows, 1, columns, 1]
        scale = scale.squeeze((-3, -1))
    if transposed:
        codes, scale = codes.mT, scale.mT if scale.ndim == codes.ndim else scale
    scale, granularity = _schemes.fit_scale(name, scale, codes, recipe.weights)
    matrix = Matrix(codes, scale, recipe._replace(weights=(granularity,)))
    if recipe.inputs != "static" or codes.ndim == 3:
        return matrix
    name = _find(checkpoint, key, "input_scale")
    static, _ = _schemes.fit_scale(name, _scale(checkpoint, name, False), codes, ("tensor",))
    if recipe.symmetric:
        return matrix._replace(input_scale=static)
    zero_point = checkpoint.read(name := _find(checkpoint, key, "input_zero_point"))
    if zero_point.numel() != 1 or zero_point.is_floating_point():
        raise ValueError(f"{name} is {list(zero_point.shape)} {zero_point.dtype}: expected one integer")
    return matrix._replace(input_scale=static, input_zero_point=zero_point)


def _group(checkpoint: Checkpoint, layout: Layout, group: Group, recipes: _formats.Recipes) -> dict[str, Matrix]:
    module, _ = _matrices.owner(layout.model, group.name)
    transposed, sources = layout.is_transposed(group), {}
    for key in group.sources:
        if not checkpoint.is_codes(key):
            raise ValueError(f"{key} is float, but other parts of {group.name} have 8 bits: expected all or none")
        names = [layer_of(key)] if key.endswith(".weight") else [key, layer_of(key), f"{layer_of(key)}.0.down_proj"]
        sources[key] = stored(checkpoint, key, recipes([*names, layer_of(group.name)], module), transposed)
    first = next(iter(sources.values()))
    if differs := next((key for key, matrix in sources.items() if matrix.recipe != first.recipe), None):
        raise ValueError(f"{differs} is not quantized like the other parts of {group.name}")
    if first.input_scale is not None:
        first = max(sources.values(), key=lambda matrix: float(matrix.input_scale))  # type: ignore[arg-type]

    matrices = {}
    scales = layout.forward(group, lambda key: sources[key].by_rows().mT if transposed else sources[key].by_rows())
    for name, scale in scales.items():
        codes = torch.empty(group.targets[name], dtype=first.codes.dtype, device="meta")
        if _matrices.holds_transposed(module):
            codes, scale = codes.mT, scale.mT
        packed = group.converter is not None and first.granularity == "group"  # its parts may have blocks again
        scale, granularity = _schemes.from_rows(scale, "block" if packed else first.granularity)
        matrices[name] = first._replace(codes=codes, scale=scale, recipe=first.recipe._replace(weights=(granularity,)))
    return matrices


def is_coded(checkpoint: Checkpoint, group: Group, places: dict[str, torch.Tensor]) -> bool:
    return places[group.name].is_floating_point() and any(map(checkpoint.is_codes, group.sources))


def matrices(checkpoint: Checkpoint, layout: Layout, recipes: _formats.Recipes) -> dict[str, Matrix]:
    """The 8-bit matrices under the model's names, with their codes on the meta device."""
    places = layout.model.state_dict()
    coded = [group for group in layout.groups if is_coded(checkpoint, group, places)]
    with torch.device("cpu"):
        return {name: each for group in coded for name, each in _group(checkpoint, layout, group, recipes).items()}
