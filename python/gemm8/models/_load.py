"""Checks a checkpoint against its model, and has transformers load it."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

import torch
import transformers

from gemm8.models import _checkpoint, _choose, _formats, _layout, _matrices, _quantizer, _read, _save
from gemm8.models._checkpoint import Checkpoint, explaining
from gemm8.nn import _schemes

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
    with explaining(f"config.json does not describe a {kind} model", Exception):  # each has its own ways to fail
        return transformers.CONFIG_MAPPING[kind].from_dict(config)


def load_config(
    folder_or_hub_id: _checkpoint.Source, *, expert_activations: str | None = None, **place: Any
) -> transformers.PreTrainedConfig:
    """A checkpoint's config. Given to `from_pretrained` as `config`, it has gemm8 take the layers that `load` takes."""
    return _config(Checkpoint(folder_or_hub_id, **place), expert_activations)


def _config(checkpoint: Checkpoint, expert_activations: str | None) -> transformers.PreTrainedConfig:
    config: transformers.PreTrainedConfig = _describing(checkpoint)
    if named := checkpoint.config.get("transformers_weights"):  # it has been checked by now
        config.transformers_weights = named
    if _formats.recipes(checkpoint) and (fields := _formats.described(checkpoint)):
        config.quantization_config = _quantizer.Published(fields.values, expert_activations)
    elif expert_activations is not None:
        raise ValueError(f"expert_activations is for MXFP4 experts, but {checkpoint.folder} is float: give a scheme")
    return config


def _skeleton(checkpoint: Checkpoint) -> transformers.PreTrainedModel:
    """The checkpoint's model on the meta device, in the checkpoint's type."""
    config = _describing(checkpoint)
    with explaining(f"config.json does not describe a {config.model_type} model", Exception):
        if config.architectures:
            architecture = getattr(transformers, config.architectures[0], None)
        else:
            architecture = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        if not (isinstance(architecture, type) and issubclass(architecture, transformers.PreTrainedModel)):
            raise ValueError(f"architectures is {config.architectures!r}, which transformers lacks")
        stored = (checkpoint.float_type(key) for key in checkpoint if key.endswith(".weight"))
        dtype = config.dtype if config.dtype in _schemes.FLOATS else next(filter(None, stored), torch.float32)
        with torch.device("meta"):
            model: transformers.PreTrainedModel = architecture._from_config(config, dtype=dtype)
    model.config.dtype = dtype
    return model


def _check_tensors(checkpoint: Checkpoint, layout: _layout.Layout, recipes: _formats.Recipes | None) -> None:
    """transformers would fill a missing weight with random values, and take codes for values."""
    model, places = layout.model, layout.places
    coded = {name: group for group in _read.coded_groups(checkpoint, layout) for name in group.targets}
    for name, shape in layout.targets.items():
        expected = list(places[name].shape if name in places else shape)
        if group := coded.get(name):
            key, module = next(iter(group.sources)), _matrices.owner(model, name)[0]
            if recipes is None or len(expected) < 2:
                found = checkpoint.type_of(key)
                raise ValueError(f"{key} is {found}, but it is not the weight of a layer that config.json quantizes")
            if _schemes.is_conv1d(module):
                expected.reverse()
            elif _read.recipe_of(checkpoint, layout, group, key, recipes).codes == _schemes.MXFP4:
                expected[1 if _matrices.holds_transposed(module) else 2] //= 2
        if list(shape) != expected:
            raise ValueError(f"{name} has shape {list(shape)}, but config.json implies {expected}")
    floats = {id(places.get(name)) for name in layout.targets if name not in coded}
    optional = model._keys_to_ignore_on_load_missing or ()
    for name, tensor in places.items():
        if name not in coded and id(tensor) not in floats and not any(re.search(each, name) for each in optional):
            raise ValueError(f"{name} is missing from {checkpoint.folder}")
    for name, buffer in model.named_buffers():
        if name not in places and buffer.numel() > _MOST_COMPUTED_VALUES:
            raise ValueError(f"config.json implies {buffer.numel()} values for {name}: expected at most 2^32")


