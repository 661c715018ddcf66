"""Checks a checkpoint against its model, and has transformers load it."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterable
from typing import Any

import torch
import transformers

from gemm8.models import _checkpoint, _choose, _formats, _layout, _matrices, _quantizer, _read, _save
from gemm8.models._checkpoint import Checkpoint
from gemm8.nn import _schemes

# Masks and tables that models now compute.
_COMPUTED = r"\.(attn\.bias|attention\.bias|masked_bias|causal_mask|inv_freq|position_ids)$"
# Modules that may lie beside a model and take no part in its result: drafts, other heads, other modalities.
_BESIDE = r"mtp|nextn|draft|eagle|medusa|pooler|head|coder|vis|image|audio|speech|projector"
_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}

# Other sizes cost nothing until they have been compared with the tensors'. These cost time and memory before that.
_LIMITS = {r"(num|n)_\w*(layers?|blocks)|\w*coder_layers|depth": 1024, r"(num|n)_\w*experts": 65536}
_MOST_COMPUTED_VALUES = 1 << 32


def _architecture(value: Any) -> Any:
    """A config less its quantization, and less the fields through which transformers would fetch code."""
    if isinstance(value, list):
        return list(map(_architecture, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # how transformers spells an infinity
        return float(value["__float__"])
    for pattern, limit in _LIMITS.items():
        for key, count in value.items():
            if isinstance(count, int | float) and count > limit and re.fullmatch(pattern, key):
                raise ValueError(f"{key} is {count}: expected at most {limit}")
    if isinstance(kind := value.get("model_type"), str) and kind not in transformers.CONFIG_MAPPING:
        value = value | {"model_type": _SAME_ARCHITECTURE.get(kind, kind)}
    dropped = (*_formats.KEYS, "auto_map", "transformers_weights")
    return {
        key: _architecture(inner) for key, inner in value.items() if key not in dropped and "_implementation" not in key
    }


def _describing(checkpoint: Checkpoint) -> Any:
    kind = (config := _architecture(checkpoint.config)).get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"config.json: model_type is {kind!r}, which transformers lacks (remote code is never run)")
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(config)
    except Exception as error:  # each architecture has its own ways to fail on a bad field
        raise ValueError(f"config.json does not describe a {kind} model: {error}") from error


def load_config(folder_or_hub_id: _checkpoint.Source) -> transformers.PreTrainedConfig:
    """A checkpoint's config. Given to `from_pretrained` as `config`, it has gemm8 take the W8A8 layers."""
    return _config(Checkpoint(folder_or_hub_id))


def _config(checkpoint: Checkpoint) -> transformers.PreTrainedConfig:
    config: transformers.PreTrainedConfig = _describing(checkpoint)
    if _formats.recipes(checkpoint):
        config.quantization_config = {"quant_method": _quantizer.NAME}
    return config


def _skeleton(checkpoint: Checkpoint) -> transformers.PreTrainedModel:
    """The checkpoint's model on the meta device, in the checkpoint's type."""
    config = _describing(checkpoint)
    try:
        if config.architectures:
            architecture = getattr(transformers, config.architectures[0], None)
        else:
            architecture = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        if not (isinstance(architecture, type) and issubclass(architecture, transformers.PreTrainedModel)):
            raise ValueError(f"architectures is {config.architectures!r}, which transformers lacks")
        stored = (_checkpoint.FLOAT_TYPES.get(checkpoint.type_of(key)) for key in checkpoint if key.endswith(".weight"))
        dtype = config.dtype if config.dtype in _schemes.FLOATS else next(filter(None, stored), torch.float32)
        with torch.device("meta"):
            model: transformers.PreTrainedModel = architecture._from_config(config, dtype=dtype)
    except Exception as error:
        raise ValueError(f"config.json does not describe a {config.model_type} model: {error}") from error
    model.config.dtype = dtype
    return model


def _check_tensors(checkpoint: Checkpoint, layout: _layout.Layout, quantized: bool) -> None:
    """transformers would fill a missing weight with random values, and take codes for values."""
    model = layout.model
    places = model.state_dict(keep_vars=True)
    for group in layout.groups:
        key, coded = next(iter(group.sources)), _read.is_coded(checkpoint, group, places)
        if coded and not (quantized and places[group.name].ndim > 1):
            found = checkpoint.type_of(key)
            raise ValueError(f"{key} is {found}, but it is not the weight of a layer that config.json quantizes")
        for name, shape in group.targets.items():
            expected = list(places[name].shape if name in places else shape)
            if coded and _schemes.is_conv1d(_matrices.owner(model, name)[0]):
                expected.reverse()
            if list(shape) != expected:
                raise ValueError(f"{name} has shape {list(shape)}, but config.json implies {expected}")
    present = {name: group for group in layout.groups for name in group.targets}
    floats = {id(places.get(name)) for name, group in present.items() if not _read.is_coded(checkpoint, group, places)}
    optional = model._keys_to_ignore_on_load_missing or ()
    for name, tensor in places.items():
        if name not in present and id(tensor) not in floats and not any(re.search(each, name) for each in optional):
            raise ValueError(f"{name} is missing from {checkpoint.folder}")
    for name, buffer in model.named_buffers():
        if name not in places and buffer.numel() > _MOST_COMPUTED_VALUES:
            raise ValueError(f"config.json implies {buffer.numel()} values for {name}: expected at most 2^32")


