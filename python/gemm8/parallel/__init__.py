"""Tensor-parallel layers on torch.distributed."""

from gemm8.parallel._experts import Experts
from gemm8.parallel._layers import ColumnLinear, Embedding, RowLinear

__all__ = ["ColumnLinear", "Embedding", "Experts", "RowLinear"]
