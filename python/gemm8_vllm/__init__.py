"""gemm8's plugin for vLLM.

vLLM imports every installed plugin in every process. This one lies outside the ``gemm8`` package so that, switched
off, it loads neither the native library nor PyTorch.
"""

import logging
import os


def switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{variable} is {value!r}: expected 0 or 1")
    return value == "1"


def register() -> None:
    """The entry point in ``vllm.general_plugins``: with ``GEMM8_VLLM=1``, puts gemm8's kernels before vLLM's."""
    if not switched_on("GEMM8_VLLM"):
        return
    try:
        from ._hooks import install

        install()
    except Exception as error:  # a changed vLLM may raise anything, and must go on serving
        logging.getLogger("vllm.gemm8").warning(
            "GEMM8_VLLM=1 is ignored, and vLLM runs its own kernels: gemm8's plugin, which is written for vLLM 0.35, "
            "could not be installed (%s: %s)",
            type(error).__name__,
            error,
        )
