"""Draws the products' speed-up against the number of tokens: python bench/gpu/plot.py RESULTS.json PICTURE"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure


def draw(results: Path, picture: Path) -> None:
    measured = json.loads(results.read_text())
    suites: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in measured["rows"]:
        if row["section"] == "products" and row["best_peer_us"] and row["group"] != "small":
            suites[row["suite"]][row["shape"][0]].append(row["best_peer_us"] / row["us"]["gemm8"])
    if not suites:
        raise SystemExit(f"{results} holds no products of model layers to draw")

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for (suite, speedups), marker in zip(suites.items(), "os^Dv<>", strict=False):
        tokens = sorted(speedups)
        axes.plot(tokens, [geometric_mean(speedups[m]) for m in tokens], marker=marker, markersize=4, label=suite)
    ticks = sorted({m for speedups in suites.values() for m in speedups})
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(m) for m in ticks])
    axes.set(xlabel="tokens (M)", ylabel="speed-up, geometric mean over layers")
    axes.set_title(f"gemm8 over the fastest of cuBLASLt, CUTLASS, DeepGEMM and PyTorch\n{measured['gpu']}", fontsize=11)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(picture, dpi=140)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    draw(Path(sys.argv[1]), Path(sys.argv[2]))
