"""Finds what a user has attached to a module, and would lose if the module were bypassed or replayed."""

from functools import partial
from typing import Any

from torch.nn.modules import module as hooked


def replaced_forward(module: Any) -> Any:
    """The function that the instance runs in place of its class's, inside accelerate's hook if it has one; or None."""
    forward = vars(module).get("forward")
    if isinstance(forward, partial) and forward.func.__module__ == "accelerate.hooks":
        forward = module._old_forward
    return None if forward is None or getattr(forward, "__func__", None) is type(module).forward else forward


def has_hooks(module: Any) -> bool:
    """Leaves out accelerate's placing of inputs and transformers' recording of outputs, which change no result."""
    if module._forward_pre_hooks or hooked._global_forward_hooks or hooked._global_forward_pre_hooks:
        return True
    if (hook := vars(module).get("_hf_hook")) and (type(hook).__name__ != "AlignDevicesHook" or hook.offload):
        return True
    return any(getattr(each, "__name__", "") != "output_capturing_hook" for each in module._forward_hooks.values())


def has_own_code(module: Any) -> bool:
    """Whether its class's `forward` is not the libraries', as after subclassing or patching."""
    return not type(module).forward.__module__.startswith(("transformers.", "torch.nn.", "gemm8."))


def is_bare(module: Any) -> bool:
    return not (has_hooks(module) or has_own_code(module) or replaced_forward(module))