def _unused(checkpoint: Checkpoint, layout: _layout.Layout) -> list[str]:
    """The tensors of modules that transformers does not build. One that would change the result is an error."""
    model, modules = layout.model, dict(layout.model.named_modules(remove_duplicate=False))
    known = [_COMPUTED, _read.ATTENTION_SCALES, *(model._keys_to_ignore_on_load_unexpected or ())]
    unused = [
        key for key in _read.spare(checkpoint, layout) if not any(re.search(each, layout.left[key]) for each in known)
    ]
    counts = re.findall(r'"\w*(?:nextn|mtp)\w*": (\d+|true)', json.dumps(checkpoint.config))
    drafts = max((1 if count == "true" else int(count) for count in counts), default=0)  # they follow the last layer
    for key in unused:
        for name in (layout.left[key], f"{model.base_model_prefix}.{layout.left[key]}".removeprefix(".")):
            holder = _read.layer_of(name)
            while holder not in modules:
                holder = _read.layer_of(holder)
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
    return unused


def survey(checkpoint: Checkpoint) -> tuple[_layout.Layout, list[str]]:
    """The checked layout of a checkpoint over its model on the meta device, and the tensors that it does not use."""
    if (checkpoint.folder / _checkpoint.ADAPTER).exists():
        raise ValueError(
            f"{checkpoint.folder} has an adapter beside its weights: merge it into them with peft, or move the "
            "adapter's files to a folder of their own and give that to model.load_adapter"
        )
    quantized = _formats.recipes(checkpoint) is not None
    layout = _layout.of_checkpoint(_skeleton(checkpoint), checkpoint)
    _check_tensors(checkpoint, layout, quantized)
    return layout, _unused(checkpoint, layout)


def load(
    folder_or_hub_id: _checkpoint.Source,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    *,
    scheme: str | None = None,
    skip: str | Iterable[str] | None = None,
    **options: Any,
) -> transformers.PreTrainedModel:
    """Loads a safetensors checkpoint for inference, with its W8A8 layers, if it has any, as `gemm8.nn` layers.

    `dtype` is that of activations and float weights; by default, the checkpoint's. With `scheme`, a float checkpoint is
    quantized as it is read, as `quantize_` would with that `skip`. Other options go to `from_pretrained`.
    """
    if dtype not in (None, *_schemes.FLOATS):
        raise TypeError(f"load: dtype is {dtype!r}: expected torch.float32, torch.float16 or torch.bfloat16")
    if skip is not None and scheme is None:
        raise ValueError("load: skip needs a scheme")
    if (device := torch.device(device)).type != "cpu":
        options.setdefault("device_map", device)
    checkpoint = Checkpoint(folder_or_hub_id)
    layout, unused = survey(checkpoint)
    if unused:
        warnings.warn(f"a {type(layout.model).__name__} does not use {_choose.summary(unused)}", stacklevel=2)
    config = _config(checkpoint)
    if scheme is not None:
        if hasattr(config, "quantization_config"):
            raise ValueError(f"load: {folder_or_hub_id} is quantized already, so it takes no scheme")
        options["quantization_config"] = _quantizer.Gemm8Config(scheme, skip)
    if (generation := checkpoint.json(_checkpoint.GENERATION)) is not None:
        options.setdefault("generation_config", transformers.GenerationConfig.from_dict(generation))
    # transformers would map the files, and so tie the model to them, and would take the last of two copies.
    tensors = {key: checkpoint.lazy(key) for group in layout.groups for key in group.sources}
    options.setdefault("use_kernels", False)  # they are code from the Hub
    own: Any = layout.model.config.dtype
    token = _quantizer.SURVEYED.set((checkpoint, layout))
    try:
        model = type(layout.model).from_pretrained(
            None, config=config, state_dict=tensors, dtype=dtype or own, **options
        )
    finally:
        _quantizer.SURVEYED.reset(token)
    model.name_or_path = model.config.name_or_path = str(folder_or_hub_id)
    vars(model)["_gemm8_origin"] = _save.Origin.of(checkpoint, layout, own)
    model.requires_grad_(False)
    return model
