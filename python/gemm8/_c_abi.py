"""The part of gemm8.h that works on an engine's raw pointers."""

import ctypes
import weakref
from ctypes import c_char_p, c_double, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3, INT8, INT32, INT64 = range(1, 8)
CPU, CUDA = 1, 2
FAST_ACCUM, CONSTANT_WEIGHT, BATCH_INVARIANT = 1, 2, 4
_WHOLE = -1
_ERRORS = {1: ValueError, 2: TypeError, 3: ValueError, 7: ValueError}

_library = ctypes.CDLL(str(Path(__file__).with_name("libgemm8_python.so")))  # which links libgemm8
_library.gemm8_last_error.restype = c_char_p


def _struct(name: str, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


Device = _struct("Device", kind=c_int32, index=c_int32)
Tensor = _struct(
    "Tensor", data=c_void_p, type=c_int32, device=Device, rank=c_int32, sizes=c_int64 * 4, strides=c_int64 * 4
)
Scales = _struct("Scales", values=Tensor, cell_rows=c_int64, cell_cols=c_int64, layout=c_int64)
Limits = _struct("Limits", amax_limit=c_float, min_scale=c_float, amax_limit_tensor=Tensor)
Queue = _struct("Queue", stream=c_void_p, workspace=c_void_p, workspace_bytes=c_size_t)
Norm = _struct("Norm", weight=Tensor, residual=Tensor, sum=Tensor, epsilon=c_double, offset=c_double)
ProductArgs = _struct(
    "ProductArgs", size=c_size_t, queue=Queue, a=Tensor, w=Tensor, scale_a=Scales, scale_w=Scales, bias=Tensor,
    out=Tensor, limits=Limits, options=c_uint64, kernel=c_char_p, plan=c_void_p, zero_points=Tensor,
    weight_sums=Tensor, norm=Norm,
)  # fmt: skip
EmbeddingArgs = _struct(
    "EmbeddingArgs", size=c_size_t, queue=Queue, ids=Tensor, table=Tensor, scales=Scales, out=Tensor, first_id=c_int64
)


def call(function: str, *arguments: Any) -> None:
    if status := getattr(_library, f"gemm8_{function}")(*arguments):
        raise _ERRORS.get(status, RuntimeError)(_library.gemm8_last_error().decode())


def dense(address: int, element_type: int, device: Any, *sizes: int) -> Any:
    """A contiguous vector or matrix."""
    return Tensor(address, element_type, device, len(sizes), sizes, (*sizes[1:], 1))


def row_scales(address: int, device: Any, rows: int) -> Any:
    return Scales(dense(address, FLOAT32, device, rows, 1), 1, _WHOLE)


class PlanHandle:
    """A ``gemm8_plan`` that calls name themselves, whatever the process's active plan is."""

    def __init__(self, text: bytes) -> None:
        self.pointer = c_void_p()
        call("plan_create", ctypes.byref(self.pointer))
        weakref.finalize(self, _library.gemm8_plan_destroy, self.pointer).atexit = False
        call("plan_deserialize", self.pointer, text, c_size_t(len(text)))
