"""Pairs a checkpoint's tensors with a model's, by transformers' own renamings and converters.

A converter stacks experts, or cuts a packed projection in three. Scales go through the same converter as their codes,
under their codes' names, with a row for each row of codes. So no converter needs a twin for scales.
"""

import copy
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from gemm8.models import _matrices
from gemm8.models._checkpoint import Checkpoint, explaining
from gemm8.nn._schemes import CELL

Tensors = dict[str, torch.Tensor]


def _operations(conversion: Any) -> list[Any]:
    return getattr(conversion, "operations", [])


def _only_flips(conversion: Any) -> bool:
    """Such a converter goes by the tensor's shape, which a scale does not share."""
    return any(getattr(operation, "check_dims", False) for operation in _operations(conversion))


def stacks_experts(conversions: list[Any]) -> bool:
    return any(isinstance(step, loading.MergeModulelist) for each in conversions for step in _operations(each))


class _JoinBlocks(loading.Transpose):
    """Shows gpt-oss's MXFP4 bytes, [E, N, K / 32, 16], as [E, K / 2, N] like its floats."""

    def convert(self, input_dict: dict[str, Any], **context: Any) -> Tensors:  # type: ignore[override]
        ((tensor,),) = input_dict.values()
        return {context["target_patterns"][0]: tensor.flatten(2).mT.contiguous()}


def _with_mxfp4(conversions: list[Any], keys: Iterable[str]) -> list[Any]:
    """Leads MXFP4 bytes to the place of the weight that they stand for."""
    leaves = {key.rpartition(".")[2] for key in keys}
    if "weight_packed" in leaves:
        return [loading.WeightRenaming(r"\.weight_packed$", ".weight"), *conversions]
    stacks = [name for name in ("gate_up_proj", "down_proj") if f"{name}_blocks" in leaves]
    return [*(loading.WeightConverter(f"{name}_blocks", name, [_JoinBlocks()]) for name in stacks), *conversions]


def with_quantized_experts(conversions: list[Any], model: torch.nn.Module, keys: Iterable[str]) -> list[Any]:
    """Adds converters for a tensor to each expert, as quantizers publish models whose float experts are stacked."""
    conversions, module = _with_mxfp4(conversions, keys), next(filter(_matrices.is_experts, model.modules()), None)
    if stacks_experts(conversions) or module is None or not getattr(module, "is_concatenated", True):
        return conversions
    if not any(re.search(r"\.experts\.\d+\.down_proj\.weight(_packed)?$", key) for key in keys):
        return conversions
    stack: list[Any] = [loading.MergeModulelist(0)]
    flip: list[Any] = [loading.Transpose(1, 2)] if _matrices.holds_transposed(module) else []
    gate, up, down = (f"experts.*.{part}_proj.weight" for part in ("gate", "up", "down"))
    return [
        *(each for each in conversions if not _only_flips(each)),
        loading.WeightConverter([gate, up], "experts.gate_up_proj", [*stack, loading.Concatenate(1), *flip]),
        loading.WeightConverter(down, "experts.down_proj", [*stack, *flip]),
    ]


def conversions_for(model: transformers.PreTrainedModel, keys: Iterable[str]) -> list[Any]:
    return with_quantized_experts(get_model_conversion_mapping(model), model, keys)


def revert(model: transformers.PreTrainedModel, conversions: list[Any] | None, tensors: Tensors) -> Tensors:
    """As `save_pretrained` names them. With no list of conversions, by all that transformers has for the model."""
    twin = copy.copy(model)
    vars(twin)["_weight_conversions"] = conversions
    reverted: Tensors = loading.revert_weight_conversion(twin, tensors)
    return reverted


@dataclass
class Group:
    """The checkpoint's tensors that make one or more of the model's."""

    name: str
    converter: Any
    sources: dict[str, str | None] = field(default_factory=dict)  # each with the converter's pattern for it
    targets: dict[str, torch.Size] = field(default_factory=dict)
    flipped: bool = False  # the one source is the transpose of the one target

    @property
    def takes_scales(self) -> bool:
        """Whether the converter unpacks a format of the model's own, and would take our scales for that format's."""
        return self.converter is not None and any("_scale" in each for each in self.converter.source_patterns)


