"""The peers of a product: cuBLASLt, CUTLASS, DeepGEMM and PyTorch, each in every likely fastest variant."""

import ctypes
import hashlib
import os
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import vllm_wheel
from layer import BF16, INT8, SUITES, Layer, Shape
from precompile import precompile
from timing import Call

PEERS = ("cublaslt", "cutlass", "deepgemm", "torch")
SOURCES = Path(__file__).resolve().parent / "peers"
CUTLASS_PACKAGE = "cutlass=4.3.5"
NVCC = "nvcc -std=c++17 -O3 -DNDEBUG -w -shared -Xcompiler=-fPIC,-fvisibility=hidden -Xlinker=-s"
NVCC += " -gencode=arch=compute_90a,code=sm_90a"

# Format, accumulation, schedule, tile, cluster and orientation: vLLM's choices for Hopper, and some that it lacks.
CUTLASS_KERNELS = [
    "fp8_fast_pingpong_128x128x128_2x1_straight",
    "fp8_fast_cooperative_256x128x128_2x1_straight",
    "fp8_fast_pingpong_64x128x128_2x1_straight",
    "fp8_fast_plain_64x16x256_1x1_swapped",
    "fp8_fast_plain_64x16x256_1x2_swapped",
    "fp8_fast_plain_64x16x256_1x4_swapped",
    "fp8_fast_plain_64x64x256_1x1_swapped",
    "fp8_precise_cooperative_128x128x128_2x1_straight",
    "fp8_precise_pingpong_64x128x128_2x1_straight",
    "fp8_precise_plain_64x16x256_1x1_swapped",
    "fp8_precise_plain_64x64x256_1x1_swapped",
    "int8_precise_pingpong_128x128x128_2x1_straight",
    "int8_precise_cooperative_256x128x128_2x1_straight",
    "int8_precise_pingpong_64x128x128_2x1_straight",
    "int8_precise_plain_64x64x256_1x1_straight",
    "int8_precise_plain_64x64x256_1x8_straight",
    "int8_precise_plain_64x128x256_1x4_straight",
    "int8_precise_plain_64x16x256_1x1_swapped",
]


def default_folder() -> Path:
    """A cache that is new whenever the sources are."""
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.cu"))) + CUTLASS_PACKAGE.encode()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "gemm8-bench" / hashlib.sha256(sources).hexdigest()[:12]


def cutlass_headers(folder: Path) -> str:
    if given := os.environ.get("CUTLASS_INCLUDE"):
        return given
    prefix = folder / "cutlass"
    if not (prefix / "include/cutlass").is_dir():
        create = ["micromamba", "create", "-yq", "-p", str(prefix), "-c", "conda-forge", "--no-deps", CUTLASS_PACKAGE]
        subprocess.run(create, check=True)
    return str(prefix / "include")


def cutlass_flags(name: str, headers: str) -> list[str]:
    dtype, accumulation, schedule, tile, cluster, orientation = name.split("_")
    kind = "" if schedule == "plain" else schedule.title()
    macros = {
        "CUTLASS_ENABLE_GDC_FOR_SM90": "1",
        "INPUT": dtype,
        "SCHEDULE": f"KernelTmaWarpSpecialized{kind}{'FP8FastAccum' if accumulation == 'fast' else ''}",
        "EPILOGUE": f"TmaWarpSpecialized{kind if schedule == 'cooperative' else ''}",
        "SWAP": str(orientation == "swapped").lower(),
    }
    sides = ("TILE_M", "TILE_N", "TILE_K", "CLUSTER_M", "CLUSTER_N")
    macros |= dict(zip(sides, f"{tile}x{cluster}".split("x"), strict=True))
    defines = [f"-D{macro}={value}" for macro, value in macros.items()]
    return [str(SOURCES / "cutlass.cu"), "--expt-relaxed-constexpr", f"-I{headers}", *defines]


def compile_library(target: Path, flags: list[str]) -> None:
    print(f"building {target}", flush=True)
    unfinished = target.with_suffix(".part")
    subprocess.run([*NVCC.split(), *flags, "-o", str(unfinished)], check=True)
    unfinished.rename(target)


def build(folder: Path, suites: Sequence[str]) -> tuple[list[str], Path | None]:
    """Gets what ``folder`` lacks, with nvcc and pip but no GPU. Gives the suites' CUTLASS kernels and vLLM's parts."""
    scales = {SUITES[suite].scales for suite in suites}
    kernels = CUTLASS_KERNELS if scales - {"block"} else []
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "cublaslt.so").exists():
        compile_library(folder / "cublaslt.so", [str(SOURCES / "cublaslt.cu"), "-lcublasLt"])
    if missing := [name for name in kernels if not (folder / f"cutlass_{name}.so").exists()]:
        headers = cutlass_headers(folder)
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            list(
                pool.map(
                    lambda name: compile_library(folder / f"cutlass_{name}.so", cutlass_flags(name, headers)), missing
                )
            )
    return kernels, vllm_wheel.fetch(folder) if "block" in scales else None


