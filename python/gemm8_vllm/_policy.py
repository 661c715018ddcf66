"""What every kernel of the plugin shares: where it runs, with which options, and what it logs."""

import re
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.platforms import current_platform

from gemm8 import gpu_tier

from . import switched_on

Verdict = tuple[bool, str | None]

_logger = init_logger("vllm.gemm8")


def device_refusal() -> str | None:
    """Why gemm8 should not run on this process's device, if so."""
    if current_platform.is_cpu():
        return None
    if not current_platform.is_cuda():
        return f"it has no kernels for {current_platform.device_name}"
    if gpu_tier(torch.cuda.current_device()) != "tuned":
        return f"it has no tuned kernels for the {torch.cuda.get_device_name()}"
    return None


def weights_change_while_serving(offload: Any, parallel: Any) -> bool:
    """Offloading and expert load balancing write weights between layers. Other writers synchronize first."""
    return any((offload.uva.cpu_offload_gb, offload.prefetch.offload_group_size, parallel.enable_eplb))


def options() -> dict[str, Any]:
    """The options of gemm8's operators for a layer that is built now."""
    config = get_current_vllm_config_or_none()
    constant = config is not None and not weights_change_while_serving(config.offload_config, config.parallel_config)
    return {
        "fast_accum": switched_on("GEMM8_VLLM_FAST_ACCUM"),
        "constant_weight": constant,
        "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
    }


def verdict(layers: str, refusal: str | None) -> Verdict:
    """The answer that vLLM's selection takes. It shows no reason when a later kernel accepts, so this logs it."""
    if refusal is not None:
        _logger.info_once("gemm8 leaves %s to vLLM: %s", layers, refusal)
    return refusal is None, refusal


def log_taken(name: str, scheme: str) -> None:
    """One line for all the layers whose names differ only by their numbers."""
    _logger.info_once("gemm8 runs %s: %s", re.sub(r"\b\d+\b", "*", name) or "an unnamed layer", scheme)
