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
_COMPUTED = r"\.(attn\.bias|attention\.bias|masked_bias|inv_freq|position_ids)$"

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
    dropped = (*_formats.KEYS, "auto_map", "transformers_weights")
    return {
        key: _architecture(inner) for key, inner in value.items() if key not in dropped and "_implementation" not in key
    }


def _describing(checkpoint: Checkpoint) -> Any:
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"config.json: model_type is {kind!r}, which transformers lacks (remote code is never run)")
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(_architecture(checkpoint.config))
    except Exception as error:  # each architecture has its own ways to fail on a bad field
        raise ValueError(f"config.json does not describe a {kind} model: {error}") from error


def load_config(folder_or_hub_id: _checkpoint.Source) -> transformers.PreTrainedConfig:
    """A checkpoint's config. Given to `from_pretrained` as `config`, it has gemm8 take the W8A8 layers."""
    checkpoint = Checkpoint(folder_or_hub_id)
    config: transformers.PreTrainedConfig = _describing(checkpoint)
    if _formats.recipes(checkpoint):
        config.quantization_config = {"quant_method": _quantizer.NAME, "folder": str(checkpoint.folder)}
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


def _spare_tensors(checkpoint: Checkpoint, layout: _layout.Layout) -> tuple[list[str], list[str]]:
    """The tensors that the model has no use for, and those of them that transformers does not expect either.

    One that belongs to a layer of the model, or to a layer after its last, changes the result, and is an error.
    """
    model, modules = layout.model, dict(layout.model.named_modules(remove_duplicate=False))
    coded = (key for group in layout.groups for key in group.sources if checkpoint.is_codes(key))
    taken = {name for key in coded for name in _read.companions(key)}
    spare = [key for key in layout.left if key not in taken and not (taken and re.search(_read.ATTENTION_SCALES, key))]
    known = [_COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())]
    strange = [key for key in spare if not any(re.search(each, layout.left[key]) for each in known)]
    drafts = re.search(
        r'"\w*(nextn|mtp)\w*": ([1-9]|true)', json.dumps(checkpoint.config)
    )  # they follow the last layer
    for key in strange:
        for name in (layout.left[key], f"{model.base_model_prefix}.{layout.left[key]}"):
            holder = _read.layer_of(name)
            while holder not in modules:
                holder = _read.layer_of(holder)
            after_last = isinstance(modules[holder], torch.nn.ModuleList) and not drafts
            if after_last or _matrices.leaves(modules[holder]):
                raise ValueError(f"{key} has no place in the model that config.json describes")
    return spare, strange


def survey(checkpoint: Checkpoint) -> tuple[_layout.Layout, list[str], list[str]]:
    """The checked layout of a checkpoint over its model on the meta device, and `_spare_tensors`."""
    quantized = _formats.recipes(checkpoint) is not None
    model = _skeleton(checkpoint)
    layout = _layout.Layout(model, model.state_dict(), checkpoint.shapes(), _layout.conversions_for(model, checkpoint))
    _check_tensors(checkpoint, layout, quantized)
    return layout, *_spare_tensors(checkpoint, layout)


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

    Reads compressed-tensors, `quant_method: fp8`, ModelOpt FP8 and fbgemm_fp8. `dtype` is that of activations and
    float weights; by default, the checkpoint's. With `scheme`, a float checkpoint is quantized as it is read, as
    `quantize_` would with that `skip`. Other options, such as `device_map`, go to `from_pretrained`.
    """
    if dtype not in (None, *_schemes.FLOATS):
        raise TypeError(f"load: dtype is {dtype!r}: expected torch.float32, torch.float16 or torch.bfloat16")
    if skip is not None and scheme is None:
        raise ValueError("load: skip needs a scheme")
    if (device := torch.device(device)).type != "cpu":
        options.setdefault("device_map", device)
    checkpoint = Checkpoint(folder_or_hub_id)
    layout, spare, strange = survey(checkpoint)
    if strange:
        warnings.warn(f"a {type(layout.model).__name__} does not use {_choose.summary(strange)}", stacklevel=2)
    config = load_config(checkpoint.folder)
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
    model = type(layout.model).from_pretrained(None, config=config, state_dict=tensors, dtype=dtype or own, **options)
    model.name_or_path = model.config.name_or_path = str(folder_or_hub_id)
    vars(model)["_gemm8_origin"] = _save.Origin(checkpoint.repository, checkpoint.folder, own, spare)
    model.requires_grad_(False)
    return model
