"""Whole expert layers against the fastest of vLLM's Triton kernel, DeepGEMM and PyTorch, and against the limit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean

import torch
from expert_layer import ExpertLayer, Model, stack
from expert_peers import REFUSALS, Pipeline, variants
from layer import SUITES
from operators import copy_bytes_per_us
from precompile import precompile
from timing import Row, race

# The suites that have peers, each with the suites that gemm8 alone runs beside it.
BESIDE = {"fp8-block": [], "fp8-fast": ["fp8", "int8"]}


def first_calls(wheel: Path, suite: str, model: Model, tokens: int) -> None:
    for _, _, make in variants(wheel, ExpertLayer(SUITES[suite], model, tokens, skew=0)):
        with suppress(*REFUSALS):
            make()(0)
        torch.cuda.empty_cache()


def best_peers(wheel: Path, layer: ExpertLayer) -> tuple[dict[str, Pipeline], dict[str, float], dict[str, str]]:
    """Each peer's fastest right variant, the winner first; every variant's quick time, or why it was dropped."""
    best: dict[str, Pipeline] = {}
    best_us, tried, dropped = {}, {}, {}
    for peer, name, make in variants(wheel, layer):
        try:
            us = layer.trial(pipeline := make())
        except REFUSALS as refusal:
            dropped[f"{peer} {name}"] = repr(refusal)
            continue
        if us is None:
            dropped[f"{peer} {name}"] = "wrong result"
            continue
        tried[f"{peer} {name}"] = us
        if peer not in best or us < best_us[peer]:
            best[peer], best_us[peer] = pipeline, us
    return dict(sorted(best.items(), key=lambda item: best_us[item[0]])), tried, dropped


def measure(wheel: Path | None, suite: str, model: Model, tokens: int, skew: float, rate: float, turn_ms: float) -> Row:
    layer = ExpertLayer(SUITES[suite], model, tokens, skew)
    ours = {"gemm8": layer} | {other: ExpertLayer(SUITES[other], model, tokens, skew) for other in BESIDE[suite]}
    wrong = [name for name, each in ours.items() if each.trial(each.run) is None]
    peers, tried, dropped = best_peers(wheel, layer) if wheel else ({}, {}, {})
    unglued = {"unglued": next(iter(peers.values())).products} if peers else {}
    us = race({name: each.run for name, each in ours.items()} | peers | unglued, layer.calls, turn_ms)
    us["limit"] = layer.limit_us(rate)
    times = [f"{name} {time:.2f}" for name, time in us.items()]
    print(f"{suite:10} {model!s:17} {tokens:5}", *times, *(f"WRONG RESULT of {name}" for name in wrong), flush=True)
    for name, reason in dropped.items():
        print(f"  dropped {name}: {reason[:200]}")
    row = {"suite": suite, "layer": model, "tokens": tokens, "skew": skew, "us": us, "right": not wrong}
    return row | {"best_peer_us": min((us[peer] for peer in peers), default=None), "tried": tried, "dropped": dropped}


def summary(suite: str, group: str, rows: Sequence[Row]) -> str:
    def ratio(slower: str, faster: str) -> float:
        return geometric_mean(row["us"][slower] / row["us"][faster] for row in rows)

    line = f"{suite:10} {group:8} {geometric_mean(row['us']['gemm8'] for row in rows):8.2f} us"
    line += f", {ratio('limit', 'gemm8'):.0%} of the limit"
    if all(row["best_peer_us"] for row in rows):
        speedups = {
            f"{row['tokens']} tokens of {row['layer']}": row["best_peer_us"] / row["us"]["gemm8"] for row in rows
        }
        worst, mean = min(speedups, key=speedups.__getitem__), geometric_mean(speedups.values())
        line += f"; {mean:.3f}x the fastest peer, worst {speedups[worst]:.3f}x at {worst}"
        line += f", the limit {mean * ratio('gemm8', 'limit'):.2f}x"
    if BESIDE[suite]:
        line += f"; int8 {ratio('gemm8', 'int8'):.3f}x fp8-fast, {ratio('fp8', 'int8'):.3f}x fp8"
    return line


def run(
    wheel: Path | None, suites: Sequence[str], models: Sequence[Model], groups: Mapping[str, Sequence[int]],
    skew: float, turn_ms: float,
) -> Iterator[Row]:  # fmt: skip
    """``wheel`` is the folder of vLLM's parts. Without it there are no peers."""
    group_of = {tokens: group for group, counts in groups.items() for tokens in counts}
    cases = [(suite, model, tokens) for suite in suites for model in models for tokens in group_of]
    if wheel:
        precompile(first_calls, [(wheel, *case) for case in cases])
    rate, rows = copy_bytes_per_us(), []
    print(f"microseconds, by suite, layer and tokens; the limit reads {rate / 1e3:.0f} GB/s")
    for suite, model, tokens in cases:
        rows.append(measure(wheel, suite, model, tokens, skew, rate, turn_ms) | {"group": group_of[tokens]})
        torch.cuda.empty_cache()
    stack.cache_clear()
    print("geometric means")
    for suite in suites:
        for group in groups:
            print(summary(suite, group, [row for row in rows if (row["suite"], row["group"]) == (suite, group)]))
    yield from rows
