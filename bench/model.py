"""Tokens a second of a transformers Llama of Llama-3-8B's shape, in bf16, on torch._scaled_mm and on gemm8.

Every contender has the same random weights, bf16 embedding and head, attention, cache and input, and replays one CUDA
graph a step. They take turns, so that they share one clock and one heat. The 32 layers need 60 GB of GPU memory.
"""

import argparse
import json
import re
import statistics
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from model_contenders import LLAMA_3_8B, TINY, build, random_llama

LIBRARIES = ("bf16", "_scaled_mm", "gemm8")
TREATMENTS = ("unfused", "fused")
ROUNDS = 5
TURN_SECONDS = 0.04

Step = Callable[[], object]


class Case(NamedTuple):
    name: str
    batch: int
    tokens: int  # of each sequence, in one step
    context: int  # with those tokens


@contextmanager
def surviving(what: str, failures: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception:
        failures.append(what)
        print(f"{what} failed:\n{traceback.format_exc(limit=-4)}", file=sys.stderr, flush=True)


def prepare(model: Any, inputs: dict[str, Any]) -> tuple[Step, torch.Tensor]:
    """One step of generation, and the logits that it gives."""

    def step() -> torch.Tensor:
        logits = model(**inputs, use_cache=False, logits_to_keep=1).logits
        logits.argmax(-1)
        return logits

    logits = step()
    if not logits.is_cuda:
        return step, logits
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        logits = step()
    finally:
        graph.capture_end()
    graph.replay()
    return graph.replay, logits


def seconds(step: Step, repeats: int, device: torch.device) -> float:
    if device.type == "cpu":
        begun = time.perf_counter()
        step()
        return time.perf_counter() - begun
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    step()  # keeps the GPU busy while the timed steps are queued
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / repeats


def race(steps: dict[str, Step], device: torch.device) -> dict[str, float]:
    order = list(steps)
    repeats = max(1, round(TURN_SECONDS / seconds(steps[order[0]], 1, device)))
    samples: dict[str, list[float]] = {name: [] for name in order}
    for _ in range(ROUNDS):
        for name in order:
            samples[name].append(seconds(steps[name], repeats, device))
        order = order[1:] + order[:1]
    return {name: statistics.median(times) for name, times in samples.items()}


def profile(title: str, step: Step) -> None:
    """Prints the longest kernels. Time in which kernels overlap goes to the earlier one, so the lines add up."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    times: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    reached = 0.0
    for kernel in sorted(kernels, key=lambda event: event.time_range.start):
        name = re.sub(r"void |\w+::|\(anonymous namespace\)::", "", kernel.name)[:100]
        times[name] += max(0.0, kernel.time_range.end - max(reached, kernel.time_range.start))
        calls[name] += 1
        reached = max(reached, kernel.time_range.end)
    print(f"\n{title}: {times.total():.0f} us in {calls.total()} kernels")
    for name, microseconds in times.most_common(12):
        print(f"{microseconds:9.0f} us {calls[name]:5} x  {name}")


def run(case: Case, models: dict[str, Any], arguments: argparse.Namespace, failures: list[str]) -> dict[str, Any]:
    config, device = next(iter(models.values())).config, arguments.device
    cache = (config.num_hidden_layers, 2, case.batch, config.num_key_value_heads, case.context, config.head_dim)
    inputs = {
        "input_ids": torch.randint(config.vocab_size, (case.batch, case.tokens), device=device),
        "position_ids": torch.arange(case.context - case.tokens, case.context, device=device)[None],
        "kv": torch.randn(cache, dtype=torch.bfloat16, device=device),
    }
    steps, logits = {}, {}
    for name, model in models.items():
        with surviving(f"{case.name}, {name}", failures):
            step, output = prepare(model, inputs)
            if not output.isfinite().all():
                raise ArithmeticError("the logits are not finite")
            steps[name], logits[name] = step, output.float().flatten()
    first = next(iter(logits.values()))
    results = {
        name: {
            "tokens_per_second": case.batch * case.tokens / time,
            "logits_cosine": torch.cosine_similarity(logits[name], first, 0).item(),
        }
        for name, time in race(steps, device).items()
    }
    for treatment in TREATMENTS:
        row = [results.get(f"{treatment} {library}") for library in LIBRARIES]
        speeds = [each["tokens_per_second"] if each else float("nan") for each in row]
        cells = [f"{speed:,.0f}" for speed in speeds] + [f"{speeds[-1] / speed:.2f}" for speed in speeds[:-1]]
        cosines = " / ".join(f"{each['logits_cosine']:.3f}" if each else "nan" for each in row)
        print(f"| {case.name} | {treatment} | {' | '.join(cells)} | {cosines} |", flush=True)
    if arguments.profile and device.type == "cuda":
        for name in (f"fused {library}" for library in LIBRARIES):
            with surviving(f"profile of {case.name}, {name}", failures):
                profile(f"{case.name}, {name}", steps[name])
    return results


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    layers, prompt = arguments.layers or (2 if arguments.tiny else 32), 64 if arguments.tiny else 4096
    cases = [Case(f"decode, batch {batch}", batch, 1, arguments.context) for batch in (1, 16)]
    cases.append(Case(f"prefill, {prompt} tokens", 1, prompt, prompt))
    card = torch.cuda.get_device_name() if arguments.device.type == "cuda" else "CPU"

    torch.manual_seed(0)
    dense = random_llama(TINY if arguments.tiny else LLAMA_3_8B, layers, arguments.device)
    models, results, failures = {}, {}, []
    for treatment in TREATMENTS:
        for library in LIBRARIES:
            if library == "_scaled_mm" and card == "CPU":  # it has no row scales there
                continue
            with surviving(name := f"{treatment} {library}", failures):
                models[name] = build(dense, library, treatment == "fused", arguments.fast_accum)
    setup = (
        f"{card}, torch {torch.__version__}, transformers {transformers.__version__}, {layers} layers, "
        f"context {arguments.context}, {'fast' if arguments.fast_accum else 'precise'} accumulation"
    )
    print(f"Tokens a second: {setup}\n")
    print("| case | layers | bf16 | _scaled_mm | gemm8 | over bf16 | over _scaled_mm | cosine of logits to the first |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    for case in cases:
        with surviving(case.name, failures):
            results[case.name] = run(case, models, arguments, failures)
    return {"setup": setup, "results": results, "failures": failures}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help="default: all 32; with fewer, the bf16 head weighs more")
    parser.add_argument("--context", type=int, default=1024, help="tokens in the cache while decoding")
    parser.add_argument("--fast-accum", action="store_true", help="for both FP8 contenders")
    parser.add_argument("--profile", action="store_true", help="print the longest kernels of the fused models")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--tiny", action="store_true", help="a toy shape, to try the benchmark, on a CPU if need be")
    arguments = parser.parse_args()
    if not torch.cuda.is_available() and not arguments.tiny:
        parser.error("there is no GPU: only --tiny runs on a CPU")
    arguments.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # The default stream cannot be captured.
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()) if torch.cuda.is_available() else nullcontext():
        report = measure(arguments)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2))
    return 1 if report["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
