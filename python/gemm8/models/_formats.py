"""Reads the `quantization_config` of each published format, and writes that of compressed-tensors."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

import torch

from gemm8._operators import Granularity
from gemm8.models._checkpoint import MODELOPT, Checkpoint, read_json
from gemm8.nn import _schemes
from gemm8.nn._schemes import MXFP4

FP8 = torch.float8_e4m3fn
KEYS = ("quantization_config", "compression_config")
_BLOCK = [_schemes.CELL, _schemes.CELL]
FINE: Any = "1x32"  # the granularity of MXFP8 and of 32x32 blocks, which loading re-expresses
_FINE_BLOCKS = ([1, 32], [32, 32])

Inputs = Granularity | Literal["static"]


class Recipe(NamedTuple):
    """What a checkpoint says of one layer."""

    codes: torch.dtype
    weights: tuple[Granularity, ...]  # the granularities that its scale may have
    inputs: Inputs | None  # None for an embedding, and for MXFP4 experts with float activations
    amax_limit: float | None = None
    symmetric: bool = True  # of the inputs


Recipes = Callable[[Sequence[str], torch.nn.Module | None], Recipe]  # from the names that a layer goes by

W4A16, W4A8 = Recipe(MXFP4, (FINE,), None), Recipe(MXFP4, (FINE,), "group")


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
    granularity, fine = strategies[fields.one_of("strategy", *strategies, default="tensor")], False
    if granularity == "group":
        fine = fields.one_of("group_size", _schemes.CELL, *[32] * (codes == FP8)) == 32
        fields.one_of("actorder", None, False, "weight", "static")  # the other orders permute the groups
    elif granularity == "block":
        fine = fields.one_of("block_structure", _BLOCK, "128x128", *_FINE_BLOCKS * (codes == FP8)) in _FINE_BLOCKS
    return codes, FINE if fine else granularity


def _mxfp4(group: _Fields) -> Recipe:
    weights, inputs = group.inner("weights"), group.values.get("input_activations")
    if [weights.values.get(key) for key in ("type", "strategy", "group_size")] != ["float", "group", 32]:
        raise weights.refuse("num_bits", "8, or 4 for MXFP4 experts, but neither INT4 nor NVFP4")
    weights.one_of("symmetric", True, default=True)
    weights.one_of("actorder", None, False, "weight", "static")
    declared = isinstance(inputs, dict) and (inputs.get("num_bits"), inputs.get("type")) == (8, "float")
    return W4A8 if declared else W4A16


def _group(group: _Fields) -> Recipe:
    group.empty("output_activations")
    if group.inner("weights").values.get("num_bits") == 4:
        return _mxfp4(group)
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
    return Recipe(
        codes, (weights,), ("group" if inputs == FINE else inputs) if dynamic else "static", symmetric=symmetric
    )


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
    kinds = ("float", "int", "naive", "mxfp8", "mxfp4-pack")
    config.one_of("format", *(f"{kind}-quantized" for kind in kinds), "mixed-precision")
    try:
        patterns = {target: re.compile(target[3:]) for target in sorted(targets) if target.startswith("re:")}
    except re.error as error:
        raise ValueError(f"{groups.path} has the target 're:{error.pattern!s}', which is no pattern: {error}") from None

    def recipe(names: Sequence[str], module: torch.nn.Module | None) -> Recipe:
        matched = [target for target, pattern in patterns.items() if any(map(pattern.match, names))]
        for target in (*names, *matched, type(module).__name__, "Linear"):  # the most specific first
            if target in targets:
                group, found = targets[target]
                if found.inputs is None and found.codes != MXFP4:
                    raise group.refuse("input_activations", "8-bit activations, not 8-bit weights alone")
                return found
        raise ValueError(f"{names[0]}.weight has 8 bits, but no target in {groups.path} matches it")

    return recipe


def _fp8(config: _Fields) -> Recipe:
    config.one_of("fmt", "e4m3", default="e4m3")
    method = config.values["quant_method"]
    blocks = {"fp8": (None, _BLOCK, *_FINE_BLOCKS), "mxfp8": _FINE_BLOCKS, "blockwise_int8": (_BLOCK,)}[method]
    if block := config.one_of("weight_block_size", *blocks, default=blocks[0]):
        config.one_of("activation_scheme", "dynamic", default="dynamic")
        return Recipe(torch.int8 if "int8" in method else FP8, ("block" if block == _BLOCK else FINE,), "group")
    static = config.one_of("activation_scheme", "static", "dynamic", default="dynamic") == "static"
    return Recipe(FP8, ("tensor", "row"), "static" if static else "row")


def _modelopt(config: _Fields) -> Recipe:
    if "quantization" in config.values:
        config = config.inner("quantization")
    algorithms = {
        "FP8": Recipe(FP8, ("tensor",), "static"),
        "FP8_PER_CHANNEL_PER_TOKEN": Recipe(FP8, ("row",), "row"),
        "MXFP8": Recipe(FP8, (FINE,), "group"),
        **dict.fromkeys(("FP8_PB_WO", "fp8_pb_wo", "FP8_PB_REAL", "fp8_pb_real"), Recipe(FP8, ("block",), "group")),
    }
    return algorithms[config.one_of("quant_algo", *algorithms)]


def _fbgemm(config: _Fields) -> Recipe:
    limit = config.values.get("activation_scale_ub", 1200.0)
    if limit is not None and (type(limit) not in (int, float) or not 0 < limit < math.inf):
        raise config.refuse("activation_scale_ub", "a positive number")
    return Recipe(FP8, ("row",), "row", None if limit is None else float(limit))


def _quark_layers(layers: _Fields) -> Recipe:
    if layers.values.get("input_tensors") is None:
        raise layers.refuse("input_tensors", "8-bit activations, not 8-bit weights alone")
    weight, inputs = layers.inner("weight"), layers.inner("input_tensors")
    layers.empty("bias")
    codes = FP8 if inputs.one_of("dtype", weight.one_of("dtype", "fp8_e4m3", "int8")) == "fp8_e4m3" else torch.int8
    cells: dict[str, Granularity] = {"per_tensor": "tensor", "per_channel": "row", "per_group": "group"}
    weights = cells.get(weight.one_of("qscheme", *cells, "per_block"), "block")
    if weights == "row":
        weight.one_of("ch_axis", 0, default=0)
    elif weights == "block":
        weight.one_of("block_size", _BLOCK)
    elif weights == "group" and weight.one_of("group_size", _schemes.CELL, *[32] * (codes == FP8)) == 32:
        weights = FINE
    dynamic = inputs.one_of("is_dynamic", True, False, default=False)
    by = cells[inputs.one_of("qscheme", *(cells if dynamic else ["per_tensor"]))]
    symmetric = codes == FP8 or inputs.one_of("symmetric", True, False, default=True)
    return Recipe(codes, (weights,), by if dynamic else "static", symmetric=symmetric)


def _quark(config: _Fields) -> Recipes:
    config.inner("export").one_of("weight_format", "real_quantized")
    if re.search("rotat|quarot", str(config.values.get("algo_config")), re.IGNORECASE):
        raise config.refuse("algo_config", "no rotations")

    def recipe(names: Sequence[str], module: torch.nn.Module | None) -> Recipe:
        layers = config.inner("global_quant_config")
        for key, known in (("layer_type_quant_config", ["Linear"]), ("layer_quant_config", names)):
            for pattern in reversed(config.inner(key).values if config.values.get(key) else {}):
                if any(fnmatchcase(name, pattern) for name in known):
                    layers = config.inner(key).inner(pattern)
        if not names[0].endswith(("k_proj", "v_proj")):  # their results' scales are the cache's, which stays float
            layers.empty("output_tensors")
        return _quark_layers(layers)

    return recipe


def described(checkpoint: Checkpoint) -> _Fields | None:
    """ModelOpt's hf_quant_config.json if there is one, else the part of config.json. None means a float checkpoint."""
    if (modelopt := read_json(checkpoint.folder / MODELOPT)) is not None:
        fields = _Fields(modelopt, MODELOPT)
        fields = fields.inner("quantization") if "quantization" in modelopt else fields
        return _Fields(fields.values | {"quant_method": "modelopt"}, fields.path)
    for place, config in {"": checkpoint.config, "text_config.": checkpoint.config.get("text_config")}.items():
        for key in KEYS:
            if isinstance(config, dict) and config.get(key) is not None:
                return _Fields(config[key], f"config.json: {place}{key}")
    return None


