"""Measures the inputs of linear layers, and smooths them as SmoothQuant (Xiao et al., 2022) does.

Smoothing divides a channel where it is made, in a norm or an earlier linear layer, and multiplies the weights that
read it. That is sound only if nothing else reads the channel and nothing on the way bends it. In place of a table of
architectures, each likely pair is tried with powers of two, which must leave the model's output as it was.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Module

from gemm8.nn import _schemes

_TRIAL_TOKENS = 4
_LIKELY_MAKERS = 2  # how far back to look from a layer for the maker of its input


@contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _observe(model: Module, layers: list[Module], batches: Iterable[torch.Tensor]) -> dict[Module, torch.Tensor]:
    amax: dict[Module, torch.Tensor] = {}

    def note(layer: Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if inputs[0].numel():
            seen = inputs[0].abs().reshape(-1, inputs[0].shape[-1]).amax(0).float()
            amax[layer] = torch.maximum(amax.get(layer, seen), seen)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        for batch in batches:
            model(batch)
    return amax


def _channels(module: Module) -> int | None:
    """How many output channels `module` has, if its parameters scale each of them."""
    if _schemes.is_plain_linear(module):
        return _schemes.float_matrix(module).shape[0]
    weight = getattr(module, "weight", None)
    return len(weight) if isinstance(weight, torch.nn.Parameter) and weight.ndim == 1 else None


def _likely_pairs(model: Module, layers: list[Module], sample: torch.Tensor) -> list[tuple[list[Module], list[Module]]]:
    """For each tensor that layers read: the last modules before it that have its width, and those layers."""
    ran: list[Module] = []
    pairs: dict[int, tuple[list[Module], list[Module]]] = {}
    alive = []  # so that no id is used twice
    chosen = set(layers)

    def note(module: Module, inputs: tuple[torch.Tensor, ...], _: object) -> None:
        if module in chosen:
            alive.append(x := inputs[0])
            makers = [maker for maker in ran[: -_LIKELY_MAKERS - 1 : -1] if _channels(maker) == x.shape[-1]]
            readers = pairs.setdefault(id(x), (makers, []))[1]
            if module not in readers:
                readers.append(module)
        ran.append(module)

    with ExitStack() as hooks:
        for module in model.modules():
            if _channels(module):
                hooks.enter_context(module.register_forward_hook(note))
        model(sample)
    return list(pairs.values())


def _shift(maker: Module, readers: list[Module], factors: torch.Tensor) -> None:
    weight = _schemes.float_matrix(maker)
    weight.div_(factors[:, None] if weight.ndim == 2 else factors)
    if (bias := getattr(maker, "bias", None)) is not None:
        bias.div_(factors)
    for reader in readers:
        _schemes.float_matrix(reader).mul_(factors)


def _output(model: Module, sample: torch.Tensor) -> torch.Tensor:
    output: Any = model(sample)
    while not isinstance(output, torch.Tensor):
        output = next(iter(output.values())) if isinstance(output, dict) else output[0]
    return output.float()


def _commutes(model: Module, maker: Module, readers: list[Module], sample: torch.Tensor, before: torch.Tensor) -> bool:
    saved = {parameter: parameter.clone() for module in (maker, *readers) for parameter in module.parameters(False)}
    weight = _schemes.float_matrix(maker)
    # Powers of two change no bit of the result, except through fp16's subnormals.
    tolerance = 5e-3 if weight.dtype == torch.float16 else 1e-6
    try:
        _shift(maker, readers, 2.0 ** (torch.arange(len(weight), device=weight.device) % 3))
        return bool((_output(model, sample) - before).norm() <= tolerance * before.norm())
    finally:
        for parameter, value in saved.items():
            parameter.copy_(value)


def _smooth(
    model: Module, layers: list[Module], sample: torch.Tensor, amax: dict[Module, torch.Tensor], alpha: float
) -> None:
    if sample.ndim == 2 and not sample.is_floating_point():
        sample = sample[:1, :_TRIAL_TOKENS]
    before = _output(model, sample)
    pairs = []
    for makers, readers in _likely_pairs(model, layers, sample):
        if maker := next((maker for maker in makers if _commutes(model, maker, readers, sample, before)), None):
            pairs.append((maker, readers))
    if not pairs:
        raise ValueError(f"quantize_: smoothing found no norm or layer in this {type(model).__name__} that can take it")
    for maker, readers in pairs:
        inputs = torch.stack([amax[reader] for reader in readers]).amax(0)
        weights = torch.stack([_schemes.float_matrix(reader).abs().amax(0) for reader in readers]).amax(0).float()
        # A channel that is nearly silent here may not be so on other text, so the boost it gets is bounded.
        inputs, weights = (each.clamp(min=each.median().item() / 16 + 1e-12) for each in (inputs, weights))
        factors = inputs**alpha / weights ** (1 - alpha)
        factors /= factors.median()  # keeps 16-bit weights in their range
        _shift(maker, readers, factors)
        for reader in readers:
            amax[reader] = amax[reader] / factors


def calibrate(
    model: Module, names: list[str], batches: Iterable[torch.Tensor], static: bool, smoothing: float | None
) -> dict[Module, torch.Tensor]:
    """Smooths the named layers if asked, and gives the largest magnitude of each of their input channels."""
    layers = {name: layer for name in names if _schemes.is_plain_linear(layer := model.get_submodule(name))}
    distinct = list(dict.fromkeys(layers.values()))
    device = _schemes.float_matrix(distinct[0]).device
    moved = (batch.to(device) for batch in ([batches] if isinstance(batches, torch.Tensor) else batches))
    if (first := next(moved, None)) is None:
        raise ValueError("quantize_: calibration is empty")
    with _evaluating(model):
        amax = _observe(model, distinct, itertools.chain([first], moved))
        for name, layer in layers.items():
            if static and not (layer in amax and amax[layer].any()):
                raise ValueError(f"quantize_: calibration gave {name} no input, so it has no static scale: skip it")
            if layer in amax and not amax[layer].isfinite().all():
                raise ValueError(f"quantize_: calibration gave {name} a NaN or an infinity")
        if smoothing is not None:
            _smooth(model, distinct, first, amax, smoothing)
    return amax
