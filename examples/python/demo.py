"""Quantizes an MLP projection of Llama-3-8B's size, and compares it with the dense layer."""

import time
from collections.abc import Callable
from functools import partial

import torch

import gemm8

N, K = 14336, 4096


def pick_device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    try:
        gemm8.quantize(torch.ones(1, device="cuda"), "int8")
    except (RuntimeError, ValueError) as error:
        print(f"Running on the CPU, because: {error}")
        return "cpu"
    return "cuda"


def microseconds(call: Callable[[], object], device: str) -> float:
    """The best of five runs. On a GPU a run is a graph of 20 calls, as a server would replay it."""
    calls, run = 1, call
    call()
    if device == "cuda":
        calls, graph = 20, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                call()
        run = graph.replay
    times = []
    for _ in range(5):
        start = time.perf_counter()
        run()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times) / calls * 1e6


def main() -> None:
    device = pick_device()
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    dense = torch.randn(N, K, dtype=dtype, device=device) / K**0.5
    weights = {name: gemm8.quantize(dense, name) for name in ("fp8", "int8")}
    where = torch.cuda.get_device_name() if device == "cuda" else f"the CPU, {gemm8.threads()} threads"
    print(f"A {N} x {K} layer on {where}, against PyTorch's in {dtype}\n")
    print(f"{'tokens':>6} {'codes':>5} {'error':>6} {'us':>9} {'dense us':>9} {'speed-up':>8} {'TOPS':>7}  kernel")
    for tokens in (1, 16, 4096 if device == "cuda" else 256):
        x = torch.randn(tokens, K, dtype=dtype, device=device)
        baseline = partial(torch.nn.functional.linear, x, dense)
        expected, dense_us = baseline().float(), microseconds(baseline, device)
        for name, (w, scale) in weights.items():
            layer = partial(gemm8.linear, x, w, scale, constant_weight=True)
            error, us = (layer() - expected).norm() / expected.norm(), microseconds(layer, device)
            kernel = gemm8.candidates(x, w, None, scale, constant_weight=True)[0]
            speed = f"{us:9.1f} {dense_us:9.1f} {dense_us / us:7.2f}x {2 * tokens * N * K / us / 1e6:7.2f}"
            print(f"{tokens:6} {name:>5} {error:6.2%} {speed}  {kernel}")


if __name__ == "__main__":
    main()
