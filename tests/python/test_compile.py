"""torch.compile, torch.export and the operators behind them."""

import os
import subprocess
import sys

import pytest
import reference as ref
import torch
from reference import FP8, INT8
from torch.utils._python_dispatch import TorchDispatchMode

import gemm8
from gemm8.compat import vllm


class Block(torch.nn.Module):
    """Every operator once."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.norm = dtype, torch.nn.Parameter(torch.rand(256), requires_grad=False)
        for name in "row", "block":
            codes, scale = gemm8.quantize(torch.randn(256, 256), dtype, name)
            self.register_buffer(f"w_{name}", codes)
            self.register_buffer(f"scale_{name}", scale)
        self.register_buffer("ends", torch.tensor([1, 2], dtype=torch.int32))
        self.register_buffer("mxfp4", torch.randint(200, (2, 32, 17), dtype=torch.uint8))

    def forward(self, ids):
        x = gemm8.embedding(ids, self.w_row, self.scale_row, out_dtype=torch.float32)
        residual = x * 2
        a, scale = gemm8.rms_norm_quantize(x, self.norm, self.dtype, residual=residual)
        gate, up = gemm8.scaled_mm(a, self.w_row, scale, self.scale_row, self.norm).chunk(2, -1)
        h = gemm8.dequantize(*gemm8.silu_mul_quantize(gate, up, self.dtype, "group"), "float16")
        y = gemm8.linear(residual, self.w_block, self.scale_block, amax_limit=5.0)
        return h, y, *gemm8.quantize(y, "int8", "tensor"), *self.stacks(x.reshape(-1, 256), ids.reshape(-1, 1))

    def stacks(self, x, ids):
        w, scale = self.w_row.view(2, 128, 256), self.scale_row.view(2, 128, 1)
        w2, scale2 = self.w_block.view(4, 256, 64)[:2], self.scale_block[0]
        a, scale_a = gemm8.quantize(x, self.dtype)
        norm, clamped = gemm8.RmsNorm(self.norm, offset=1.0), gemm8.Activation(limit=0.5, interleaved=True)
        router = gemm8.Router(2, weight=self.norm.view(1, 256).expand(2, -1), scoring="sigmoid")
        return (
            *gemm8.linear(x, w[0], scale[0], norm=norm, residual=x),
            gemm8.linear(x, w[0], scale[0], norm=norm, out=x.new_empty(x.shape[0], 128)),
            *gemm8.moe(x, w, scale, w2, scale2, router=router, norm=norm, residual=x),
            gemm8.mlp(x, w[0], scale[0], w2[0], scale2[:1], activation=clamped, scale_hidden=scale2[:1]),
            gemm8.moe(x, w, scale, w2, scale2, ids % 3, x[:, :1]),
            gemm8.mlp(x, w[0], scale[0], w2[0], scale2[:1]),
            gemm8.grouped_mm(a, w, scale_a, scale, self.ends),
            gemm8.batched_mm(a.expand(2, -1, -1), w, scale2[:1], scale),
            *gemm8.pack_mxfp4(*self.mxfp4.split([16, 1], -1)),
        )


def assert_same_as_eager(compiled, block, ids):
    for got, expected in zip(compiled(ids), block(ids), strict=True):
        assert not got.requires_grad
        ref.assert_identical(got, expected)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_one_graph_serves_every_batch(device):
    block = Block(FP8).to(device)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in (2, 3), (5, 70), (3, 3):
            assert_same_as_eager(compiled, block, torch.randint(256, shape, device=device))


@pytest.mark.slow
def test_inductor(device):
    block = Block(FP8).to(device)
    assert_same_as_eager(torch.compile(block, fullgraph=True), block, torch.randint(256, (7,), device=device))


def test_export():
    block = Block(INT8)
    program = torch.export.export(block, (torch.arange(5),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert_same_as_eager(program.module(), block, torch.arange(9))


def test_a_drop_in_layer_compiles(device):
    w, scale_w = gemm8.quantize(torch.randn(48, 64, device=device), FP8)

    def layer(x):
        a, scale_a = vllm.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        return vllm.cutlass_scaled_mm(a, w.T, scale_a, scale_w.half(), torch.float16)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m in 5, 48, 200:
            x = torch.randn(m, 64, device=device)
            ref.assert_identical(compiled(x), layer(x))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "gemm8":
            self.calls[operator] = arguments
        return operator(*arguments, **keywords or {})


def test_opcheck(device):
    """On INT8, since opcheck compares arguments with allclose, which has no FP8."""
    block, ids = Block(INT8).to(device), torch.arange(6, device=device)
    graph = torch.export.export(block, (ids,)).module()
    with Recorder() as recorder:
        graph(ids)
    recorded = {operator.name().removeprefix("gemm8::") for operator in recorder.calls}
    assert recorded == {name for name in gemm8._native.SCHEMAS if not name.endswith("candidates")}
    for operator, arguments in recorder.calls.items():
        torch.library.opcheck(operator, arguments)


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["gemm8, torch", "torch, gemm8"])
def test_the_order_of_imports_does_not_matter(imports):
    program = (
        f"import {imports}\n"
        "quantize = torch.compile(lambda x: gemm8.quantize(x, 'int8')[0], fullgraph=True, backend='eager')\n"
        "print(quantize(torch.tensor([1.0, -127])).tolist())"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "[1, -127]\n"
