"""A bad argument is named, nothing is written, and the next call works."""

import pytest
import reference as ref
import torch
from reference import FP8, INT8

import gemm8

F16, F32, F64 = torch.float16, torch.float32, torch.float64

# A tuple stands for a tensor: its type, then its shape.
GOOD = {
    "quantize": {"x": (F32, 4, 32), "dtype": "int8", "out": (INT8, 4, 32)},
    "rms_norm_quantize": {"x": (F32, 4, 32), "weight": (F32, 32), "dtype": "int8", "residual": (F32, 4, 32)},
    "silu_mul_quantize": {"gate": (F32, 4, 32), "up": (F32, 4, 32), "dtype": "int8", "out": (INT8, 4, 32)},
    "dequantize": {"codes": (INT8, 4, 32), "scale": (F32, 1), "out": (F32, 4, 32)},
    "scaled_mm": {"a": (FP8, 4, 32), "w": (FP8, 8, 32), "scale_a": (F32, 1), "scale_w": (F32, 8), "out": (F32, 4, 8)},
    "linear": {"x": (F16, 4, 32), "w": (FP8, 8, 32), "scale_w": (F32, 8, 1), "out": (F32, 4, 8)},
    "embedding": {"ids": (torch.int64, 4), "table": (F32, 9, 8), "out": (F32, 4, 8)},
}

BAD = [
    ("quantize", {"x": (F64, 4, 32)}, TypeError, "x has type float64: expected float16, bfloat16 or float32"),
    ("quantize", {"x": [1.0]}, TypeError, "x is list: expected an array"),
    ("quantize", {"x": (F32,), "out": None}, ValueError, r"x has shape \[\]"),
    ("quantize", {"dtype": "fp8"}, TypeError, "out has type int8: expected float8_e4m3fn"),
    ("quantize", {"dtype": torch.float8_e5m2}, TypeError, "dtype is float8_e5m2"),
    ("quantize", {"dtype": "uint8", "out": None}, TypeError, "dtype is uint8: expected float8_e4m3fn or int8"),
    ("quantize", {"granularity": "channel"}, ValueError, 'granularity is "channel": expected "tensor"'),
    ("quantize", {"out": (INT8, 32, 4)}, ValueError, r"out has shape \[32, 4\]: expected \[4, 32\]"),
    ("quantize", {"out_scale": (F32, 1)}, ValueError, r'out_scale has shape \[1\].*\[4, 1\] for granularity "row"'),
    ("quantize", {"scale": 0.5}, TypeError, "scale is a float: expected an array"),
    ("quantize", {"scale": (F32, 1), "out_scale": (F32, 1)}, ValueError, "both scale and out_scale"),
    ("quantize", {"scale": (F32, 1), "amax_limit": 2.0}, ValueError, "amax_limit"),
    ("quantize", {"amax_limit": 0}, ValueError, "amax_limit is 0: expected a positive"),
    ("quantize", {"amax_limit": float("nan")}, ValueError, "amax_limit is nan"),
    ("quantize", {"amax_limit": (F32, 2)}, ValueError, "amax_limit"),
    ("quantize", {"min_scale": 1e-60}, ValueError, "min_scale is 1e-60: expected a positive float32"),
    ("rms_norm_quantize", {"weight": (F32, 31)}, ValueError, r"weight has shape \[31\]: expected \[32\]"),
    ("rms_norm_quantize", {"weight": (F16, 32)}, TypeError, "weight.*float16"),
    ("rms_norm_quantize", {"eps": -1.0}, ValueError, "eps.* is -1"),
    ("rms_norm_quantize", {"granularity": "tensor"}, ValueError, "row or group"),
    ("silu_mul_quantize", {"up": (F32, 2, 2, 32)}, ValueError, r"up has shape \[2, 2, 32\]: expected \[4, 32\]"),
    ("dequantize", {"scale": (F16, 1)}, TypeError, "scale has type float16: expected float32"),
    ("dequantize", {"out": None, "out_dtype": "int8"}, TypeError, "out_dtype is int8"),
    ("scaled_mm", {"a": (INT8, 4, 32)}, TypeError, "a has type int8, but w"),
    ("scaled_mm", {"w": (FP8, 32, 8)}, ValueError, r"w has shape \[32, 8\], but a is \[4, 32\]: expected \[N, 32\]"),
    ("scaled_mm", {"w": (FP8, 1, 8, 32)}, ValueError, r"w has shape \[1, 8, 32\]: expected \[N, K\]"),
    ("scaled_mm", {"w": None, "out": None}, TypeError, "w is NoneType: expected an array"),
    ("scaled_mm", {"scale_a": None}, TypeError, "scale_a is None: expected an array"),
    ("scaled_mm", {"scale_w": (F32, 1, 8)}, ValueError, r"scale_w has shape \[1, 8\].*one element, \[8, 1\]"),
    ("scaled_mm", {"granularity_w": "tensor"}, ValueError, "scale_w.*one element for granularity"),
    ("scaled_mm", {"bias": (F32, 4, 8)}, ValueError, r"bias has shape \[4, 8\]: expected \[8\]"),
    ("scaled_mm", {"out": (F32, 8, 4)}, ValueError, r"out has shape \[8, 4\]: expected \[4, 8\]"),
    ("scaled_mm", {"kernel": "fastest"}, ValueError, "fastest"),
    ("scaled_mm", {"kernel": 3}, TypeError, "kernel is an int: expected a str"),
    ("scaled_mm", {"fast_accum": "no"}, TypeError, "fast_accum is a str: expected a bool"),
    ("linear", {"x": (FP8, 4, 32), "out": None}, TypeError, "x has type float8_e4m3fn"),
    ("linear", {"scale_x": (F32, 3)}, ValueError, r"scale_x has shape \[3\], but x is \[4, 32\]"),
    ("linear", {"granularity_a": "tensor", "batch_invariant": True}, ValueError, "batch_invariant"),
    ("linear", {"x": (F16, 4, 256), "w": (FP8, 2, 256), "scale_w": (F32, 1, 2), "out": None}, ValueError, "rows or bl"),
    ("embedding", {"ids": (F32, 4)}, TypeError, "ids has type float32: expected int32 or int64"),
    ("embedding", {"table": (INT8, 9, 8)}, TypeError, "scale is None"),
    ("embedding", {"scale": (F32, 1)}, ValueError, "scale"),
    ("embedding", {"check_ids": 7}, ValueError, "7 at position 0"),
    ("embedding", {"first_id": 0.5}, TypeError, "first_id is a float"),
]


