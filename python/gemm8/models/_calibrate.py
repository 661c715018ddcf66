"""Measures the inputs of linear layers, and smooths them as SmoothQuant (Xiao et al., 2022) does.

Smoothing divides a channel where it is made, in a norm or an earlier linear layer, and multiplies the weights that
read it. That is sound only if nothing else reads the channel and nothing on the way bends it. In place of a table of
architectures, each likely pair is tried with powers of two, which must leave the model's output as it was: alone
on a few tokens, and then with all the others on every batch.
"""

import copy
import itertools
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch.nn import Module

from gemm8.models import _choose
from gemm8.nn import _schemes

Batch = torch.Tensor | Mapping[str, Any]
Pair = tuple[Module, list[Module]]  # a maker and its readers
Call = tuple[Module, Any, Any]  # a module, its arguments and its keywords

_TRIAL_TOKENS = 4
_LIKELY_MAKERS = 2  # how far back to look from a layer for the maker of its input


@contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.inference_mode(next(model.parameters()).is_inference()), torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _unpadded(batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each text of a tokenizer's batch by itself, since padding would enter the scales, and shift positions."""
    masks: dict[str, Any] = {side: batch.get(f"{side}attention_mask") for side in ("", "decoder_")}
    if all(isinstance(value, torch.Tensor) for value in batch.values()) and all(
        mask is None or mask.ndim != 2 or mask.all() for mask in masks.values()
    ):
        yield dict(batch)
        return
    rows = {len(value) for value in batch.values()}
    if len(rows) > 1:
        raise ValueError(f"quantize_: calibration cannot split this batch of {', '.join(batch)}: give it unpadded")
    for row in range(rows.pop()):
        text = {}
        for key, values in batch.items():
            value = torch.as_tensor(values[row])
            mask = masks[
                "decoder_" if key.startswith("decoder_") or (key == "labels" and masks["decoder_"] is not None) else ""
            ]
            by_token = mask is not None and value.shape[:1] == (len(mask[row]),) and "pixel" not in key
            text[key] = (value[torch.as_tensor(mask[row]).bool()] if by_token else value)[None]
        if all(value.numel() for value in text.values()):
            yield text


def _inputs(batches: Iterable[Batch] | Batch, device: torch.device) -> Iterator[Batch]:
    for batch in [batches] if isinstance(batches, torch.Tensor | Mapping) else batches:
        if isinstance(batch, torch.Tensor):
            yield batch.to(device)
        elif isinstance(batch, Mapping):
            if isinstance(ids := batch.get("input_ids"), list) and ids and isinstance(ids[0], int):  # a lone text
                batch = {key: [value] for key, value in batch.items()}
            yield from ({key: value.to(device) for key, value in text.items()} for text in _unpadded(batch))
        else:
            raise TypeError(
                f"quantize_: calibration gave a {type(batch).__name__}: expected a tensor, or a dict of them"
            )


def _run(model: Module, batch: Batch) -> Any:
    return model(batch) if isinstance(batch, torch.Tensor) else model(**batch)


def _input(arguments: Any, keywords: Any) -> Any:
    return (*arguments, *keywords.values())[0]


def _observe(model: Module, layers: list[Module], batches: Iterable[Batch]) -> dict[Module, torch.Tensor]:
    amax: dict[Module, torch.Tensor] = {}

    def note(layer: Module, arguments: Any, keywords: Any) -> None:
        if (x := _input(arguments, keywords)).numel():
            seen = x.abs().reshape(-1, x.shape[-1]).amax(0).float()
            amax[layer] = torch.maximum(amax.get(layer, seen), seen)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        for batch in batches:
            _run(model, batch)
    return amax


def _channels(module: Module) -> int | None:
    """How many output channels `module` has, if its parameters scale each of them."""
    if _schemes.is_plain_linear(module):
        return _schemes.float_matrix(module).shape[0]
    weight = getattr(module, "weight", None)
    return len(weight) if isinstance(weight, torch.nn.Parameter) and weight.ndim == 1 else None


def _likely_pairs(model: Module, layers: list[Module], sample: Batch) -> list[tuple[list[Call], list[Module]]]:
    """For each tensor that layers read: the calls of the last modules before it that have its width, and the layers."""
    ran: list[Call] = []  # it also keeps the inputs alive, so that no id is used twice
    pairs: dict[int, tuple[list[Call], list[Module]]] = {}
    chosen = set(layers)

    def note(module: Module, arguments: Any, keywords: Any, _: object) -> None:
        if module in chosen:
            x = _input(arguments, keywords)
            makers = [call for call in ran[: -_LIKELY_MAKERS - 1 : -1] if _channels(call[0]) == x.shape[-1]]
            readers = pairs.setdefault(id(x), (makers, []))[1]
            if module not in readers:
                readers.append(module)
        ran.append((module, arguments, keywords))

    with ExitStack() as hooks:
        for module in model.modules():
            if _channels(module):
                hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        _run(model, sample)
    return list(pairs.values())


def _divide(maker: Module, factors: torch.Tensor, offset: int) -> torch.Tensor:
    """Divides the channels of a module that multiplies by `offset` + weight. Gives the factors after rounding."""
    weight = _schemes.float_matrix(maker)
    if offset:  # near -1 a 16-bit weight is coarse, so the readers get the factor that it came to
        before = weight.float() + offset
        shifted = (before / factors - offset).to(weight.dtype)
        usable = (shifted.float() + offset) * before > 0
        factors = torch.where(usable, before / (shifted.float() + offset), 1)
        weight.copy_(torch.where(usable, shifted, weight))
    else:
        weight.div_(factors[:, None] if weight.ndim == 2 else factors)
    if (bias := getattr(maker, "bias", None)) is not None:
        bias.div_(factors)
    return factors


def _tensors(output: Any) -> Iterator[torch.Tensor]:
    """Every tensor in a model's result, but those of a key-value cache, which serves only the model itself."""
    if isinstance(output, torch.Tensor):
        yield output.float().nan_to_num(0, 0, 0)
    elif isinstance(output, Mapping | tuple | list):
        for each in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(each)
    elif hasattr(output, "__dict__") and not isinstance(output, transformers.Cache | Module | type):
        yield from _tensors(vars(output))


def _powers(maker: Module) -> torch.Tensor:
    weight = _schemes.float_matrix(maker)
    return (2.0 ** (torch.arange(len(weight), device=weight.device) % 3)).to(weight.dtype)


def _fits(y: Any, factors: torch.Tensor) -> bool:
    return isinstance(y, torch.Tensor) and y.shape[-1:] == factors.shape


def _holds(model: Module, pairs: list[Pair], batch: Batch, before: list[torch.Tensor]) -> bool:
    """Powers of two change no bit of the result, except through fp16's subnormals, and leave no trace in a weight."""

    def divide(factors: torch.Tensor, _: Module, __: Any, y: Any) -> Any:
        return y / factors.to(y.dtype) if _fits(y, factors) else y

    with ExitStack() as undo:
        for maker, readers in pairs:
            undo.enter_context(maker.register_forward_hook(partial(divide, factors := _powers(maker))))
            for weight in map(_schemes.float_matrix, readers):
                if not (weight.abs().amax(0) * factors.to(weight)).isfinite().all():  # that could not be undone
                    return False
                undo.callback(weight.mul_(factors).div_, factors)
        after, tolerance = list(_tensors(_run(model, batch))), 5e-3 if factors.dtype == torch.float16 else 1e-6
    if [each.shape for each in after] != [each.shape for each in before]:
        return False
    return all((new - old).norm() <= tolerance * old.norm() for new, old in zip(after, before, strict=True))


def _sound(model: Module, pairs: list[Pair], batch: Batch, before: list[torch.Tensor]) -> list[Pair]:
    """The pairs that hold on this batch too, which may take branches that the few tokens did not."""
    if not pairs or _holds(model, pairs, batch, before):
        return pairs
    halves = (pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]) if len(pairs) > 1 else ()
    return [pair for half in halves for pair in _sound(model, half, batch, before)]


