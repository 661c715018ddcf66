"""``grouped_mm`` on equal groups, as a share of the speed of the dense product with as many rows."""

from collections.abc import Iterator, Sequence

import torch
from expert_layer import stack
from layer import SUITES, Layer, real
from ratios import compare, summarize
from timing import Row

import gemm8

SUITE_NAMES = ("fp8-fast", "fp8", "int8", "fp8-block")
STACKS = [(8, 4096, 4096), (8, 14336, 4096), (16, 7168, 2048), (32, 1536, 2048)]  # groups, N, K
GROUP_ROWS = [512, 2048]


def measure(suite: str, groups: int, rows: int, n: int, k: int) -> Row:
    layer = Layer(SUITES[suite], (groups * rows, n, k))
    w, scale_w = stack(layer.suite.dtype, layer.suite.scales, groups, n, k)
    ends = rows * torch.arange(1, groups + 1, dtype=torch.int32)
    inputs, owners = real(layer.a, layer.scale_a)[layer.sampled], layer.sampled // rows
    layer.expected = torch.cat(
        [inputs[owners == group] @ real(w[group], scale_w[group]).t() for group in range(groups)]
    )
    layer.bias = None
    torch.cuda.synchronize()

    def call(_: int) -> object:
        return gemm8.grouped_mm(layer.a, w, layer.scale_a, scale_w, ends, **layer.options())

    return compare(f"grouped_mm, {suite}", layer, layer, call, f"{groups} groups of {rows}") | {"groups": groups}


def run(suites: Sequence[str]) -> Iterator[Row]:
    found = [measure(suite, groups, rows, n, k) for suite in suites for groups, n, k in STACKS for rows in GROUP_ROWS]
    stack.cache_clear()
    summarize(found)
    yield from found
