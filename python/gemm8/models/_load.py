"""Builds a transformers model with no weights, and fills it from a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
import transformers

from gemm8.models import _checkpoint, _formats
from gemm8.models._checkpoint import Checkpoint
from gemm8.nn import Embedding, Linear, _schemes

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

# Masks and tables that models now compute, and the scales of a KV cache, which stays in the model's type.
_UNUSED = r"\.(attn\.bias|masked_bias|inv_freq|position_ids|(k|v|q|kv|prob|output)_scale|(k|v)_zero_point)$"


def _architecture(value: Any) -> Any:
    """A config less its quantization, and less the fields through which transformers would fetch code."""
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # how transformers spells an infinity
        return float(value["__float__"])
    dropped = ("quantization_config", "compression_config", "auto_map")
    return {
        key: _architecture(inner) for key, inner in value.items() if key not in dropped and "_implementation" not in key
    }


def skeleton(checkpoint: Checkpoint, dtype: torch.dtype | None) -> transformers.PreTrainedModel:
    """The checkpoint's model on the meta device."""
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"config.json: model_type is {kind!r}, which transformers lacks (remote code is never run)")
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(_architecture(checkpoint.config))
        if config.architectures:
            architecture = getattr(transformers, config.architectures[0], None)
        else:
            architecture = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        if not (isinstance(architecture, type) and issubclass(architecture, transformers.PreTrainedModel)):
            raise ValueError(f"architectures is {config.architectures!r}, which transformers lacks")
        stored = (_FLOAT_TYPES.get(checkpoint.type_of(key)) for key in checkpoint if key.endswith(".weight"))
        chosen = dtype or config.dtype or next(filter(None, stored), None)
        with torch.device("meta"):
            model: transformers.PreTrainedModel = architecture._from_config(config, dtype=chosen)
        return model
    except Exception as error:  # each architecture has its own ways to fail on a bad field
        raise ValueError(f"config.json does not describe a {kind} model: {error}") from error


def _renamer(model: transformers.PreTrainedModel) -> Callable[[str], str]:
    """Follows the names that transformers has changed since checkpoints were published."""
    from transformers.conversion_mapping import get_model_conversion_mapping  # seconds to import
    from transformers.core_model_loading import WeightRenaming

    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    own, base = dict(model.named_children()), dict(model.base_model.named_children())

    def rename(key: str) -> str:
        for renaming in renamings:
            key, _ = renaming.rename_source_key(key)
        head = key.partition(".")[0]  # GPT-2 and others were saved from the base model, without its prefix
        return f"{model.base_model_prefix}.{key}" if head in base and head not in own else key

    return rename


class Tensors:
    """A checkpoint's tensors under the model's names. Each is taken once, so that those left over can be named."""

    def __init__(self, checkpoint: Checkpoint, model: transformers.PreTrainedModel) -> None:
        self.checkpoint = checkpoint
        self._ignored = [_UNUSED, *(model._keys_to_ignore_on_load_unexpected or ())]
        self._keys: dict[str, str] = {}
        rename = _renamer(model)
        for key in checkpoint:
            if (other := self._keys.setdefault(rename(key), key)) != key:
                raise ValueError(f"{other} and {key} are two tensors for one place in the model")

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def is_codes(self, name: str) -> bool:
        return name in self and self.checkpoint.type_of(self._keys[name]) not in (*_FLOAT_TYPES, "F64")

    def take(self, name: str, like: torch.Tensor | None = None) -> torch.Tensor:
        if name not in self:
            raise ValueError(f"{name} is missing from {self.checkpoint.folder}")
        tensor = self.checkpoint.read(self._keys.pop(name))
        if like is not None and tensor.shape != like.shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(like.shape)}")
        return tensor

    def take_as(self, name: str, like: torch.Tensor) -> torch.Tensor:
        if like.is_floating_point() and self.is_codes(name):
            found = self.checkpoint.type_of(self._keys[name])
            raise ValueError(f"{name} is {found}, but it is not the weight of a layer that config.json quantizes")
        return self.take(name, like).to(like.dtype)

    def take_scale(self, name: str) -> torch.Tensor:
        scale = self.take(name)
        if scale.dtype == torch.uint8:  # E8M0, from before safetensors had the type
            scale = scale.view(torch.float8_e8m0fnu)
        if scale.dtype not in (*_schemes.FLOATS, torch.float8_e8m0fnu):
            raise ValueError(f"{name} is {scale.dtype}: expected float32, float16, bfloat16 or E8M0")
        scale = scale.float()
        if not (scale.isfinite() & (scale > 0 if name.endswith("input_scale") else scale >= 0)).all():
            raise ValueError(f"{name} holds a value that is not a positive, finite number")
        return scale

    def check_all_taken(self) -> None:
        left = [name for name in self._keys if not any(re.search(pattern, name) for pattern in self._ignored)]
        if left:
            more = f" and {len(left) - 1} more tensors have" if len(left) > 1 else " has"
            raise ValueError(f"{left[0]}{more} no place in the model that config.json describes")


