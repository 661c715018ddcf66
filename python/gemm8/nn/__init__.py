"""PyTorch layers that keep their weights as 8-bit codes and fp32 scales."""

from gemm8.nn._experts import Experts
from gemm8.nn._layers import Embedding, Linear

__all__ = ["Embedding", "Experts", "Linear"]
