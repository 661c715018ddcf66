"""Writes a model, or converts a checkpoint, as compressed-tensors."""

from __future__ import annotations

import copy
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tqdm import tqdm

from gemm8.models import _checkpoint, _choose, _matrices, _read
from gemm8.models._checkpoint import Checkpoint
from gemm8.models._export import Export, Items
from gemm8.models._layout import Group, Layout
from gemm8.nn import _schemes


class Origin(NamedTuple):
    """Where `load` found a model. Saving takes from there what the model does not hold."""

    hub: dict[str, Any]
    subfolder: Path
    variant: str | None
    folder: Path
    dtype: torch.dtype
    stamp: list[tuple[int, int]]
    spare: list[str]  # the tensors that the model does not hold, such as a draft head's
    others: list[str]  # the names of other tensors and files that only the folder has

    @classmethod
    def of(cls, checkpoint: Checkpoint, layout: Layout, dtype: torch.dtype) -> Origin:
        read = (*checkpoint.shards, _checkpoint.CONFIG, _checkpoint.GENERATION, checkpoint.index)
        others = [key for key in layout.left if re.search(r"experts\..*(input|activation)_scale$", key)]
        others += [name for name in os.listdir(checkpoint.folder) if name not in read and not name.startswith(".")]
        hub = checkpoint.hub | {"token": None} if checkpoint.hub else {}  # a pickle of the model would give it away
        place = hub, checkpoint.subfolder, checkpoint.variant, checkpoint.folder
        return cls(*place, dtype, checkpoint.stamp(), _read.spare(checkpoint, layout), others)


def _open_origin(model: torch.nn.Module, with_files: bool) -> Checkpoint | None:
    if (origin := vars(model).get("_gemm8_origin")) is None:
        return None
    with suppress(OSError, ValueError):
        if (checkpoint := Checkpoint(origin.folder, variant=origin.variant)).stamp() == origin.stamp:
            checkpoint.hub, checkpoint.subfolder = origin.hub, origin.subfolder
            return checkpoint
    if lost := origin.spare + [
        name for name in origin.others if with_files or name.endswith(("_scale", "safetensors"))
    ]:
        raise ValueError(
            f"save: {origin.folder} has moved or changed since the model was loaded, and only it has "
            f"{_choose.summary(lost[:8])}: put it back, or load the model again"
        )
    return None


def _weights_in(folder: Path) -> dict[str, str | None]:
    """The files that `save_pretrained` may have written weights to, each with its variant."""
    files = (file for pattern in ("model.*safetensors", "model-*-of-*.safetensors") for file in folder.glob(pattern))
    return {file.name: _checkpoint.variant_of(file.name) for file in files}


def _replaced(folder: Path, variant: str | None) -> list[str]:
    """The files of the checkpoint that a folder has now, which loaders would mix with the new one's."""
    names = [name for name, each in _weights_in(folder).items() if each == variant]
    with suppress(OSError, ValueError):
        names += Checkpoint(folder, variant=variant).shards
    return [*names, _checkpoint.names_of(variant)[1], _checkpoint.MODELOPT]


def _check_other_variants(folder: Path, variant: str | None, described: dict[str, Any] | None) -> None:
    others = [name for name, each in _weights_in(folder).items() if each != variant]
    if others and (_checkpoint.read_json(folder / _checkpoint.CONFIG) or {}).get("quantization_config") != described:
        raise FileExistsError(
            f"save_pretrained: {folder} holds {others[0]}, which the new config.json would not describe: variants "
            "share that file, so save to another folder"
        )


