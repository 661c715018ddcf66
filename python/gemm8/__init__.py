"""8-bit operators for LLM inference, on NVIDIA GPUs and on CPUs."""

from ._experts import batched_mm, expert_candidates, grouped_mm, mlp, moe, pack_mxfp4
from ._native import library as _library
from ._operators import (
    candidates,
    dequantize,
    embedding,
    linear,
    quantize,
    rms_norm_quantize,
    scaled_mm,
    silu_mul_quantize,
)
from ._parts import Activation, RmsNorm, Router
from ._plans import Plan, autotune, use_plan

__version__: str = _library.version()
__all__ = [
    "Activation",
    "Plan",
    "RmsNorm",
    "Router",
    "autotune",
    "batched_mm",
    "candidates",
    "dequantize",
    "embedding",
    "expert_candidates",
    "gpu_tier",
    "grouped_mm",
    "linear",
    "mlp",
    "moe",
    "pack_mxfp4",
    "quantize",
    "rms_norm_quantize",
    "scaled_mm",
    "set_threads",
    "silu_mul_quantize",
    "threads",
    "use_plan",
]


def gpu_tier(index: int = 0) -> str:
    """Which kernels are the default on a GPU: ``"tuned"`` ones, cuBLASLt's (``"library"``), or ``"portable"`` ones."""
    return str(_library.gpu_tier(index))


def set_threads(threads: int) -> None:
    """Sets how many threads the CPU back end uses; 0 returns to OpenMP's setting. No result depends on it."""
    _library.set_threads(threads)


def threads() -> int:
    """How many threads the CPU back end uses."""
    return int(_library.threads())
