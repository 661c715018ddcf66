"""DeepGEMM and vLLM's Triton expert kernel, taken from vLLM's wheel. Installing it would replace PyTorch."""

import ast
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any
from zipfile import ZipFile

VERSION = "0.35.0"
FUSED_MOE = "vllm/model_executor/layers/fused_moe"
DEEP_GEMM = "vllm/third_party/deep_gemm"

# The kernel's launcher, the default tiles, and the functions that they call.
WANTED = {"invoke_fused_moe_triton_kernel", "get_default_config"}
WANTED |= {"fused_moe_kernel", "write_zeros_to_output", "enable_swap_ab", "set_triton_allocator"}
WANTED_FROM = [f"{FUSED_MOE}/fused_moe.py", f"{FUSED_MOE}/utils.py", "vllm/triton_utils/allocation.py"]
STAND_INS = """\
# Functions of vLLM (see LICENSE), after stand-ins for the rest of it: a Hopper GPU, and no environment variable set.
import functools, torch, triton, triton.language as tl
from typing import Any
class envs:
    VLLM_BATCH_INVARIANT = False
class current_platform:
    def is_cuda(): return True
    def is_rocm(): return False
    def is_device_capability(capability): return capability == 90
    is_device_capability_family = is_device_capability
def resolve_moe_use_td(): return False
def warn_if_moe_use_td_ineffective(backend, is_quantized): pass
"""


def wanted_functions(wheel: ZipFile) -> Iterator[str]:
    for name in WANTED_FROM:
        for node in ast.parse(wheel.read(name)).body:
            if isinstance(node, ast.FunctionDef) and node.name in WANTED:
                yield ast.unparse(node)


def fetch(peers: Path) -> Path:
    """The folder under ``peers`` that holds the wheel's parts. It is made whole or not at all."""
    folder = peers.resolve() / f"vllm-{VERSION}"
    if folder.is_dir():
        return folder
    print(f"fetching {folder}", flush=True)
    peers.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=peers) as temporary:
        work, parts = Path(temporary), Path(temporary, "parts")
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", "-d", temporary]
        if subprocess.run([*pip, f"vllm=={VERSION}"]).returncode:
            raise SystemExit(f"pip could not fetch vLLM {VERSION}; bench/README.md tells how to work offline")
        moves = {DEEP_GEMM: "deep_gemm", f"{FUSED_MOE}/configs": "configs"}
        moves[f"vllm-{VERSION}.dist-info/licenses/LICENSE"] = "LICENSE"
        parts.mkdir()
        with ZipFile(next(work.glob("*.whl"))) as wheel:
            wheel.extractall(work, [name for name in wheel.namelist() if name.startswith(tuple(moves))])
            (parts / "vllm_fused_moe.py").write_text("\n\n".join([STAND_INS, *wanted_functions(wheel), ""]))
        for source, target in moves.items():
            (work / source).rename(parts / target)
        parts.rename(folder)
    return folder


@cache
def fused_moe(folder: Path) -> ModuleType:
    sys.path.insert(0, str(folder))
    return importlib.import_module("vllm_fused_moe")


@cache
def deep_gemm(folder: Path) -> ModuleType:
    if not (nvcc := shutil.which("nvcc")):
        raise SystemExit("DeepGEMM compiles its kernels as it runs, and there is no nvcc in PATH")
    os.environ.setdefault("CUDA_HOME", str(Path(nvcc).resolve().parent.parent))
    sys.path.insert(0, str(folder))
    library = importlib.import_module("deep_gemm")
    library.set_pdl(True)  # off by default, but on in vLLM
    return library


def tuned_tiles(folder: Path, tokens: int, experts: int, inner: int, blocks: bool) -> dict[str, dict[str, Any]]:
    """By card, the entry of vLLM's table for this layer that is nearest in tokens."""
    found = {}
    for card in ("H100_80GB_HBM3", "H200"):
        name = f"E={experts},N={inner},device_name=NVIDIA_{card},dtype=fp8_w8a8{',block_shape=[128,128]' * blocks}"
        if (path := folder / "configs" / f"{name}.json").exists():
            table = json.loads(path.read_text())
            found[card] = table[min(filter(str.isdigit, table), key=lambda size: abs(int(size) - tokens))]
    return found
