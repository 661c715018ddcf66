"""Puts the plugin's parts into vLLM. In each part, everything that can fail comes before the first change."""

import inspect
import os
from collections.abc import Callable
from functools import partial, wraps
from pkgutil import resolve_name
from typing import Any

import gemm8

from . import _vllm, going_without, logger, switched_on
from ._policy import graph_refusal, may_fuse, weights_change_while_serving
from ._report import log_layers


def _check_interface(kernel: type) -> None:
    """Raises unless the kernel implements all that its base asks for, with the base's parameters."""
    base = kernel.__bases__[-1]
    if inspect.isabstract(kernel):
        raise TypeError(f"{base.__name__} needs {', '.join(sorted(vars(kernel)['__abstractmethods__']))}")
    for name in vars(kernel):
        overrides = not name.startswith("_") or (hasattr(base, name) and not name.startswith("__"))
        if overrides and inspect.isroutine(method := getattr(kernel, name)):
            ours, theirs = (list(inspect.signature(function).parameters) for function in (method, getattr(base, name)))
            if ours != theirs:
                raise TypeError(f"{base.__name__}.{name} takes {theirs}: expected {ours}")


def _install_linear_kernels() -> None:
    from . import _linear

    # register_linear_kernel appends to these lists, where vLLM's own kernels would always come first.
    priorities = {
        _linear.Gemm8Fp8LinearKernel: _vllm.FP8_KERNELS[_vllm.platform._enum],
        _linear.Gemm8Fp8BlockLinearKernel: _vllm.FP8_BLOCK_KERNELS[_vllm.platform._enum],
        _linear.Gemm8Int8LinearKernel: _vllm.INT8_KERNELS[_vllm.platform._enum],
        _linear.Gemm8Mxfp8LinearKernel: _vllm.MXFP8_KERNELS.setdefault(_vllm.platform._enum, []),
    }
    for kernel in priorities:
        _check_interface(kernel)
    for kernel, kernels in priorities.items():
        kernels.insert(0, kernel)


def _install_experts() -> None:
    from ._experts import Gemm8Experts

    _check_interface(Gemm8Experts)
    platform, int8 = type(_vllm.platform), _vllm.int8_oracle
    moe_backends = platform.get_moe_backends()
    int8_classes, int8_first = int8.backend_to_kernel_cls, int8.Int8MoeBackend.TRITON

    def int8_classes_with_ours(backend: Any) -> list[type]:
        """INT8 experts have no registry, so ours goes before the classes of the back end that vLLM tries first."""
        return [Gemm8Experts] * (backend is int8_first) + list(int8_classes(backend))

    platform.get_moe_backends = staticmethod(lambda: {"gemm8": Gemm8Experts} | moe_backends)
    int8.backend_to_kernel_cls = int8_classes_with_ours


def _install_mxfp8_experts() -> None:
    """These have no registry either. Ours becomes the first back end, under vLLM's name for those out of its tree."""
    from ._experts import Gemm8Experts

    _check_interface(Gemm8Experts)
    oracle = _vllm.mxfp8_oracle
    ours, classes = oracle.Fp8MoeBackend.OOT, oracle._mxfp8_backend_to_kernel_cls
    backends, names = (ours, *oracle._SUPPORTED_BACKENDS), oracle._BACKEND_NAME_MAP | {"gemm8": ours}
    oracle._SUPPORTED_BACKENDS, oracle._BACKEND_NAME_MAP = backends, names
    oracle._mxfp8_backend_to_kernel_cls = lambda backend: [Gemm8Experts] if backend is ours else classes(backend)


def _install_mxfp4_experts(*names: str) -> None:
    from ._experts import Gemm8Experts
    from ._mxfp4 import Gemm8Mxfp4Experts, offering_gemm8

    _check_interface(Gemm8Experts)
    _check_interface(Gemm8Mxfp4Experts)
    for method in [getattr(_vllm, name) for name in names]:
        if "__init__" in vars(method):  # and not one that is inherited, and so wrapped already
            method.__init__ = offering_gemm8(method.__init__)


def _install_fusion() -> None:
    platform = type(_vllm.platform)
    stock = platform.get_pass_manager_cls()

    def pass_manager() -> str:
        """vLLM's passes import its GPU libraries, so they are left until a worker is about to compile."""
        if not may_fuse():
            return str(stock)
        with going_without("fusion of norms and MLPs"):
            from ._fusion import PassManager

            if resolve_name(stock) is not PassManager.__base__:
                raise TypeError(f"the platform has a pass manager of its own, {stock}")
            return f"{PassManager.__module__}.{PassManager.__name__}"
        return str(stock)

    platform.get_pass_manager_cls = staticmethod(pass_manager)


def _after_loading(model: Any) -> None:
    with going_without("log of layers"):
        log_layers(model)
        if refusal := graph_refusal():
            logger.info("gemm8 does not fuse norms and MLPs: %s", refusal)
    if may_fuse():
        with going_without("routing"):
            from ._routing import take_routing

            take_routing(model)


def _install_loader() -> None:
    load_model = _vllm.ModelLoader.load_model

    @wraps(load_model)
    def load_and_finish(*arguments: Any, **keywords: Any) -> Any:
        model = load_model(*arguments, **keywords)
        _after_loading(model)
        return model

    _vllm.ModelLoader.load_model = load_and_finish


def install() -> None:
    variables = _vllm.envs.environment_variables
    if "GEMM8_VLLM" in variables:
        return
    weights_change_while_serving(_vllm.OffloadConfig(), _vllm.ParallelConfig)
    # vLLM hands the variables that it knows to Ray's engines, and hashes their values into its compile cache's key.
    variables.update(
        GEMM8_VLLM=lambda: gemm8.__version__,
        GEMM8_VLLM_FUSE=may_fuse,
        GEMM8_VLLM_FAST_ACCUM=partial(switched_on, "GEMM8_VLLM_FAST_ACCUM"),
        **{name: partial(os.getenv, name) for name in ("GEMM8_PLAN", "GEMM8_TIER", "GEMM8_CPU_ISA")},
    )
    parts: dict[str, Callable[[], None]] = {
        "linear kernels": _install_linear_kernels,
        "experts": _install_experts,
        "MXFP8 experts": _install_mxfp8_experts,
        "MXFP4 experts": partial(_install_mxfp4_experts, "Mxfp4Method", "GptOssMethod"),
        "MXFP4 experts of compressed-tensors": partial(_install_mxfp4_experts, "CompressedMxfp4Method"),
        "MXFP4 experts of Quark": partial(_install_mxfp4_experts, "QuarkMxMethod"),
        "fusion of norms and MLPs": _install_fusion,
        "routing and log of layers": _install_loader,
    }
    for part, install_part in parts.items():
        with going_without(part):
            install_part()
