"""The TensorRT plugins, method by method; and inside an engine, where TensorRT itself is installed."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorrt_support as support
import torch
from tensorrt_support import DEVICE, TYPES, build, create, description, plugins, profile, run, trt

import gemm8

FP8, INT8, BF16 = torch.float8_e4m3fn, torch.int8, torch.bfloat16
N, K = 200, 2048


def product(*tokens, dtype=FP8, out_dtype=torch.float16):
    """The inputs as TensorRT-LLM shapes them, and the result."""
    (a, scale_a), (w, scale_w) = (gemm8.quantize(torch.randn(*rows, K), dtype) for rows in (tokens, [N]))
    y = (a.double() * scale_a) @ (w.double() * scale_w).T
    return [a, w, scale_a, scale_w.view(1, N)], y.to(out_dtype)


def assert_product(got, expected):
    torch.testing.assert_close(got, expected, rtol=2**-7, atol=0.15)  # sums are about 45


def lookup(first_id, dtype, ids_dtype=torch.int32):
    ids, table = torch.randint(-2, 120, (3, 17), dtype=ids_dtype), torch.randn(50, 72)
    inputs = [ids, *(gemm8.quantize(table, dtype) if dtype.itemsize == 1 else [table.to(dtype)])]
    rows = inputs[1].float() * (inputs[2] if dtype.itemsize == 1 else 1)
    held = (ids >= first_id) & (ids < first_id + 50)
    return inputs, torch.where(held[..., None], rows[(ids - first_id).clamp(0, 49)], 0).to(BF16)


def test_engines_run_in_another_process(tmp_path):
    gemm = build(plugins.RowwiseGemm(), *product(2, 300))
    shard = build(plugins.Embedding(trt.DataType.BF16, first_id=50), *lookup(50, INT8))
    calls = [(gemm, *product(*tokens)) for tokens in ((1, 1), (1, 9), (2, 40), (2, 300), (2, 0))]
    calls.append((shard, *lookup(50, INT8)))
    torch.save(calls, path := tmp_path / "calls.pt")
    subprocess.run([sys.executable, support.__file__, path], check=True)
    *products, rows = torch.load(path)
    for got, (_, _, expected) in zip(products, calls[:-1], strict=True):
        assert_product(got, expected)
    assert torch.equal(rows, calls[-1][2])


@pytest.mark.parametrize("dtype", [FP8, INT8])
@pytest.mark.parametrize("out_dtype", [torch.float32, BF16])
def test_product_made_from_fields(dtype, out_dtype):
    fields = [("out_type", int(trt.PluginFieldType.INT32), np.int32([int(TYPES[out_dtype])]))]
    plugin = create("RowwiseGemm", fields, trt.TensorRTPhase.BUILD)
    inputs, expected = product(70, dtype=dtype, out_dtype=out_dtype)
    assert_product(run(build(plugin, inputs, expected), inputs, expected), expected)


@pytest.mark.parametrize("dtype", [FP8, INT8, torch.float16, torch.float32])
@pytest.mark.parametrize(("first_id", "ids_dtype"), [(0, torch.int32), (50, torch.int64)])
def test_embedding(dtype, first_id, ids_dtype):
    inputs, expected = lookup(first_id, dtype, ids_dtype)
    engine = build(plugins.Embedding(trt.DataType.BF16, first_id), inputs, expected)
    assert torch.equal(run(engine, inputs, expected), expected)


def test_the_stored_plan_chooses_the_kernel():
    inputs, expected = product(16, out_dtype=torch.float32)
    a, w, scale_a, scale_w = (tensor.to(DEVICE) for tensor in inputs)
    operands = a, w, scale_a, scale_w.T
    with gemm8.autotune() as plan:
        gemm8.scaled_mm(*operands, out_dtype="float32")
    gemm8.use_plan(None)
    [entry], results = json.loads(plan.serialize())["entries"], set()
    for kernel in gemm8.candidates(*operands, out_dtype="float32"):
        entry = {key: value for key, value in entry.items() if not key.endswith("_us")} | {"kernel": kernel}
        plan = gemm8.Plan.deserialize(json.dumps({"gemm8_plan": 1, "entries": [entry]}))
        engine = build(plugins.RowwiseGemm(trt.DataType.FLOAT, plan), inputs, expected)
        got = run(engine, inputs, expected)
        assert torch.equal(got, gemm8.scaled_mm(*operands, out_dtype="float32", kernel=kernel).cpu())
        results.add(got.numpy().tobytes())
    assert len(results) > 1, "every kernel rounds alike, so this shows nothing"


def test_options_are_stored():
    inputs, expected = product(4)
    engine = build(plugins.RowwiseGemm(constant_weight=True, batch_invariant=True), inputs, expected)
    assert create("RowwiseGemm", engine["fields"], trt.TensorRTPhase.RUNTIME).options == 2 | 4


def test_a_small_workspace_fails_the_build_and_names_the_size_that_serves():
    inputs, expected = product(300)
    with pytest.raises(ValueError, match=r"workspace_bytes is 1: expected at least \d+, for a of up to") as refusal:
        build(plugins.RowwiseGemm(workspace_bytes=1), inputs, expected)
    needed = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    engine = build(plugins.RowwiseGemm(workspace_bytes=needed), inputs, expected)
    assert engine["workspace"] == needed
    for tokens in (1, 17, 300):
        inputs, expected = product(tokens)
        assert_product(run(engine, inputs, expected), expected)


def test_output_shapes(monkeypatch):
    monkeypatch.setattr(trt, "DimsExprs", list)  # only a builder can make a dimension's expression
    shapes = [["batch", "tokens", "K"], ["N", "K"], ["batch", "tokens", 1], [1, "N"]]
    assert plugins.RowwiseGemm().get_output_shapes(shapes, [], None) == [["batch", "tokens", "N"]]
    assert plugins.Embedding().get_output_shapes([["tokens"], ["V", "D"]], [], None) == [["tokens", "D"]]


def test_refusals():
    inputs, output = product(4)
    plugin, (a, w, scale_a, scale_w) = plugins.RowwiseGemm(), inputs
    with pytest.raises(TypeError, match="the inputs are FP8, INT8, FLOAT, FLOAT: expected FP8 or INT8, FP8, FLOAT"):
        build(plugin, [a, w.view(INT8), scale_a, scale_w], output)
    with pytest.raises(TypeError, match="the inputs are INT32, INT8: expected"):
        build(plugins.Embedding(), lookup(0, INT8)[0][:2], output)
    with pytest.raises(ValueError, match=r"have shapes \[4, 2048\], \[200, 16\]"):
        build(plugin, [a, w[:, :16], scale_a, scale_w], output)
    with pytest.raises(ValueError, match="a scale for each row"):
        plugin.on_shape_change([description(tensor) for tensor in (a, w, scale_a[:3], scale_w)], [description(output)])
    with pytest.raises(TypeError, match="out_type is INT8"):
        plugins.Embedding(trt.DataType.INT8)
    with pytest.raises(ValueError, match="plan"):
        plugins.RowwiseGemm(plan=b"{")
    in_out = [profile(tensor) for tensor in (a, w, scale_a.half(), scale_w, output.float())]
    in_out[1].desc.format = trt.TensorFormat.CHW4
    assert [plugin.supports_format_combination(pos, in_out, 4) for pos in range(5)] == [True, False, False, True, False]


@pytest.mark.skipif(not support.HAS_BUILDER or DEVICE == "cpu", reason="needs TensorRT and a GPU")
@pytest.mark.parametrize("name", ["RowwiseGemm", "Embedding"])
def test_inside_an_engine(name):
    plugins.register()
    if name == "RowwiseGemm":
        plugin, dynamic, (inputs, expected) = plugins.RowwiseGemm(), (0, 2), product(3)
    else:
        plugin, dynamic, (inputs, expected) = plugins.Embedding(trt.DataType.BF16, 50), (0,), lookup(50, torch.float16)
    logger = trt.Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    config, shapes, sources = builder.create_builder_config(), builder.create_optimization_profile(), []
    for i, tensor in enumerate(inputs):
        rows, *rest = tensor.shape
        sources.append(network.add_input(str(i), TYPES[tensor.dtype], [-1 if i in dynamic else rows, *rest]))
        if i in dynamic:
            shapes.set_shape(str(i), [1, *rest], [16, *rest], [512, *rest])
    config.add_optimization_profile(shapes)
    result = network.add_plugin_v3(sources, [], plugin).get_output(0)
    result.name = "y"
    network.mark_output(result)

    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(network, config))
    context = engine.create_execution_context()
    inputs, y = [tensor.cuda() for tensor in inputs], torch.empty_like(expected, device="cuda")
    for i, tensor in enumerate(inputs):
        context.set_input_shape(str(i), tensor.shape)
        context.set_tensor_address(str(i), tensor.data_ptr())
    context.set_tensor_address("y", y.data_ptr())
    assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    assert_product(y.cpu(), expected)
