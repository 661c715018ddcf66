"""What differs between array libraries: types, allocation, the current stream, and the way into the binding."""

import ctypes
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import tvm_ffi

from ._native import FUNCTIONS, PARAMETERS, public_name

Array = Any
"""An array of PyTorch, NumPy, CuPy or Paddle, or anything else with ``__dlpack__``."""
DType = Any
"""A framework's dtype, or a name such as ``"bfloat16"``."""

FLOATS = ("float16", "bfloat16", "float32")
CODES = ("float8_e4m3fn", "int8")
TYPE_NAMES: dict[DType, str] = {name: name for name in (*FLOATS, *CODES, "int32")} | {"fp8": "float8_e4m3fn"}

_DLPACK_CUDA = (2, 13)  # device and managed memory
_LEGACY_STREAM = 1  # DLPack's name for stream 0
_NO_HANDSHAKE = -1  # in DLPack, in place of a stream


def type_name(dtype: DType) -> str:
    """The name of a type, however a framework spells it."""
    return TYPE_NAMES.get(dtype) or getattr(dtype, "__name__", None) or str(dtype).rpartition(".")[2]


class HoldsCodes:
    """The weight of a ``gemm8.nn`` layer, which shows its codes to the operators and its values to all other code."""

    def viewed_codes(self) -> Array:
        raise NotImplementedError


def codes_of(array: Array) -> Array:
    return array.viewed_codes() if isinstance(array, HoldsCodes) else array


class Framework:
    """A library known only by its DLPack arrays: results need ``out=``, and CUDA work goes to the default stream."""

    name = "this array library"
    types: Mapping[str, DType] = {}
    default_type: DType = "float32"
    allocating: Callable[[], AbstractContextManager[object]] = nullcontext
    """Surrounds the reading of shapes and the allocation of results."""

    def dtype(self, operator: str, argument: str, dtype: DType, allowed: Sequence[str]) -> DType:
        """The framework's form of the type that the caller asked for."""
        name = type_name(dtype)
        if name not in allowed:
            raise TypeError(f"{operator}: {argument} is {name}: expected {', '.join(allowed[:-1])} or {allowed[-1]}")
        if name not in self.types:
            remedy = (
                f"pass {argument}="
                if argument in ("out_scale", "out_zero_point")
                else "choose another type, or pass out="
            )
            raise TypeError(f"{operator}: {self.name} has no {name} for the result: {remedy}")
        return self.types[name]

    def empty(self, like: Array, shape: Sequence[int], dtype: DType) -> Array:
        raise NotImplementedError

    def clear(self, array: Array) -> None:
        array.fill(0)

    def contiguous(self, array: Array) -> Array:
        raise NotImplementedError

    def assign(self, target: Array, source: Array) -> None:
        target[...] = source

    def note_write(self, array: Array) -> None:
        """Called for each array of the caller's that an operator is to write."""

    def stream(self, like: Array) -> int:
        return 0

    def is_capturing(self) -> bool:
        """Whether the current CUDA stream is being captured into a graph."""
        return False

    def hand_over(self, array: Array, stream: int) -> None:
        """DLPack's handshake: makes ``stream`` wait for what this framework has queued on the device of ``array``."""
        array.__dlpack__(stream=stream or _LEGACY_STREAM)

    def workspace(self, like: Array, size: int) -> tuple[object, int]:
        """Scratch memory on the device of ``like``: its owner and its address."""
        if _on_gpu(like):
            raise TypeError("the call needs a workspace on the GPU: pass an out= of PyTorch, CuPy or Paddle")
        memory = ctypes.create_string_buffer(size)
        return memory, ctypes.addressof(memory)

    def export(self, array: Array, stream: int, written: bool) -> tvm_ffi.Tensor:
        """The array as the binding takes it, ready to be used on ``stream``."""
        if hasattr(array, "__dlpack_c_exchange_api__"):
            return tvm_ffi.from_dlpack(array)
        options = {"stream": stream or _LEGACY_STREAM} if _on_gpu(array) else {}
        try:
            capsule = array.__dlpack__(**options)
        except BufferError:
            if written:
                raise
            capsule = array.__dlpack__(max_version=(1, 0), **options)  # only this version can say "read-only"
        return tvm_ffi.from_dlpack(capsule)

    def run(self, operator: str, like: Array, *arguments: Any) -> Any:
        """Runs an operator on the current stream of the device of ``like``, one of this framework's arrays."""
        arguments = tuple(map(codes_of, arguments))
        stream, owners = self.stream(like), []
        failures: list[Exception] = []

        def allocate(size: int) -> int | None:
            try:
                owner, address = self.workspace(like, size)
            except Exception as error:
                failures.append(error)
                return None
            owners.append(owner)
            return address

        # A graph cannot wait for work outside it.
        ready_on = _NO_HANDSHAKE if _on_gpu(like) and self.is_capturing() else stream
        exported = [
            _export(operator, name, value, ready_on, written) if hasattr(value, "__dlpack__") else value
            for value, (name, written) in zip(arguments, PARAMETERS[operator], strict=True)
        ]
        guests = self.gpu_guests(like, arguments) if ready_on != _NO_HANDSHAKE else []
        for guest in guests:
            if hasattr(guest, "__dlpack_c_exchange_api__"):  # that way of exporting has no handshake
                framework_of(guest).hand_over(guest, stream)
        answer = FUNCTIONS[operator](*exported, stream, allocate)
        if failures:
            raise failures.pop()
        for guest in guests:  # its framework may read a result next, or reuse an input's memory
            self.hand_over(like, framework_of(guest).stream(guest))
        return self.run_on_copy(operator, like, arguments, answer) if isinstance(answer, int) else answer

    def run_fused(self, operator: str, like: Array, residual: Array, given: bool, out: Array, *arguments: Any) -> Any:
        """Runs a fused form, whose ``arguments`` lack the residual and the sum. ``out`` was ``given``, or is new."""
        if residual is None:
            self.run(operator, like, *arguments, None, None)
            return out
        x = arguments[0]
        with self.allocating():
            dtype = x.dtype if x is like else self.dtype(public_name(operator), "x", x.dtype, FLOATS)
            total = self.empty(like, x.shape or (1,), dtype)
        self.run(operator, like, *arguments, residual, total)
        return out, total

    def gpu_guests(self, like: Array, arguments: Sequence[Any]) -> list[Array]:
        """The arguments that are other frameworks' arrays, on the GPU of ``like``."""
        device = like.__dlpack_device__()
        if device[0] not in _DLPACK_CUDA:
            return []
        arrays = (value for value in arguments if hasattr(value, "__dlpack__"))
        return [
            array for array in arrays if framework_of(array).name != self.name and array.__dlpack_device__() == device
        ]

    def run_on_copy(self, operator: str, like: Array, arguments: Sequence[Any], position: int) -> Any:
        """Runs with a copy of the argument whose leading dimensions do not fold into rows."""
        original, (name, written) = arguments[position], PARAMETERS[operator][position]
        owner, public = framework_of(original), public_name(operator)
        if owner is UNKNOWN:
            raise ValueError(f"{public}: the leading dimensions of {name} have no single stride: make it contiguous")
        layout = _export(operator, name, original, self.stream(like), written)
        if written and any(size > 1 and stride == 0 for size, stride in zip(layout.shape, layout.strides, strict=True)):
            raise ValueError(f"{public}: {name} has strides {list(layout.strides)}: expected no shared elements")
        copy = owner.contiguous(original)
        answer = self.run(operator, like, *arguments[:position], copy, *arguments[position + 1 :])
        if written and answer is None:
            owner.assign(original, copy)
        return answer


