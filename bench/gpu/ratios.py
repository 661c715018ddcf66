"""What awkward shapes, layouts and options cost, as a share of the plain call's speed."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import geometric_mean

import torch
from layer import BF16, LLAMA, SUITES, Layer, Shape
from timing import Call, Row, fastest, race

TURN_MS = 0.5


def off_by_one(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that starts one element past an aligned address."""
    return torch.empty(tensor.numel() + 1, dtype=tensor.dtype)[1:].view(tensor.shape).copy_(tensor)


def compare(case: str, plain: Layer, layer: Layer, call: Call, note: str = "") -> Row:
    result = call(0)
    right = isinstance(result, torch.Tensor) and layer.is_right(result)
    us = race({"plain": plain.run, "this": call}, min(plain.calls, layer.calls), TURN_MS)
    ratio = us["plain"] / us["this"]
    times = f"{us['this']:9.2f} us against {us['plain']:9.2f} us {ratio:5.0%}"
    print(f"{case:26} {layer.shape!s:21} {times} {note} {'' if right else 'WRONG RESULT'}")
    return {"case": case, "shape": layer.shape, "us": us, "ratio": ratio, "right": right}


def summarize(rows: Sequence[Row]) -> None:
    for case in dict.fromkeys(row["case"] for row in rows):
        ratios = [row["ratio"] for row in rows if row["case"] == case]
        print(f"{case:26} geometric mean {geometric_mean(ratios):.0%}, worst {min(ratios):.0%}")


def odd_sizes(suite: str) -> Iterator[Row]:
    for m in (16, 64, 256, 512, 1500, 2048):
        for side, n, k in (("N", 50257, 1024), ("N", 13653, 5120), ("K", 4096, 4099), ("K", 5120, 13653)):
            plain = Layer(SUITES[suite], (m, round(n / 128) * 128, round(k / 128) * 128))
            layer = Layer(SUITES[suite], (m, n, k))
            yield compare(f"odd {side}, {suite}", plain, layer, layer.run, layer.candidates()[0])


def misalignments() -> Iterator[Row]:
    for shape in [(m, n, k) for n, k in ((4096, 4096), (14336, 4096)) for m in (16, 256, 2048)]:
        plain, layer = Layer(SUITES["fp8"], shape), Layer(SUITES["fp8"], shape)
        out = off_by_one(torch.empty(shape[:2], dtype=BF16))
        yield compare("unaligned output", plain, layer, partial(layer.run, out=out))
        yield compare("misaligned activation", plain, layer, partial(layer.run, a=off_by_one(layer.a)))
        layer.w = [off_by_one(w) for w in layer.w]
        torch.cuda.synchronize()
        yield compare("misaligned weight", plain, layer, layer.run, layer.candidates()[0])


def portable_kernel(shape: Shape) -> Row:
    """The best mma.sync kernel against the default, which on Hopper uses wgmma."""
    layer = Layer(SUITES["int8"], shape)
    group = "decode" if shape[0] <= 64 else "prefill"
    names = [name for name in layer.candidates() if name.startswith(f"sm80.{group}")]
    best, times = fastest({name: partial(layer.run, kernel=name) for name in names}, layer.calls)
    note = f"{best}; the estimate's pick, {names[0]}, takes {times[names[0]] / times[best]:.2f}x"
    return compare(f"mma.sync INT8 {group}", layer, layer, partial(layer.run, kernel=best), note) | {"kernels": times}


def batch_invariance(shape: Shape) -> Row:
    layer = Layer(SUITES["fp8"], shape)
    return compare("batch_invariant", layer, layer, partial(layer.run, batch_invariant=True))


def run() -> Iterator[Row]:
    rows = [row for suite in ("fp8", "fp8-fast", "int8", "fp8-block") for row in odd_sizes(suite)]
    rows += misalignments()
    rows += [portable_kernel((m, n, k)) for n, k in LLAMA for m in (1, 16, 64, 4096)]
    rows += [batch_invariance((m, n, k)) for n, k in LLAMA for m in (1, 32, 256, 4096)]
    summarize(rows)
    yield from rows
