"""The tuner's choice against the default, on other models' shapes and on odd token counts."""

from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

from layer import SUITES, Layer, Shape
from timing import Row, race

import gemm8

# A suite, and N x K of the attention's input and the MLP's output projection.
MODELS = {
    "Qwen2.5-7B": ("fp8", [(4608, 3584), (3584, 18944)]),
    "Gemma-2-9B": ("int8", [(8192, 3584), (3584, 14336)]),
    "DeepSeek-V3": ("fp8-block", [(2112, 7168), (7168, 2048)]),
}
TOKENS = [4, 48, 200, 700, 3000]


def measure(model: str, suite: str, shape: Shape) -> Row:
    layer = Layer(SUITES[suite], shape)
    gemm8.use_plan(None)
    default = layer.candidates()[0]
    with gemm8.autotune():
        layer.run(0)
    tuned = layer.candidates()[0]
    gemm8.use_plan(None)
    right = layer.is_right(layer.run(0, kernel=tuned))
    us = race({name: partial(layer.run, kernel=name) for name in (default, tuned)}, layer.calls, turn_ms=1)
    gain = us[default] / us[tuned]
    print(f"{model:12} {suite:10} {shape!s:20} {us[default]:8.2f} us, tuned {gain:.3f}x   {default} -> {tuned}")
    return {"model": model, "suite": suite, "shape": shape, "us": us, "tuned": tuned, "gain": gain, "right": right}


def run() -> Iterator[Row]:
    rows = [
        measure(model, suite, (m, n, k)) for model, (suite, layers) in MODELS.items() for n, k in layers for m in TOKENS
    ]
    gains = [row["gain"] for row in rows]
    print(f"tuned over untuned: geometric mean {geometric_mean(gains):.3f}, from {min(gains):.3f} to {max(gains):.3f}")
    yield from rows
