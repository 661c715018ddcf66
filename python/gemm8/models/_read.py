"""Reads and checks the scales of a quantized checkpoint, before any weight is loaded."""

import json
import re

import torch
import transformers

from gemm8._rescale import FINE_CELL, fine_shapes
from gemm8.models import _formats, _matrices
from gemm8.models._checkpoint import Checkpoint
from gemm8.models._formats import Recipe, Recipes
from gemm8.models._layout import Group, Layout
from gemm8.models._matrices import Matrix
from gemm8.nn import _schemes

# What goes with a weight, under each name that it is published with. A scale_inv is a multiplier like the others.
_SPELLINGS = {
    "weight_scale": ("weight_scale_inv", "scale_inv", "scale", "scales", "weight_scale"),
    "input_scale": ("activation_scale", "input_scale"),
    "weight_zero_point": ("weight_zero_point",),
    "input_zero_point": ("input_zero_point",),
}
# Masks and tables that models now compute.
_COMPUTED = r"\.(attn\.bias|attention\.bias|masked_bias|causal_mask|inv_freq|position_ids)$"
# Modules that may lie beside a model and take no part in its result: drafts, other heads, other modalities.
_BESIDE = r"mtp|nextn|draft|eagle|medusa|pooler|head|coder|vis|image|audio|speech|projector"
_ATTENTION_SCALES = (
    r"\.((k|v|q|kv|prob|output|prob_output)_scale|([qkv]|output)_zero_point)$"  # attention and its cache stay float
)


def _plain(key: str) -> str:
    """The name of the weight, if these are its MXFP4 bytes."""
    return re.sub(r"(?<=\.weight)_packed$|(?<=_proj)_blocks$", "", key)


def stem(key: str) -> str:
    """What the names of a weight's scales begin with."""
    key = _plain(key)
    return key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"


def layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def names_of(key: str) -> list[str]:
    """What a quantization config may call the layer of this weight."""
    key, layer = _plain(key), layer_of(key)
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


def stored(checkpoint: Checkpoint, key: str, recipe: Recipe, transposed: bool = False) -> Matrix:
    """The matrix of one tensor, with its codes on the meta device."""
    codes = checkpoint.blank(key)
    if recipe.codes == _schemes.MXFP4 and codes.dtype in (torch.int8, torch.uint8):
        rows = codes.flatten(min(codes.ndim - 1, 2))  # gpt-oss has a dimension for the bytes of each cell
        codes = codes.new_empty((*rows.shape[:-1], 2 * rows.shape[-1]))
    elif codes.dtype != recipe.codes:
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


def recipe_of(checkpoint: Checkpoint, layout: Layout, group: Group, key: str, recipes: Recipes) -> Recipe:
    module, _ = _matrices.owner(layout.model, group.name)
    if isinstance(module, torch.nn.Embedding) and checkpoint.is_8_bit(key):  # a table has a scheme of its own
        return Recipe(checkpoint.blank(key).dtype, _schemes.GRANULARITIES, None)
    recipe = recipes([*names_of(key), layer_of(group.name)], module)
    if recipe.codes == _schemes.MXFP4 and layout.places[group.name].ndim != 3:
        raise ValueError(f"{key} is MXFP4, which gemm8 supports only for experts that transformers stacks")
    return recipe


def _group(checkpoint: Checkpoint, layout: Layout, group: Group, recipes: Recipes) -> dict[str, Matrix]:
    module, _ = _matrices.owner(layout.model, group.name)
    transposed, sources = layout.is_transposed(group), {}
    for key in group.sources:
        if checkpoint.float_type(key):
            raise ValueError(f"{key} is float, but other parts of {group.name} have 8 bits: expected all or none")
        sources[key] = stored(checkpoint, key, recipe_of(checkpoint, layout, group, key, recipes), transposed)
    first = _matrices.representative(sources, group.name)
    if first.recipe.inputs == "static" and not all(map(Matrix.static_scale, sources.values())):
        first = Matrix(first.codes, first.scale, first.recipe._replace(inputs="row"))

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


def coded_groups(checkpoint: Checkpoint, layout: Layout) -> list[Group]:
    """Those that have codes where the model has floats."""
    floats = (group for group in layout.groups if layout.places[group.name].is_floating_point())
    return [group for group in floats if not all(map(checkpoint.float_type, group.sources))]


def spare(checkpoint: Checkpoint, layout: Layout) -> list[str]:
    """The tensors that neither the model nor its 8-bit layers take."""
    taken = {name for group in coded_groups(checkpoint, layout) for key in group.sources for name in companions(key)}
    return [key for key in layout.left if key not in taken]


def unused(checkpoint: Checkpoint, layout: Layout) -> list[str]:
    """The tensors of modules that transformers does not build. One that would change the result is an error."""
    model, modules = layout.model, dict(layout.model.named_modules(remove_duplicate=False))
    known = [_COMPUTED, _ATTENTION_SCALES, *(model._keys_to_ignore_on_load_unexpected or ())]
    keys = [key for key in spare(checkpoint, layout) if not any(re.search(each, layout.left[key]) for each in known)]
    counts = re.findall(r'"\w*(?:nextn|mtp)\w*": (\d+|true)', json.dumps(checkpoint.config))
    drafts = max((1 if count == "true" else int(count) for count in counts), default=0)  # they follow the last layer
    for key in keys:
        for name in (layout.left[key], f"{model.base_model_prefix}.{layout.left[key]}".removeprefix(".")):
            holder = layer_of(name)
            while holder not in modules:
                holder = layer_of(holder)
            module, part = modules[holder], name[len(holder) :].lstrip(".").partition(".")[0]
            if isinstance(module, torch.nn.ModuleList):
                harmless = part.isdecimal() and int(part) < len(module) + drafts
            elif re.search(r"(^|\.)\d+(\.|$)", holder) or (holder and module._parameters and not module._modules):
                harmless = False  # it lies inside a layer
            else:
                backbone = holder and name == layout.left[key] and isinstance(module, transformers.PreTrainedModel)
                harmless = bool(re.search(_BESIDE, part) or not (backbone or re.search(r"norm|(^|_)ln", part.lower())))
            if not harmless:
                raise ValueError(f"{key} has no place in the model that config.json describes")
    return keys


def matrices(checkpoint: Checkpoint, layout: Layout, recipes: Recipes) -> dict[str, Matrix]:
    """The 8-bit matrices under the model's names, with their codes on the meta device."""
    coded = coded_groups(checkpoint, layout)
    with torch.device("cpu"):
        return {name: each for group in coded for name, each in _group(checkpoint, layout, group, recipes).items()}
