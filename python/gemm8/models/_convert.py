"""Replaces a model's float linear layers and experts with 8-bit ones."""

from collections import defaultdict
from collections.abc import Iterable

import torch

import gemm8
from gemm8.models import _calibrate, _choose, _matrices, _quantizer
from gemm8.nn import _schemes


def _static(matrix: _matrices.Matrix, amax: torch.Tensor) -> _matrices.Matrix:
    scale = gemm8.quantize(amax[None], matrix.codes.dtype, "tensor")[1]
    return matrix._replace(recipe=matrix.recipe._replace(inputs="static"), input_scale=scale)


def quantize_(
    model: torch.nn.Module,
    scheme: str = "fp8",
    skip: str | Iterable[str] = _choose.DEFAULT_SKIP,
    *,
    calibration: Iterable[_calibrate.Batch] | _calibrate.Batch | None = None,
    static: bool = False,
    smoothing: float | None = None,
) -> list[str]:
    """Converts the linear layers and the experts inside `model` to `gemm8.nn` layers, and returns their names.

    `scheme` is "fp8", "fp8-block" or "int8". `skip` holds names, or runs of their dotted parts, with shell wildcards.
    An embedding that is tied to a converted layer is converted with it. Routers and adapters stay float. So does a
    layer that cannot be replaced, with a warning.

    `calibration` gives inputs for `model`: [batch, tokens] ids, or a tokenizer's batches. With it, `static` fixes one
    activation scale for each linear layer, and `smoothing` (SmoothQuant's alpha, often 0.5) moves activation outliers
    into the weights.
    """
    chosen = _schemes.scheme_named(scheme)
    if (static or smoothing is not None) != (calibration is not None):
        raise ValueError("quantize_: static and smoothing need calibration, and calibration needs one of them")
    if static and chosen.granularity == "block":
        raise ValueError("quantize_: the scheme 'fp8-block' has dynamic activation scales, so it cannot be static")
    if smoothing is not None and not 0 <= smoothing <= 1:
        raise ValueError(f"quantize_: smoothing is {smoothing}: expected 0 to 1")
    steps = defaultdict(list)  # the two weights of a layer's experts are replaced at once
    for family in _choose.choose(model, skip):
        _matrices.check_weight(family[0], model.get_parameter(family[0]))
        steps[family[0].rpartition(".")[0]].append(family)
    layers = [name.rpartition(".")[0] for families in steps.values() for name in families[0]]

    amax = {} if calibration is None else _calibrate.calibrate(model, layers, calibration, static, smoothing)
    for families in steps.values():  # each float weight is freed before the next is converted
        matrices = {}
        for family in families:
            weight = model.get_parameter(family[0])
            matrix = _matrices.quantize(model, family[0], weight, chosen)
            for name in family:
                seen = amax.get(name.rpartition(".")[0]) if static else None
                matrices[name] = matrix if seen is None else _static(matrix, seen)
        _matrices.install(model, matrices, weight.dtype)
    _quantizer.adopt(model)
    return layers
