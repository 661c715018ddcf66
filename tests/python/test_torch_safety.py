"""Parts of PyTorch that would not see a call: autograd, tracers and tensors without memory. And forked children."""

import os
import subprocess
import sys

import pytest
import reference as ref
import torch
from reference import FP8, INT8
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import gemm8

W, SCALE = gemm8.quantize(torch.eye(16), INT8)
ONES, IDS = torch.ones(16), torch.zeros(4, 1, dtype=torch.int32)
MLP = W, SCALE, W[:, :8], SCALE
MOE = [each[None] for each in MLP]
FIXED = torch.linspace(-1, 1, 64).view(4, 16)

# Each takes [4, 16] floats by another argument.
CALLS = {
    "linear": lambda x: gemm8.linear(x, W, SCALE),
    "bias": lambda x: gemm8.linear(FIXED, W, SCALE, x[0]),
    "out": lambda x: gemm8.linear(x, W, SCALE, out=torch.empty(4, 16)),
    "norm": lambda x: gemm8.linear(FIXED, W, SCALE, norm=gemm8.RmsNorm(x[0])),
    "residual": lambda x: gemm8.mlp(FIXED, *MLP, norm=gemm8.RmsNorm(ONES), residual=x)[1],
    "quantize": lambda x: gemm8.dequantize(*gemm8.quantize(x, FP8)),
    "rms_norm_quantize": lambda x: gemm8.dequantize(*gemm8.rms_norm_quantize(FIXED, ONES, FP8, residual=x * 1)),
    "silu_mul_quantize": lambda x: gemm8.dequantize(*gemm8.silu_mul_quantize(FIXED, x, INT8)),
    "scaled_mm": lambda x: gemm8.scaled_mm(W[:4], W, x[:, :1], SCALE),
    "batched_mm": lambda x: gemm8.batched_mm(W[None, :4], W[None], x[None, :, :1], SCALE[None])[0],
    "embedding": lambda x: gemm8.embedding(IDS[:, 0], x),
    "topk_weights": lambda x: gemm8.moe(FIXED, *MOE, IDS, x[:, :1]),
    "logits": lambda x: gemm8.moe(FIXED, *MOE, router=gemm8.Router(1, x[:, :2], renormalize=False)),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def assert_refuses_backward(call, expected):
    x = FIXED.clone().requires_grad_()
    y = call(x)
    ref.assert_identical(y, expected)
    with pytest.raises(NotImplementedError, match="no gradient"):
        (x + y).sum().backward()
    with torch.no_grad():
        assert not call(x).requires_grad


@each_call
def test_a_backward_pass_raises(call):
    assert_refuses_backward(call, call(FIXED))


@pytest.mark.parametrize("name", ["linear", "residual", "quantize"])
def test_a_compiled_backward_pass_raises(name):
    assert_refuses_backward(torch.compile(CALLS[name], fullgraph=True, backend="aot_eager"), CALLS[name](FIXED))


def test_a_parameter_is_quantized_into_plain_tensors_and_static_codes_refuse_at_once():
    weight = torch.nn.Parameter(FIXED.clone())
    assert not gemm8.quantize(weight, FP8)[1].requires_grad
    assert not gemm8.quantize(weight, FP8, scale=ONES[:1])[0].requires_grad
    with pytest.raises(NotImplementedError, match=r"^quantize: an input needs a gradient"):
        gemm8.quantize(weight * 2, FP8, scale=ONES[:1])


@each_call
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_call(call, pre_dispatch):
    traced = make_fx(call, pre_dispatch=pre_dispatch)(torch.randn(4, 16))
    ref.assert_identical(traced(FIXED), call(FIXED))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_trace_is_refused():
    with pytest.raises(NotImplementedError, match=r"^linear: torch\.jit\.trace"):
        torch.jit.trace(CALLS["linear"], FIXED)


@pytest.fixture(scope="module")
def distribute():
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield lambda tensor: DTensor.from_local(tensor, DeviceMesh("cpu", [0]), [Replicate()])
    torch.distributed.destroy_process_group()


@each_call
def test_a_dtensor_is_refused(call, distribute):
    with pytest.raises(ValueError, match="a DTensor has no memory of its own"):
        call(distribute(FIXED))


def test_other_tensors_without_memory_are_refused(distribute):
    for w in (
        distribute(W),
        distribute(W)[8:],
        W.to("meta"),
        W.to_sparse(),
        torch._efficientzerotensor(16, 16, dtype=INT8),
    ):
        for x in FIXED, FIXED.numpy():
            with pytest.raises(ValueError, match=r"^linear: w "):
                gemm8.linear(x, w, SCALE[: len(w)])
    with pytest.raises(ValueError, match=r"^linear: the input is on the meta device"):
        CALLS["linear"](FIXED.to("meta"))


@each_call
def test_a_tangent_is_refused(call):
    expected, traced = call(FIXED), make_fx(call)(FIXED)
    with forward_ad.dual_level():
        ref.assert_identical(call(FIXED), expected)
        for each in (call, traced):
            with pytest.raises(NotImplementedError, match="no gradient"):
                each(forward_ad.make_dual(FIXED, FIXED))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.jacfwd, torch.func.functionalize])
def test_a_function_transform_is_refused(transform, compiled):
    call = transform(lambda x: CALLS["linear"](x).sum())
    torch.compiler.reset()
    with pytest.raises(NotImplementedError, match=r"^linear: .*torch\.func"):
        (torch.compile(call, backend="aot_eager") if compiled else call)(FIXED)


@pytest.mark.slow
def test_a_forked_child_computes():
    program = """if True:
        import multiprocessing, gemm8, numpy
        x = numpy.random.rand(512, 512).astype("float32")
        weight = gemm8.quantize(x, "int8")
        def product():
            return gemm8.linear(x, *weight)
        expected = product()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert (pool.apply_async(product).get(60) == expected).all()
    """
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"OMP_NUM_THREADS": "2"}, check=True)
