"""INT8 with a zero point for each token, as a share of the symmetric call's speed."""

from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from layer import LLAMA, SUITES, Layer, Shape
from timing import Row, race

TURN_MS = 1.0
TOKENS = {"decode": [1, 32], "batch": [256], "prefill": [4096]}


def compare(suite: str, group: str, shape: Shape) -> Row:
    layer = Layer(SUITES[suite], shape)
    options: dict[str, Any] = {"weight_sums": layer.w[0].sum(1, dtype=torch.int32)}
    if not layer.suite.quantizes:
        options["zero_point"] = torch.randint(-20, 20, layer.scale_a.shape, dtype=torch.int32)
    us = race({"symmetric": layer.run, "asymmetric": partial(layer.run, **options)}, layer.calls, TURN_MS)
    ratio = us["symmetric"] / us["asymmetric"]
    print(f"{suite:12} {shape!s:21} {us['asymmetric']:8.2f} us against {us['symmetric']:8.2f} us {ratio:6.1%}")
    return {"case": f"{suite} {group}", "shape": shape, "us": us, "ratio": ratio}


def run() -> Iterator[Row]:
    for suite in "int8", "linear-int8":
        for group, tokens in TOKENS.items():
            rows = [compare(suite, group, (m, n, k)) for n, k in LLAMA for m in tokens]
            ratios = [row["ratio"] for row in rows]
            print(f"{suite} {group}: geometric mean {geometric_mean(ratios):.1%}, worst {min(ratios):.1%}")
            yield from rows
