"""Turns a model's tensors into a compressed-tensors checkpoint's: their names, their layout and their config."""

import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from gemm8._frameworks import codes_of
from gemm8.models import _checkpoint, _choose, _companions, _formats, _layout, _matrices, _read
from gemm8.models._checkpoint import Checkpoint
from gemm8.models._formats import Recipe
from gemm8.models._layout import Group, Layout, Tensors
from gemm8.models._matrices import Matrix
from gemm8.nn import Experts, Linear, _schemes

Items = Iterator[tuple[str, torch.Tensor]]


def layers_of(model: torch.nn.Module) -> dict[str, Recipe | None]:
    """The scheme of each linear layer under its name in the model, which is what transformers goes by."""
    layers: dict[str, Recipe | None] = {
        name: None
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, torch.nn.Linear) or _schemes.is_conv1d(module)
    }
    return layers | {_read.layer_of(name): matrix.recipe for name, matrix in _matrices.held_by(model).items()}


def _check_can_save(model: torch.nn.Module) -> None:
    if vars(model).get("_gemm8_rescaled"):
        raise ValueError("save: loading re-expressed MXFP4, MXFP8 or 32x32 scales for good: keep the checkpoint")
    for name, module in model.named_modules():
        if isinstance(module, Linear) and module.amax_limit is not None:
            raise ValueError(f"save: compressed-tensors has no field for {name}.amax_limit: set it to None to drop it")
        if isinstance(module, Experts) and module._parameters["down_proj"].is_packed:
            raise ValueError(f"save: {name} holds packed MXFP4, whose layout is never stored: keep the checkpoint")
        if type(module).__module__.startswith("gemm8.parallel"):
            raise ValueError(f"save: {name} holds one rank's shard: save the model before sharding it")
        if hasattr(module, "adapter_layer_names"):
            raise ValueError(f"save: {name} holds an adapter: save that with peft, and unload it")
        if any(each.is_meta for each in module.parameters(recurse=False)):
            raise ValueError(f"save: {name} is offloaded: save the model before offloading it")


