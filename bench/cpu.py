"""Times the CPU back end beside PyTorch's fp32 linear, oneDNN's INT8 matmul and a plain read of the weight.

micromamba create -p build/onednn -c conda-forge 'onednn=*=omp*'
python bench/cpu.py --onednn build/onednn
"""

import argparse
import ctypes
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import gemm8

Call = Callable[[], object]

COLD_BYTES = 256 << 20  # each contender cycles through this much of weights, so none is left in cache
AVX2_ONLY = {
    "GEMM8_CPU_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def load_peers(onednn: Path | None) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "peers.so"
        command = [os.environ.get("CXX", "c++"), "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-o", library]
        command.append(Path(__file__).with_name("cpu_peers.cpp"))
        if onednn:
            lib = onednn.resolve() / "lib"
            command += ["-DWITH_ONEDNN", f"-I{onednn}/include", lib / "libdnnl.so", f"-Wl,-rpath,{lib}"]
        subprocess.run(command, check=True)
        peers = ctypes.CDLL(str(library))
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    signatures = {
        "read_memory": (size, [pointer, size, ctypes.c_int]),
        "onednn_version": (ctypes.POINTER(ctypes.c_int), []),
        "onednn_create": (pointer, [size, size, size, ctypes.c_bool]),
        "onednn_destroy": (None, [pointer]),
        "onednn_weight_bytes": (size, [pointer]),
        "onednn_pack": (None, [pointer] * 3),
        "onednn_run": (None, [pointer] * 4),
    }
    for name, (result, arguments) in signatures.items():
        if hasattr(peers, name):
            getattr(peers, name).restype, getattr(peers, name).argtypes = result, arguments
    return peers


def cold(weight: torch.Tensor) -> Iterator[torch.Tensor]:
    return itertools.cycle([weight.clone() for _ in range(max(2, COLD_BYTES // weight.nbytes))])


def milliseconds(calls: dict[str, Call], seconds: float) -> dict[str, float]:
    """Medians. The contenders take turns in random order, so that load and cold code fall on all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    end = time.perf_counter() + seconds
    rounds = 0
    while rounds < 4 or time.perf_counter() < end:
        rounds += 1
        for name, call in random.sample(list(calls.items()), len(calls)):
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(samples[1:]) for name, samples in times.items()}


class OneDnn:
    def __init__(self, peers: ctypes.CDLL, a: torch.Tensor, w: torch.Tensor, packed: bool) -> None:
        self.peers, self.a, self.out = peers, a, torch.empty(len(a), len(w))
        self.handle = peers.onednn_create(len(a), *w.shape, packed)
        weight = torch.empty(peers.onednn_weight_bytes(self.handle), dtype=torch.int8)
        peers.onednn_pack(self.handle, w.data_ptr(), weight.data_ptr())
        self.weights = cold(weight)

    def __call__(self) -> torch.Tensor:
        self.peers.onednn_run(self.handle, self.a.data_ptr(), next(self.weights).data_ptr(), self.out.data_ptr())
        return self.out

    def __del__(self) -> None:
        self.peers.onednn_destroy(self.handle)


class Layer:
    """One weight in every form."""

    def __init__(self, n: int, k: int) -> None:
        weight = torch.randn(n, k)
        self.dense = cold(weight)
        self.quantized = {}
        for name, dtype, granularity in ("INT8", "int8", "row"), ("FP8", "fp8", "row"), ("FP8 block", "fp8", "block"):
            codes, scale = gemm8.quantize(weight, dtype, granularity)
            self.quantized[name] = cold(codes), scale
        self.full_range = torch.randint(-128, 128, (n, k), dtype=torch.int8)
        self.codes = cold(self.full_range)

    def linear(self, name: str, x: torch.Tensor, batch_invariant: bool = False) -> torch.Tensor:
        weights, scale = self.quantized[name]
        return gemm8.linear(x, next(weights), scale, batch_invariant=batch_invariant)

    def read(self, peers: ctypes.CDLL, streams: int) -> None:
        codes = next(self.codes)
        peers.read_memory(codes.data_ptr(), codes.nbytes >> 16 << 16, streams)


def time_shape(layer: Layer, m: int, peers: ctypes.CDLL, seconds: float) -> dict[str, str]:
    n, k = layer.full_range.shape
    x, a = torch.randn(m, k), torch.randint(-128, 128, (m, k), dtype=torch.int8)
    one, out = torch.ones(1), torch.empty(m, n)
    products: dict[str, Callable[[], torch.Tensor]] = {
        "INT8 product": lambda: gemm8.scaled_mm(a, next(layer.codes), one, one, out=out)
    }
    if hasattr(peers, "onednn_run"):
        products["oneDNN"] = OneDnn(peers, a, layer.full_range, packed=False)
        products["oneDNN, packed"] = OneDnn(peers, a, layer.full_range, packed=True)
    sums = (a.double() @ layer.full_range[:256].double().T).float()
    exact = {name: torch.equal(product()[:, :256], sums) for name, product in products.items()}
    if not exact["INT8 product"]:
        sys.exit(f"gemm8 is wrong at {m} x {n} x {k}")

    reads = {f"read {streams}": partial(layer.read, peers, streams) for streams in (1, 2, 4, 8)}
    layers = {name: partial(layer.linear, name, x) for name in layer.quantized}
    layers["FP8 invariant"] = partial(layer.linear, "FP8", x, batch_invariant=True)
    dense = {"fp32": lambda: torch.nn.functional.linear(x, next(layer.dense))}
    ms = milliseconds({**dense, **reads, **layers, **products}, seconds)
    row = {"N x K": f"{n} x {k}", "M": str(m), "PyTorch fp32": f"{ms['fp32']:.2f}"}
    row |= {name: f"{ms[name]:.2f} ({ms['fp32'] / ms[name]:.2f}x)" for name in layers}
    row |= {name: f"{ms[name]:.2f}{'' if exact[name] else ' (inexact)'}" for name in products}
    floor = min(ms[name] for name in reads)
    return row | {"read": f"{floor:.2f} ({n * k / floor / 1e6:.0f} GB/s)"}


def time_elementwise(seconds: float) -> dict[str, str]:
    x = torch.randn(16384, 4096).bfloat16()
    codes, scale = gemm8.quantize(x, "fp8")
    int8, out, ids = torch.empty_like(x, dtype=torch.int8), torch.empty_like(x), torch.randperm(len(x))
    calls: dict[str, Call] = {
        "PyTorch copy": lambda: out.copy_(x),
        "quantize FP8": lambda: gemm8.quantize(x, "fp8", out=codes),
        "quantize INT8": lambda: gemm8.quantize(x, "int8", out=int8),
        "PyTorch `index_select`": lambda: torch.index_select(x, 0, ids, out=out),
        "embedding bf16": lambda: gemm8.embedding(ids, x, out=out),
        "embedding FP8": lambda: gemm8.embedding(ids, codes, scale, out=out),
    }
    return {"bf16 rows": "16384 x 4096"} | {name: f"{ms:.1f}" for name, ms in milliseconds(calls, seconds).items()}


def print_row(row: dict[str, str], first: bool) -> None:
    if first:
        print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
    print(f"| {' | '.join(row.values())} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--onednn", type=Path, help="the prefix of an installation of oneDNN 3")
    parser.add_argument("--avx2", action="store_true", help="keep every contender to AVX2")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 512])
    parser.add_argument("--weights", nargs="+", default=["4096x4096", "14336x4096"], metavar="NxK")
    parser.add_argument("--seconds", type=float, default=3, help="for each row")
    options = parser.parse_args()
    settings = dict(AVX2_ONLY) if options.avx2 else {}
    if options.onednn and (runtime := options.onednn.resolve() / "lib/libstdc++.so.6").exists():
        settings["LD_PRELOAD"] = str(runtime)  # conda-forge's oneDNN may need a newer one than the system's
    if not settings.items() <= os.environ.items():  # these are read as libraries load
        os.execve(sys.executable, sys.orig_argv, os.environ | settings)

    peers = load_peers(options.onednn)
    gemm8.set_threads(torch.get_num_threads())
    versions = f"gemm8 {gemm8.__version__}, PyTorch {torch.__version__}"
    if options.onednn:
        versions += f", oneDNN {'.'.join(map(str, peers.onednn_version()[:3]))}"
    print(f"{versions}; {torch.get_num_threads()} threads; {torch.backends.cpu.get_cpu_capability()}; milliseconds")
    rows = itertools.count()
    for shape in options.weights:
        layer = Layer(*map(int, shape.split("x")))
        for m in options.tokens:
            print_row(time_shape(layer, m, peers, options.seconds), first=next(rows) == 0)
    print_row(time_elementwise(options.seconds), first=True)


if __name__ == "__main__":
    main()
