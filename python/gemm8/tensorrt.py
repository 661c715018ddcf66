"""TensorRT plugins (``IPluginV3``) for the row-wise product and the sharded embedding."""

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, ClassVar

import tensorrt as trt

from . import _c_abi as c
from ._plans import Plan

__all__ = ["NAMESPACE", "VERSION", "Embedding", "RowwiseGemm", "register"]

NAMESPACE = "gemm8"
VERSION = "1"

_FLOATS = {trt.DataType.FLOAT: c.FLOAT32, trt.DataType.HALF: c.FLOAT16, trt.DataType.BF16: c.BFLOAT16}
_CODES = {trt.DataType.FP8: c.FLOAT8_E4M3, trt.DataType.INT8: c.INT8}
_IDS = {trt.DataType.INT32: c.INT32, trt.DataType.INT64: c.INT64}
_TYPES = _FLOATS | _CODES | _IDS

Shape = Sequence[int]


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _current_device() -> Any:
    """TensorRT tells a plugin no device, but calls it in that device's context."""
    index = ctypes.c_int()
    if status := _driver().cuCtxGetDevice(ctypes.byref(index)):
        raise RuntimeError(f"gemm8's plugins need a current CUDA context: cuCtxGetDevice gave error {status}")
    return c.Device(c.CUDA, index.value)


def _collection(owner: Any, values: dict[str, int | bytes]) -> Any:
    """The values as plugin fields. TensorRT keeps pointers into them, so ``owner`` keeps them alive."""
    fields = [
        trt.PluginField(name, value, trt.PluginFieldType.CHAR)
        if isinstance(value, bytes)
        else trt.PluginField(name, array("q", [value]), trt.PluginFieldType.INT64)
        for name, value in values.items()
    ]
    collection = trt.PluginFieldCollection(fields)
    vars(owner).setdefault("_lent", []).append((fields, collection))
    return collection


class _Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    """A plugin with one float output, whose whole state is its constructor's arguments.

    No method changes that state, since TensorRT may configure one clone of a plugin and serialize another.
    """

    NAME: ClassVar[str]
    FIELDS: ClassVar[dict[str, int | bytes]]
    """The constructor's arguments, each with a value of the type that an engine stores."""

    def __init__(self, out_type: Any, **fields: int | bytes) -> None:
        for base in _Plugin.__bases__:
            base.__init__(self)
        self.plugin_name, self.plugin_namespace, self.plugin_version = self.NAME, NAMESPACE, VERSION
        self.num_outputs = 1
        self.out_type = trt.DataType(int(out_type))
        if self.out_type not in _FLOATS:
            raise TypeError(f"{self.NAME}: out_type is {self.out_type.name}: expected FLOAT, HALF or BF16")
        self.values: dict[str, Any] = {"out_type": int(out_type)} | fields

    def input_types(self, types: Sequence[Any]) -> Sequence[Any]:
        """The types that each input may have, given those of the inputs before it."""
        raise NotImplementedError

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        raise NotImplementedError

    def get_capability_interface(self, type: Any) -> "_Plugin":
        return self

    def clone(self) -> "_Plugin":
        return type(self)(**self.values)

    def attach_to_context(self, context: Any) -> "_Plugin":
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        return _collection(self, self.values)

    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        allowed = self.input_types(input_types)
        if len(input_types) != len(allowed) or any(t not in ok for t, ok in zip(input_types, allowed, strict=True)):
            expected = ", ".join(" or ".join(t.name for t in ok) for ok in allowed)
            raise TypeError(
                f"{self.NAME}: the inputs are {', '.join(t.name for t in input_types)}: expected {expected}"
            )
        return [self.out_type]

    def supports_format_combination(self, pos: int, in_out: Sequence[Any], num_inputs: int) -> bool:
        types = [tensor.desc.type for tensor in in_out[: pos + 1]]  # later ones are undefined
        allowed = [self.out_type] if pos == num_inputs else self.input_types(types)[pos]
        return types[pos] in allowed and in_out[pos].desc.format == trt.TensorFormat.LINEAR

    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.check_shapes([tuple(tensor.max) for tensor in inputs])

    def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        return int(self.values.get("workspace_bytes", 0))

    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.check_shapes([tuple(tensor.dims) for tensor in inputs])

    def get_valid_tactics(self) -> list[int]:
        """None: a tactic is one choice for a whole profile, whereas gemm8 chooses for each number of tokens."""
        return []

    def set_tactic(self, tactic: int) -> None:
        pass


