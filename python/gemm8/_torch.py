"""PyTorch. Eager calls go straight to the binding; traced ones go through the operators of ``torch.ops.gemm8``."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import tvm_ffi
from torch.autograd.graph import increment_version

from ._frameworks import BY_PACKAGE, CODES, FLOATS, TYPE_NAMES, Array, DType, Framework, codes_of
from ._gradient import carriers, refuse_later, refuse_tangents, zero_for
from ._native import FUNCTIONS, NEEDS_SIGNS, PARAMETERS, SCHEMAS, public_name

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

_is_grad_enabled, _any_requires_grad = torch.is_grad_enabled, torch._C._any_requires_grad

# How torch.compile's code allocates: on the current device, in half the time, since it skips the dispatcher.
_empty_strided_cuda = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def _is_wrapper(kind: Any) -> bool:
    """Whether only a subclass's own code knows where the values of its tensors are. DLPack would not ask it."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _no_memory(array: Array) -> str:
    return f"a {type(array).__name__} has no memory of its own: pass a plain tensor, such as a DTensor's to_local()"


class _Torch(Framework):
    name = "PyTorch"
    types: Mapping[str, DType] = {name: getattr(torch, name) for name in (*FLOATS, *CODES, "int32")}
    default_type = torch.bfloat16

    def empty(self, like: Array, shape: Sequence[int], dtype: DType) -> Array:
        # Not left to the binding: PyTorch does not own memory that arrives by DLPack, and record_stream ignores it.
        return like.new_empty(*shape, dtype=dtype)

    def clear(self, array: Array) -> None:
        array.zero_()

    def contiguous(self, array: Array) -> Array:
        return array.detach().contiguous()

    def assign(self, target: Array, source: Array) -> None:
        target.detach().copy_(source)

    def note_write(self, array: Array) -> None:
        if isinstance(array, torch.Tensor):  # autograd and gemm8.nn learn of writes from this counter
            increment_version(codes_of(array))

    def stream(self, like: Array) -> int:
        return torch.cuda.current_stream(like.device).cuda_stream if like.is_cuda else 0

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def hand_over(self, array: Array, stream: int) -> None:
        with torch.cuda.device(array.device):
            super().hand_over(array.detach(), stream)

    def workspace(self, like: Array, size: int) -> tuple[object, int]:
        memory = like.new_empty(size, dtype=torch.int8)
        return memory, memory.data_ptr()

    def export(self, array: Array, stream: int, written: bool) -> tvm_ffi.Tensor:
        if _is_wrapper(type(array)):
            raise BufferError(_no_memory(array))
        if array.is_neg():
            raise BufferError("DLPack would drop its lazy negation: pass its resolve_neg()")
        return super().export(array, stream, written)


class OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """The GPU memory that tuning allocates for itself was not to be had."""


class _Signature(NamedTuple):
    """What the types of a call's arguments tell. Asking each argument would cost more than the rest of the call."""

    is_plain: bool  # there is no wrapper, and no array of another framework
    tensors: Callable[[Sequence[Any]], Sequence[torch.Tensor]]


@cache
def _signature(*kinds: type) -> _Signature:
    positions = [position for position, kind in enumerate(kinds) if issubclass(kind, torch.Tensor)]
    others = (_is_wrapper(kind) if issubclass(kind, torch.Tensor) else hasattr(kind, "__dlpack__") for kind in kinds)
    return _Signature(not any(others), itemgetter(0, 0, *positions))  # with two indices, it always gives a tuple


class _Eager(_Torch):
    """tvm-ffi finds PyTorch's stream and allocator by itself."""

    # torch.set_default_device would else run Python for each shape that is read, at microseconds a time.
    allocating = torch._C.DisableTorchFunction

    def empty(self, like: Array, shape: Sequence[int], dtype: DType) -> Array:
        if _empty_strided_cuda and like.is_cuda and like.get_device() == torch._C._cuda_getDevice():
            if len(shape) == 2:
                return _empty_strided_cuda(tuple(shape), (shape[1], 1), dtype)
            if len(shape) == 3:
                return _empty_strided_cuda(tuple(shape), (shape[1] * shape[2], shape[2], 1), dtype)
        return like.new_empty(*shape, dtype=dtype)

    def run(self, operator: str, like: Array, *arguments: Any) -> Any:
        is_plain, tensors = _signature(*map(type, arguments))
        if _is_grad_enabled() and _any_requires_grad(*tensors(arguments)):
            zero = zero_for(operator, arguments)
            with torch.no_grad():
                answer = self.run(operator, like, *arguments)
            if zero is not None:
                refuse_later(zero, carriers(operator, arguments))
            return answer
        if not is_plain:
            arguments = tuple(map(codes_of, arguments))
            if not _signature(*map(type, arguments)).is_plain:
                return super().run(operator, like, *arguments)  # which orders streams, and refuses wrappers
        try:
            answer = FUNCTIONS[operator](*arguments)
        except (BufferError, RuntimeError, MemoryError) as error:
            if str(error).startswith(f"{public_name(operator)}: "):
                if isinstance(error, MemoryError) and like.is_cuda:
                    raise OutOfMemoryError(error) from None
                raise
        else:
            if type(answer) is not int:
                return answer
            if answer != NEEDS_SIGNS:
                return self.run_on_copy(operator, like, arguments, answer)
        if like.is_meta:
            raise ValueError(f"{public_name(operator)}: the input is on the meta device: expected a CPU or a GPU")
        # Nothing has run. The general path takes more arrays, names one that it cannot, and raises PyTorch's errors.
        return super().run(operator, like, *arguments)