def address(tensor: torch.Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


def launch(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    plain = [address(value) if isinstance(value, torch.Tensor) else value for value in arguments]
    if status := getattr(library, function)(*plain, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)):
        raise RuntimeError(f"{function} returned {status}")


def deep_gemm_call(wheel: Path, layer: Layer) -> Call:
    library = vllm_wheel.deep_gemm(wheel)
    activation = layer.a, library.get_mn_major_tma_aligned_tensor(layer.scale_a)

    def run(copy: int) -> torch.Tensor:
        library.fp8_gemm_nt(activation, (layer.w[copy], layer.scale_w), layer.out)
        return layer.out

    return run


def first_deep_gemm_call(wheel: Path, shape: Shape) -> None:
    deep_gemm_call(wheel, Layer(SUITES["fp8-block"], shape, most_copies=1))(0)


class Peers:
    def __init__(self, folder: Path, suites: Sequence[str]) -> None:
        kernels, self.wheel = build(folder, suites)
        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # CUTLASS calls the driver directly
        self.lt = ctypes.CDLL(str(folder / "cublaslt.so"))
        self.lt.lt_create.restype = ctypes.c_void_p
        self.kernels = {name: ctypes.CDLL(str(folder / f"cutlass_{name}.so")) for name in kernels}

    def precompile(self, block_shapes: Sequence[Shape]) -> None:
        precompile(first_deep_gemm_call, [(self.wheel, shape) for shape in block_shapes])

    def variants(self, layer: Layer, peers: Sequence[str] = PEERS) -> dict[str, dict[str, Call]]:
        """By peer, the variants that take the layer and get it right."""
        found = {peer: getattr(self, f"_{peer}")(layer) for peer in peers}
        return {
            peer: {
                name: partial(self._after_quantizing, layer, call) if layer.suite.quantizes else call
                for name, call in calls.items()
                if self._works(layer, call)
            }
            for peer, calls in found.items()
        }

    @staticmethod
    def _works(layer: Layer, call: Call) -> bool:
        try:
            result = call(0)
        except (RuntimeError, ValueError):  # each peer refuses some shapes
            return False
        return isinstance(result, torch.Tensor) and layer.is_right(result)

    def _after_quantizing(self, layer: Layer, call: Call, copy: int) -> object:
        m, _, k = layer.shape
        threads = 1024 if m <= 128 else 256
        launch(self.lt, "quantize", layer.x, layer.a, layer.scale_a, m, k, layer.suite.dtype == INT8, threads)
        return call(copy)

    def _cublaslt(self, layer: Layer) -> dict[str, Call]:
        if layer.suite.dtype == INT8:  # it has no scaled INT8 product to bf16
            return {}
        mode = ["tensor", "row", "block"].index(layer.suite.scales)
        operands = map(address, (layer.scale_a, layer.scale_w, layer.bias))
        problem = ctypes.c_void_p(self.lt.lt_create(mode, *layer.shape, layer.suite.fast_accum, *operands))

        def run(algorithm: int, copy: int) -> torch.Tensor:
            launch(self.lt, "lt_run", problem, algorithm, layer.a, layer.w[copy], layer.out)
            return layer.out

        return {f"algorithm {index}": partial(run, index) for index in range(self.lt.lt_count(problem))}

    def _cutlass(self, layer: Layer) -> dict[str, Call]:
        if layer.suite.scales == "block":
            return {}
        m, n, _ = layer.shape
        scales = layer.scale_a.expand(m, 1).contiguous(), layer.scale_w.expand(n, 1).contiguous()

        def run(kernel: ctypes.CDLL, swizzle: int, copy: int) -> torch.Tensor:
            launch(kernel, "run", layer.a, layer.w[copy], *scales, layer.bias, layer.out, *layer.shape, swizzle)
            return layer.out

        family = f"{'int8' if layer.suite.dtype == INT8 else 'fp8'}_{'fast' if layer.suite.fast_accum else 'precise'}"
        return {
            f"{name} swizzle {swizzle}": partial(run, kernel, swizzle)
            for name, kernel in self.kernels.items()
            if name.startswith(family) and (m <= 256 or "plain" not in name)
            for swizzle in ([1, 8] if m >= 1024 else [1])
        }

    def _deepgemm(self, layer: Layer) -> dict[str, Call]:
        if self.wheel is None or layer.suite.scales != "block":
            return {}
        return {"fp8_gemm_nt": deep_gemm_call(self.wheel, layer)}

    @staticmethod
    def _torch(layer: Layer) -> dict[str, Call]:
        a, scale_a, scale_w, bias = layer.a, layer.scale_a, layer.scale_w.t(), layer.bias
        if layer.suite.dtype == INT8:
            shift = 0 if bias is None else bias
            return {"_int_mm": lambda copy: (torch._int_mm(a, layer.w[copy].t()) * scale_a * scale_w + shift).to(BF16)}
        fast = layer.suite.fast_accum
        return {
            "_scaled_mm": lambda copy: torch._scaled_mm(
                a, layer.w[copy].t(), scale_a, scale_w, bias, out_dtype=BF16, use_fast_accum=fast
            )
        }
