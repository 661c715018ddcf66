"""The ``gemm8-vllm`` command: runs a model in vLLM without gemm8 and with it, and compares the two."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any

from ._measure import PROGRESS

_VERBS = {"runs": "taken", "passes by": "passed by", "fuses": "fused", "does not fuse": "not fused"}
_LAYERS = re.compile(rf"\] gemm8 ({'|'.join(_VERBS)}) (.+?)(?: \(x(\d+)\))?: (.+)")
_WARNING = re.compile(r"vLLM runs without gemm8's .+")
_STAGE = re.compile(
    rf"(?<={PROGRESS}).+|Loading weights took \S+ seconds|Starting torch.compile|Graph capturing finished"
)
_COMPARED = 5  # of the likeliest tokens at each position

Position = dict[str, float]


class _Failure(Exception):
    pass


def _run(name: str, switch: str, request: dict[str, Any]) -> dict[str, Any]:
    """One side's answer, with the plugin's lines of its log. It has a process, and so the GPU, to itself."""
    environment = os.environ | {"GEMM8_VLLM": switch, "VLLM_LOGGING_LEVEL": "INFO", "VLLM_LOGGING_COLOR": "0"}
    ours, tail, start = [], deque[str](maxlen=40), time.monotonic()
    print(f"{name}: starting vLLM", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "request.json").write_text(json.dumps(request))
        with subprocess.Popen(
            [sys.executable, "-m", "gemm8_vllm._measure", folder],
            env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace",
        ) as process:  # fmt: skip
            for line in process.stdout or ():
                tail.append(line)
                if "gemm8" in line:
                    ours.append(line.rstrip())
                if stage := _STAGE.search(line):
                    print(f"{name}, {time.monotonic() - start:.0f} s: {stage[0]}", file=sys.stderr, flush=True)
        if not (answer := Path(folder, "answer.json")).exists():
            raise _Failure(f"{''.join(tail)}\ngemm8-vllm: the {name} run failed, and its log ends as above")
        return dict(json.loads(answer.read_text()), log=ours)


def _layers(log: list[str]) -> list[dict[str, Any]]:
    found = dict.fromkeys(match.groups() for line in log if (match := _LAYERS.search(line)))
    layers = [
        {"state": _VERBS[verb], "name": name, "count": count and int(count), "detail": detail}
        for verb, name, count, detail in found
    ]
    return sorted(layers, key=lambda layer: list(_VERBS.values()).index(layer["state"]))


def _distance(pairs: Iterable[tuple[Position, Position]]) -> dict[str, float]:
    """A likely token of the first that the second does not list counts as the second's least likely one."""
    gaps, agreed = [], []
    for first, second in pairs:
        likeliest = sorted(first, key=first.__getitem__, reverse=True)[:_COMPARED]
        gaps += [abs(first[token] - second.get(token, min(second.values()))) for token in likeliest]
        agreed.append(second.get(likeliest[0]) == max(second.values()))
    return {
        "mean": statistics.fmean(gaps),
        "largest": max(gaps),
        "same_top": statistics.fmean(agreed),
        "positions": len(agreed),
    }


def _distances(stock: dict[str, Any], ours: dict[str, Any]) -> dict[str, dict[str, float]]:
    def pairs(first: list[list[Position]], second: list[list[Position]]) -> list[tuple[Position, Position]]:
        return [pair for rows in zip(first, second, strict=True) for pair in zip(*rows, strict=False)]

    # Two decodings can be compared up to the first token in which they differ.
    shared = [
        len(list(takewhile(lambda tokens: tokens[0] == tokens[1], zip(*both, strict=True))))
        for both in zip(stock["tokens"], ours["tokens"], strict=True)
    ]
    decoded = [steps[: length + 1] for steps, length in zip(ours["decode"], shared, strict=True)]
    return {
        "prefill": _distance(pairs(stock["prefill"], ours["prefill"])),
        "decode": _distance(pairs(stock["decode"], decoded)),
        "stock's prefill against its own decode": _distance(pairs(stock["decode"], stock["prefill"])),
    }