class Export:
    """Gives tensors under their checkpoint names, and then the config that says which of them are codes."""

    def __init__(self, model: transformers.PreTrainedModel, source: Checkpoint | None) -> None:
        self.model, self.source = model, source
        self._recipes = None if source is None else _formats.recipes(source)
        self._layers = layers_of(model)
        self._modules = set(self._layers)
        self._stored: dict[str, dict[str, Recipe | None]] = {}  # servers go by these names
        self._unreadable: dict[str, list[str]] = {}
        self.spare: list[str] = []  # the names given to the tensors that only the source has
        self._expands = True  # whether transformers gets the values right if it expands the codes as it loads
        self._misread = False  # whether transformers would load the codes as values, and not fail by itself
        # transformers gives Llama 4 a module for each expert when it loads compressed-tensors.
        experts = [each for each in model.modules() if isinstance(each, Experts) or _matrices.is_experts(each)]
        plain = all(getattr(each, "down_proj_bias", None) is None for each in experts)
        stacking = _layout.stacks_experts(_layout.conversions_for(model, ()))
        self._unstacks = plain and (stacking or model.config.get_text_config().model_type == "llama4_text")

    def _note(self, key: str, ndim: int, recipe: Recipe | None) -> None:
        layer = _read.layer_of(key)
        if ndim == 3 and "expert" in key:  # a server asks after the projections of single experts
            for name in (layer, *(f"{layer}.*.{part}_proj" for part in ("gate", "up", "down"))):
                self._stored[name] = {name: recipe}
        elif ndim == 2 and key.endswith(".weight"):
            self._stored.setdefault(re.sub(r"(?<=experts\.)\d+(?=\.)", "*", layer), {})[layer] = recipe

    def _refuse(self, reason: str, key: str) -> None:
        self._unreadable.setdefault(reason, []).append(key)
        self._misread = True

    def floats(self, key: str, tensor: torch.Tensor, name: str | None = None) -> Items:
        if name is None or not isinstance(_matrices.owner(self.model, name)[0], torch.nn.Embedding):
            self._note(key, tensor.ndim, None)
        yield key, tensor

    def _matrix(self, key: str, matrix: Matrix, transposed: bool = False) -> Items:
        if matrix.codes.ndim == 3 and self._unstacks and key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            for name, part in _unstacked(key, matrix):
                yield from self._matrix(name, part)
            return
        self._note(key, matrix.codes.ndim, matrix.recipe)
        if re.search(r"weight\.weight$", key):  # transformers takes the layer's name for the tensor's
            self._expands = False
        if matrix.codes.ndim == 3:
            self._refuse("takes no stacked 8-bit experts", key)
        elif transposed or not key.endswith(".weight"):
            self._refuse("finds scales only beside a plain weight", key)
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
            yield f"{_read.stem(key)}input_zero_point", narrow if torch.equal(narrow, zero_point) else zero_point

    def codes(self, layout: Layout, group: Group, matrices: dict[str, Matrix]) -> Items:
        if floats := [name for name in group.targets if name not in matrices]:
            raise ValueError(
                f"{next(iter(group.sources))} also holds {floats[0]}, which is float: skip all or none of it"
            )
        if group.takes_scales:
            raise ValueError(f"transformers reads {next(iter(group.sources))} in another 8-bit format: skip it")
        parts = {name: matrices[name] for name in group.targets}
        first = _matrices.representative(parts, next(iter(group.sources)))
        module, _ = _matrices.owner(self.model, group.name)
        if isinstance(module, torch.nn.Embedding):
            first = first._replace(recipe=first.recipe._replace(inputs=None))
        transposed, held = layout.is_transposed(group), partial(_matrices.as_held, module)
        codes = layout.backward(group, {name: held(each.codes) for name, each in parts.items()})
        scales = layout.backward(group, {name: held(each.by_rows()) for name, each in parts.items()})
        # Experts take their blocks apart when these do not line up in the stack. In a tensor for each, they do again.
        coarsest = "block" if first.codes.ndim == 3 and first.granularity == "group" else first.granularity
        for key, tensor in codes.items():
            matrix = first
            if first.codes.ndim == 3 and self.source and self._recipes and self.source.is_8_bit(key):
                # The layer has no use for its inputs' static scales, but a server does.
                recipe = self._recipes([*_read.names_of(key), _read.layer_of(group.name)], module)
                if (published := _read.stored(self.source, key, recipe, transposed)).codes.dtype == first.codes.dtype:
                    matrix, coarsest = published, published.granularity
            matrix = matrix.by(*_schemes.from_rows(scales[key].mT if transposed else scales[key], coarsest))
            yield from self._matrix(key, matrix._replace(codes=tensor.mT if transposed else tensor), transposed)
        self._layers.update(dict.fromkeys(map(_read.layer_of, parts), matrix.recipe))
        if _schemes.is_conv1d(module) or vars(module).get("_was_conv1d"):
            self._refuse("has no Conv1D", group.name)
        elif first.recipe.inputs is None and group.converter is not None:
            self._refuse("takes no table in pieces", group.name)
        elif first.codes.ndim == 2 and group.converter is not None:
            self._expands = False  # the scales go through the converter only if the layers keep them
            if first.recipe.inputs == "static" or not _layout.converts_scales(group, first.granularity):
                self._refuse("cuts and reorders only the scales of rows", group.name)

    def _spare(self, source: Checkpoint, keys: list[str]) -> Items:
        coded = [key for key in keys if self._recipes and source.is_8_bit(key)]
        taken = {name for key in coded for name in (key, *_read.companions(key))}
        for key in keys:
            if self._recipes and key in coded:
                matrix = _read.stored(source, key, self._recipes(_read.names_of(key), None))
                yield from self._matrix(key, matrix._replace(codes=source.read(key)))
            elif key not in taken:
                yield from self.floats(key, source.read(key))
                # compressed-tensors looks for the cache's scales on the attention module.
                if (name := re.sub(r"\.([kv])_proj\.(\1|output)_scale$", r".\1_scale", key)) not in source:
                    yield name, source.read(key).reshape(-1).clone()

    def _layouts(self, places: Tensors, wanted: Tensors) -> list[Layout]:
        """The names of the checkpoint that the model came from, and transformers' own for whatever that lacks."""
        model, layouts, conversions = self.model, [], vars(self.model).get("_weight_conversions")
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

    def of_model(self, state: Tensors | None = None) -> Items:
        """The model's tensors, or those of a `state_dict` in their place."""
        model, source = self.model, self.source
        _check_can_save(model)
        matrices, places = _matrices.held_by(model), model.state_dict(keep_vars=True)
        # Other loaders tie only float weights, so each 8-bit layer gets codes and scales of its own.
        pairs = model.all_tied_weights_keys.items()
        ties = {name: to for name, to in pairs if name not in matrices and places.get(name) is places.get(to)}
        if state is not None:
            if differing := (state.keys() ^ places.keys()) - ties.keys():
                raise ValueError(f"save_pretrained: state_dict and the model differ in {_choose.summary(differing)}")
            matrices = {name: _given(name, matrix, places[name], state) for name, matrix in matrices.items()}
            ties = {name: to for name, to in ties.items() if name not in state or _equal(state[name], state.get(to))}
            places |= state
        scales = {each for name in matrices for each in (f"{name}_scale", *_read.companions(name))}
        places = {name: each for name, each in places.items() if name not in scales}
        wanted = {name: each for name, each in places.items() if name not in ties}
        recast = source is None or model.dtype != vars(model)["_gemm8_origin"].dtype
        for layout in self._layouts(places, wanted):
            for group in layout.groups:
                if any(name in matrices for name in group.targets):
                    yield from self.codes(layout, group, matrices)
                    continue
                tensors = {name: places[name].detach() for name in group.targets}
                for key, tensor in layout.backward(group, tensors).items():
                    # Loading cast it to the model's type. If nothing else has changed it, it gets its own bits back.
                    if source and not recast and key in source and source.float_type(key) not in (None, tensor.dtype):
                        original = source.read(key)
                        tensor = original if torch.equal(original.to(tensor), tensor) else tensor
                    yield from self.floats(key, tensor, group.name)
        if source is not None:
            for key, tensor in self._spare(source, vars(model)["_gemm8_origin"].spare):
                self.spare.append(key)
                yield key, tensor

    def config(self) -> dict[str, Any] | None:
        layers = dict(self._layers)
        for pattern, each in self._stored.items():
            layers |= each if len(set(each.values())) > 1 else {pattern: next(iter(each.values()))}
        for reason, names in self._unreadable.items():
            message = (
                f"transformers cannot load this checkpoint without gemm8, since its compressed-tensors loader {reason}"
            )
            warnings.warn(f"{message}: {_choose.summary(names)}", stacklevel=2)
        if (described := _formats.describe(layers, self.source)) is None:
            return None
        if self._misread:  # the compressed-tensors package refuses a status that it does not know, and quotes it
            described["quantization_status"] = "compressed, for gemm8.models.load"
        config = self.model.config
        # By default transformers expands the codes in a hook on the whole model, which a call of one part never runs.
        in_parts = not self.model.can_generate() or config.is_encoder_decoder or config.sub_configs
        cells = {"row" if each.weights == ("tensor",) else each.weights[0] for each in self._layers.values() if each}
        if in_parts and self._expands and len(cells) == 1:  # it would expand them all by one group's cells
            described["dequantize"] = True
        return described

    def write_companions(self, folder: Path, tensors_only: bool = False) -> None:
        if (source := self.source) is None:
            return
        for file in _companions.files(source):
            tensors = source.beside(file) if file.match("*.safetensors") and len(file.parts) == 1 else None
            if (tensors is None and tensors_only) or (folder / file).exists():
                continue
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            written = {} if tensors is None else dict(self._spare(tensors, list(tensors)))  # the config must name them
            if tensors is not None and self._recipes and any(map(tensors.is_8_bit, tensors)):
                _checkpoint.write_file(folder / file, {key: each.contiguous().clone() for key, each in written.items()})
            else:
                shutil.copyfile(source.folder / file, folder / file)

    def restrict(self, folder: Path) -> None:
        """Makes no file more readable than the one that it comes from. New weights come from all the old ones."""
        if (source := self.source) is None:
            return
        for file in filter(Path.is_file, folder.rglob("*")):
            original = source.folder / file.relative_to(folder)
            is_weights = file.parent == folder and re.match(r"model(\.|-\d).*safetensors", file.name)
            for each in filter(
                Path.exists, [original, *(source.folder / name for name in source.shards if is_weights)]
            ):
                _companions.restrict(file, each, source.folder)

    def finish(self, folder: Path, config: dict[str, Any]) -> dict[str, Any] | None:
        """Adds the other files and the config, and gives the `quantization_config`."""
        self.write_companions(folder)
        config = {key: value for key, value in config.items() if key != "transformers_weights"}
        _checkpoint.write_json(
            folder / _checkpoint.CONFIG, config | {"quantization_config": (described := self.config())}
        )
        self.restrict(folder)
        return described


