"""Column- and row-parallel linear layers, and the sharded embedding.

A shard that starts inside a cell of scales is widened to the cell's edge with zero codes. So any split keeps the whole
layer's codes and scales, and its kernels.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

import gemm8
from gemm8 import nn
from gemm8._operators import cells_along
from gemm8.nn import _schemes
from gemm8.nn._layers import may_wait
from gemm8.parallel._shards import Split, cut_scale, is_celled


def _quantized_linear(owner: type, module: torch.nn.Module) -> nn.Linear:
    if not isinstance(module, nn.Linear):
        raise TypeError(
            f"{owner.__name__}.shard: module is a {type(module).__module__}.{type(module).__name__}: "
            "expected gemm8.nn.Linear (quantize first, then shard)"
        )
    return module


class _Shard(torch.nn.Module):
    def __init__(self, local: torch.nn.Module, split: Split, lead: int) -> None:
        super().__init__()
        self.local, self._split, self._lead = local, split, lead

    @property
    def span(self) -> range:
        """This rank's part of the side that is split."""
        return range(self._split.start, self._split.stop)

    def extra_repr(self) -> str:
        return f"{self._split.start}:{self._split.stop} of {self._split.size}"


class ColumnLinear(_Shard):
    """A linear layer split by output features. Made by `shard`."""

    _gather: bool

    @classmethod
    def shard(
        cls,
        module: torch.nn.Module,
        group: dist.ProcessGroup | None = None,
        *,
        gather: bool = False,
        multiple_of: int = 1,
    ) -> ColumnLinear:
        """Copies this rank's part of a `gemm8.nn.Linear`, cut at multiples of `multiple_of`, such as a head's size.

        The result stays split, as a `RowLinear` takes it, unless `gather`.
        """
        layer = _quantized_linear(cls, module)
        split = Split.of(layer.out_features, group, multiple_of)
        lead = split.lead(is_celled(layer, 0))
        bias = None if layer.bias is None else split.cut(layer.bias, 0, lead)
        local = layer._with(split.cut(layer.weight, 0, lead), cut_scale(layer, split, 0), bias, layer.granularity_w)
        shard = cls(local, split, lead)
        shard._gather = gather
        return shard

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.local(x)[..., self._lead :]
        return self._split.gather(y) if self._gather else y.contiguous()


class RowLinear(_Shard):
    """A linear layer split by input features, which gives every rank the whole result. Made by `shard`."""

    local: nn.Linear
    _share_scales: bool

    @classmethod
    def shard(
        cls,
        module: torch.nn.Module,
        group: dist.ProcessGroup | None = None,
        *,
        share_scales: bool = False,
        multiple_of: int = 1,
    ) -> RowLinear:
        """Copies this rank's part of a `gemm8.nn.Linear`, cut as `ColumnLinear` cuts with the same `multiple_of`.

        Each rank finds the activation scales of its own part. With `share_scales` the ranks agree on them first and sum
        in fp32, which gives one rank's result for one more, small collective.
        """
        layer = _quantized_linear(cls, module)
        split = Split.of(layer.in_features, group, multiple_of)
        lead = split.lead(is_celled(layer, 1) or layer.granularity_a == "group")
        bias = layer.bias.clone() if layer.bias is not None and dist.get_rank(group) == 0 else None
        local = layer._with(split.cut(layer.weight, 1, lead), cut_scale(layer, split, 1), bias, layer.granularity_w)
        shard = cls(local, split, lead)
        shard._share_scales = share_scales
        return shard

    def _shared_scale(self, x: torch.Tensor) -> torch.Tensor:
        """A scale grows with its cell's largest magnitude, so the largest of the ranks' scales is the whole cell's."""
        layer, split = self.local, self._split
        own: torch.Tensor = gemm8.quantize(x, layer.weight.dtype, layer.granularity_a, amax_limit=layer.amax_limit)[1]
        mine = slice(None)
        scales: torch.Tensor = own
        if layer.granularity_a == "group":
            mine, scales = split.cells(), own.new_zeros((*own.shape[:-1], cells_along(split.size)))
            scales[..., mine] = own
        # Magnitudes order as their bits do, and an integer maximum keeps a NaN.
        dist.all_reduce(scales.abs_().view(torch.int32), dist.ReduceOp.MAX, split.group)
        return scales[..., mine]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layer, split = self.local, self._split
        if x.shape[-1] != split.width:
            raise ValueError(
                f"RowLinear: x has {x.shape[-1]} features: expected this rank's {split.width}, "
                f"{split.start}:{split.stop} of {split.size}"
            )
        if self._lead:
            x = torch.nn.functional.pad(x, (self._lead, 0))
        scale = self._shared_scale(x) if self._share_scales and layer.input_scale is None else layer.input_scale
        y = layer._multiply(x, scale, torch.float32 if self._share_scales else x.dtype)
        dist.all_reduce(y, group=split.group)
        return y.to(x.dtype)


class Embedding(_Shard):
    """A float or 8-bit table split by vocabulary or by width, which gives every rank the whole result.

    Made by `shard`. Ids are checked as `gemm8.nn.Embedding` checks them, and the attribute `check_ids` means the same.
    """

    local: nn.Embedding | torch.nn.Embedding
    check_ids: bool
    _by_width: bool
    _vocabulary: int

    @classmethod
    def shard(
        cls,
        module: torch.nn.Module,
        group: dist.ProcessGroup | None = None,
        *,
        by: str = "vocabulary",
        multiple_of: int = 1,
    ) -> Embedding:
        """Copies this rank's part of a `torch.nn.Embedding` or `gemm8.nn.Embedding`, by "vocabulary" or "width"."""
        if by not in ("vocabulary", "width"):
            raise ValueError(f"Embedding.shard: by is {by!r}: expected 'vocabulary' or 'width'")
        if not isinstance(module, nn.Embedding) and not _schemes.is_plain_embedding(module):
            raise TypeError(
                f"Embedding.shard: module is a {type(module).__name__}: "
                "expected gemm8.nn.Embedding, or torch.nn.Embedding without max_norm"
            )
        dim, table = int(by == "width"), _schemes.float_matrix(module)
        split = Split.of(table.shape[dim], group, multiple_of)
        if isinstance(module, nn.Embedding):
            lead = split.lead(is_celled(module, dim))
            codes, scale = split.cut(table, dim, lead), cut_scale(module, split, dim)
            shard = cls(nn.Embedding(codes, scale, dtype=module.dtype, granularity_w=module.granularity_w), split, lead)
        else:
            shard = cls(torch.nn.Embedding.from_pretrained(split.cut(table, dim)), split, 0)
        shard.check_ids = getattr(module, "check_ids", True)
        shard._by_width, shard._vocabulary = by == "width", len(table)
        return shard

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        table, split = self.local, self._split
        coded: dict[str, Any] = {}
        if isinstance(table, nn.Embedding):
            coded = {"scale": table.weight_scale, "out_dtype": table.dtype, "granularity": table.granularity_w}
        rows: torch.Tensor = gemm8.embedding(
            ids,
            table.weight,
            first_id=0 if self._by_width else split.start - self._lead,
            check_ids=self._vocabulary if self.check_ids and may_wait(ids) else None,
            **coded,
        )
        if self._by_width:
            return split.gather(rows[..., self._lead :])
        dist.all_reduce(rows, group=split.group)
        return rows
