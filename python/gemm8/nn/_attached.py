"""Finds what a user has attached to a module, and would lose if the module were bypassed or replayed."""

from functools import partial
from typing import Any

from torch.nn.modules import module as hooked

_LIBRARIES = ("transformers.", "kernels.", "torch.", "gemm8.")


def replaced_forward(module: Any) -> Any:
    """The function that the instance runs in place of its class's, inside accelerate's hook if it has one; or None."""
    forward = vars(module).get("forward")
    if isinstance(forward, partial) and forward.func.__module__ == "accelerate.hooks":
        forward = module._old_forward
    if forward is None or (getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module):
        return None
    return forward


def has_hooks(module: Any, global_ones: bool = True) -> bool:
    """Leaves out accelerate's placing of inputs and transformers' recording of outputs, which change no result."""
    if module._forward_pre_hooks or (
        global_ones and (hooked._global_forward_hooks or hooked._global_forward_pre_hooks)
    ):
        return True
    if (hook := vars(module).get("_hf_hook")) and (type(hook).__name__ != "AlignDevicesHook" or hook.offload):
        return True
    hooks = module._forward_hooks
    return bool(hooks) and any(getattr(each, "__name__", "") != "output_capturing_hook" for each in hooks.values())


def has_own_code(module: Any) -> bool:
    """Whether its class's `forward` is not the libraries', as after subclassing or patching.

    `functools.wraps` copies a function's `__module__`, so only its globals tell where it was written.
    """
    kind = type(module)
    function = kind.forward
    while function is not None:
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES):
            return True
        function = getattr(function, "__wrapped__", None)
    borrowed = "forward" in kind.__dict__ and kind.forward.__module__ != kind.__module__
    return borrowed or not kind.__call__.__module__.startswith(_LIBRARIES)


def is_bare(module: Any) -> bool:
    return not (has_hooks(module) or has_own_code(module) or replaced_forward(module))