def compare(request: dict[str, Any]) -> dict[str, Any]:
    stock = _run("stock", "0", request | {"continuations": None})
    ours = _run("gemm8", "1", request | {"continuations": stock["scores"]["tokens"]})
    layers = _layers(ours["log"])
    warnings = list(dict.fromkeys(match[0] for line in ours["log"] if (match := _WARNING.search(line))))
    if not any(layer["state"] == "taken" for layer in layers):
        warnings.append("gemm8 ran no layer. It needs an 8-bit model, and VLLM_PLUGINS, if set, must name it.")
    speeds = [
        {"phase": phase, "sequences": count, "stock": a[phase], "gemm8": b[phase], "ratio": b[phase] / a[phase]}
        for phase in ("decode", "prefill")
        for count, a, b in zip(request["sequences"], stock["speeds"], ours["speeds"], strict=True)
    ]
    return request | {
        "vllm": ours["vllm"],
        "device": ours["device"],
        "layers": layers,
        "log_probabilities": _distances(stock["scores"], ours["scores"]),
        "tokens_per_second": speeds,
        "warnings": warnings,
    }


def _table(rows: Sequence[Sequence[str]], left: int) -> str:
    """Columns after the first ``left`` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ([(str.ljust if i < left else str.rjust)(cell, widths[i]) for i, cell in enumerate(row)] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in cells)


def render(report: dict[str, Any]) -> str:
    layers = [(row["state"], row["name"], str(row["count"] or ""), row["detail"]) for row in report["layers"]]
    distances = [
        (name, f"{row['mean']:.4f}", f"{row['largest']:.3f}", f"{row['same_top']:.1%}", str(row["positions"]))
        for name, row in report["log_probabilities"].items()
    ]
    speeds = [
        (row["phase"], str(row["sequences"]), f"{row['stock']:,.0f}", f"{row['gemm8']:,.0f}", f"{row['ratio']:.3f}x")
        for row in report["tokens_per_second"]
    ]
    parts = (
        f"{report['model']} in vLLM {report['vllm']} on {report['device']}, with prompts of {report['prompt_tokens']}"
        f" tokens and {report['new_tokens']} new ones",
        _table([("layers", "name", "count", "scheme, steps or reason"), *layers], 4),
        _table([("log-probabilities differ by", "mean", "largest", "same top token", "positions"), *distances], 1),
        _table([("tokens a second", "sequences", "stock", "gemm8", "ratio"), *speeds], 1),
        *(f"warning: {warning}" for warning in report["warnings"]),
    )
    return "\n\n".join(parts)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="gemm8-vllm",
        description="Runs a model in vLLM without gemm8 and then with it. Prints the layers that gemm8 takes, how far"
        " the log-probabilities differ, and tokens a second.",
        epilog="All other arguments are the engine's, as for `vllm serve`, such as --tensor-parallel-size 2.",
        allow_abbrev=False,
    )
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub; it comes first")
    add = parser.add_argument
    add("--sequences", type=_positive, nargs="+", default=[1, 16, 64, 128], help="batch sizes (default: 1 16 64 128)")
    add("--prompt-tokens", type=_positive, default=512, help="of each sequence (default: 512)")
    add("--new-tokens", type=_positive, default=128, help="to decode for each sequence (default: 128)")
    add("--json", action="store_true", help="print the report as JSON")
    given, rest = parser.parse_known_args(words)
    if find_spec("vllm") is None:
        parser.error("vLLM is not installed")
    request = {name: getattr(given, name) for name in ("model", "sequences", "prompt_tokens", "new_tokens")}
    try:
        report = compare(request | {"arguments": ["--model", given.model, *rest]})
    except _Failure as failure:
        print(failure, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    print(json.dumps(report, indent=2) if given.json else render(report))
    return 0


if __name__ == "__main__":
    sys.exit(main())