def converts_scales(group: Group, granularity: str) -> bool:
    """Whether the group's converter does to a grid of scales, as it is stored, what it does to their codes."""
    whole = all(shape[0] % CELL == 0 for shape in group.targets.values())
    cuts = all(type(step) in (loading.Chunk, loading.Concatenate) for step in _operations(group.converter))
    return granularity in ("row", "group") or (granularity == "block" and whole and cuts)


class Layout:
    """Groups the tensors of these shapes. Those that have none of the model's `places` are `left`."""

    def __init__(
        self, model: transformers.PreTrainedModel, places: Tensors, shapes: dict[str, Any], conversions: list[Any]
    ) -> None:
        self.model, self.places, self.shapes = model, places, shapes
        conversions = copy.deepcopy(conversions)  # they remember what they have seen
        renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        groups: dict[str, Group] = {}
        self.left: dict[str, str] = {}  # each with the name that it would have in the model
        for key in sorted(shapes, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, places)
            if name not in places and key in places:
                name, pattern = key, None
            if name not in places:
                self.left[key] = name
                continue
            converter = None if pattern is None else by_pattern[pattern]
            flipped = _only_flips(converter) and tuple(shapes[key]) != places[name].shape
            group = groups.setdefault(name, Group(name, None if _only_flips(converter) else converter, flipped=flipped))
            if group.sources and (group.converter is None or converter is None):
                raise ValueError(f"{next(iter(group.sources))} and {key} are two tensors for one place in the model")
            group.sources[key] = pattern
        self.used = [each for each in conversions if each.was_used()]
        self.groups = list(groups.values())
        for group in self.groups:
            made = self.forward(group, lambda key: torch.empty(shapes[key], device="meta"))
            group.targets = {name: tensor.shape for name, tensor in made.items()}
        self.targets = {name: shape for group in self.groups for name, shape in group.targets.items()}

    def is_transposed(self, group: Group) -> bool:
        """Whether the checkpoint holds the group's codes as [K, N]."""
        flips = sum(isinstance(step, loading.Transpose) for step in _operations(group.converter))
        module, _ = _matrices.owner(self.model, group.name)
        return bool((flips + group.flipped + _matrices.holds_transposed(module)) % 2)

    def forward(self, group: Group, fetch: Callable[[str], torch.Tensor]) -> Tensors:
        if group.converter is None:
            tensor = fetch(next(iter(group.sources)))
            return {group.name: tensor.mT if group.flipped else tensor}
        converter = copy.deepcopy(group.converter)
        for key, pattern in group.sources.items():
            converter.add_tensor(group.name, key, pattern, fetch(key))
        failure = f"{next(iter(group.sources))} and its like do not make up {group.name}"
        with explaining(failure, Exception):  # each operation has its own ways to fail
            made = converter.convert(group.name, model=self.model, config=self.model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def backward(self, group: Group, tensors: Tensors) -> Tensors:
        if group.converter is None:
            return {next(iter(group.sources)): tensors[group.name].mT if group.flipped else tensors[group.name]}
        reverted = revert(self.model, self.used, {name: tensors[name] for name in group.targets})
        if len(reverted) != len(group.sources):
            raise ValueError(f"transformers cannot turn {group.name} back into the checkpoint's tensors")
        # The names may differ by the model's prefix, and transformers 5.17 drops an expert's dimensions of size 1.
        pairs = zip(group.sources, sorted(reverted, key=loading.dot_natural_key), strict=True)
        return {key: self._unsqueezed(key, reverted[name]) for key, name in pairs}

    def _unsqueezed(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        shape = self.shapes[key]
        return tensor if tensor.ndim == len(shape) else tensor.reshape(*shape[:-1], -1)


def of_checkpoint(model: transformers.PreTrainedModel, checkpoint: Checkpoint) -> Layout:
    return Layout(model, model.state_dict(keep_vars=True), checkpoint.shapes(), conversions_for(model, checkpoint))
