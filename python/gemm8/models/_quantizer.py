"""gemm8 as a quantizer and an experts implementation of transformers, registered on import.

transformers loads codes into the float layers, as it would any weight, and places or offloads them. The 8-bit layers
take over afterwards, with scales that were read beforehand.
"""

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

from gemm8.models import _checkpoint, _choose, _draft, _export, _formats, _layout, _matrices, _methods, _read, _save
from gemm8.models._checkpoint import Checkpoint
from gemm8.models._matrices import Matrix
from gemm8.nn import _schemes

NAME = "gemm8"
_SCALES = r"[._]((weight|input|activation|[kvq]|proj)_scales?|scale_inv|(weight|input)_zero_point)(_inv)?$|\.scale$"
_HOW_TO_ASK = (
    "the checkpoint does not give these MXFP4 experts FP8 activations (to keep their 4 bits, pass "
    'expert_activations="fp8" to gemm8.models.load or load_config)'
)
# What `load` has read already. It cannot travel in the config, which transformers copies.
SURVEYED: ContextVar[tuple[Checkpoint, _layout.Layout] | None] = ContextVar("surveyed", default=None)


@register_quantization_config(NAME)
class Gemm8Config(QuantizationConfigMixin):
    """Has `from_pretrained` quantize a float checkpoint as it loads. `scheme` and `skip` are those of `quantize_`."""

    def __init__(
        self,
        scheme: str = "fp8",
        skip: str | Iterable[str] | None = None,
        *,
        expert_activations: str | None = None,
        **_: Any,
    ) -> None:
        _schemes.scheme_named(scheme)
        if expert_activations not in (None, "fp8"):
            raise ValueError(f"expert_activations is {expert_activations!r}: expected 'fp8' or None")
        self.quant_method = NAME  # type: ignore[assignment]
        self.scheme, self.expert_activations = scheme, expert_activations
        self.skip = skip if skip is None or isinstance(skip, str) else list(skip)


class Published(Gemm8Config):
    """Has gemm8 load a quantized checkpoint, and is saved as that checkpoint's own description.

    Without gemm8, transformers would skip a method of our name, and take the codes for values.
    """

    def __init__(self, described: dict[str, Any], expert_activations: str | None) -> None:
        super().__init__(expert_activations=expert_activations)
        self.described = described

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key, default)

    def to_dict(self) -> dict[str, Any]:
        return self.described


