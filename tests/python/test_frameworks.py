"""Arrays that are not PyTorch's."""

import subprocess
import sys

import numpy as np
import pytest
import reference as ref
import torch
from reference import INT8

import gemm8
from gemm8.compat import fastdeploy


class Foreign:
    """An array of a library that gemm8 does not know."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")


def layer(to_array, to_numpy):
    """Every operator on a library's arrays gives that library's arrays, with the bits that PyTorch's would have."""
    inputs = torch.randn(2, 5, 200), torch.randn(24, 200), torch.randn(24), torch.tensor([[3, 99], [0, 23]])

    def run(x, dense, bias, ids):
        w, scale_w = gemm8.quantize(dense, "int8")
        a, scale_a = gemm8.quantize(x[:, 1:], "int8")
        return [
            gemm8.linear(x, w, scale_w, bias),
            gemm8.linear(x[:, 1:], w, scale_w, out_dtype="float16"),
            gemm8.scaled_mm(a, w, scale_a, scale_w, out_dtype="float32"),
            gemm8.dequantize(a, scale_a, "float32"),
            gemm8.embedding(ids, w, scale_w, out_dtype="float32"),
            *gemm8.quantize(x, "int8", "tensor"),
        ]

    arrays = [to_array(tensor.numpy()) for tensor in inputs]
    for got, expected in zip(run(*arrays), run(*inputs), strict=True):
        assert type(got) is type(arrays[0])
        np.testing.assert_array_equal(to_numpy(got), expected.numpy(), strict=True)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "to_array", [np.copy, np.asfortranarray, read_only, lambda array: np.flip(np.flip(array).copy())]
)
def test_numpy(to_array):
    layer(to_array, np.asarray)


def test_numpy_lacks_some_types():
    x = np.ones((2, 4), np.float32)
    codes, scale = gemm8.quantize(x, np.int8)
    assert gemm8.scaled_mm(codes, codes, scale, scale).dtype == np.float32
    with pytest.raises(TypeError, match="NumPy has no float8_e4m3fn"):
        gemm8.quantize(x, "fp8")
    with pytest.raises(TypeError, match="NumPy has no bfloat16"):
        gemm8.dequantize(codes, scale, "bfloat16")
    with pytest.raises(ValueError, match="out cannot be written"):
        gemm8.dequantize(codes, scale, out=read_only(x))
    with pytest.raises(ValueError, match="x cannot be read"):
        gemm8.quantize(x.astype(">f4"), "int8")


def test_a_result_is_of_the_first_inputs_kind():
    x = torch.randn(3, 40)
    w, scale_w = gemm8.quantize(torch.randn(5, 40), INT8)
    expected = gemm8.linear(x, w, scale_w)
    ref.assert_identical(gemm8.linear(x, read_only(w.numpy()), scale_w.numpy()), expected)
    np.testing.assert_array_equal(gemm8.linear(x.numpy(), w, scale_w), expected.numpy(), strict=True)


def test_other_dlpack_arrays_need_out(device):
    x, out = torch.randn(3, 40, device=device), torch.zeros(3, 5, device=device)
    w, scale_w = gemm8.quantize(torch.randn(5, 40, device=device), INT8)
    with pytest.raises(TypeError, match=r"x is Foreign.*pass out="):
        gemm8.linear(Foreign(x), w, scale_w)
    gemm8.linear(Foreign(x), Foreign(w), scale_w, out=out)
    ref.assert_identical(out, gemm8.linear(x, w, scale_w))


def test_only_other_dlpack_arrays():
    x, out = np.ones((2, 3, 4), np.float32), np.zeros((2, 3, 5), np.float32)
    weight = Foreign(np.ones((5, 4), np.int8)), Foreign(read_only(np.ones(1, np.float32)))
    gemm8.linear(Foreign(x), *weight, out=Foreign(out))
    np.testing.assert_allclose(out, 4, rtol=1e-6)
    with pytest.raises(ValueError, match="make it contiguous"):
        gemm8.linear(Foreign(x[:, 1:]), *weight, out=np.zeros((2, 2, 5), np.float32))


def test_without_pytorch():
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "import numpy, gemm8, gemm8.compat.fastdeploy\n"
        "print(gemm8.quantize(numpy.float32([[1, -127]]), 'int8')[0].tolist())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[[1, -127]]\n"


def test_cupy(cupy):
    layer(cupy.asarray, cupy.asnumpy)


def test_cupy_current_stream(cupy):
    """Only work on the current stream is captured, and a captured call runs when its graph does."""
    codes, scale, out = cupy.ones((4, 64), "int8"), cupy.ones(1, "float32"), cupy.zeros((4, 64), "float32")
    gemm8.dequantize(codes, scale)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        gemm8.dequantize(codes, scale, out=out)
        graph = stream.end_capture()
        assert (out == 0).all()
        graph.launch(stream)
        assert (out == 1).all()


