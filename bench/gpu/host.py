"""What an eager call costs the host. The layer is so small that the GPU is never the one waited for."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch
from layer import FP8, SUITES, Layer
from timing import Row
from torch.nn import functional

import gemm8

CALLS = 200  # few enough that the driver's queue never fills
TURNS = 21


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def run() -> Iterator[Row]:
    layer = Layer(SUITES["fp8"], (16, 256, 256))
    x, a, w, dense, bias, out = layer.x, layer.a, layer.w[0], layer.dense, layer.bias, layer.out
    scale_a, scale_w, ids = layer.scale_a, layer.scale_w, torch.arange(10)
    calls: dict[str, Callable[[], object]] = {
        "torch.nn.functional.linear": lambda: functional.linear(x, dense, bias),
        "gemm8.linear": lambda: gemm8.linear(x, w, scale_w, bias),
        "gemm8.linear, out=": lambda: gemm8.linear(x, w, scale_w, bias, out=out),
        "gemm8.scaled_mm": lambda: gemm8.scaled_mm(a, w, scale_a, scale_w, bias),
        "gemm8.quantize": lambda: gemm8.quantize(x, FP8),
        "torch.nn.functional.embedding": lambda: functional.embedding(ids, dense),
        "gemm8.embedding": lambda: gemm8.embedding(ids, dense),
    }
    torch.set_default_device(None)  # a default device is a function mode, which slows PyTorch's calls alone
    turns = [{name: microseconds(call) for name, call in calls.items()} for _ in range(TURNS)]
    torch.set_default_device("cuda")
    for name in calls:
        us = statistics.median(turn[name] for turn in turns)
        print(f"{name:32} {us:6.2f} us")
        yield {"case": name, "us": us}
