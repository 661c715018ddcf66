"""Reads the `quantization_config` of each published W8A8 format, and writes that of compressed-tensors."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from gemm8._operators import Granularity
from gemm8.models._checkpoint import MODELOPT, Checkpoint
from gemm8.nn import _schemes

FP8 = torch.float8_e4m3fn
KEYS = ("quantization_config", "compression_config")
_BLOCK = [_schemes.CELL, _schemes.CELL]

Inputs = Granularity | Literal["static"]


class Recipe(NamedTuple):
    """What a checkpoint says of one layer."""

    codes: torch.dtype
    weights: tuple[Granularity, ...]  # the granularities that its scale may have
    inputs: Inputs | None  # None for an embedding
    amax_limit: float | None = None
    symmetric: bool = True  # of the inputs


Recipes = Callable[[Sequence[str], torch.nn.Module | None], Recipe]  # from the names that a layer goes by


class _Fields:
    """A JSON object that names the path to a field which it cannot accept."""

    def __init__(self, values: object, path: str) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{path} is {values!r}: expected an object")
        self.values: dict[str, Any] = values
        self.path = path

    def inner(self, key: str) -> "_Fields":
        return _Fields(self.values.get(key), f"{self.path}.{key}")

    def refuse(self, key: str, expected: str) -> ValueError:
        found = repr(self.values[key]) if key in self.values else "missing"
        return ValueError(f"{self.path}.{key} is {found}: gemm8 supports {expected}")

    def one_of(self, key: str, *allowed: Any, default: Any = None) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        if value not in allowed:
            raise self.refuse(key, " or ".join("none" if each is None else repr(each) for each in allowed))
        return value

    def empty(self, key: str) -> None:
        if self.values.get(key):
            raise self.refuse(key, "none")


def _arguments(fields: _Fields, strategies: dict[str, Granularity]) -> tuple[torch.dtype, Granularity]:
    fields.one_of("num_bits", 8, default=8)
    codes = torch.int8 if fields.one_of("type", "int", "float", default="int") == "int" else FP8
    granularity = strategies[fields.one_of("strategy", *strategies, default="tensor")]
    if granularity == "group":
        fields.one_of("group_size", _schemes.CELL)
        fields.one_of("actorder", None, False, "weight", "static")  # the other orders permute the groups
    elif granularity == "block":
        fields.one_of("block_structure", _BLOCK, "128x128")
    return codes, granularity


def _group(group: _Fields) -> Recipe:
    group.empty("output_activations")
    strategies: dict[str, Granularity] = {"tensor": "tensor", "group": "group"}
    codes, weights = _arguments(group.inner("weights"), {**strategies, "channel": "row", "block": "block"})
    group.inner("weights").one_of("symmetric", True, default=True)
    if group.values.get("input_activations") is None:
        return Recipe(codes, (weights,), None)
    fields = group.inner("input_activations")
    input_codes, inputs = _arguments(fields, {**strategies, "token": "row"})
    if input_codes != codes:
        raise fields.refuse("type", "only the weights' type")
    dynamic = fields.one_of("dynamic", True, False, default=False)
    if not dynamic:
        fields.one_of("strategy", "tensor", default="tensor")
    symmetric = fields.one_of("symmetric", True, False, default=True)
    if not symmetric and (codes != torch.int8 or weights not in ("tensor", "row") or (dynamic and inputs != "row")):
        raise fields.refuse(
            "symmetric", "zero points for INT8, static or by token, with tensor or channel weight scales"
        )
    return Recipe(codes, (weights,), inputs if dynamic else "static", symmetric=symmetric)


def _compressed_tensors(config: _Fields) -> Recipes:
    config.empty("transform_config")
    if config.values.get("sparsity_config"):
        config.inner("sparsity_config").one_of("format", "dense")
    groups = config.inner("config_groups")
    targets: dict[str, tuple[_Fields, Recipe]] = {}
    for group in map(groups.inner, groups.values):
        names = group.values.get("targets")
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise group.refuse("targets", "a list of names")
        if group.values.get("weights") is not None:  # else it is for attention's inputs, which stay float
            targets.update(dict.fromkeys(names, (group, _group(group))))
    config.one_of("format", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision")
    try:
        patterns = {target: re.compile(target[3:]) for target in sorted(targets) if target.startswith("re:")}
    except re.error as error:
        raise ValueError(f"{groups.path} has the target 're:{error.pattern!s}', which is no pattern: {error}") from None

    def recipe(names: Sequence[str], module: torch.nn.Module | None) -> Recipe:
        kind = "Embedding" if isinstance(module, torch.nn.Embedding) else "Linear"
        matched = [target for target, pattern in patterns.items() if any(map(pattern.match, names))]
        for target in (*names, *matched, type(module).__name__, kind):  # the most specific first
            if target in targets:
                group, found = targets[target]
                if kind == "Linear" and found.inputs is None:
                    raise group.refuse("input_activations", "8-bit activations, not 8-bit weights alone")
                return found
        raise ValueError(f"{names[0]}.weight has 8 bits, but no target in {groups.path} matches it")

    return recipe


def _fp8(config: _Fields) -> Recipe:
    config.one_of("fmt", "e4m3", default="e4m3")
    if config.one_of("weight_block_size", None, _BLOCK):
        config.one_of("activation_scheme", "dynamic", default="dynamic")
        return Recipe(FP8, ("block",), "group")
    static = config.one_of("activation_scheme", "static", "dynamic", default="dynamic") == "static"
    return Recipe(FP8, ("tensor", "row"), "static" if static else "row")


def _modelopt(config: _Fields) -> Recipe:
    if "quantization" in config.values:
        config = config.inner("quantization")
    algorithms = {
        "FP8": Recipe(FP8, ("tensor",), "static"),
        "FP8_PER_CHANNEL_PER_TOKEN": Recipe(FP8, ("row",), "row"),
        **dict.fromkeys(("FP8_PB_WO", "fp8_pb_wo", "FP8_PB_REAL", "fp8_pb_real"), Recipe(FP8, ("block",), "group")),
    }
    return algorithms[config.one_of("quant_algo", *algorithms)]


def _fbgemm(config: _Fields) -> Recipe:
    limit = config.values.get("activation_scale_ub", 1200.0)
    if limit is not None and (type(limit) not in (int, float) or not 0 < limit < math.inf):
        raise config.refuse("activation_scale_ub", "a positive number")
    return Recipe(FP8, ("row",), "row", None if limit is None else float(limit))


def recipes(checkpoint: Checkpoint) -> Recipes | None:
    """Reads config.json, and ModelOpt's hf_quant_config.json if there is one. None means a float checkpoint."""
    places = {"": checkpoint.config, "text_config.": checkpoint.config.get("text_config")}
    found = [
        (config[key], f"config.json: {place}{key}")
        for place, config in places.items()
        for key in KEYS
        if isinstance(config, dict) and config.get(key) is not None
    ]
    if (modelopt := checkpoint.json(MODELOPT)) is not None:
        recipe = _modelopt(_Fields(modelopt, MODELOPT))
    elif not found:
        return None
    else:
        fields = _Fields(*found[0])
        uniform = {"fp8": _fp8, "modelopt": _modelopt, "fbgemm_fp8": _fbgemm}
        method = fields.one_of("quant_method", "compressed-tensors", *uniform)
        if method not in uniform:
            return _compressed_tensors(fields)
        recipe = uniform[method](fields)
    return lambda names, module: recipe


