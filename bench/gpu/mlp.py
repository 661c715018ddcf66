"""``mlp`` against gemm8's own three steps: a product, ``silu_mul_quantize``, and another product."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import Literal

import torch
from layer import SUITES, Layer
from timing import Row, race

import gemm8

SIDES = [(4096, 14336), (8192, 3584)]  # H and I: Llama-3-8B's, and Llama-3-70B's on one of eight ranks
TOKENS = (64, 512, 4096)
TOLERANCE = 0.06  # the two may round the hidden values by different scales


def measure(suite: str, tokens: int, hidden: int, inner: int) -> Row:
    first = Layer(SUITES[suite], (tokens, 2 * inner, hidden), most_copies=4)
    second = Layer(SUITES[suite], (tokens, hidden, inner), most_copies=4)
    granularity: Literal["group", "row"] = "group" if first.suite.scales == "block" else "row"
    first.bias = second.bias = None

    def in_steps(copy: int) -> torch.Tensor:
        gate, up = first.run(copy).chunk(2, dim=1)
        second.a, second.scale_a = gemm8.silu_mul_quantize(gate, up, "fp8", granularity)
        return second.run(copy)

    def fused(copy: int) -> torch.Tensor:
        weights = first.w[copy], first.scale_w, second.w[copy], second.scale_w
        result: torch.Tensor = gemm8.mlp(first.a, *weights, scale_x=first.scale_a, constant_weight=True)
        return result

    expected = in_steps(0).float()
    right = bool((fused(0) - expected).norm() < TOLERANCE * expected.norm())
    us = race({"steps": in_steps, "mlp": fused}, min(first.calls, second.calls))
    speedup, shape = us["steps"] / us["mlp"], (tokens, hidden, inner)
    print(f"{suite:10} {shape!s:21} {us['mlp']:8.2f} us, {speedup:.3f}x", "" if right else "WRONG RESULT")
    torch.cuda.empty_cache()
    return {"suite": suite, "shape": shape, "us": us, "speedup": speedup, "right": right}


def run() -> Iterator[Row]:
    for suite in "fp8", "fp8-block":
        rows = [measure(suite, tokens, *sides) for sides in SIDES for tokens in TOKENS]
        speedups = [row["speedup"] for row in rows]
        print(f"{suite}: {geometric_mean(speedups):.3f}x the three steps, worst {min(speedups):.3f}x")
        yield from rows
