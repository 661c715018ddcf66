"""What every 8-bit layer shares: parameters that are Weights, and a state_dict that has their codes and scales."""

from collections import ChainMap
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch

from gemm8.nn._state import Codes
from gemm8.nn._weight import Weight

OPTIONS = ("fast_accum", "batch_invariant", "constant_weight")
_Layer = TypeVar("_Layer", bound="Coded")
_OWNERS: WeakValueDictionary[int, "Coded"] = WeakValueDictionary()  # the layer that was built on each scale's address


def scale_of(name: str) -> Any:
    """Raises AttributeError in a layer that has no weight of that name."""
    return property(lambda layer: (layer._weight(name) if name in layer._parameters else getattr(layer, name)).scale)


class _Offloaded(ChainMap[str, Any]):
    """accelerate's store of a layer's weights. It has codes, which accelerate would cast to the Weight's float type."""

    def __init__(self, store: Any, weights: dict[str, Weight]) -> None:
        super().__init__(store)
        self.weights = weights

    def __getitem__(self, name: str) -> Any:
        stored = self.maps[0][name]
        return self.weights[name].replaced_by(stored) if name in self.weights else stored


class Coded(torch.nn.Module):
    """Its attributes `fast_accum`, `batch_invariant` and `constant_weight` switch those options on."""

    fast_accum = batch_invariant = constant_weight = False

    _parameters: dict[str, Any]
    _buffers: dict[str, Any]

    def __setattr__(self, name: str, value: Any) -> None:
        weights = vars(self).get("_parameters", {})
        if isinstance(held := weights.get(name), Weight):
            weights[name] = held.replaced_by(value)
        elif isinstance(held := weights.get(stem := name.removesuffix("_scale")), Weight):
            weights[stem] = held.with_scale(name, value)
        elif isinstance(value, torch.Tensor) and name in vars(self).get("_buffers", ()):
            if hasattr(value, "placements"):
                raise TypeError(f"{name} is a DTensor: shard gemm8's layers with gemm8.parallel")
            self._buffers[name] = value.detach() if isinstance(value, torch.nn.Parameter) else value
        else:
            if name == "_hf_hook":
                for hook in getattr(value, "hooks", [value]):
                    if getattr(hook, "offload", False):
                        hook.weights_map = _Offloaded(hook.weights_map, self._weights())
            super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> None:
        raise self._untraceable("torch.jit.script")

    def _untraceable(self, tracer: str = "torch.fx.symbolic_trace") -> NotImplementedError:
        return NotImplementedError(f"{tracer} cannot record gemm8's {type(self).__name__}: use torch.export")

    def _hold(self, name: str, weight: Weight) -> None:
        """A new layer shares the caller's tensors, but copies a scale that a layer has for other codes already."""
        if type(weight.scale) is torch.Tensor:  # a fake tensor has no address
            address = weight.scale.data_ptr()
            taken = [
                each for each in _OWNERS.get(address, self)._weights().values() if each.scale.data_ptr() == address
            ]
            if not taken:
                _OWNERS[address] = self
            elif taken[0].data_ptr() != weight.data_ptr():
                weight.scale = weight.scale.clone()
        self._parameters[name] = weight

    def _with_options(self, other: _Layer) -> _Layer:
        for name in OPTIONS:
            setattr(other, name, getattr(self, name))
        return other

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTIONS}

    def _weight(self, name: str) -> Weight:
        if not isinstance(weight := self._parameters.get(name), Weight):
            raise TypeError(
                f"{type(self).__name__}: {name} is no longer gemm8's 8-bit codes with their scales: prune, parametrize "
                "or replace a weight before quantize_, and shard with gemm8.parallel"
            )
        return weight

    def _weights(self) -> dict[str, Weight]:
        return {name: each for name, each in self._parameters.items() if isinstance(each, Weight)}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        def moved(tensor: torch.Tensor) -> torch.Tensor:
            """Module.to(dtype) casts every floating-point tensor, FP8 included, and Module.type casts integers too."""
            bits = tensor.view(torch.int32 if tensor.element_size() == 4 else torch.uint8)
            new = fn(bits)
            new = new if new.dtype == bits.dtype else bits.to(new.device)
            return tensor if new is bits else new.view(tensor.dtype)

        for name, old in self._weights().items():
            dtype = fn(torch.empty(0, dtype=old.dtype, device=old.device)).dtype
            new = old.but(codes=moved(old.exposed()), scale=moved(old.scale), dtype=dtype)
            if new.is_meta or old.is_meta:
                self._parameters[name] = new
            else:  # in place, so that tied layers stay tied
                old.data = new
        for name, buffer in self._buffers.items():
            if buffer is not None:
                self._buffers[name] = moved(buffer) if name in ("input_scale", "input_zero_point") else fn(buffer)
        floats = {name: each for name, each in self._parameters.items() if not isinstance(each, Weight)}
        torch.nn.Module._apply(self._twin(_parameters=floats, _buffers={}), fn, recurse)
        self._parameters.update(floats)
        return self

    def _twin(self, **changes: Any) -> Any:
        """This layer with other attributes, for PyTorch's own method to do a part of the work on."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **changes)
        return twin

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self._weights().items():
            whole = keep_vars or weight.is_packed  # as a Weight, packed codes refuse to be stored
            destination[prefix + name] = weight if whole else weight.viewed_codes().as_subclass(Codes)
            destination[f"{prefix}{name}_scale"] = weight.scale.detach()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for hook in self._load_state_dict_pre_hooks.values():  # they come first, since they may rename or convert
            hook(state_dict, prefix, *rest)
        missing, _, errors = rest[-3:]
        state_dict = dict(state_dict)
        for name, held in self._weights().items():
            keys = prefix + name, f"{prefix}{name}_scale"
            missing += [key for key in keys if key not in state_dict]
            codes, scale = state_dict.pop(keys[0], held), state_dict.pop(keys[1], None)
            if codes.shape != held.shape or getattr(codes, "codes", codes).dtype != held.codes.dtype:
                found = f"{codes.dtype}, but the layer holds {held.codes.dtype} codes"
                errors.append(f"{keys[0]} is {found}" if codes.shape == held.shape else f"size mismatch for {keys[0]}")
                return
            if scale is not None and scale.shape != held.scale.shape:
                errors.append(f"size mismatch for {keys[1]}: expected {list(held.scale.shape)}")
                return
            given = held.replaced_by(codes)
            state_dict[keys[0]] = given if scale is None else given.with_scale(keys[1], scale)
        torch.nn.Module._load_from_state_dict(self._twin(_load_state_dict_pre_hooks={}), state_dict, prefix, *rest)