def _layer(name: str, module: Any, recipe: _formats.Recipe, tensors: Tensors) -> Linear | Embedding:
    codes = tensors.take(f"{name}.weight", _schemes.float_matrix(module))
    if codes.dtype != recipe.codes:
        raise ValueError(f"{name}.weight is {codes.dtype}, but the quantization config implies {recipe.codes}")
    for key in (f"{name}.weight_zero_point", f"{name}.input_zero_point"):
        if key in tensors and tensors.take(key).float().any():
            raise ValueError(f"{key} is not zero: gemm8 supports symmetric quantization only")
    key = f"{name}.weight_scale_inv"  # a multiplier like the others, despite its name
    key = key if key in tensors else f"{name}.weight_scale"
    scale, granularity = _schemes.fit_scale(key, tensors.take_scale(key), codes, recipe.weights)
    if isinstance(module, torch.nn.Embedding):
        return Embedding(codes, scale, dtype=module.weight.dtype, granularity_w=granularity)
    static = None
    if recipe.inputs == "static":
        key = f"{name}.input_scale"
        static, _ = _schemes.fit_scale(key, tensors.take_scale(key), codes, ("tensor",))
    return Linear(
        codes,
        scale,
        None if module.bias is None else tensors.take_as(f"{name}.bias", module.bias),
        input_scale=static,
        granularity_a=None if recipe.inputs == "static" else recipe.inputs,
        granularity_w=granularity,
        amax_limit=recipe.amax_limit,
    )


def _assign(model: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, tensor)


def _compute_buffers(model: transformers.PreTrainedModel) -> None:
    """Fills the buffers that no checkpoint holds, such as rotary frequencies, in transformers' own way."""
    stored = model.state_dict().keys()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in stored:
            _assign(model, name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()


def holders(model: torch.nn.Module) -> list[list[str]]:
    """The names in the model's state, those of one tied tensor together."""
    names: dict[int, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(id(tensor), []).append(name)
    return list(names.values())


def _fill_floats(model: torch.nn.Module, tensors: Tensors, device: torch.device) -> None:
    def take(name: str) -> torch.Tensor:
        tensor = tensors.take_as(name, state[name]).to(device)
        return torch.nn.Parameter(tensor, False) if isinstance(state[name], torch.nn.Parameter) else tensor

    state = model.state_dict(keep_vars=True)
    for names in holders(model):
        if state[names[0]].is_meta:
            shared = take(next((name for name in names if name in tensors), names[0]))
            for name in names:  # as in transformers, a checkpoint whose copies differ unties them
                own = take(name) if name in tensors else shared
                _assign(model, name, shared if own is shared or torch.equal(own, shared) else own)


def _tie_codes(model: torch.nn.Module, tied: list[list[str]]) -> None:
    for names in tied:
        first, *others = (model.get_submodule(name.rpartition(".")[0]) for name in names)
        for other in others:
            if (
                isinstance(first, Linear | Embedding)
                and isinstance(other, Linear | Embedding)
                and first.weight.dtype == other.weight.dtype
                and torch.equal(first.weight.view(torch.uint8), other.weight.view(torch.uint8))
                and torch.equal(first.weight_scale, other.weight_scale)
            ):
                other.weight, other.weight_scale = first.weight, first.weight_scale


def load(
    folder_or_hub_id: _checkpoint.Source, device: str | torch.device = "cpu", dtype: torch.dtype | None = None
) -> transformers.PreTrainedModel:
    """Loads a safetensors checkpoint for inference, with its W8A8 layers, if it has any, as `gemm8.nn` layers.

    Reads compressed-tensors, `quant_method: fp8`, ModelOpt FP8 and fbgemm_fp8. `dtype` is that of activations and
    float weights; by default, the checkpoint's.
    """
    if dtype not in (None, *_schemes.FLOATS):
        raise TypeError(f"load: dtype is {dtype!r}: expected torch.float32, torch.float16 or torch.bfloat16")
    device = torch.device(device)
    checkpoint = Checkpoint(folder_or_hub_id)
    recipes = _formats.recipes(checkpoint.config, checkpoint.json(_checkpoint.MODELOPT))
    model = skeleton(checkpoint, dtype)
    _compute_buffers(model)
    tensors = Tensors(checkpoint, model)
    tied = [names for names in holders(model) if len(names) > 1]
    for name, module in list(model.named_modules()):
        plain = _schemes.is_plain_linear(module) or _schemes.is_plain_embedding(module)
        if recipes and plain and tensors.is_codes(f"{name}.weight"):
            model.set_submodule(name, _layer(name, module, recipes(name, module), tensors).to(device))
    _fill_floats(model, tensors, device)
    tensors.check_all_taken()
    _tie_codes(model, tied)
    if recipes:
        _formats.label(model)
    if model.can_generate() and (generation := checkpoint.json(_checkpoint.GENERATION)) is not None:
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    torch.nn.Module.to(model, device)
    model.eval()
    return model