def keep_busy():
    torch.cuda._sleep(100_000_000)


def test_a_guests_queued_writes_come_before_the_call(gpu, cupy):
    scale, theirs = torch.ones(1, device=gpu), cupy.zeros((4, 64), "int8")
    ours, out = torch.zeros(4, 64, dtype=INT8, device=gpu), torch.zeros(4, 64, device=gpu)
    their_scale, their_out = cupy.ones(1, "float32"), cupy.zeros((4, 64), "float32")
    torch_stream, cupy_stream = torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    for value in 1, 2:  # the first round loads the kernels, which waits for the device
        torch.cuda.synchronize()
        with torch.cuda.stream(torch_stream), cupy_stream:
            with torch.cuda.stream(torch.cuda.ExternalStream(cupy_stream.ptr)):
                keep_busy()
            their_scale.fill(value)
            ours.fill_(value)
            gemm8.dequantize(ours, their_scale, out=out)
            assert (out == value * value).all()

            theirs.fill(value)
            keep_busy()
            scale.fill_(value)
            gemm8.dequantize(theirs, scale, out=their_out)
            assert (their_out == value * value).all()


def test_a_guest_sees_the_result_that_it_was_given(gpu, cupy):
    codes, scale, out = torch.zeros(4, 64, dtype=INT8, device=gpu), torch.ones(1, device=gpu), cupy.zeros((4, 64), "f")
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        for value in 1, 2:
            torch.cuda.synchronize()
            keep_busy()
            gemm8.dequantize(codes.fill_(value), scale, out=out)
            assert (out == value).all()


def test_a_guest_in_a_graph(gpu, cupy):
    codes, scale, graph = torch.ones(4, 64, dtype=INT8, device=gpu), cupy.full(1, 3, "f"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = gemm8.dequantize(codes, scale)
    graph.replay()
    assert (out == 3).all()


def test_a_workspace_that_cannot_be_had_raises_the_frameworks_error(device):
    """The codes of these 2^46 elements need a workspace, while the input and the result are small."""
    x, w = torch.ones(1, 1, device=device).expand(2**20, 2**26), torch.ones(1, 1, device=device).to(ref.FP8)
    error = torch.OutOfMemoryError if device == "cuda" else RuntimeError
    with pytest.raises(error, match=r"[Tt]ried to allocate"):
        gemm8.linear(x, w.expand(1, 2**26), x[0, :1])
    if device == "cuda":
        with pytest.raises(error), gemm8.autotune():
            gemm8.linear(x, w.expand(1, 2**26), x[0, :1])


def test_numpys_own_error_comes_through(monkeypatch):
    class ExhaustedError(MemoryError):
        pass

    def refuse(*_):
        raise ExhaustedError

    x, w, out = np.ones((2, 4), np.float32), np.ones((3, 4), np.int8), np.zeros((2, 3), np.float32)
    monkeypatch.setattr(np, "empty", refuse)
    with pytest.raises(ExhaustedError):
        gemm8.linear(x, w, x[0, :1], out=out)


def test_paddle(paddle):
    layer(paddle.to_tensor, lambda tensor: tensor.numpy())


@pytest.mark.parametrize("by_token", [False, True])
@pytest.mark.parametrize("padding", [None, 17])
def test_fastdeploy_on_paddle(paddle, by_token, padding):
    def run(x, dense, bias, bfloat16):
        w, scale_w = fastdeploy.scaled_fp8_quant(dense, use_per_token_if_dynamic=True)
        a, scale_a = fastdeploy.scaled_fp8_quant(x, None, padding, 2.0, by_token)
        return fastdeploy.cutlass_scaled_mm(a, w, scale_a, scale_w.reshape([1, -1]), bfloat16, bias)[:5]

    inputs = [torch.randn(shape).bfloat16() for shape in ((5, 96), (24, 96), (24,))]
    tensors = [paddle.to_tensor(x.float().numpy(), stop_gradient=False).astype("bfloat16") for x in inputs]
    got = run(*tensors, paddle.bfloat16)
    assert isinstance(got, paddle.Tensor)
    assert got.dtype == paddle.bfloat16
    np.testing.assert_array_equal(got.astype("float32").numpy(), ref.numbers(run(*inputs, torch.bfloat16)))


def test_fastdeploy_on_paddle_with_16_bit_scales(paddle):
    a, b = paddle.full([2, 8], 3, "int8"), paddle.full([4, 8], -2, "int8")
    scale_a, scale_b = paddle.full([2, 1], 0.5, "bfloat16"), paddle.full([4], 0.25, "float16")
    assert (fastdeploy.cutlass_scaled_mm(a, b, scale_a, scale_b, paddle.float16).numpy() == -6).all()
