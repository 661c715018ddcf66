"""The codes in a layer's state_dict, which must not end up where floats are expected."""

import traceback
from typing import Any

import torch

from gemm8._frameworks import HoldsCodes
from gemm8.nn._schemes import CODES


def _refuse_foreign_save(codes: torch.Tensor) -> None:
    """A layer cannot reach the model around it, or the code that saves it."""
    calls = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)]
    savers = {module.partition(".")[0] for module, name in calls if name in ("save_pretrained", "_save_pretrained")}
    if "gemm8" not in savers and not savers.isdisjoint(("transformers", "diffusers", "huggingface_hub")):
        raise ValueError(
            "save_pretrained: the model holds gemm8's 8-bit codes, which from_pretrained would take for values: "
            "use gemm8.models.save for a transformers model, or save the state_dict of any other"
        )
    if ("accelerate.utils.other", "clean_state_dict_for_safetensors") in calls and codes.storage_offset():
        raise ValueError(
            "accelerate would take the projections that gemm8 has fused for one tied weight, and save only the first: "
            "use gemm8.models.save, or pass safe_serialization=False"
        )


class Codes(HoldsCodes, torch.Tensor):
    """An ordinary 8-bit tensor, and pickled as one, but for the refusals of what would misread it."""

    def viewed_codes(self) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.viewed_codes().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("data_ptr", "untyped_storage", "storage"):
            _refuse_foreign_save(args[0])
        with torch._C.DisableTorchFunctionSubclass():
            copied = name == "copy_" and args[0].is_floating_point()
            assigned = name == "requires_grad_" and args[1:] == (True,)  # as the parameter of a float layer
            if assigned or (copied and getattr(args[0], "codes", args[0]).dtype not in CODES):
                raise ValueError("gemm8's 8-bit codes cannot be copied into floats: load them into a converted model")
            result = func(*args, **kwargs or {})
            return result.as_subclass(cls) if type(result) is torch.Tensor and result.dtype in CODES else result
