"""The library's tier on this card: against cuBLASLt alone for tensor scales, and against mma.sync for the others."""

from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

import torch
from layer import BF16, LLAMA, SUITES, Layer, Shape
from timing import Call, Row, race

import gemm8

TURN_MS = 1.0
TOKENS = {"decode": [16], "batch": [256], "prefill": [1024, 4096, 8192]}


def library_alone(layer: Layer, copy: int) -> torch.Tensor:
    """PyTorch hands tensor scales straight to cuBLASLt."""
    operands = layer.a, layer.w[copy].t(), layer.scale_a, layer.scale_w, layer.bias
    return torch._scaled_mm(*operands, out_dtype=BF16, use_fast_accum=layer.suite.fast_accum, out=layer.out)


def compare(suite: str, group: str, shape: Shape) -> Row:
    layer = Layer(SUITES[suite], shape)
    names = layer.candidates()
    other: Call = partial(library_alone, layer)
    rival = "cuBLASLt alone"
    if suite != "fp8-tensor":
        rival = next(name for name in names if name.startswith("sm80."))
        other = partial(layer.run, kernel=rival)
    library = next(name for name in names if name.startswith("cublaslt"))
    tier = partial(layer.run, kernel=library)
    right = layer.is_right(tier(0))
    us = race({"tier": tier, "other": other}, layer.calls, TURN_MS)
    ratio = us["other"] / us["tier"]
    print(f"{suite:11} {shape!s:21} {library:18} {us['tier']:8.1f} us {ratio:5.2f}x {rival} {'' if right else 'WRONG'}")
    return {"case": f"{suite} {group}", "shape": shape, "us": us, "ratio": ratio, "right": right}


def run() -> Iterator[Row]:
    if gemm8.gpu_tier(torch.cuda.current_device()) != "library":
        print("skipped: set GEMM8_TIER=library")
        return
    suites = ["fp8-tensor", "fp8", "int8"] if torch.cuda.get_device_capability() >= (8, 9) else ["int8"]
    for suite in suites:
        for group, tokens in TOKENS.items():
            rows = [compare(suite, group, (m, n, k)) for n, k in LLAMA for m in tokens]
            ratios = [row["ratio"] for row in rows]
            print(f"{suite} {group}: geometric mean {geometric_mean(ratios):.3f}, worst {min(ratios):.3f}")
            yield from rows
