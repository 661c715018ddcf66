"""Calls plugins as TensorRT does, on its own classes. Run as a program, it is the process that loads an engine."""

import importlib.util
import sys

import numpy as np
import torch

HAS_BUILDER = importlib.util.find_spec("tensorrt") is not None
if not HAS_BUILDER:  # TensorRT-RTX has the same plugin classes and registry, but its networks take no plugins
    sys.modules["tensorrt"] = importlib.import_module("tensorrt_rtx_bindings")

import tensorrt as trt  # noqa: E402

import gemm8.tensorrt as plugins  # noqa: E402
from gemm8 import _c_abi  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    plugins._current_device = lambda: _c_abi.Device(_c_abi.CPU, 0)
else:
    torch.zeros(1, device=DEVICE)  # makes a context current, as TensorRT would have

TYPES = {
    torch.float32: trt.DataType.FLOAT,
    torch.float16: trt.DataType.HALF,
    torch.bfloat16: trt.DataType.BF16,
    torch.float8_e4m3fn: trt.DataType.FP8,
    torch.int8: trt.DataType.INT8,
    torch.int32: trt.DataType.INT32,
    torch.int64: trt.DataType.INT64,
}
GUARD = 4096


def description(tensor):
    desc = trt.PluginTensorDesc()
    desc.dims, desc.type, desc.format = trt.Dims(list(tensor.shape)), TYPES[tensor.dtype], trt.TensorFormat.LINEAR
    return desc


def profile(tensor):
    """A description whose largest shape is the tensor's, and whose actual shape is not yet known."""
    dynamic, desc = trt.DynamicPluginTensorDesc(), description(tensor)
    dynamic.min, dynamic.opt, dynamic.max = trt.Dims([1] * tensor.dim()), desc.dims, desc.dims
    desc.dims = trt.Dims([-1] * tensor.dim())
    dynamic.desc = desc
    return dynamic


def create(name, fields, phase):
    """`fields` holds each one's name, type and contents."""
    plugins.register()
    creator = trt.get_plugin_registry().get_creator(name, plugins.VERSION, plugins.NAMESPACE)
    assert {field[0] for field in fields} <= {field.name for field in creator.field_names}
    made = [trt.PluginField(key, np.array(data), trt.PluginFieldType(kind)) for key, kind, data in fields]
    return creator.create_plugin("layer", trt.PluginFieldCollection(made), phase)


def build(plugin, inputs, output):
    """The builder's calls for a profile that ends at these shapes. Returns what an engine stores.

    TensorRT does not say which clone gets which call, so here the one that is serialized is never configured.
    """
    core, builder, runtime = (
        plugin.clone().get_capability_interface(kind) for kind in trt.PluginCapabilityType.__members__.values()
    )
    assert builder.num_outputs == 1
    assert builder.get_output_data_types([TYPES[tensor.dtype] for tensor in inputs]) == [TYPES[output.dtype]]
    [shape] = builder.get_output_shapes([trt.DimsExprs(tensor.dim()) for tensor in inputs], [], trt.IExprBuilder())
    assert len(shape) == output.dim()
    in_out = [profile(tensor) for tensor in (*inputs, output)]
    assert all(builder.supports_format_combination(pos, in_out, len(inputs)) for pos in range(len(in_out)))
    builder.configure_plugin(in_out[:-1], in_out[-1:])
    workspace = builder.get_workspace_size(in_out[:-1], in_out[-1:])
    assert builder.get_valid_tactics() == []
    fields = [(field.name, int(field.type), field.data.copy()) for field in runtime.get_fields_to_serialize()]
    return {"name": core.plugin_name, "fields": fields, "workspace": workspace}


def run(engine, inputs, output):
    """The runtime's calls. Returns a result of the shape and type of `output`."""
    plugin = create(engine["name"], engine["fields"], trt.TensorRTPhase.RUNTIME)
    plugin.set_tactic(0)
    plugin = plugin.attach_to_context(None)
    inputs, output = [tensor.to(DEVICE) for tensor in inputs], torch.full_like(output, 7, device=DEVICE)
    workspace = torch.full((engine["workspace"] + GUARD,), 7, dtype=torch.uint8, device=DEVICE)
    descriptions = [description(tensor) for tensor in inputs], [description(output)]
    plugin.on_shape_change(*descriptions)

    def enqueue():
        stream = torch.cuda.current_stream().cuda_stream if DEVICE == "cuda" else 0
        addresses = [tensor.data_ptr() for tensor in inputs], [output.data_ptr()]
        plugin.enqueue(*descriptions, *addresses, workspace.data_ptr(), stream)

    enqueue()
    if DEVICE == "cuda" and output.numel():  # a capture also proves that the work goes to the given stream
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            enqueue()
        output.fill_(7)
        graph.replay()
    assert (workspace[-GUARD:] == 7).all()
    return output.cpu()


if __name__ == "__main__":
    calls = torch.load(sys.argv[1], weights_only=False)
    torch.save([run(*call) for call in calls], sys.argv[1])
