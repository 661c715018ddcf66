"""The log: which quantized layers of a model gemm8 runs, and why it leaves the others to vLLM."""

import re
from collections import Counter
from typing import Any

import torch

from . import logger
from ._vllm import current_config

Verdict = tuple[bool, str | None]

# vLLM asks about a configuration and does not say whose it is. Holding one keeps its id from being used again.
_REFUSALS: dict[int, tuple[Any, str]] = {}


def verdict(config: Any, refusal: str | None) -> Verdict:
    """The answer that vLLM's selection takes. A refusal is kept for the line of the layer with this configuration."""
    if refusal is not None:
        _REFUSALS[id(config)] = config, refusal
    return refusal is None, refusal


def family(name: str) -> str:
    """One name for all the layers whose names differ only by their numbers."""
    return re.sub(r"\b\d+\b", "*", name) or "(unnamed)"


def log_counted(lines: list[tuple[str, str, str]]) -> None:
    """Logs each verb, family and explanation once, with the number of layers that it holds for."""
    for (verb, name, words), count in Counter(lines).items():
        logger.info("gemm8 %s %s (x%d): %s", verb, name, count, words)


def _scheme_of(method: Any) -> str:
    """vLLM's methods state their weights' format in no one way, so this goes by their names where it can."""
    stated = f"{type(method).__name__} {getattr(method, 'quant_type', '')}".lower()
    for name, pattern in ("NVFP4", "nvfp4|a4fp4"), ("INT4", "int4"):
        if re.search(pattern, stated):
            return f"{name} weights"
    return f"{type(method).__name__} as it is configured"


def _fate(layer: Any) -> tuple[bool, str]:
    """Whether gemm8 runs a quantized layer; and in which scheme, or why not."""
    method = getattr(layer, "scheme", None) or layer.quant_method
    experts = getattr(getattr(layer.quant_method, "moe_kernel", None), "fused_experts", None)
    held = [*vars(method).values(), experts]
    for kernel in held:
        if scheme := getattr(kernel, "gemm8_scheme", None):
            return True, scheme
    for config in getattr(layer, "moe_config", None), *(getattr(kernel, "config", None) for kernel in held):
        if id(config) in _REFUSALS:
            return False, _REFUSALS[id(config)][1]
    kind = "moe" if hasattr(layer, "moe_config") else "linear"
    if (backend := getattr(current_config().kernel_config, f"{kind}_backend")) != "auto":
        return False, f"--{kind}-backend is {backend}"
    return False, f"it has no kernel for {_scheme_of(method)}"


def _is_quantized(layer: torch.nn.Module) -> bool:
    weights = (weight for weight in layer.parameters(recurse=False) if weight.dim() > 1)
    coded = any(weight.element_size() == 1 or not weight.is_floating_point() for weight in weights)
    return coded and getattr(layer, "quant_method", None) is not None


def log_layers(model: torch.nn.Module) -> None:
    """A line for each family of quantized layers in a loaded model."""
    lines = []
    for path, layer in model.named_modules():
        if _is_quantized(layer):
            taken, words = _fate(layer)
            name = getattr(layer, "layer_name", None) or getattr(layer, "prefix", None) or path
            lines.append(("runs" if taken else "passes by", family(name), words))
    log_counted(lines)
    if not lines:
        logger.info("gemm8 has nothing to run: %s has no quantized layer", type(model).__name__)
