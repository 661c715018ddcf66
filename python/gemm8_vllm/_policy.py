"""What every kernel of the plugin shares: where it runs, and with which options."""

from typing import Any

import torch

from gemm8 import gpu_tier

from . import switched_on
from ._vllm import current_config, envs, platform, users_activations


def device_refusal() -> str | None:
    """Why gemm8 should not run on this process's device, if so."""
    if platform.is_cpu():
        return None
    if not platform.is_cuda():
        return f"it has no kernels for {platform.device_name}"
    if gpu_tier(torch.cuda.current_device()) != "tuned":
        return f"it has no tuned kernels for the {torch.cuda.get_device_name()}"
    return None


def float_refusal(kind: str, mxfp8: bool = False) -> str | None:
    """Whether the user or the checkpoint leaves the activations of ``"linear"`` or ``"moe"`` layers in 16 bits.

    vLLM asks for quantized activations with any MXFP8 weights, and on Hopper then has no kernel that quantizes them.
    """
    config = current_config()
    if users_activations(kind, config) == (None, True):
        return "--quantization-config leaves their activations in 16 bits"
    checkpoint = getattr(config, "quant_config", None)
    if not mxfp8 or checkpoint is None:
        return None
    for group in getattr(checkpoint, "target_scheme_map", {}).values():
        weights = group.get("weights")
        if weights and (weights.num_bits, weights.group_size) == (8, 32) and not group.get("input_activations"):
            return "the checkpoint leaves MXFP8 activations in 16 bits"
    if (kind, checkpoint.get_name()) == ("moe", "quark"):
        return "vLLM does not say whether a Quark checkpoint quantizes the activations of MXFP8 experts"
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