def _on_gpu(array: Array) -> bool:
    return array.__dlpack_device__()[0] in _DLPACK_CUDA


def _export(operator: str, name: str, array: Array, stream: int, written: bool) -> tvm_ffi.Tensor:
    try:
        return framework_of(array).export(array, stream, written)
    except (BufferError, RuntimeError, TypeError) as error:
        use = "written" if written else "read"
        raise ValueError(f"{public_name(operator)}: {name} cannot be {use}: {error}") from None


class _NumPy(Framework):
    name = "NumPy"
    types: Mapping[str, DType] = {name: name for name in ("float16", "float32", "int8", "int32")}

    def empty(self, like: Array, shape: Sequence[int], dtype: DType) -> Array:
        return sys.modules["numpy"].empty(shape, dtype)

    def contiguous(self, array: Array) -> Array:
        return array.copy(order="C")

    def workspace(self, like: Array, size: int) -> tuple[object, int]:
        memory = self.empty(like, (size,), "int8")
        return memory, memory.ctypes.data

    def export(self, array: Array, stream: int, written: bool) -> tvm_ffi.Tensor:
        if not written and not array.flags.writeable:  # before 2.1, NumPy exports no read-only array
            interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
            array = sys.modules["numpy"].asarray(SimpleNamespace(__array_interface__=interface, owner=array))
        return super().export(array, stream, written)


class _CuPy(Framework):
    name = "CuPy"
    types = _NumPy.types

    def empty(self, like: Array, shape: Sequence[int], dtype: DType) -> Array:
        with like.device:
            return sys.modules["cupy"].empty(shape, dtype)

    def contiguous(self, array: Array) -> Array:
        return array.copy(order="C")

    def stream(self, like: Array) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream().ptr)

    def is_capturing(self) -> bool:
        return bool(sys.modules["cupy"].cuda.get_current_stream().is_capturing())

    def workspace(self, like: Array, size: int) -> tuple[object, int]:
        memory = self.empty(like, (size,), "int8")
        return memory, memory.data.ptr

    def run(self, operator: str, like: Array, *arguments: Any) -> Any:
        with like.device:  # CuPy's current stream is that of its current device
            return super().run(operator, like, *arguments)


class _Paddle(Framework):
    name = "Paddle"
    types: Mapping[str, DType] = {name: name for name in FLOATS + CODES}
    default_type = "bfloat16"

    def empty(self, like: Array, shape: Sequence[int], dtype: DType) -> Array:
        return sys.modules["paddle"].empty(list(shape), dtype, device=like.place)

    def clear(self, array: Array) -> None:
        array.zero_()

    def contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def stream(self, like: Array) -> int:
        if not like.place.is_gpu_place():
            return 0
        return int(sys.modules["paddle"].device.current_stream(like.place).stream_base.cuda_stream)

    def workspace(self, like: Array, size: int) -> tuple[object, int]:
        memory = self.empty(like, (size,), "int8")
        return memory, memory.data_ptr()


UNKNOWN = Framework()
BY_PACKAGE: dict[str, Framework] = {"numpy": _NumPy(), "cupy": _CuPy(), "paddle": _Paddle()}


def framework_of(array: Array) -> Framework:
    for base in type(array).__mro__:
        framework = BY_PACKAGE.get(base.__module__.partition(".")[0])
        if framework is not None and hasattr(array, "__dlpack__"):
            return framework
    return UNKNOWN
