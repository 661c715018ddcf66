"""What every 8-bit layer shares: codes and scales whose types no cast of the module changes."""

from collections.abc import Callable
from typing import Any

import torch

from gemm8.nn import _schemes
from gemm8.nn._promise import countable, unsettle


def checked_scale(name: str, scale: torch.Tensor) -> torch.Tensor:
    if scale.dtype not in _schemes.FLOATS:
        raise TypeError(f"{name} is {scale.dtype}: expected float32, float16 or bfloat16")
    return scale.detach().float().contiguous()


class Coded(torch.nn.Module):
    """Codes are frozen parameters, since accelerate offloads only parameters. Scales are buffers."""

    _CODES: tuple[str, ...]
    _SCALES: tuple[str, ...]
    _INTEGERS: tuple[str, ...] = ()  # int32 buffers
    _CODES_ARE_PARAMETERS = True

    def _holder(self, name: str) -> dict[str, Any]:
        return self._parameters if name in self._CODES and self._CODES_ARE_PARAMETERS else self._buffers

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._CODES:
            value = countable(value)
            with torch.inference_mode(False):
                if not isinstance(value, torch.nn.Parameter):  # else the same object, so that tied layers stay tied
                    value = torch.nn.Parameter(value, False)
                self._holder(name)[name] = value.requires_grad_(False)
        elif name in self._SCALES or name in self._INTEGERS:
            dtype = torch.float32 if name in self._SCALES else torch.int32
            self._buffers[name] = None if value is None else countable(value.to(dtype))
        else:
            super().__setattr__(name, value)

    def _exact(self) -> dict[str, torch.Tensor]:
        names = (*self._CODES, *self._SCALES, *self._INTEGERS)
        return {name: tensor for name in names if (tensor := self._holder(name).get(name)) is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name, tensor in self._exact().items():
            if tensor.is_inference():
                setattr(self, name, tensor)

    def get_buffer(self, target: str) -> torch.Tensor:
        return self._holder(target)[target] if target in self._CODES else super().get_buffer(target)

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        # Module.to(dtype) casts every floating-point tensor, FP8 included, and leaves integers alone.
        exact = self._exact()
        try:
            for name in exact:
                self._holder(name)[name] = None
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            for name, tensor in exact.items():
                self._holder(name)[name] = tensor
        for name, tensor in exact.items():
            bits = tensor.view(torch.int32 if tensor.element_size() == 4 else torch.uint8)
            moved = fn(bits)
            if moved is bits:
                continue
            if moved.dtype != bits.dtype:  # Module.type casts integers too
                moved = bits.to(moved.device)
            if moved.is_meta or tensor.is_meta or tensor.is_inference():
                setattr(self, name, moved.view(tensor.dtype))
            else:  # in place, so that tied layers stay tied
                tensor.data = moved.view(tensor.dtype)
                unsettle(tensor)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        errors: list[str] = rest[-1]
        for name in self._CODES:
            given, held = state_dict.get(prefix + name), getattr(self, name, None)
            if given is not None and held is not None and given.dtype != held.dtype:  # a copy would cast it, unscaled
                errors.append(f"{prefix}{name} is {given.dtype}, but the layer holds {held.dtype} codes")
                return
        super()._load_from_state_dict(state_dict, prefix, *rest)
