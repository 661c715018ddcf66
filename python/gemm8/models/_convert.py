"""Replaces a model's float linear layers with 8-bit ones."""

from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch

import gemm8
from gemm8._operators import Granularity
from gemm8.models import _calibrate, _formats
from gemm8.nn import Embedding, Linear, _schemes

Family = dict[str, torch.nn.Module]  # the layers that share one weight, by name


def choose(model: torch.nn.Module, skip: str | Iterable[str]) -> list[Family]:
    """The layers to convert. A weight is converted for all who hold it or for none, so that no copy appears."""
    patterns = [skip] if isinstance(skip, str) else list(skip)
    # transformers lists the layers that must stay wide; T5 even casts inputs to the type of their weights.
    patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    holders: dict[int, Family] = defaultdict(dict)
    for name, module in model.named_modules(remove_duplicate=False):
        for parameter in module.parameters(recurse=False):
            if parameter.ndim == 2:
                holders[id(parameter)][name] = module

    def convertible(name: str, module: torch.nn.Module) -> bool:
        skipped = any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)
        plain = _schemes.is_plain_linear(module) or _schemes.is_plain_embedding(module)
        return plain and not skipped and name != "" and isinstance(module.weight, torch.nn.Parameter)

    families = [
        family
        for family in holders.values()
        if all(convertible(*member) for member in family.items())
        and any(map(_schemes.is_plain_linear, family.values()))
        and len(set(map(_schemes.is_conv1d, family.values()))) == 1
    ]
    if not families:
        raise ValueError(
            f"quantize_: this {type(model).__name__} holds no float nn.Linear or Conv1D outside skip={patterns} "
            "(for a lone layer, use gemm8.nn.Linear.from_float)"
        )
    return families


def check_weight(name: str, weight: torch.Tensor) -> None:
    if weight.dtype not in _schemes.FLOATS:
        raise TypeError(f"{name}.weight is {weight.dtype}: expected float32, float16 or bfloat16")
    if weight.is_meta:
        raise ValueError(f"{name}.weight is on the meta device: load it first")
    if weight.numel() and not torch.stack(torch.aminmax(weight)).isfinite().all():
        raise ValueError(f"{name}.weight holds a NaN or an infinity")


def replace(
    model: torch.nn.Module,
    family: Family,
    codes: torch.Tensor,
    scale: torch.Tensor,
    granularity: Granularity,
    input_amax: dict[torch.nn.Module, torch.Tensor],
) -> None:
    made: dict[torch.nn.Module, Linear | Embedding] = {}
    for name, module in family.items():
        if module not in made:
            layer: Linear | Embedding
            if isinstance(module, torch.nn.Embedding):
                layer = Embedding(codes, scale, dtype=module.weight.dtype, granularity_w=granularity)
            else:
                amax = input_amax.get(module)
                static = None if amax is None else gemm8.quantize(amax[None], codes.dtype, "tensor")[1]
                layer = Linear(
                    codes, scale, getattr(module, "bias", None), input_scale=static, granularity_w=granularity
                )
            layer.weight, layer.weight_scale = codes, scale  # the same objects, so that a move keeps the tie
            made[module] = layer.train(module.training)
        model.set_submodule(name, made[module])


def _leave_fast_paths(model: torch.nn.Module) -> None:
    """PyTorch's own encoder reads its layers' weights in place of calling them, unless it is told not to."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False


def quantize_(
    model: torch.nn.Module,
    scheme: str = "fp8",
    skip: str | Iterable[str] = ("lm_head",),
    *,
    calibration: Iterable[torch.Tensor] | None = None,
    static: bool = False,
    smoothing: float | None = None,
) -> list[str]:
    """Converts every `nn.Linear` and `Conv1D` inside `model` to `gemm8.nn.Linear`, and returns their names.

    `scheme` is "fp8", "fp8-block" or "int8". `skip` holds names, or runs of their dotted parts, with shell wildcards.
    An embedding that is tied to a converted layer is converted with it.

    `calibration` gives inputs for `model`, such as [batch, tokens] ids. With it, `static` fixes one activation scale
    for each layer, and `smoothing` (SmoothQuant's alpha, often 0.5) moves activation outliers into the weights.
    """
    codes, granularity = _schemes.scheme_named(scheme)
    if (static or smoothing is not None) != (calibration is not None):
        raise ValueError("quantize_: static and smoothing need calibration, and calibration needs one of them")
    if static and granularity == "block":
        raise ValueError("quantize_: the scheme 'fp8-block' has dynamic activation scales, so it cannot be static")
    if smoothing is not None and not 0 <= smoothing <= 1:
        raise ValueError(f"quantize_: smoothing is {smoothing}: expected 0 to 1")
    families = choose(model, skip)
    names = [name for family in families for name in family]
    for name in names:
        check_weight(name, _schemes.float_matrix(model.get_submodule(name)))

    input_amax = {} if calibration is None else _calibrate.calibrate(model, names, calibration, static, smoothing)
    while families:  # each float weight is freed before the next is converted
        family = families.pop()
        matrix = _schemes.float_matrix(next(iter(family.values()))).contiguous()
        weight, scale = gemm8.quantize(matrix, codes, granularity)
        replace(model, family, weight, scale, granularity, input_amax if static else {})
    _leave_fast_paths(model)
    _formats.label(model)
    return names