def _offset(maker: Module, arguments: Any, keywords: Any) -> int | None:
    """What `_divide` needs for this maker, 1 for a norm like Gemma's; or None if no offset divides its result."""
    weight, factors, y = _schemes.float_matrix(maker), _powers(maker).float(), maker(*arguments, **keywords)
    if not _fits(y, factors):
        return None
    tolerance = 4 * torch.finfo(weight.dtype).eps * y.float().norm()
    for offset in (0, 1) if weight.ndim == 1 else (0,):
        with patch.dict(maker._parameters, copy.deepcopy(maker._parameters)):
            applied = _divide(maker, factors, offset)
            if (maker(*arguments, **keywords) * applied - y).norm() <= tolerance:
                return offset
    return None


def _smooth(
    model: Module, layers: list[Module], batches: list[Batch], amax: dict[Module, torch.Tensor], alpha: float
) -> set[Module]:
    """Gives the layers whose inputs it has smoothed."""
    sample = batches[0]
    if isinstance(sample, Mapping) and set(sample) <= {"input_ids", "attention_mask", "token_type_ids"}:
        sample = {key: value[:1, :_TRIAL_TOKENS] for key, value in sample.items()}
    elif isinstance(sample, torch.Tensor) and sample.ndim == 2 and not sample.is_floating_point():
        sample = sample[:1, :_TRIAL_TOKENS]
    before = list(_tensors(_run(model, sample)))
    holders = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    pairs, offsets = [], {}
    for calls, readers in _likely_pairs(model, layers, sample):
        for maker, *given in calls if before else ():
            tied = any(holders[id(each)] > 1 for each in maker.parameters(recurse=False))
            offset = None if tied else _offset(maker, *given)
            if offset is not None and _holds(model, [(maker, readers)], sample, before):
                pairs.append((maker, readers))
                offsets[maker] = offset
                break
    for batch in batches:
        pairs = _sound(model, pairs, batch, list(_tensors(_run(model, batch))))
    if not pairs:
        raise ValueError(f"quantize_: smoothing found no norm or layer in this {type(model).__name__} that can take it")
    for maker, readers in pairs:
        inputs = torch.stack([amax[reader] for reader in readers]).amax(0)
        weights = torch.stack([_schemes.float_matrix(reader).abs().amax(0) for reader in readers]).amax(0).float()
        # A channel that is nearly silent here may not be so on other text, so the boost it gets is bounded.
        inputs, weights = (each.clamp(min=each.median().item() / 16 + 1e-12) for each in (inputs, weights))
        factors = inputs**alpha / weights ** (1 - alpha)
        factors = _divide(maker, factors / factors.median(), offsets[maker])  # the median keeps 16-bit weights in range
        for reader in readers:
            _schemes.float_matrix(reader).mul_(factors)
            amax[reader] = amax[reader] / factors
    return {reader for _, readers in pairs for reader in readers}


