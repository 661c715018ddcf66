"""Writes a model, or converts a checkpoint, as compressed-tensors."""

from __future__ import annotations

import json
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tqdm import tqdm

from gemm8.models import _checkpoint, _choose, _formats, _layout, _matrices, _read
from gemm8.models._checkpoint import Checkpoint
from gemm8.models._formats import Recipe
from gemm8.models._layout import Group, Layout, Tensors
from gemm8.models._matrices import Matrix
from gemm8.nn import Embedding, Experts, Linear, _schemes

Items = Iterator[tuple[str, torch.Tensor]]


class Origin(NamedTuple):
    """Where `load` found a model. Saving takes from there what the model does not hold."""

    repository: str | None
    folder: Path
    dtype: torch.dtype
    spare: list[str]  # the tensors that transformers does not load, such as a draft head's


def _open_origin(model: torch.nn.Module) -> Checkpoint | None:
    if (origin := vars(model).get("_gemm8_origin")) is None:
        return None
    try:
        checkpoint = Checkpoint(origin.folder)
    except (OSError, ValueError) as error:
        warnings.warn(f"only the model is saved, and not the rest of its checkpoint: {error}", stacklevel=2)
        return None
    checkpoint.repository = origin.repository
    return checkpoint


def conversions_of(model: torch.nn.Module) -> list[Any] | None:
    """Those that loaded the model, if any did."""
    conversions: list[Any] | None = vars(model).get("_gemm8_conversions", vars(model).get("_weight_conversions"))
    return conversions


def layers_of(model: torch.nn.Module) -> dict[str, Recipe | None]:
    """The scheme of each linear layer under its name in the model, which is what transformers goes by."""
    layers: dict[str, Recipe | None] = {
        name: None
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, torch.nn.Linear) or _schemes.is_conv1d(module)
    }
    return layers | {_read.layer_of(name): matrix.recipe for name, matrix in _matrices.held_by(model).items()}


def _check_can_save(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, Linear) and module.amax_limit is not None:
            raise ValueError(f"save: compressed-tensors has no field for {name}.amax_limit: set it to None to drop it")
        if type(module).__module__.startswith("gemm8.parallel"):
            raise ValueError(f"save: {name} holds one rank's shard: save the model before sharding it")
        if hasattr(module, "adapter_layer_names"):
            raise ValueError(f"save: {name} holds an adapter: save that with peft, and unload it")
        if any(each.is_meta for each in module.parameters(recurse=False)):
            raise ValueError(f"save: {name} is offloaded: save the model before offloading it")


