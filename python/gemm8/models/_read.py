"""Reads and checks the scales of a W8A8 checkpoint, before any weight is loaded."""

from __future__ import annotations

import re

import torch

from gemm8._rescale import FINE_CELL, fine_shapes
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
ATTENTION_SCALES = (
    r"\.((k|v|q|kv|prob|output|prob_output)_scale|([qkv]|output)_zero_point)$"  # attention and its cache stay float
)


def stem(key: str) -> str:
    """What the names of a weight's scales begin with."""
    return key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"


def layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def names_of(key: str) -> list[str]:
    """What a quantization config may call the layer of this weight."""
    layer = layer_of(key)
    return [layer] if key.endswith(".weight") else [key, layer, f"{layer}.0.down_proj"]


def _spellings(key: str, role: str) -> list[str]:
    """The pieces of a table may share one scale, under the table's name."""
    stems = dict.fromkeys([stem(key), re.sub(r"shard_\d+\.$", "", stem(key))])
    return [each + spelling for each in stems for spelling in _SPELLINGS[role]]


def companions(key: str) -> list[str]:
    return [name for role in _SPELLINGS for name in _spellings(key, role)]


def _find(checkpoint: Checkpoint, key: str, role: str) -> str:
    return next((name for name in _spellings(key, role) if name in checkpoint), stem(key) + role)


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


def _fine(name: str, scale: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """Scales of 1x32 or 32x32 cells as E8M0's bytes, with a row for each row of codes."""
    rows, shapes = codes.shape[-2], fine_shapes(codes)
    if list(scale.shape) not in shapes:
        raise ValueError(f"{name} has shape {list(scale.shape)}: expected {shapes[0]} or {shapes[1]}")
    if not torch.equal((exponents := scale.to(torch.float8_e8m0fnu)).float(), scale):
        raise ValueError(f"{name} holds a value that is no power of two: cells of 32 need E8M0 scales")
    return exponents.view(torch.uint8).repeat_interleave(1 if scale.shape[-2] == rows else FINE_CELL, -2)[..., :rows, :]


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
    if recipe.weights == (_formats.FINE,):
        matrix = Matrix(codes, _fine(name, scale, codes), recipe)
    else:
        matrix = Matrix(codes, scale, recipe).by(*_schemes.fit_scale(name, scale, codes, recipe.weights))
    if recipe.inputs != "static":
        return matrix
    name, zero_name = (_find(checkpoint, key, role) for role in ("input_scale", "input_zero_point"))
    if codes.ndim == 3 or re.search(r"experts\.\d+\.", key):  # calibration may never have reached an expert
        static, zero_point = (checkpoint.read(each) if each in checkpoint else None for each in (name, zero_name))
        return matrix._replace(input_scale=static, input_zero_point=None if recipe.symmetric else zero_point)
    static, _ = _schemes.fit_scale(name, _scale(checkpoint, name, False), codes, ("tensor",))
    if recipe.symmetric:
        return matrix._replace(input_scale=static)
    zero_point = checkpoint.read(zero_name)
    if zero_point.numel() != 1 or zero_point.is_floating_point():
        raise ValueError(f"{zero_name} is {list(zero_point.shape)} {zero_point.dtype}: expected one integer")
    return matrix._replace(input_scale=static, input_zero_point=zero_point)


def _is_calibrated(matrix: Matrix) -> bool:
    scale = matrix.input_scale
    return scale is not None and scale.numel() == 1 and 0 < float(scale) < torch.inf


def _group(checkpoint: Checkpoint, layout: Layout, group: Group, recipes: _formats.Recipes) -> dict[str, Matrix]:
    module, _ = _matrices.owner(layout.model, group.name)
    transposed, sources = layout.is_transposed(group), {}
    for key in group.sources:
        if not checkpoint.is_codes(key):
            raise ValueError(f"{key} is float, but other parts of {group.name} have 8 bits: expected all or none")
        if isinstance(module, torch.nn.Embedding) and checkpoint.is_8_bit(key):  # a table has a scheme of its own
            recipe = _formats.Recipe(checkpoint.blank(key).dtype, _schemes.GRANULARITIES, None)
        else:
            recipe = recipes([*names_of(key), layer_of(group.name)], module)
        sources[key] = stored(checkpoint, key, recipe, transposed)
    first = next(iter(sources.values()))
    if differs := next((key for key, matrix in sources.items() if matrix.recipe != first.recipe), None):
        raise ValueError(f"{differs} is not quantized like the other parts of {group.name}")
    if first.recipe.inputs == "static" and not all(map(_is_calibrated, sources.values())):
        first = Matrix(first.codes, first.scale, first.recipe._replace(inputs="row"))
    elif first.input_scale is not None:
        first = max(sources.values(), key=lambda matrix: float(matrix.input_scale))  # type: ignore[arg-type]

    matrices = {}
    scales = layout.forward(group, lambda key: sources[key].by_rows().mT if transposed else sources[key].by_rows())
    for name, scale in scales.items():
        codes = torch.empty(group.targets[name], dtype=first.codes.dtype, device="meta")
        if _matrices.holds_transposed(module):
            codes, scale = codes.mT, scale.mT
        packed = group.converter is not None and first.granularity == "group"  # its parts may have blocks again
        matrices[name] = first._replace(codes=codes).by(
            *_schemes.from_rows(scale, "block" if packed else first.granularity)
        )
    return matrices


def is_coded(checkpoint: Checkpoint, group: Group, places: dict[str, torch.Tensor]) -> bool:
    return places[group.name].is_floating_point() and any(map(checkpoint.is_codes, group.sources))


def spare(checkpoint: Checkpoint, layout: Layout) -> list[str]:
    """The tensors that neither the model nor its 8-bit layers take."""
    coded = (key for group in layout.groups for key in group.sources if checkpoint.is_codes(key))
    taken = {name for key in coded for name in companions(key)}
    return [key for key in layout.left if key not in taken]


def matrices(checkpoint: Checkpoint, layout: Layout, recipes: _formats.Recipes) -> dict[str, Matrix]:
    """The 8-bit matrices under the model's names, with their codes on the meta device."""
    places = layout.model.state_dict()
    coded = [group for group in layout.groups if is_coded(checkpoint, group, places)]
    with torch.device("cpu"):
        return {name: each for group in coded for name, each in _group(checkpoint, layout, group, recipes).items()}
