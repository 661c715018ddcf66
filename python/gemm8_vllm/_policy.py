"""What every kernel of the plugin shares: where it runs, and with which options."""

from typing import Any

import torch

from gemm8 import gpu_tier

from . import switched_on
from ._vllm import current_config, envs, platform


def device_refusal() -> str | None:
    """Why gemm8 should not run on this process's device, if so."""
    if platform.is_cpu():
        return None
    if not platform.is_cuda():
        return f"it has no kernels for {platform.device_name}"
    if gpu_tier(torch.cuda.current_device()) != "tuned":
        return f"it has no tuned kernels for the {torch.cuda.get_device_name()}"
    return None


def weights_change_while_serving(offload: Any, parallel: Any) -> bool:
    """Offloading and expert load balancing write weights between layers. Other writers synchronize first."""
    return any((offload.uva.cpu_offload_gb, offload.prefetch.offload_group_size, parallel.enable_eplb))


def may_fuse() -> bool:
    return switched_on("GEMM8_VLLM_FUSE", default=True)


def graph_refusal() -> str | None:
    """Why the graph of the model that is built now will not be rewritten, if so."""
    if not may_fuse():
        return "GEMM8_VLLM_FUSE is 0"
    compilation = getattr(current_config(), "compilation_config", None)
    if compilation is None or (getattr(compilation.mode, "name", ""), compilation.backend) != (
        "VLLM_COMPILE",
        "inductor",
    ):
        return "vLLM does not compile this model with its own passes"
    return None


def options() -> dict[str, Any]:
    """The options of gemm8's operators for a layer that is built now."""
    config = current_config()
    constant = config is not None and not weights_change_while_serving(config.offload_config, config.parallel_config)
    return {
        "fast_accum": switched_on("GEMM8_VLLM_FAST_ACCUM"),
        "constant_weight": constant,
        "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
    }