def survey(checkpoint: Checkpoint) -> tuple[_layout.Layout, list[str]]:
    """The checked layout of a checkpoint over its model on the meta device, and the tensors that it does not use."""
    if (checkpoint.folder / _checkpoint.ADAPTER).exists():
        raise ValueError(
            f"{checkpoint.folder} has an adapter beside its weights: merge it into them with peft, or move the "
            "adapter's files to a folder of their own and give that to model.load_adapter"
        )
    recipes = _formats.recipes(checkpoint)
    layout = _layout.of_checkpoint(_skeleton(checkpoint), checkpoint)
    _check_tensors(checkpoint, layout, recipes)
    return layout, _read.unused(checkpoint, layout)


def _generation(checkpoint: Checkpoint, config: transformers.PreTrainedConfig) -> Any:
    fields = _checkpoint.read_json(checkpoint.folder / _checkpoint.GENERATION)
    path = checkpoint.folder / (_checkpoint.CONFIG if fields is None else _checkpoint.GENERATION)
    with explaining(f"{path} has a bad generation setting", TypeError, ValueError, AttributeError):
        if fields is None:  # older checkpoints have these settings in their config
            return transformers.GenerationConfig.from_model_config(config.to_dict() | checkpoint.config)
        return transformers.GenerationConfig.from_dict(fields)


def load(
    folder_or_hub_id: _checkpoint.Source,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    *,
    scheme: str | None = None,
    skip: str | Iterable[str] | None = None,
    expert_activations: str | None = None,
    **options: Any,
) -> transformers.PreTrainedModel:
    """Loads a safetensors checkpoint for inference, with its W8A8 layers, if it has any, as `gemm8.nn` layers.

    `dtype` is that of activations and float weights; by default, the checkpoint's. With `scheme`, a float checkpoint is
    quantized as it is read, as `quantize_` would with that `skip`. MXFP4 experts stay in 4 bits if the checkpoint
    gives them FP8 activations, or with `expert_activations="fp8"`. Other options go to `from_pretrained`.
    """
    dtype = options.pop("torch_dtype", None) if dtype is None else dtype
    if dtype not in (None, *_schemes.FLOATS):
        raise TypeError(f"load: dtype is {dtype!r}: expected torch.float32, torch.float16 or torch.bfloat16")
    if skip is not None and scheme is None:
        raise ValueError("load: skip needs a scheme")
    if (device := torch.device(device)).type != "cpu":
        options.setdefault("device_map", device)
    place = {key: options.pop(key) for key in ("subfolder", "variant", *_checkpoint.HUB_OPTIONS) if key in options}
    checkpoint = Checkpoint(folder_or_hub_id, **place)
    checkpoint.config |= {key: options.pop(key) for key in options.keys() & _describing(checkpoint).to_dict()}
    layout, unused = survey(checkpoint)
    if unused:
        warnings.warn(f"a {type(layout.model).__name__} does not use {_choose.summary(unused)}", stacklevel=2)
    config = _config(checkpoint, expert_activations)
    if scheme is not None:
        if hasattr(config, "quantization_config"):
            raise ValueError(f"load: {folder_or_hub_id} is quantized already, so it takes no scheme")
        options["quantization_config"] = _quantizer.Gemm8Config(scheme, skip)
    if layout.model.can_generate() and "generation_config" not in options:
        options["generation_config"] = _generation(checkpoint, config)
    # transformers would map the files, and so tie the model to them, and would take the last of two copies.
    tensors = {key: checkpoint.lazy(key) for group in layout.groups for key in group.sources}
    options.setdefault("use_kernels", False)  # they are code from the Hub
    own: Any = layout.model.config.dtype
    token = _quantizer.SURVEYED.set((checkpoint, layout))
    try:
        result = type(layout.model).from_pretrained(
            None, config=config, state_dict=tensors, dtype=dtype or own, **options
        )
    finally:
        _quantizer.SURVEYED.reset(token)
    model = result[0] if options.get("output_loading_info") else result  # type: ignore[index]
    model.name_or_path = model.config.name_or_path = str(checkpoint.folder if place else folder_or_hub_id)
    vars(model)["_gemm8_origin"] = _save.Origin.of(checkpoint, layout, own)
    model.requires_grad_(False)
    return result
