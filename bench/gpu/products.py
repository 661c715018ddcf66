"""Products against the fastest of cuBLASLt, CUTLASS, DeepGEMM and PyTorch, shape by shape, on a Hopper GPU."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import geometric_mean

import torch
from layer import SUITES, Layer, Shape
from peers import PEERS, Peers
from timing import Call, Replay, Row, fastest, race
from torch.nn import functional


def best_peers(peers: Peers, layer: Layer, names: Sequence[str] = PEERS) -> dict[str, Call]:
    found = peers.variants(layer, names)
    return {peer: calls[fastest(calls, layer.calls)[0]] for peer, calls in found.items() if calls}


def measure(peers: Peers, suite: str, shape: Shape, turn_ms: float) -> Row:
    m, n, k = shape
    layer = Layer(SUITES[suite], shape)
    right = layer.is_right(layer.run(0))
    replay = Replay(layer.run, layer.calls)
    layer.out.zero_()
    replay.graph.replay()
    right = layer.is_right(layer.out) and right

    dense = [layer.dense.clone() for _ in layer.w]
    contenders = best_peers(peers, layer)
    contenders |= {"gemm8": layer.run, "bf16": lambda copy: functional.linear(layer.x, dense[copy], layer.bias)}
    if m <= 64:
        contenders["unpromised"] = partial(layer.run, constant_weight=False)
    if layer.suite.scales == "block" and m % 4:  # cuBLASLt's callers pad M
        contenders |= best_peers(peers, Layer(layer.suite, (m + -m % 4, n, k)), ("cublaslt", "torch"))
    us = race(contenders, layer.calls, turn_ms)
    print(
        f"{suite:12} {shape!s:21}",
        *(f"{name} {time:.2f}" for name, time in us.items()),
        "" if right else "WRONG RESULT",
    )
    peer_us = min((us[peer] for peer in PEERS if peer in us), default=None)
    return {"suite": suite, "shape": shape, "us": us, "best_peer_us": peer_us, "right": right}


def summary(suite: str, group: str, rows: Sequence[Row]) -> str:
    speedups = {row["shape"]: row["best_peer_us"] / row["us"]["gemm8"] for row in rows}
    worst = min(speedups, key=speedups.__getitem__)
    line = f"{suite:12} {group:8} {geometric_mean(speedups.values()):.3f}x, worst {speedups[worst]:.3f}x at {worst}"
    line += f"; over bf16 {geometric_mean(row['us']['bf16'] / row['us']['gemm8'] for row in rows):.2f}x"
    if unpromised := [row["best_peer_us"] / row["us"]["unpromised"] for row in rows if "unpromised" in row["us"]]:
        line += f"; without constant_weight {geometric_mean(unpromised):.3f}x"
    return line


def run(peers: Peers, suites: Sequence[str], groups: Mapping[str, Sequence[Shape]], turn_ms: float) -> Iterator[Row]:
    # On other shapes cuBLASLt needs its block scales padded.
    block_shapes = [(m, n, k) for shapes in groups.values() for m, n, k in shapes if not (n % 128 or k % 512)]
    lines = []
    for suite in suites:
        if blocks := SUITES[suite].scales == "block":
            peers.precompile(block_shapes)
        for group, shapes in groups.items():
            taken = [shape for shape in shapes if shape in block_shapes or not blocks]
            rows = [measure(peers, suite, shape, turn_ms) | {"group": group} for shape in taken]
            yield from rows
            torch.cuda.empty_cache()  # the pools of dead graphs would fill the card
            if rivalled := [row for row in rows if row["best_peer_us"]]:
                lines.append(summary(suite, group, rivalled))
    print("geometric mean of the speed-up over the fastest peer of each shape", *lines, sep="\n")
