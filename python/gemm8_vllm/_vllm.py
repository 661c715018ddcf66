"""Every name that the plugin imports from vLLM.

A name is looked up when it is first imported from here, so one that a release has moved costs only the part of the
plugin that needs it. Where the supported releases differ, the newest one's place comes first.
"""

from pkgutil import resolve_name
from typing import Any

_KERNELS = "vllm.model_executor.kernels.linear"
_LAYERS = "vllm.model_executor.layers"
_MOE = f"{_LAYERS}.fused_moe"
_COMPRESSED = f"{_LAYERS}.quantization.compressed_tensors.compressed_tensors_moe"

_PLACES = {
    # All parts
    "envs": "vllm.envs",
    "platform": "vllm.platforms:current_platform",
    "current_config": "vllm.config:get_current_vllm_config_or_none",
    "OffloadConfig": "vllm.config:OffloadConfig",
    "ParallelConfig": "vllm.config:ParallelConfig",
    "users_activations": "vllm.config.quantization:user_activation_override",
    "ModelLoader": "vllm.model_executor.model_loader.base_loader:BaseModelLoader",
    "keys": f"{_LAYERS}.quantization.utils.quant_utils",
    "replace_parameter": "vllm.model_executor.utils:replace_parameter",
    # Linear layers
    "FP8_KERNELS": f"{_KERNELS}:_POSSIBLE_FP8_KERNELS",
    "FP8_BLOCK_KERNELS": f"{_KERNELS}:_POSSIBLE_FP8_BLOCK_KERNELS",
    "INT8_KERNELS": f"{_KERNELS}:_POSSIBLE_INT8_KERNELS",
    "MXFP8_KERNELS": f"{_KERNELS}:_POSSIBLE_MXFP8_KERNELS",
    "Mxfp8Kernel": f"{_KERNELS}:Mxfp8LinearKernel",
    "choose_kernel": f"{_KERNELS}:choose_scaled_mm_linear_kernel",
    "linear_backend": f"{_KERNELS}:_get_linear_backend",
    "CutlassFp8": f"{_KERNELS}:CutlassFp8LinearKernel {_KERNELS}:CutlassFP8ScaledMMLinearKernel",
    "CutlassFp8Block": f"{_KERNELS}:CutlassFp8BlockLinearKernel {_KERNELS}:CutlassFp8BlockScaledMMKernel",
    "CutlassInt8": f"{_KERNELS}:CutlassInt8LinearKernel {_KERNELS}:CutlassInt8ScaledMMLinearKernel",
    "QuantizedActivation": f"{_LAYERS}.fusion.quant_activation:QuantizedActivation",
    # Experts
    "ModularExperts": f"{_MOE}.modular_kernel:FusedMoEExpertsModular",
    "ActivationFormat": f"{_MOE}.modular_kernel:FusedMoEActivationFormat",
    "AlreadyReduced": f"{_MOE}.topk_weight_and_reduce:TopKWeightAndReduceNoOP",
    "TritonExperts": f"{_MOE}.experts.triton_moe:TritonExperts",
    "int8_oracle": f"{_MOE}.oracle.int8",
    "mxfp8_oracle": f"{_MOE}.oracle.mxfp8",
    # MXFP4 experts
    "Mxfp4Method": f"{_LAYERS}.quantization.mxfp4:Mxfp4MoEMethod",
    "GptOssMethod": f"{_LAYERS}.quantization.mxfp4:GptOssMxfp4MoEMethod",
    "CompressedMxfp4Method": f"{_COMPRESSED}.compressed_tensors_moe_w4a4_mxfp4:CompressedTensorsW4A4Mxfp4MoEMethod",
    "QuarkMxMethod": f"{_LAYERS}.quantization.quark.quark_moe:QuarkOCP_MX_MoEMethod",
    "MoEMethod": f"{_MOE}:FusedMoEMethodBase",
    "MoEQuantConfig": f"{_MOE}:FusedMoEQuantConfig",
    "make_moe_kernel": f"{_MOE}.oracle.base:make_moe_kernel",
    "model_utils": "vllm.model_executor.utils",
    "requantization": f"{_LAYERS}.quantization.online.requantization",
    # Routing
    "MoERunner": f"{_MOE}.runner.moe_runner:MoERunner",
    "RoutedExperts": f"{_MOE}.routed_experts:RoutedExperts",
    "SharedExpertsOrder": f"{_MOE}.runner.shared_experts:SharedExpertsOrder",
    "LayerName": f"{_MOE}.runner.moe_runner:_layer_name_type",
    "runner_named": f"{_MOE}.runner.moe_runner:get_layer_from_name",
    "quantization": f"{_LAYERS}.quantization",
    "padding_mask": f"{_MOE}.router.base_router:get_moe_padding_mask",
    # The compiled graph
    "InductorPass": "vllm.compilation.passes.inductor_pass:InductorPass",
    "StockPassManager": "vllm.compilation.passes.pass_manager:PostGradPassManager",
    # The command
    "LLM": "vllm:LLM",
    "SamplingParams": "vllm:SamplingParams",
    "EngineArgs": "vllm:EngineArgs",
    "ArgumentParser": "vllm.utils.argparse_utils:FlexibleArgumentParser",
    "version": "vllm:__version__",
}


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(name)
    for place in _PLACES[name].split():
        try:
            return resolve_name(place)
        except (ImportError, AttributeError) as error:
            cause = error
    raise ImportError(f"{' or '.join(_PLACES[name].split())} is not to be had ({cause})")
