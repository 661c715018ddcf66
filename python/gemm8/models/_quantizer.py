"""gemm8 as a quantizer and an experts implementation of transformers, registered on import.

transformers loads codes into the float layers, as it would any weight, and places or offloads them. The 8-bit layers
take over afterwards, with scales that were read beforehand.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import ConversionOps
from transformers.integrations import finegrained_fp8, moe
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemm8.models import _choose, _draft, _export, _formats, _layout, _matrices, _read, _save
from gemm8.models._checkpoint import Checkpoint
from gemm8.models._matrices import Matrix
from gemm8.nn import _schemes

NAME = "gemm8"
# What `load` has read already. It cannot travel in the config, which transformers copies.
SURVEYED: ContextVar[tuple[Checkpoint, _layout.Layout] | None] = ContextVar("surveyed", default=None)


@register_quantization_config(NAME)
class Gemm8Config(QuantizationConfigMixin):
    """Has `from_pretrained` quantize a float checkpoint as it loads. `scheme` and `skip` are those of `quantize_`."""

    def __init__(self, scheme: str = "fp8", skip: str | Iterable[str] | None = None, **_: Any) -> None:
        _schemes.scheme_named(scheme)
        self.quant_method = NAME  # type: ignore[assignment]
        self.scheme = scheme
        self.skip = skip if skip is None or isinstance(skip, str) else list(skip)


class _Quantize(ConversionOps):
    def __init__(self, quantizer: Gemm8Quantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *_: Any, **context: Any) -> dict[str, torch.Tensor]:  # type: ignore[override]
        tensors = {name: each[0] if isinstance(each, list) else each for name, each in input_dict.items()}
        return {name: self.quantizer.quantize(context["model"], name, each) for name, each in tensors.items()}


@register_quantizer(NAME)
class Gemm8Quantizer(HfQuantizer):
    quantization_config: Gemm8Config

    def __init__(self, quantization_config: Gemm8Config, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.matrices: dict[str, Matrix] = {}
        self.chosen: set[str] = set()  # what is quantized as it is loaded
        self.unfit: dict[str, str] = {}
        self.conversions: Callable[[list[Any]], list[Any]] = list

    def _process_model_before_weight_loading(self, model: Any, **context: Any) -> None:
        if self.pre_quantized:
            self._expect_codes(model, context.get("checkpoint_files"))
        else:
            skip = self.quantization_config.skip
            families = _choose.choose(model, _choose.DEFAULT_SKIP if skip is None else skip)
            self.chosen = {family[0] for family in families if len(family) == 1}
            if tied := [name for family in families for name in family if name not in self.chosen]:
                warnings.warn(
                    f"left in float, since only quantize_ takes tied weights: {_choose.summary(tied)}", stacklevel=2
                )
        # The codes' places now have the codes' type, so that each tensor may be cast to its place's type. Otherwise
        # transformers 5.17 casts no tensor that it renames.
        self.pre_quantized = False

    def _expect_codes(self, model: Any, files: list[str] | None) -> None:
        if surveyed := SURVEYED.get():
            checkpoint, layout = surveyed
        elif not files:
            raise ValueError("from_pretrained: gemm8 reads scales from a checkpoint's files, and takes no state_dict")
        else:
            checkpoint = Checkpoint(Path(files[0]).parent)
            if checkpoint.shadowed:
                raise ValueError(f"{checkpoint.shadowed[0]} is in two files: gemm8.models.load takes the index's copy")
            layout = _layout.of_checkpoint(model, checkpoint)
            vars(model)["_gemm8_origin"] = _save.Origin.of(checkpoint, layout, model.config.dtype)
        if (recipes := _formats.recipes(checkpoint)) is None:
            raise ValueError(f"{checkpoint.folder} is not quantized: pass quantization_config=Gemm8Config(scheme)")
        self.conversions = partial(_layout.with_separate_experts, model=model, keys=list(checkpoint))
        self.matrices = _read.matrices(checkpoint, layout, recipes)
        self.unfit = _choose.obstacles(model)
        vars(model)["_gemm8_rescaled"] = any(each.granularity == _formats.FINE for each in self.matrices.values())
        vars(model)["_get_candidate_generator"] = partial(_draft.candidate_generator, model)
        for name in self.matrices:
            module, _ = _matrices.owner(model, name)
            wanted = [f"{_read.layer_of(name)}.{each}" for each in _matrices.leaves(module)]
            if name not in wanted or any(each not in self.matrices or each in self.unfit for each in wanted):
                self.unfit.setdefault(name, "no 8-bit layer can stand in for them")
        for name, matrix in self.matrices.items():
            module, leaf = _matrices.owner(model, name)
            shape = (matrix.codes.mT if _matrices.holds_transposed(module) else matrix.codes).shape
            setattr(module, leaf, torch.nn.Parameter(matrix.codes.new_empty(shape), False))
            getattr(module, leaf)._is_hf_initialized = True
        model.all_tied_weights_keys = {
            target: source
            for target, source in model.all_tied_weights_keys.items()
            if target not in self.matrices and source not in self.matrices
        }
        scales = r"[._]((weight|input|activation|[kvq])_scale|scale_inv|(weight|input)_zero_point|proj_scale)(_inv)?$"
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), scales}

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return self.conversions(weight_conversions)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.chosen

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return 1 if param_name in self.chosen else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def quantize(self, model: Any, name: str, weight: torch.Tensor) -> torch.Tensor:
        if name not in self.chosen:
            return weight
        _matrices.check_weight(name, weight)
        matrix = _matrices.quantize(model, name, weight, _schemes.scheme_named(self.quantization_config.scheme))
        self.matrices[name] = matrix._replace(codes=matrix.codes.to("meta"))
        return matrix.codes.mT if _matrices.holds_transposed(_matrices.owner(model, name)[0]) else matrix.codes

    def _loaded(self, model: Any, name: str, matrix: Matrix) -> Matrix:
        module, leaf = _matrices.owner(model, name)
        codes = getattr(module, leaf).detach().to(matrix.codes.dtype)  # a layer that is kept in fp32 was widened
        codes = codes.mT if _matrices.holds_transposed(module) else codes
        if not codes.is_meta:
            device = codes.device
        elif name in self.chosen or name in self.unfit or matrix.granularity == _formats.FINE:
            raise ValueError(f"{name} cannot be offloaded, since loading rewrites it: put it on a device")
        else:
            device = module._hf_hook.execution_device  # type: ignore[union-attr]
        moved: dict[str, Any] = {
            key: each.to(device)
            for key, each in matrix._asdict().items()
            if isinstance(each, torch.Tensor) and key != "codes"
        }
        return matrix._replace(**moved).with_codes(codes)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        dtype = model.config.dtype
        matrices = {name: self._loaded(model, name, matrix) for name, matrix in self.matrices.items()}
        widened = [name for name in matrices if name in self.unfit]
        for name in widened:
            module, leaf = _matrices.owner(model, name)
            wide = getattr(module, leaf).dtype == torch.float32
            values = matrices.pop(name).weight(dtype).dequantize(torch.float32 if wide else dtype)
            flipped = _matrices.holds_transposed(module) or _schemes.is_conv1d(module)
            setattr(module, leaf, torch.nn.Parameter(values.mT.contiguous() if flipped else values, False))
        for reason in dict.fromkeys(map(self.unfit.get, widened)):
            names = _choose.summary(name for name in widened if self.unfit[name] == reason)
            warnings.warn(f"widened to float, since {reason}: {names}", stacklevel=2)
        for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
            if target in matrices and source in matrices and _same(matrices[target], matrices[source]):
                matrices[target] = matrices[target]._replace(codes=matrices[source].codes)
            elif target in matrices or source in matrices:  # else tie_weights would put one in the other's place
                _untie(model, target)
        _matrices.install(model, matrices, dtype)
        adopt(model)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


def _same(first: Matrix, second: Matrix) -> bool:
    alike = first.codes.dtype == second.codes.dtype and first.codes.device == second.codes.device
    if not alike or first.codes.is_meta or not torch.equal(first.scale, second.scale):
        return False
    return torch.equal(first.codes.view(torch.uint8), second.codes.view(torch.uint8))


def _untie(model: Any, name: str) -> None:
    for prefix, module in model.named_modules():
        if isinstance(module, transformers.PreTrainedModel) and name.startswith(prefix):
            tied = module.get_expanded_tied_weights_keys()
            if tied.pop(name[len(prefix) :].lstrip("."), None):
                module._tied_weights_keys = tied
                module.config.tie_word_embeddings = bool(tied)


def adopt(model: torch.nn.Module) -> None:
    """Tells each transformers model inside `model` that it is quantized, and how it is saved."""
    if not isinstance(model, transformers.PreTrainedModel):
        for child in model.children():
            adopt(child)
    elif (described := _formats.describe(_export.layers_of(model))) is not None:
        model.config.quantization_config = described
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                module.config._is_quantized = True  # some models then call a layer in place of reading its weight
        vars(model).update(
            is_quantized=True,
            hf_quantizer=Gemm8Quantizer(Gemm8Config()),
            save_pretrained=partial(_save.save_pretrained, model),
            # transformers refuses these to any quantized model, but the layers keep their codes in a cast.
            half=partial(torch.nn.Module.half, model),
            float=partial(torch.nn.Module.float, model),
        )


def _run_experts(module: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Any:
    """Runs experts that transformers' own FP8 quantizer has loaded. A gemm8.nn.Experts needs no such choice."""
    if not isinstance(module, finegrained_fp8.FP8Experts):
        raise ValueError(
            f"experts_implementation={NAME!r} needs 8-bit experts, but this {type(module).__name__} is float: call "
            "gemm8.models.quantize_, or leave experts_implementation out if some experts stay float"
        )
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    operands = []
    for name in names:
        codes, scale = getattr(module, name).detach(), getattr(module, f"{name}_scale_inv").detach().float()
        if module.block_size is None and scale.numel() in (len(codes), 2 * len(codes)):  # by tensor, or gate and up
            scale = scale.reshape(len(codes), -1, 1)
            scale = scale.repeat_interleave(codes.shape[1] // scale.shape[1], 1)
        operands += [codes, scale]
    # The layer is made for each call, so that it can hold no stale copy. Only its activation is kept.
    layer = _matrices.experts(module, *operands, dtype=x.dtype, activation=vars(module).get("_gemm8_activation"))
    vars(module)["_gemm8_activation"] = None if callable(layer.activation) else layer.activation
    return layer(x, ids, weights)


moe.ALL_EXPERTS_FUNCTIONS.register(NAME, _run_experts)
finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _run_experts)