class Export:
    """Gives tensors under their checkpoint names, and then the config that says which of them are codes."""

    def __init__(self, model: transformers.PreTrainedModel, source: Checkpoint | None = None) -> None:
        self.model, self.source = model, source or _open_origin(model)
        self._layers = layers_of(model)
        self._modules = set(self._layers)
        self._stored: dict[str, dict[str, Recipe | None]] = {}  # servers go by these names
        self._unreadable: dict[str, list[str]] = {}

    def _note(self, key: str, ndim: int, recipe: Recipe | None) -> None:
        layer = _read.layer_of(key)
        if ndim == 3 and "expert" in key:  # a server asks after the projections of single experts
            for name in (layer, *(f"{layer}.*.{part}_proj" for part in ("gate", "up", "down"))):
                self._stored[name] = {name: recipe}
        elif ndim == 2 and key.endswith(".weight"):
            self._stored.setdefault(re.sub(r"(?<=experts\.)\d+(?=\.)", "*", layer), {})[layer] = recipe

    def floats(self, key: str, tensor: torch.Tensor, name: str | None = None) -> Items:
        if name is None or not isinstance(_matrices.owner(self.model, name)[0], torch.nn.Embedding):
            self._note(key, tensor.ndim, None)
        yield key, tensor

    def _matrix(self, key: str, matrix: Matrix, transposed: bool = False) -> Items:
        self._note(key, matrix.codes.ndim, matrix.recipe)
        if matrix.codes.ndim == 3:
            self._unreadable.setdefault("takes 8-bit experts only as a tensor for each", []).append(key)
        elif (
            re.search(r"experts\.\d+\.", key)
            and _read.layer_of(key) not in self._modules
            and (matrix.codes.dtype, matrix.granularity) != (_formats.FP8, "row")
        ):
            self._unreadable.setdefault("stacks only experts of the scheme 'fp8'", []).append(key)
        elif matrix.recipe.inputs == "group" and matrix.codes.shape[1] % _schemes.CELL:
            self._unreadable.setdefault("needs K to be a multiple of 128 for block scales", []).append(key)
        flip = transposed and matrix.scale.ndim == matrix.codes.ndim
        yield key, matrix.codes.mT if transposed else matrix.codes
        yield f"{key}_scale", matrix.scale.mT if flip else matrix.scale
        if matrix.input_scale is not None:
            yield f"{_read.stem(key)}input_scale", matrix.input_scale
        if (zero_point := matrix.input_zero_point) is not None:
            narrow = zero_point.to(torch.int8)  # the format's usual type
            yield f"{_read.stem(key)}input_zero_point", narrow if narrow == zero_point else zero_point

    def codes(self, layout: Layout, group: Group, matrices: dict[str, Matrix]) -> Items:
        if floats := [name for name in group.targets if name not in matrices]:
            raise ValueError(
                f"{next(iter(group.sources))} also holds {floats[0]}, which is float: skip all or none of it"
            )
        if group.takes_scales:
            raise ValueError(f"transformers reads {next(iter(group.sources))} in another 8-bit format: skip it")
        parts = {name: matrices[name] for name in group.targets}
        first = parts[group.name] if group.name in parts else next(iter(parts.values()))
        if any(matrix.recipe != first.recipe for matrix in parts.values()):
            raise ValueError(f"the layers in {next(iter(group.sources))} have different schemes: expected one")
        if first.input_scale is not None:
            first = max(parts.values(), key=lambda matrix: float(matrix.input_scale))  # type: ignore[arg-type]
        module, _ = _matrices.owner(self.model, group.name)
        if isinstance(module, torch.nn.Embedding):
            first = first._replace(recipe=first.recipe._replace(inputs=None))
        held, transposed = _matrices.holds_transposed(module), layout.is_transposed(group)
        codes = layout.backward(group, {name: each.codes.mT if held else each.codes for name, each in parts.items()})
        scales = layout.backward(
            group, {name: each.by_rows().mT if held else each.by_rows() for name, each in parts.items()}
        )
        # Experts take their blocks apart when these do not line up in the stack. In a tensor for each, they do again.
        coarsest = "block" if first.codes.ndim == 3 and first.granularity == "group" else first.granularity
        for key, tensor in codes.items():
            scale, granularity = _schemes.from_rows(scales[key].mT if transposed else scales[key], coarsest)
            recipe = first.recipe._replace(weights=(granularity,))
            matrix = first._replace(codes=tensor.mT if transposed else tensor, scale=scale, recipe=recipe)
            yield from self._matrix(key, matrix, transposed)
        self._layers.update(dict.fromkeys(map(_read.layer_of, parts), recipe))
        if _schemes.is_conv1d(module) or vars(module).get("_was_conv1d"):
            self._unreadable.setdefault("has no Conv1D", []).append(group.name)

    def _spare(self, source: Checkpoint, keys: list[str]) -> Items:
        recipes = _formats.recipes(source)
        coded = [key for key in keys if recipes and source.type_of(key) in ("I8", "F8_E4M3")]
        taken = {name for key in coded for name in (key, *_read.companions(key))}
        for key in keys:
            if recipes and key in coded:
                matrix = _read.stored(source, key, recipes([_read.layer_of(key)], None))
                yield from self._matrix(key, matrix._replace(codes=source.read(key)))
            elif key not in taken:
                yield from self.floats(key, source.read(key))

    def _layouts(self, places: Tensors, wanted: Tensors) -> list[Layout]:
        """The names of the checkpoint that the model came from, and transformers' own for whatever that lacks."""
        model, layouts, conversions = self.model, [], conversions_of(self.model)
        known = _layout.conversions_for(model, ()) if conversions is None else conversions
        if self.source is not None:
            layouts.append(Layout(model, places, self.source.shapes(), known))
            wanted = {name: each for name, each in wanted.items() if name not in layouts[0].targets}
        blanks = {name: torch.empty(each.shape, device="meta") for name, each in wanted.items()}
        expected = {name: each.shape for name, each in wanted.items()}
        with suppress(ValueError):
            shapes = {key: each.shape for key, each in _layout.revert(model, conversions, blanks).items()}
            layout = Layout(model, places, shapes, known)
            if layout.targets == expected and not any(group.takes_scales for group in layout.groups):
                return [*layouts, layout]
        return [*layouts, Layout(model, places, expected, [])]  # some conversions have no inverse

    def of_model(self) -> Items:
        model, source = self.model, self.source
        _check_can_save(model)
        matrices = _matrices.held_by(model)
        scales = {each for name in matrices for each in (f"{name}_scale", *_read.companions(name))}
        places = {name: each for name, each in model.state_dict(keep_vars=True).items() if name not in scales}
        # Other loaders tie only float weights, so each 8-bit layer gets codes and scales of its own.
        tied = {name for name, to in model.all_tied_weights_keys.items() if places.get(name) is places.get(to)}
        wanted = {name: each for name, each in places.items() if name in matrices or name not in tied}
        recast = source is None or model.dtype != vars(model)["_gemm8_origin"].dtype
        for layout in self._layouts(places, wanted):
            for group in layout.groups:
                if any(name in matrices for name in group.targets):
                    yield from self.codes(layout, group, matrices)
                    continue
                for key, tensor in layout.backward(
                    group, {name: places[name].detach() for name in group.targets}
                ).items():
                    # Loading cast it to the model's type. If nothing else has changed it, it gets its own bits back.
                    if (
                        source
                        and not recast
                        and key in source
                        and _checkpoint.FLOAT_TYPES.get(source.type_of(key), tensor.dtype) != tensor.dtype
                    ):
                        original = source.read(key)
                        tensor = original if torch.equal(original.to(tensor), tensor) else tensor
                    yield from self.floats(key, tensor, group.name)
        if source is not None:
            yield from self._spare(source, vars(model)["_gemm8_origin"].spare)

    def config(self) -> dict[str, Any] | None:
        layers = dict(self._layers)
        for pattern, each in self._stored.items():
            layers |= each if len(set(each.values())) > 1 else {pattern: next(iter(each.values()))}
        for reason, names in self._unreadable.items():
            message = (
                f"transformers cannot load this checkpoint without gemm8, since its compressed-tensors loader {reason}"
            )
            warnings.warn(f"{message}: {_choose.summary(names)}", stacklevel=2)
        return _formats.describe(layers)

    def copy_companions(self, folder: Path) -> None:
        if self.source is not None:
            for file in self.source.companions():
                if not (folder / file).exists():
                    (folder / file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(self.source.folder / file, folder / file)


def write(model: torch.nn.Module, folder: Path) -> None:
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"save: model is a {type(model).__name__}: expected a transformers model, or use state_dict")
    if not any(isinstance(module, Linear | Embedding | Experts) for module in model.modules()):
        raise ValueError("save: the model has no 8-bit layer: call quantize_ first")
    export = Export(model)
    _checkpoint.write_tensors(folder, export.of_model())
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [type(model).__name__]
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    _checkpoint.write_json(folder / _checkpoint.CONFIG, config | {"quantization_config": export.config()})
    if model.can_generate():
        model.generation_config.to_json_file(folder / _checkpoint.GENERATION)
    export.copy_companions(folder)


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
    _checkpoint.write_json(folder / _checkpoint.CONFIG, source.config | {"quantization_config": export.config()})
    export.copy_companions(folder)
    return list(dict.fromkeys(map(_read.layer_of, families)))
