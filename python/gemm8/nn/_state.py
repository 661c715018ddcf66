"""The codes in a layer's state_dict, which must not end up where floats are expected."""

import traceback
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from gemm8._frameworks import HoldsCodes
from gemm8.nn._schemes import CODES

# These give the same numbers in another type, place or shape, as loaders do on the way into a float layer.
_CONVERSIONS = {
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "pin_memory"),
    *("detach", "clone", "contiguous", "t", "transpose", "view", "reshape", "__get__", "__getitem__"),
}
_SOURCE_OF = {"copy_": 1, "_foreach_copy_": 1, "__setitem__": 2}  # the place of the argument that each copies from
_INTO_FLOATS = "gemm8's 8-bit codes cannot be copied into floats: load them into a converted model, or apply the scales"
_DATA = torch.Tensor.data.__get__  # type: ignore[attr-defined]


def _calls() -> list[tuple[str, str]]:
    """The module and name of each running function. A layer has no other way to know what code saves it."""
    return [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)]


def _refuse_foreign_save(codes: torch.Tensor) -> None:
    calls = _calls()
    savers = {module.partition(".")[0] for module, name in calls if name in ("save_pretrained", "_save_pretrained")}
    if not savers.isdisjoint(("peft", "gemm8")):  # gemm8's own method lets a state_dict through only for an adapter
        raise ValueError(
            "save_pretrained: the adapter would hold gemm8's 8-bit codes, which a float model would take for values: "
            "give peft save_embedding_layers=False, or have quantize_ skip the layers that the adapter saves whole"
        )
    if not savers.isdisjoint(("transformers", "diffusers", "huggingface_hub")):
        raise ValueError(
            "save_pretrained: the model holds gemm8's 8-bit codes, which from_pretrained would take for values: "
            "use gemm8.models.save for a transformers model, or save the state_dict of any other"
        )
    if ("accelerate.utils.other", "clean_state_dict_for_safetensors") in calls and codes.storage_offset():
        raise ValueError(
            "accelerate would take the projections that gemm8 has fused for one tied weight, and save only the first: "
            "use gemm8.models.save, or pass safe_serialization=False"
        )


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype not in CODES


def _holds_codes(value: Any) -> bool:
    """Floats that were written, as by their scales, hold codes no longer, and become an ordinary tensor."""
    if isinstance(value, Codes) and value.dtype not in CODES and value._version != value._cast_version:
        value.__class__ = torch.Tensor  # type: ignore[assignment]
    return isinstance(value, Codes)


def _refuse_mixing(target: Any, source: Any) -> None:
    if _holds_codes(source) and not _holds_codes(target) and _is_float(getattr(target, "codes", target)):
        raise ValueError(_INTO_FLOATS)
    if _holds_codes(target) and target.dtype in CODES and getattr(source, "dtype", target.dtype) != target.dtype:
        raise ValueError(
            f"{source.dtype} cannot be copied into gemm8's {target.dtype} codes: change the float model, and quantize "
            "that by the same scheme"
        )


class Codes(HoldsCodes, torch.Tensor):
    """An ordinary tensor, and pickled as one, but for the refusals of what would misread it, even after a cast."""

    _cast_version: int | None = None  # the version counter's value when floats were last known to be codes

    def viewed_codes(self) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain: Any = self.viewed_codes().__reduce_ex__(protocol)
        if ("peft.peft_model", "save_pretrained") not in _calls():
            return plain
        # peft has truncated the adapter's file by now, so the refusal is left to a float model that loads it.
        return torch._tensor._rebuild_from_type_v2, (plain[0], Codes, plain[1], {})

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = torch.Tensor.detach if func == _DATA else func  # a write through `data` would not be counted
        name = getattr(func, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            coded = bool(args) and _holds_codes(args[0])
            if coded and name in ("data_ptr", "untyped_storage", "storage"):
                _refuse_foreign_save(args[0])
            if coded and name == "requires_grad_" and (args[1:] == (True,) or _is_float(args[0])):
                raise ValueError(_INTO_FLOATS)  # they would be a float layer's parameter
            if name in _SOURCE_OF:
                for pair in zip(tree_leaves(args[0]), tree_leaves(args[_SOURCE_OF[name] :]), strict=False):
                    _refuse_mixing(*pair)
            converted = coded and name in _CONVERSIONS
            with torch.inference_mode(False) if converted else nullcontext():  # inference tensors count no writes
                result = func(*args, **kwargs or {})
                if type(result) is not torch.Tensor or not result.ndim:
                    return result
                if converted and _is_float(result):
                    result = result.as_subclass(cls)
                    result._cast_version = result._version
                return result.as_subclass(cls) if result.dtype in CODES else result


torch.serialization.add_safe_globals([Codes])
