"""Finds the framework that runs a call."""

import sys

from ._frameworks import UNKNOWN, Array, Framework, framework_of


def _by_kind(operator: str, argument: str, first: Array, out: Array) -> tuple[Framework, Array]:
    if not hasattr(first, "__dlpack__"):
        raise TypeError(f"{operator}: {argument} is {type(first).__name__}: expected an array")
    framework = framework_of(first)
    if framework is not UNKNOWN:
        return framework, first
    if out is None:
        raise TypeError(
            f"{operator}: {argument} is {type(first).__name__}, not of PyTorch, NumPy, CuPy or Paddle: pass out="
        )
    return framework_of(out), out


# tvm_ffi has imported PyTorch if it is installed, so the order of a program's imports does not matter.
if sys.modules.get("torch") is None:
    dispatch = _by_kind
else:
    from torch import Tensor
    from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
    from torch.autograd import forward_ad
    from torch.compiler import is_dynamo_compiling
    from torch.utils import _python_dispatch as _modes

    from ._torch import EAGER, PLAIN_TYPES, TRACED

    def dispatch(operator: str, argument: str, first: Array, out: Array) -> tuple[Framework, Array]:
        """The framework of the first array, else that of ``out``; and that array, whose device results share."""
        if _are_functorch_transforms_active():
            raise NotImplementedError(f"{operator}: gemm8 has no gradient and no rule for vmap, which torch.func needs")
        if not is_dynamo_compiling() and type(first) in PLAIN_TYPES:
            if _is_tracing():
                raise NotImplementedError(f"{operator}: torch.jit.trace would miss this call: use torch.export")
            # A mode, such as make_fx's, sees only operators. Those that come before dispatch are on no stack.
            watched = _len_torch_dispatch_stack() or _modes._is_in_torch_dispatch_mode
            return TRACED if watched or forward_ad._current_level >= 0 else EAGER, first
        if isinstance(first, Tensor):  # a subclass, such as a fake tensor, may have no memory of its own
            return TRACED, first
        return _by_kind(operator, argument, first, out)