@register_quantizer(NAME)
class Gemm8Quantizer(HfQuantizer, ConversionOps):
    quantization_config: Gemm8Config
    is_trainable, is_compileable = False, True

    def __init__(self, quantization_config: Gemm8Config, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.matrices: dict[str, Matrix] = {}
        self.chosen: set[str] = set()  # what is quantized as it is read
        self.widened: dict[str, Matrix] = {}  # what is dequantized as it is read
        self.converted: set[str] = set()  # both, and the names by which transformers knows the tensors that hold them
        self.conversions: Callable[[list[Any]], list[Any]] = list

    def _process_model_before_weight_loading(self, model: Any, **context: Any) -> None:
        files = context.get("checkpoint_files") or []
        if self.pre_quantized:
            self._expect_codes(model, files)
        else:
            if coded := next((key for file in files for key in _checkpoint.codes_in(Path(file))), None):
                raise ValueError(f"{coded} has 8 bits already: in place of Gemm8Config, pass config=load_config(...)")
            skip = self.quantization_config.skip
            families = _choose.choose(model, _choose.DEFAULT_SKIP if skip is None else skip)
            self.converted = self.chosen = {family[0] for family in families if len(family) == 1}
            if tied := [name for family in families for name in family if name not in self.chosen]:
                warnings.warn(
                    f"left in float, since only quantize_ takes tied weights: {_choose.summary(tied)}", stacklevel=2
                )
        # The codes' places now have the codes' type, so that each tensor may be cast to its place's type. Otherwise
        # transformers 5.17 casts no tensor that it renames.
        self.pre_quantized = False

    def _expect_codes(self, model: Any, files: list[str]) -> None:
        if surveyed := SURVEYED.get():
            checkpoint, layout = surveyed
        elif not files:
            raise ValueError("from_pretrained: gemm8 reads scales from a checkpoint's files, and takes no state_dict")
        else:
            checkpoint = Checkpoint(Path(files[0]).parent, variant=_checkpoint.variant_of(Path(files[0]).name))
            if checkpoint.shadowed:
                raise ValueError(f"{checkpoint.shadowed[0]} is in two files: gemm8.models.load takes the index's copy")
            layout = _layout.of_checkpoint(model, checkpoint)
            _read.unused(checkpoint, layout)
            vars(model)["_gemm8_origin"] = _save.Origin.of(checkpoint, layout, model.config.dtype)
        if (recipes := _formats.recipes(checkpoint)) is None:
            raise ValueError(f"{checkpoint.folder} is not quantized: pass quantization_config=Gemm8Config(scheme)")
        self.conversions = partial(_layout.with_quantized_experts, model=model, keys=list(checkpoint))
        matrices = _read.matrices(checkpoint, layout, recipes)
        unfit = self._unfit(model, matrices)
        for name, matrix in matrices.items():
            (self.widened if name in unfit else self.matrices)[name] = matrix
        self.converted = {*unfit, *(group.name for group in layout.groups if unfit.keys() & group.targets)}
        for name, matrix in self.matrices.items():
            module, leaf = _matrices.owner(model, name)
            setattr(module, leaf, torch.nn.Parameter(_matrices.as_held(module, matrix.codes).contiguous(), False))
            getattr(module, leaf)._is_hf_initialized = True
        vars(model)["_gemm8_rescaled"] = any(each.granularity == _formats.FINE for each in matrices.values())
        _methods.bind(model, "_get_candidate_generator", _draft.candidate_generator)
        ties = model.all_tied_weights_keys.items()
        model.all_tied_weights_keys = {target: to for target, to in ties if matrices.keys().isdisjoint((target, to))}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _SCALES}

    def _unfit(self, model: Any, matrices: dict[str, Matrix]) -> dict[str, str]:
        """The matrices that must be widened to float, each with the reason, of which it warns."""
        obstacles, unfit = _choose.obstacles(model), {}
        for name, matrix in matrices.items():
            wanted = [f"{_read.layer_of(name)}.{each}" for each in _matrices.leaves(_matrices.owner(model, name)[0])]
            if name not in wanted or any(each not in matrices or each in obstacles for each in wanted):
                unfit[name] = obstacles.get(name, "no 8-bit layer can stand in for them")
            elif matrix.recipe == _formats.W4A16 and not self.quantization_config.expert_activations:
                unfit[name] = _HOW_TO_ASK
        for reason in dict.fromkeys(unfit.values()):
            names = _choose.summary(name for name in unfit if unfit[name] == reason)
            warnings.warn(f"widened to float, since {reason}: {names}", stacklevel=2)
        return unfit

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return self.conversions(weight_conversions)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.converted

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if param_name in self.matrices and self.matrices[param_name].recipe.codes == _schemes.MXFP4:
            return 1.1  # with their exponents and scales
        return 1 if param_name in self.chosen else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return self

    def convert(self, input_dict: dict[str, Any], *_: Any, model: Any, **__: Any) -> dict[str, torch.Tensor]:  # type: ignore[override]
        tensors = {name: each[0] if isinstance(each, list) else each for name, each in input_dict.items()}
        return {name: self._convert(model, name, each) for name, each in tensors.items()}

    def _convert(self, model: Any, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """What takes the place of a tensor that transformers has read. It may have cast codes to floats."""
        module, _ = _matrices.owner(model, name)
        if name in self.chosen:
            _matrices.check_weight(name, tensor)
            matrix = _matrices.quantize(model, name, tensor, _schemes.scheme_named(self.quantization_config.scheme))
            self.matrices[name] = matrix._replace(codes=matrix.codes.to("meta"))
            return _matrices.as_held(module, matrix.codes)
        if name in self.widened:
            matrix = self.widened.pop(name).to(tensor.device)
            dtype = torch.float32 if tensor.dtype == torch.float32 else model.config.dtype  # some layers stay in fp32
            values = matrix.values(_matrices.as_held(module, tensor).to(matrix.codes.dtype), dtype)
            return (values.mT if _schemes.is_conv1d(module) else _matrices.as_held(module, values)).contiguous()
        return tensor.to(self.matrices[name].codes.dtype) if name in self.matrices else tensor

    def _loaded(self, model: Any, name: str) -> Matrix:
        matrix, (module, leaf) = self.matrices.pop(name), _matrices.owner(model, name)
        codes = getattr(module, leaf).detach().to(matrix.codes.dtype)  # a layer that is kept in fp32 was widened
        if codes.is_meta and (name in self.chosen or matrix.granularity == _formats.FINE):
            raise ValueError(f"{name} cannot be offloaded, since loading rewrites it: put it on a device")
        if matrix.recipe.codes == _schemes.MXFP4:  # so that only one stack at a time is held twice
            getattr(module, leaf).data = codes.new_empty(0)
        device: Any = module._hf_hook.execution_device if codes.is_meta else codes.device  # type: ignore[union-attr]
        return matrix.to(device).with_codes(_matrices.as_held(module, codes))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self.widened:
            raise ValueError(f"from_pretrained has not applied the scales of {_choose.summary(self.widened)}")
        matrices = {name: self._loaded(model, name) for name in list(self.matrices)}
        if not matrices:  # the model is as float as any other
            self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
            vars(model).update(_gemm8_rescaled=False, _weight_conversions=None)
        for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
            if target in matrices and source in matrices and _same(matrices[target], matrices[source]):
                matrices[target] = matrices[target]._replace(codes=matrices[source].codes)
            elif target in matrices or source in matrices:  # else tie_weights would put one in the other's place
                _untie(model, target)
        _matrices.install(model, matrices, model.config.dtype)
        adopt(model)
        if matrices and isinstance(self.quantization_config, Published):  # the config may be saved back by itself
            model.config.quantization_config = self.quantization_config.described
        return model

    def is_serializable(self) -> bool:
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
        vars(model).update(is_quantized=True, hf_quantizer=Gemm8Quantizer(Gemm8Config()))
        _methods.bind(model, "save_pretrained", _save.save_pretrained)
        for cast in (torch.nn.Module.half, torch.nn.Module.float):
            # transformers refuses these to any quantized model, but the layers keep their codes in a cast.
            _methods.bind(model, cast.__name__, cast)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # the compiler fails on making a layer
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
