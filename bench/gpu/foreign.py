"""Decode products as an engine runs them: each follows a kernel that does not trigger a dependent launch."""

from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

import torch
from layer import LLAMA, SUITES, Layer, Shape
from peers import Peers
from timing import Call, Row, fastest, race

SUITE_NAMES = ("fp8", "fp8-fast")
TOKENS = (1, 16, 64)


def measure(peers: Peers, suite: str, shape: Shape) -> Row:
    layer = Layer(SUITES[suite], shape)

    def after_foreign(call: Call | None, copy: int) -> None:
        layer.x.neg_()
        if call:
            call(copy)

    contenders: dict[str, Call] = {"gemm8": partial(after_foreign, layer.run), "alone": partial(after_foreign, None)}
    for peer, calls in peers.variants(layer).items():
        if variants := {name: partial(after_foreign, call) for name, call in calls.items()}:
            contenders[peer] = variants[fastest(variants, layer.calls)[0]]
    both_us = race(contenders, layer.calls)
    foreign_us = both_us.pop("alone")
    us = {name: time - foreign_us for name, time in both_us.items()}
    speedup = min(time for name, time in us.items() if name != "gemm8") / us["gemm8"]
    right = layer.is_right(layer.run(0))
    print(f"{suite:9} {shape!s:19} {us['gemm8']:7.2f} us, {speedup:.3f}x", "" if right else "WRONG RESULT")
    torch.cuda.empty_cache()
    return {"suite": suite, "shape": shape, "us": us, "speedup": speedup, "right": right}


def run(peers: Peers) -> Iterator[Row]:
    for suite in SUITE_NAMES:
        rows = [measure(peers, suite, (m, n, k)) for n, k in LLAMA for m in TOKENS]
        speedups = [row["speedup"] for row in rows]
        print(f"{suite}: {geometric_mean(speedups):.3f}x the fastest peer, worst {min(speedups):.3f}x")
        yield from rows