def _describe_arguments(codes: torch.dtype, strategy: str, dynamic: bool) -> dict[str, Any]:
    return {
        "num_bits": 8,
        "type": "int" if codes == torch.int8 else "float",
        "symmetric": True,
        "strategy": strategy,
        "group_size": _schemes.CELL if strategy == "group" else None,
        "block_structure": list(_BLOCK) if strategy == "block" else None,
        "dynamic": dynamic,
    }


def _describe_group(recipe: Recipe, targets: list[str]) -> dict[str, Any]:
    weights, inputs = recipe.weights[0], recipe.inputs
    group: dict[str, Any] = {
        "targets": targets,
        "format": "naive-quantized",
        "weights": _describe_arguments(recipe.codes, "channel" if weights == "row" else weights, False),
        "input_activations": None,
        "output_activations": None,
    }
    if inputs is not None:
        strategy = {"static": "tensor", "row": "token"}.get(inputs, inputs)
        group["input_activations"] = _describe_arguments(recipe.codes, strategy, inputs != "static")
        group["input_activations"]["symmetric"] = recipe.symmetric
        group["format"] = "int-quantized" if recipe.codes == torch.int8 else "float-quantized"
    return group


def _patterns(names: list[str]) -> list[str]:
    """The names, in which a * stands for any expert's number."""
    parts = (name.split("*") for name in names)
    return list(
        dict.fromkeys("re:" + r"\d+".join(map(re.escape, each)) + "$" if each[1:] else each[0] for each in parts)
    )


def describe(layers: dict[str, Recipe | None]) -> dict[str, Any] | None:
    """The compressed-tensors `quantization_config` of these layers, or None if all of them are float."""
    members: dict[Recipe, list[str]] = defaultdict(list)
    for name, recipe in layers.items():
        if recipe is not None:
            members[recipe].append(name)
    if not members:
        return None
    usual = max(members, key=lambda recipe: (recipe.inputs is not None, len(members[recipe])))
    if usual.inputs is not None:
        members[usual] = ["Linear"]
    groups = [_describe_group(recipe, _patterns(names)) for recipe, names in members.items()]
    return {
        "quant_method": "compressed-tensors",
        "format": groups[0]["format"] if len({group["format"] for group in groups}) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": _patterns([name for name, recipe in layers.items() if recipe is None]),
        "kv_cache_scheme": None,
    }