def calibrate(
    model: Module, names: list[str], batches: Iterable[Batch] | Batch, static: bool, smoothing: float | None
) -> dict[str, torch.Tensor]:
    """Smooths the named linear layers if asked, and gives the largest magnitude of each of their input channels."""
    modules = {name: model.get_submodule(name) for name in names}
    layers = {name: layer for name, layer in modules.items() if _schemes.is_plain_linear(layer)}
    distinct = list(dict.fromkeys(layers.values()))
    inputs = _inputs(batches, next(modules[names[0]].parameters()).device)
    if (first := next(inputs, None)) is None:
        raise ValueError("quantize_: calibration is empty")
    inputs = itertools.chain([first], inputs)
    if smoothing is not None:  # only smoothing runs the batches again, and so holds them all
        inputs, again = itertools.tee(inputs)
    with _evaluating(model):
        amax = _observe(model, distinct, inputs)
        for name, layer in layers.items():
            if layer in amax and not amax[layer].isfinite().all():
                raise ValueError(f"quantize_: calibration gave {name} a NaN or an infinity")
        if smoothing is not None:
            smoothed = _smooth(model, distinct, list(again), amax, smoothing)
            rest = [
                name for name, each in modules.items() if not (each in smoothed or isinstance(each, torch.nn.Embedding))
            ]
            if rest:
                _choose.LOG.info(
                    f"left unsmoothed, since no norm or layer makes their input alone: {_choose.summary(rest)}"
                )
    seen = {name: amax[layer] for name, layer in layers.items() if layer in amax and amax[layer].any()}
    if static and (idle := [name for name in layers if name not in seen]):
        warnings.warn(f"left dynamic, since calibration gave them no input: {_choose.summary(idle)}", stacklevel=3)
    return seen