def _unstacked(key: str, stack: Matrix) -> Iterator[tuple[str, Matrix]]:
    """A matrix for each projection of each expert, which is what compressed-tensors' loaders take."""
    parts, scales = ("gate", "up") if key.endswith("gate_up_proj") else ("down",), stack.by_rows()
    coarsest = "block" if stack.granularity == "group" else stack.granularity
    for expert in range(len(stack.codes)):
        static = [each if each is None else each.reshape(-1)[expert % each.numel()].reshape(1) for each in stack[3:]]
        for part, codes, scale in zip(
            parts, stack.codes[expert].chunk(len(parts)), scales[expert].chunk(len(parts)), strict=True
        ):
            matrix = Matrix(codes, scale, stack.recipe, *static).by(*_schemes.from_rows(scale, coarsest))
            yield f"{_read.layer_of(key)}.{expert}.{part}_proj.weight", matrix


def _equal(first: torch.Tensor, second: torch.Tensor | None) -> bool:
    return second is not None and first.dtype == second.dtype and torch.equal(first, second)


def _given(name: str, matrix: Matrix, held: Any, state: Tensors) -> Matrix:
    """The matrix that a `state_dict` has in the place of the model's."""
    codes, scale = codes_of(state[name]), state[f"{name}_scale"]
    if (codes.dtype, codes.shape, scale.shape) != (matrix.codes.dtype, held.shape, matrix.scale.shape):
        raise ValueError(f"save_pretrained: state_dict's {name} and its scale are not like the layer's 8-bit codes")
    static = (state.get(_read.stem(name) + role) for role in ("input_scale", "input_zero_point"))
    return Matrix(held.replaced_by(codes).codes, scale, matrix.recipe, *static)