def build(arguments, device):
    return {
        name: torch.full(value[1:], 7.0).to(value[0]).to(device) if isinstance(value, tuple) else value
        for name, value in arguments.items()
    }


@pytest.mark.parametrize(("operator", "change", "error", "message"), BAD, ids=[f"{bad[0]}: {bad[3]}" for bad in BAD])
def test_bad_argument(device, operator, change, error, message):
    arguments = build(GOOD[operator] | change, device)
    with pytest.raises(error, match=f"^{operator}: .*{message}"):
        getattr(gemm8, operator)(**arguments)
    assert all((ref.numbers(value) == 7).all() for value in arguments.values() if torch.is_tensor(value))
    getattr(gemm8, operator)(**build(GOOD[operator], device))


def test_an_output_that_overlaps(device):
    w, scale_w = gemm8.quantize(torch.randn(32, 32, device=device), INT8)
    x = torch.ones(4, 32, device=device)
    with pytest.raises(ValueError, match=r"out.*overlap"):
        gemm8.linear(x, w, scale_w, out=x)
    with pytest.raises(ValueError, match="out"):
        gemm8.linear(x, w, scale_w, out=torch.ones(1, 32, device=device).expand(4, 32))
    batch = torch.ones(2, 4, 32, device=device)
    with pytest.raises(ValueError, match="out"):
        gemm8.linear(batch, w, scale_w, out=x.expand(2, 4, 32))
    assert (x == 1).all()


@pytest.mark.parametrize("unreadable", [lambda x: x.to("meta"), lambda x: x.to_sparse()], ids=["meta", "sparse"])
def test_a_tensor_without_plain_memory(unreadable):
    with pytest.raises(ValueError, match="dequantize: scale cannot be read"):
        gemm8.dequantize(torch.ones(2, 2, dtype=INT8), unreadable(torch.ones(1)))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("operator", GOOD)
def test_a_lazily_negated_view(device, operator):
    """Imaginary parts are taken, but not those of a conjugate: they would be read with the wrong sign."""
    run = getattr(gemm8, operator)
    expected = build(GOOD[operator], device)
    run(**expected)
    for name, value in build(GOOD[operator], device).items():
        if torch.is_tensor(value) and value.dtype in (F16, F32):
            z = torch.view_as_complex(torch.stack([-value, value], -1))
            with pytest.raises(ValueError, match=f"^{operator}: {name} cannot be .*resolve_neg"):
                run(**build(GOOD[operator], device) | {name: z.conj().imag})
            arguments = build(GOOD[operator], device) | {name: z.imag}
            run(**arguments)
            written = "out" if "out" in arguments else "residual"
            ref.assert_identical(arguments[written].contiguous(), expected[written])


def test_every_argument_on_the_wrong_device(gpu):
    for operator, arguments in GOOD.items():
        for name, value in build(arguments, "cpu").items():
            if torch.is_tensor(value):
                with pytest.raises(ValueError, match=f"(?=.*{name} is on cpu).*cuda:0"):
                    getattr(gemm8, operator)(**build(arguments, gpu) | {name: value})


@pytest.mark.parametrize("threads", [-1, 2**32 + 1])
def test_a_bad_number_of_threads(threads):
    with pytest.raises(ValueError, match=f"threads is {threads}"):
        gemm8.set_threads(threads)
