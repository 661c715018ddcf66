"""Decides which of a model's matrices go to 8 bits, and says why the others do not."""

import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch.nn import Module

from gemm8.models import _matrices
from gemm8.nn import _attached, _schemes
from gemm8.nn._coded import Coded

DEFAULT_SKIP = ("lm_head",)
LOG = logging.getLogger("gemm8.models")

Family = list[str]  # the names of one weight


def summary(names: Iterable[str]) -> str:
    """The names, with those that differ only in their numbers as one."""
    alike = defaultdict(list)
    for name in names:
        name = name.removesuffix(".weight")
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name)
    return ", ".join(f"{pattern} ({len(each)})" if len(each) > 1 else each[0] for pattern, each in alike.items())


def obstacles(model: Module) -> dict[str, str]:
    """The float matrices that an 8-bit layer cannot stand in for, each with the reason."""
    found: dict[str, str] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Coded):
            continue
        kind, plain = type(module).__name__, _matrices.leaves(module)
        own = {leaf: each for leaf, each in module.named_parameters(recurse=False) if each.ndim > 1}
        if plain and (_attached.replaced_forward(module) or _attached.has_own_code(module)):
            reason, leaves = "their forward has been replaced", plain
        elif plain == ("weight",) and {*module._parameters, *module._buffers, *module._modules} - {"weight", "bias"}:
            reason, leaves = "they hold more than a weight and a bias", plain
        elif isinstance(module, torch.nn.Linear) and not plain:
            reason, leaves = f"a {kind} is no plain linear layer", ("weight",)
        elif "expert" in (prefix.rpartition(".")[2] + kind).lower() and not plain:
            reason, leaves = f"gemm8 does not know how a {kind} computes", tuple(own)
        else:
            continue
        found.update({f"{prefix}.{leaf}": reason for leaf in leaves})
    return found


def _float_by_design(model: Module) -> dict[str, str]:
    """The modules that stay float with all inside them. A router's rounding would send tokens to other experts."""
    found = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        children = dict(module.named_children())
        experts = [child for name, child in children.items() if "expert" in name]
        counts = {len(each) for each in experts if isinstance(each, torch.nn.ModuleList | torch.nn.ModuleDict)}
        for name, child in children.items():
            path = f"{prefix}.{name}".removeprefix(".")
            gate = re.search(r"(^|_)(gate|gating)$|^gating", name) or getattr(child, "out_features", None) in counts
            if name in getattr(module, "adapter_layer_names", ()) or name.startswith("lora_"):
                found[path] = "they are adapters"
            elif name == "base_layer" and hasattr(module, "parameter_name"):  # peft's target_parameters
                found[path] = "an adapter replaces their weights at each call"
            elif "router" in name or (experts and gate):
                found[path] = "they are routers or gates"
    return found


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def choose(model: Module, skip: str | Iterable[str]) -> list[Family]:
    """The weights to convert. A weight is converted for all who hold it or for none, so that no copy appears."""
    patterns = [skip] if isinstance(skip, str) else list(skip)
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in patterns:
        if skip is not DEFAULT_SKIP and not any(_matches(name, pattern) for name in modules):
            warnings.warn(f"skip has {pattern!r}, which names no layer of this {type(model).__name__}", stacklevel=3)
    wide = {
        pattern
        for module in modules.values()
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for pattern in getattr(module, attribute, None) or ()
    }
    by_design, unfit = _float_by_design(model), obstacles(model)

    def expected(layer: str) -> str | None:
        if any(_matches(layer, pattern) for pattern in patterns):
            return "skip names them"
        if any(_matches(layer, pattern) for pattern in wide):
            return "transformers keeps them in fp32"
        parts = layer.split(".")
        return next(filter(None, (by_design.get(".".join(parts[: n + 1])) for n in range(len(parts)))), None)

    holders: dict[int, Family] = defaultdict(list)
    plain: dict[str, Module] = {}
    for layer, module in modules.items():
        for leaf, parameter in module.named_parameters(recurse=False):
            holders[id(parameter)].append(f"{layer}.{leaf}")
        plain.update({f"{layer}.{leaf}": module for leaf in _matrices.leaves(module) if layer})
    reasons = {}
    for name in plain | unfit:
        layer = name.rpartition(".")[0]
        siblings = (f"{layer}.{leaf}" for leaf in _matrices.leaves(modules[layer]))
        reasons[name] = expected(layer) or unfit.get(name) or next(filter(None, map(unfit.get, siblings)), None)

    families, left = [], defaultdict(list)
    for family in holders.values():
        layers = [name for name in family if name in reasons and not isinstance(plain.get(name), torch.nn.Embedding)]
        free = all(name in plain and not reasons[name] for name in family)
        if layers and free and len({_schemes.is_conv1d(plain[name]) for name in family}) == 1:
            families.append(family)
        else:
            for name in layers:
                left[reasons[name] or "they are tied to float layers"].append(name)
    if not families:
        raise ValueError(
            f"quantize_: this {type(model).__name__} holds no float nn.Linear or Conv1D that can be converted, outside "
            f"skip={patterns} (for a lone layer, use gemm8.nn.Linear.from_float)"
        )
    for reason, names in left.items():
        message = f"left in float, since {reason}: {summary(names)}"
        if reason in unfit.values():
            warnings.warn(message, stacklevel=3)
        else:
            LOG.info(message)
    return families
