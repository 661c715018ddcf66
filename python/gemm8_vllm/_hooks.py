"""Puts the kernels into vLLM's selection. Everything that can fail comes before the first change."""

import inspect
from typing import Any

from vllm import envs
from vllm.config import OffloadConfig, ParallelConfig
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.oracle import int8 as int8_experts
from vllm.platforms import current_platform

import gemm8

from . import switched_on
from ._experts import Gemm8Experts
from ._linear import Gemm8Fp8BlockLinearKernel, Gemm8Fp8LinearKernel, Gemm8Int8LinearKernel
from ._policy import weights_change_while_serving


def _check_interface(kernel: type) -> None:
    """Raises unless the kernel implements all that its base asks for, with the base's parameters."""
    base = kernel.__bases__[-1]
    if inspect.isabstract(kernel):
        raise TypeError(f"{base.__name__} needs {', '.join(sorted(vars(kernel)['__abstractmethods__']))}")
    for name in vars(kernel):
        if inspect.isroutine(method := getattr(kernel, name)) and name != "__init__":
            ours, theirs = (list(inspect.signature(function).parameters) for function in (method, getattr(base, name)))
            if ours != theirs:
                raise TypeError(f"{base.__name__}.{name} takes {theirs}: expected {ours}")


def install() -> None:
    platform = type(current_platform)
    # register_linear_kernel appends to these lists, where vLLM's own kernels would always come first.
    priorities = {
        Gemm8Fp8LinearKernel: linear._POSSIBLE_FP8_KERNELS[platform._enum],
        Gemm8Fp8BlockLinearKernel: linear._POSSIBLE_FP8_BLOCK_KERNELS[platform._enum],
        Gemm8Int8LinearKernel: linear._POSSIBLE_INT8_KERNELS[platform._enum],
    }
    moe_backends = platform.get_moe_backends()
    if "gemm8" in moe_backends:
        return
    for kernel in *priorities, Gemm8Experts:
        _check_interface(kernel)
    weights_change_while_serving(OffloadConfig(), ParallelConfig)
    int8_classes, int8_first = int8_experts.backend_to_kernel_cls, int8_experts.Int8MoeBackend.TRITON

    def int8_classes_with_ours(backend: Any) -> list[type]:
        """INT8 experts have no registry, so ours goes before the classes of the back end that vLLM tries first."""
        return [Gemm8Experts] * (backend is int8_first) + list(int8_classes(backend))

    # vLLM hashes these into the key of its compile cache, which would else serve graphs traced with other kernels.
    envs.environment_variables.update(
        GEMM8_VLLM=lambda: gemm8.__version__, GEMM8_VLLM_FAST_ACCUM=lambda: switched_on("GEMM8_VLLM_FAST_ACCUM")
    )
    for kernel, kernels in priorities.items():
        kernels.insert(0, kernel)
    platform.get_moe_backends = staticmethod(lambda: {"gemm8": Gemm8Experts} | moe_backends)
    int8_experts.backend_to_kernel_cls = int8_classes_with_ours