def save_pretrained(
    model: Any, save_directory: Any, is_main_process: bool = True, state_dict: Any = None, **options: Any
) -> None:
    """Stands in for an 8-bit model's own method, and has that write compressed-tensors: whole, or not at all."""
    if not is_main_process or (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        return
    folder, variant = Path(save_directory).absolute(), options.get("variant")
    if options.get("push_to_hub"):
        options.setdefault("repo_id", folder.name)
    twin = copy.copy(model)
    twin.hf_quantizer = None  # transformers would drop a given state_dict for its quantizer's
    if model._hf_peft_config_loaded:  # only the adapter is saved
        with _checkpoint.new_folder(folder, ()) as draft:
            type(model).save_pretrained(twin, draft, True, state_dict, **options)
        return
    export = Export(model, _open_origin(model, with_files=False))
    tensors, storages = dict(export.of_model(state_dict)), set()
    for key, tensor in tensors.items():  # safetensors refuses tensors that share memory
        if tensor.untyped_storage().data_ptr() in storages or tensor.untyped_storage().nbytes() > tensor.nbytes:
            tensors[key] = tensor.to("cpu", copy=True)
        storages.add(tensor.untyped_storage().data_ptr())
    options["save_original_format"] = False  # the tensors have their checkpoint names already
    with _checkpoint.new_folder(folder, _replaced(folder, variant)) as draft:
        export.write_companions(draft, tensors_only=True)
        model.config.quantization_config = export.config()
        _check_other_variants(folder, variant, model.config.quantization_config)
        type(model).save_pretrained(twin, draft, True, tensors, **options)
        export.restrict(draft)
    origin = vars(model).get("_gemm8_origin")
    if origin and origin.folder.resolve() == folder.resolve() and origin.variant == variant:
        stamp = Checkpoint(folder, variant=variant).stamp()
        vars(model)["_gemm8_origin"] = origin._replace(hub={}, stamp=stamp, spare=export.spare)


def write(model: torch.nn.Module, folder: Path) -> None:
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"save: model is a {type(model).__name__}: expected a transformers model, or use state_dict")
    if not _matrices.held_by(model):
        raise ValueError("save: the model has no 8-bit layer: call quantize_ first")
    export = Export(model, _open_origin(model, with_files=True))
    _checkpoint.write_tensors(folder, export.of_model())
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [type(model).__name__]
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    if model.can_generate():
        model.generation_config.to_json_file(folder / _checkpoint.GENERATION, keys_to_pop=["compile_config"])
    model.config.quantization_config = export.finish(folder, config)


def save(model: torch.nn.Module, folder: _checkpoint.Source) -> None:
    """Writes a quantized transformers model as compressed-tensors to a new or empty folder: whole, or not at all.

    A model from `load` brings its checkpoint's other tensors and files along.
    """
    with _checkpoint.new_folder(folder) as draft:
        write(model, draft)


def stream(source: Checkpoint, layout: Layout, folder: Path, scheme: str, skip: Iterable[str]) -> list[str]:
    """Writes what `load`, `quantize_` and `save` would, holding one weight and one shard at a time."""
    model, chosen = layout.model, _schemes.scheme_named(scheme)
    families = {name: family for family in _choose.choose(model, skip) for name in family}
    export = Export(model, source)

    def converted() -> Items:
        for group in tqdm(layout.groups, "quantizing", unit="tensor"):
            if families.keys().isdisjoint(group.targets):
                for key in group.sources:
                    yield from export.floats(key, source.read(key), group.name)
                continue
            matrices = {}
            for name, weight in layout.forward(group, source.read).items():
                if name in families:
                    _matrices.check_weight(name, weight)
                    matrices[name] = _matrices.quantize(model, name, weight, chosen)
            yield from export.codes(layout, group, matrices)
            for name, matrix in matrices.items():
                for tied in families[name]:
                    if tied not in layout.targets and name == next(filter(layout.targets.get, families[name])):
                        yield from export.codes(
                            layout, Group(tied, None, {tied: None}, {tied: matrix.codes.shape}), {tied: matrix}
                        )
        for key in layout.left:
            yield from export.floats(key, source.read(key))

    _checkpoint.write_tensors(folder, converted())
    export.finish(folder, source.config)
    return list(dict.fromkeys(map(_read.layer_of, families)))