class _Traced(_Torch):
    def note_write(self, array: Array) -> None:
        """The operator's schema has said so."""

    def run(self, operator: str, like: Array, *arguments: Any) -> Any:
        if operator.endswith("candidates"):
            return EAGER.run(operator, like, *arguments)
        zero = self.prepare(operator, arguments)
        getattr(torch.ops.gemm8, operator).default(*map(codes_of, arguments))
        if zero is not None:
            refuse_later(zero, carriers(operator, arguments))
        return None

    def prepare(self, operator: str, arguments: Sequence[Any]) -> torch.Tensor | None:
        """Refuses a DTensor and a tangent, and gives :func:`zero_for`."""
        refuse_tangents(arguments)
        for value, (name, _) in zip(arguments, PARAMETERS[operator], strict=False):
            if isinstance(value, torch.Tensor) and hasattr(value, "placements"):
                raise ValueError(f"{public_name(operator)}: {name} cannot be read: {_no_memory(value)}")
        return zero_for(operator, arguments) if torch.is_grad_enabled() else None

    def run_fused(self, operator: str, like: Array, residual: Array, given: bool, out: Array, *arguments: Any) -> Any:
        position, zero = _OUT_POSITIONS[operator], self.prepare(operator, (*arguments, residual))
        flat = *arguments[:position], out.dtype, *arguments[position + 1 :], residual
        results = getattr(torch.ops.gemm8, operator).default(*map(codes_of, flat))
        y, *total = results if zero is None else [result + zero for result in results]
        if given:
            if out.shape != y.shape:
                raise ValueError(f"{public_name(operator)}: out has shape {[*out.shape]}: expected {[*y.shape]}")
            y = out.copy_(y)
        return (y, *total) if total else y


EAGER, TRACED = _Eager(), _Traced()
BY_PACKAGE["torch"] = _Torch()
TYPE_NAMES.update({dtype: name for name, dtype in EAGER.types.items()})


_OUT_POSITIONS = {
    operator: parameters.index(("out", True))
    for operator, parameters in PARAMETERS.items()
    if operator != public_name(operator)
}


def _in_place(operator: str, *arguments: Any) -> None:
    refuse_tangents(arguments)
    EAGER.run(operator, arguments[0], *arguments)


def _new_results(framework: _Torch, operator: str, *arguments: Any) -> list[torch.Tensor]:
    """A fused operator's result, and its sum if it has a residual."""
    x, w = arguments[:2]
    shape = (*x.shape[:-1], w.shape[0]) if operator == "fused_linear" else x.shape
    y = framework.empty(x, shape, arguments[_OUT_POSITIONS[operator]])
    return [y] if arguments[-1] is None else [y, framework.empty(x, x.shape, x.dtype)]


def _functional(operator: str, *arguments: Any) -> list[torch.Tensor]:
    refuse_tangents(arguments)
    position, results = _OUT_POSITIONS[operator], _new_results(EAGER, operator, *arguments)
    total = results[1] if len(results) == 2 else None
    EAGER.run(operator, arguments[0], *arguments[:position], results[0], *arguments[position + 1 :], total)
    return results


def _register() -> torch.library.Library:
    """A fused operator takes ``out_dtype`` in place of ``out``, and returns its results. The others write theirs."""
    library = torch.library.Library("gemm8", "DEF")
    for operator, schema in SCHEMAS.items():
        if operator.endswith("candidates"):
            continue
        fused = operator in _OUT_POSITIONS
        flat = schema.replace("Tensor(a!) out", "ScalarType out_dtype").removesuffix(", Tensor(b!)? sum")
        signature = f"({flat}) -> Tensor[]" if fused else f"({schema}) -> ()"
        library.define(operator + signature, tags=[torch.Tag.pt2_compliant_tag])
        library.impl(operator, partial(_functional if fused else _in_place, operator), "CompositeExplicitAutograd")
        library.impl(operator, torch.library.fallthrough_kernel, "Autograd")
        fake = partial(_new_results, TRACED, operator) if fused else lambda *_: None
        torch.library.register_fake(f"gemm8::{operator}", fake, lib=library)
    return library


_LIBRARY = _register()
