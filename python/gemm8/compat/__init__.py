"""gemm8 under the names and conventions of vLLM, FastDeploy, FlashInfer, TensorRT-LLM and PyTorch."""

from ._common import set_fast_accum

__all__ = ["set_fast_accum"]
