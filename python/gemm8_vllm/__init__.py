"""gemm8's plugin for vLLM.

vLLM imports every installed plugin in every process. This one lies outside the ``gemm8`` package so that, switched
off, it loads neither the native library nor PyTorch.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("vllm.gemm8")


def switched_on(variable: str, default: bool = False) -> bool:
    value = os.environ.get(variable, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{variable} is {value!r}: expected 0 or 1")
    return value == "1" if value else default


@contextmanager
def going_without(part: str) -> Iterator[None]:
    """A vLLM that has changed may raise anything. It then goes on serving, without this part of the plugin."""
    try:
        yield
    except Exception as error:
        logger.warning(
            "vLLM runs without gemm8's %s. The plugin is written for vLLM 0.35 and 0.36, and met %s: %s",
            part,
            type(error).__name__,
            error,
        )


def register() -> None:
    """The entry point in ``vllm.general_plugins``: with ``GEMM8_VLLM=1``, puts gemm8's kernels before vLLM's."""
    if switched_on("GEMM8_VLLM"):
        with going_without("plugin"):
            from ._hooks import install

            install()