class RowwiseGemm(_Plugin):
    """``(a * scale_a) @ (w * scale_w).T``, as TensorRT-LLM's ``fp8_rowwise_gemm``.

    The inputs are ``a [..., K]`` and ``w [N, K]``, both FP8 or both INT8, and float32 scales with an element for each
    of their rows. ``plan`` is a :class:`gemm8.Plan` or its text. The options are those of :func:`gemm8.scaled_mm`.

    The engine reserves ``workspace_bytes`` of scratch memory. ``enqueue`` is not told the size of its workspace, so
    this stored number is what keeps a later release or another card from writing past the end. The default covers
    cuBLASLt at any size, so only the copy of a very large unaligned ``a`` needs more.
    """

    NAME = "RowwiseGemm"
    FIELDS: ClassVar = {
        "out_type": 0, "plan": b"", "fast_accum": 0, "constant_weight": 0, "batch_invariant": 0, "workspace_bytes": 0,
    }  # fmt: skip

    def __init__(
        self,
        out_type: Any = trt.DataType.HALF,
        plan: Plan | bytes | None = None,
        fast_accum: bool = False,
        constant_weight: bool = False,
        batch_invariant: bool = False,
        workspace_bytes: int = 160 << 20,
    ) -> None:
        text = plan.rstrip(b"\0") if isinstance(plan, bytes) else (plan or Plan()).serialize()
        flags = {"fast_accum": fast_accum, "constant_weight": constant_weight, "batch_invariant": batch_invariant}
        super().__init__(out_type, plan=text, workspace_bytes=workspace_bytes, **flags)
        self.plan = c.PlanHandle(text)
        self.options = sum(getattr(c, name.upper()) for name, flag in flags.items() if flag)

    def input_types(self, types: Sequence[Any]) -> Sequence[Any]:
        return _CODES, types[:1], [trt.DataType.FLOAT], [trt.DataType.FLOAT]

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        a, w, scale_a, scale_w = shapes
        if len(w) != 2 or a[-1:] != w[1:] or prod(scale_a) != prod(a[:-1]) or prod(scale_w) != w[0]:
            raise ValueError(
                f"{self.NAME}: the inputs have shapes {', '.join(str(list(shape)) for shape in shapes)}: "
                "expected a [..., K], w [N, K], and a scale for each row of a and of w"
            )

    def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], expr_builder: Any) -> list[Any]:
        a, w = inputs[0], inputs[1]
        return [trt.DimsExprs([*(a[i] for i in range(len(a) - 1)), w[0]])]

    def _arguments(self, codes: Any, a: Shape, w: Shape, addresses: Sequence[int]) -> Any:
        m, (n, k), device = prod(a[:-1]), w, _current_device()
        return c.ProductArgs(
            size=ctypes.sizeof(c.ProductArgs),
            a=c.dense(addresses[0], _TYPES[codes], device, m, k),
            w=c.dense(addresses[1], _TYPES[codes], device, n, k),
            scale_a=c.row_scales(addresses[2], device, m),
            scale_w=c.row_scales(addresses[3], device, n),
            out=c.dense(addresses[4], _TYPES[self.out_type], device, m, n),
            options=self.options,
            plan=self.plan.pointer,
        )

    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Fails the build unless the workspace serves every number of tokens up to the profile's largest."""
        super().configure_plugin(inputs, outputs)
        arguments = self._arguments(inputs[0].desc.type, tuple(inputs[0].max), tuple(inputs[1].max), [0] * 5)
        size = ctypes.c_size_t()
        c.call("product_workspace_bound", ctypes.byref(arguments), ctypes.byref(size))
        if size.value > self.values["workspace_bytes"]:
            raise ValueError(
                f"{self.NAME}: workspace_bytes is {self.values['workspace_bytes']}: expected at least {size.value}, "
                f"for a of up to {list(inputs[0].max)} and w {list(inputs[1].max)}"
            )

    def enqueue(
        self,
        input_desc: Sequence[Any],
        output_desc: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        a, w = input_desc[:2]
        arguments = self._arguments(a.type, tuple(a.dims), tuple(w.dims), [*inputs, *outputs])
        arguments.queue = c.Queue(stream, workspace, self.values["workspace_bytes"])
        c.call("scaled_mm", ctypes.byref(arguments))


class Embedding(_Plugin):
    """The rows of a table for ids of any shape, as TensorRT-LLM's lookup plugin.

    The inputs are int32 or int64 ``ids``, a ``table [V, D]``, and for an FP8 or INT8 table a float32 scale for each
    row. The table holds the ids from ``first_id`` on. Any other id gives zeros, so shards sum to the whole lookup.
    """

    NAME = "Embedding"
    FIELDS: ClassVar = {"out_type": 0, "first_id": 0}

    def __init__(self, out_type: Any = trt.DataType.HALF, first_id: int = 0) -> None:
        super().__init__(out_type, first_id=first_id)

    def input_types(self, types: Sequence[Any]) -> Sequence[Any]:
        has_codes = any(table in _CODES for table in types[1:2])
        return (_IDS, _CODES, [trt.DataType.FLOAT]) if has_codes else (_IDS, _FLOATS)

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        _, table, *scales = shapes
        if len(table) != 2 or any(prod(scale) != table[0] for scale in scales):
            raise ValueError(
                f"{self.NAME}: the inputs have shapes {', '.join(str(list(shape)) for shape in shapes)}: "
                "expected ids, a table [V, D], and with codes V scales"
            )

    def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], expr_builder: Any) -> list[Any]:
        ids, table = inputs[0], inputs[1]
        return [trt.DimsExprs([*(ids[i] for i in range(len(ids))), table[1]])]

    def enqueue(
        self,
        input_desc: Sequence[Any],
        output_desc: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        ids, table = input_desc[:2]
        tokens, (rows, width), device = prod(ids.dims), table.dims, _current_device()
        arguments = c.EmbeddingArgs(
            size=ctypes.sizeof(c.EmbeddingArgs),
            queue=c.Queue(stream),
            ids=c.dense(inputs[0], _TYPES[ids.type], device, tokens),
            table=c.dense(inputs[1], _TYPES[table.type], device, rows, width),
            out=c.dense(outputs[0], _TYPES[self.out_type], device, tokens, width),
            first_id=self.values["first_id"],
        )
        if table.type in _CODES:
            arguments.scales = c.row_scales(inputs[2], device, rows)
        c.call("embedding", ctypes.byref(arguments))


class _Creator(trt.IPluginCreatorV3One):
    def __init__(self, plugin: type[_Plugin]) -> None:
        super().__init__()
        self.plugin = plugin
        self.name, self.plugin_namespace, self.plugin_version = plugin.NAME, NAMESPACE, VERSION
        self.field_names = _collection(self, plugin.FIELDS)

    def create_plugin(self, name: str, field_collection: Any, phase: Any) -> _Plugin:
        values: dict[str, Any] = {}
        for field in field_collection:
            if field.name not in self.plugin.FIELDS:
                raise ValueError(
                    f"{self.name}: a field is named {field.name}: expected {', '.join(self.plugin.FIELDS)}"
                )
            is_text = isinstance(self.plugin.FIELDS[field.name], bytes)
            values[field.name] = field.data.tobytes() if is_text else int(field.data.item())
        return self.plugin(**values)


_CREATORS = {plugin.NAME: _Creator(plugin) for plugin in (RowwiseGemm, Embedding)}


def register() -> None:
    """Makes the plugins known to TensorRT. Call it before building or deserializing an engine that has them."""
    registry = trt.get_plugin_registry()
    for name, creator in _CREATORS.items():
        if registry.get_creator(name, VERSION, NAMESPACE) is None:
            registry.register_creator(creator, NAMESPACE)