def recipes(checkpoint: Checkpoint) -> Recipes | None:
    if (fields := described(checkpoint)) is None:
        return None
    by_layer = {"compressed-tensors": _compressed_tensors, "quark": _quark}
    uniform = {"fp8": _fp8, "mxfp8": _fp8, "blockwise_int8": _fp8, "modelopt": _modelopt, "fbgemm_fp8": _fbgemm}
    if (method := fields.one_of("quant_method", *by_layer, *uniform, "mxfp4")) in by_layer:
        return by_layer[method](fields)
    recipe = experts = W4A16 if method == "mxfp4" else uniform[method](fields)
    if method == "fp8":  # its 8-bit activations are the experts' too
        fields.one_of("moe_quant_algo", None, "MXFP4", "mxfp4")
        stored = fields.values.get("store_dtype") or checkpoint.config.get("expert_dtype") or "fp8"
        experts = recipe if fields.one_of("expert_dtype", "fp8", "fp4", "mxfp4", default=stored) == "fp8" else W4A8
    return lambda names, module: experts if "experts" in names[0].split(".") else recipe


def attention_schemes(checkpoint: Checkpoint | None) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """A checkpoint's `kv_cache_scheme` and its groups for attention's inputs, as compressed-tensors has them."""
    if checkpoint is None or (fields := described(checkpoint)) is None:
        return None, {}
    values = fields.values
    if values["quant_method"] == "compressed-tensors":
        groups = values["config_groups"].items()
        return values.get("kv_cache_scheme"), {
            f"attention_{name}": each for name, each in groups if not each.get("weights")
        }
    cache = next(
        filter(None, (values.get(f"kv_cache_{key}") for key in ("scheme", "quant_algo", "quant_config"))), None
    )
    if re.search(r"fp4|int[48]", str(cache), re.IGNORECASE):
        raise ValueError(
            f"save: the checkpoint's KV cache is {cache}, which gemm8 cannot describe in compressed-tensors"
        )
    return cache and _describe_arguments(FP8, "tensor", False), {}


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
    if recipe.codes == MXFP4:
        like = _describe_group(Recipe(FP8, ("group",), "group"), targets)
        return like | {"format": "mxfp4-pack-quantized", "weights": like["weights"] | {"num_bits": 4, "group_size": 32}}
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


def describe(layers: dict[str, Recipe | None], source: Checkpoint | None = None) -> dict[str, Any] | None:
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
    cache, attention = attention_schemes(source)
    return {
        "quant_method": "compressed-tensors",
        "format": groups[0]["format"] if len({group["format"] for group in groups}) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)} | attention,
        "ignore": _patterns([name for name, recipe in layers.items() if recipe is None]),
        "kv_cache_scheme": cache,
    }
