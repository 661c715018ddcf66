"""Writes a model, or converts a checkpoint, as compressed-tensors."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import transformers
from tqdm import tqdm

import gemm8
from gemm8.models import _checkpoint, _convert, _formats, _load
from gemm8.models._checkpoint import Checkpoint
from gemm8.nn import Embedding, Linear, _schemes


def _write_config(model: transformers.PreTrainedModel, folder: Path) -> None:
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [type(model).__name__]
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    config["quantization_config"] = _formats.describe(model)
    _checkpoint.write_json(folder / _checkpoint.CONFIG, config)


def _state(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    state = model.state_dict()
    tied_by_config = getattr(model, "all_tied_weights_keys", {})
    for names in _load.holders(model):
        for name in names:
            # Other loaders tie only float weights, so each 8-bit layer gets codes and scales of its own.
            quantized = isinstance(model.get_submodule(name.rpartition(".")[0]), Linear | Embedding)
            if quantized or tied_by_config.get(name) not in names:
                yield name, state[name]


def write(model: torch.nn.Module, folder: Path) -> None:
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"save: model is a {type(model).__name__}: expected a transformers model, or use state_dict")
    if _formats.describe(model) is None:
        raise ValueError("save: the model has no 8-bit layer: call quantize_ first")
    for name, module in model.named_modules():
        if isinstance(module, Linear) and module.amax_limit is not None:
            raise ValueError(f"save: compressed-tensors has no field for {name}.amax_limit: set it to None to drop it")
        if type(module).__module__.startswith("gemm8.parallel"):
            raise ValueError(f"save: {name} holds one rank's shard: save the model before sharding it")
    _checkpoint.write_tensors(folder, _state(model))
    _write_config(model, folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / _checkpoint.GENERATION)


def save(model: torch.nn.Module, folder: _checkpoint.Source) -> None:
    """Writes a quantized transformers model as compressed-tensors to a new or empty folder: whole, or not at all."""
    with _checkpoint.new_folder(folder) as draft:
        write(model, draft)


def copy_companions(source: Checkpoint, folder: Path) -> None:
    for name in (_checkpoint.GENERATION, *_checkpoint.TOKENIZER):
        if (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, folder / name)


def stream(source: Checkpoint, folder: Path, scheme: str, skip: Iterable[str]) -> list[str]:
    """Writes what `load`, `quantize_` and `save` would, holding one tensor and one shard at a time."""
    codes, granularity = _schemes.scheme_named(scheme)
    model = _load.skeleton(source, None)
    tensors = _load.Tensors(source, model)
    families = {f"{name}.weight": family for family in _convert.choose(model, skip) for name in family}
    state = model.state_dict()

    def converted() -> Iterator[tuple[str, torch.Tensor]]:
        for names in tqdm(_load.holders(model), "quantizing", unit="tensor"):
            present = [name for name in names if name in tensors] or names
            tensor = tensors.take_as(present[0], state[present[0]])
            for name in present[1:]:
                if not torch.equal(tensors.take_as(name, state[name]), tensor):
                    raise ValueError(f"config.json ties {name} to {present[0]}, but they differ")
            if (family := families.get(names[0])) is None:
                yield next((name for name in names if name not in model.all_tied_weights_keys), names[0]), tensor
                continue
            name, module = next(iter(family.items()))
            _convert.check_weight(name, tensor)
            matrix = tensor.t().contiguous() if _schemes.is_conv1d(module) else tensor
            weight, scale = gemm8.quantize(matrix, codes, granularity)
            _convert.replace(model, family, weight.to("meta"), scale.to("meta"), granularity, {})
            for name in family:
                yield f"{name}.weight", weight
                yield f"{name}.weight_scale", scale
        tensors.check_all_taken()

    _checkpoint.write_tensors(folder, converted())
    _write_config(model, folder)
    return [name.removesuffix(".weight") for name in families]
