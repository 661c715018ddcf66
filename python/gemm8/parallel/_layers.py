"""Column- and row-parallel linear layers, and the sharded embedding.

A shard that starts inside a cell of scales is widened to the cell's edge with zero codes. So any split keeps the whole
layer's codes and scales, and its kernels.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist

import gemm8
from gemm8 import nn
from gemm8._operators import cells_along
from gemm8.nn import _attached, _schemes
from gemm8.nn._layers import Heads, look_up
from gemm8.nn._product import result_type, without_gradient
from gemm8.parallel._shards import Split, cut_scale, is_celled


def _refuse_attached(owner: type, module: torch.nn.Module) -> None:
    if _attached.has_hooks(module, False) or _attached.replaced_forward(module) or _attached.has_own_code(module):
        raise ValueError(
            f"{owner.__name__}.shard: module has a hook or a forward of its own, which a shard would not run: "
            "attach it to the shard instead"
        )


def _quantized_linear(owner: type, module: torch.nn.Module) -> nn.Linear:
    if not isinstance(module, nn.Linear):
        raise TypeError(
            f"{owner.__name__}.shard: module is a {type(module).__module__}.{type(module).__name__}: "
            "expected gemm8.nn.Linear (quantize first, then shard)"
        )
    _refuse_attached(owner, module)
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


def _parts(layer: nn.Linear, parts: Sequence[int] | None, multiple_of: int) -> Sequence[int]:
    if parts is not None:
        if sum(parts) != layer.out_features or min(parts) < 1:
            raise ValueError(f"ColumnLinear.shard: parts is {parts}: expected sizes that sum to {layer.out_features}")
        return parts
    if layer._packed == "gate_up_proj":
        return [layer.out_features // 2] * 2
    # GPT-NeoX and BLOOM keep each head's q, k and v together, so whole heads can be dealt out.
    if layer._packed is not None and not (layer._packed == "query_key_value" and multiple_of > 1):
        raise ValueError(
            f"ColumnLinear.shard: {layer._packed} is packed from several projections, each of which must be split by "
            f"itself: give their sizes as parts, or parts=[{layer.out_features}] if their rows alternate"
        )
    return [layer.out_features]


def _by_heads(split: Split, heads: Heads) -> Split:
    """Keeps queries on the rank of their key-value head. With more ranks than such heads, ranks hold copies."""
    ranks, own = dist.get_world_size(split.group), split.size // heads.size
    if ranks <= heads.keys:
        multiple = split.size // heads.keys
        if split.share == -(-heads.keys // ranks) * multiple and split.share * (ranks - 1) < split.size:
            return split
    elif ranks % heads.keys == 0 and heads.queries % ranks == 0:
        multiple = heads.size
        if own == heads.keys:
            start = dist.get_rank(split.group) * own // ranks * heads.size
            return split.moved(start, start + heads.size)
        if split.share * ranks == split.size:
            return split
    else:
        multiple = 0
    dealt = -(-heads.keys // ranks) * (ranks - 1) < heads.keys or ranks > heads.keys
    raise ValueError(
        f"ColumnLinear.shard: {heads.queries} query heads on {heads.keys} key-value heads cannot be cut so for {ranks} "
        f"ranks: expected {f'multiple_of={multiple}' if multiple and dealt else 'another number of ranks'}"
    )


class ColumnLinear(_Shard):
    """A linear layer split by output features. Made by `shard`."""

    _gather: bool
    _others: torch.nn.ModuleList  # the shards of a packed layer's further parts

    @classmethod
    def shard(
        cls,
        module: torch.nn.Module,
        group: dist.ProcessGroup | None = None,
        *,
        gather: bool = False,
        multiple_of: int = 1,
        parts: Sequence[int] | None = None,
    ) -> ColumnLinear:
        """Copies this rank's part of a `gemm8.nn.Linear`, cut at multiples of `multiple_of`, such as a head's size.

        The result stays split, as a `RowLinear` takes it, unless `gather`. `parts` gives the sizes of the projections
        in a packed layer, such as q, k and v. Each is then split by itself, and the result has them end to end.
        """
        layer = _quantized_linear(cls, module)
        shards, offset = [], 0
        for size in [layer.out_features] if gather else _parts(layer, parts, multiple_of):
            split = Split.of(size, group, multiple_of)
            if layer._heads is not None and not gather and parts is None:
                split = _by_heads(split, layer._heads)
            rows = split.moved(offset + split.start, offset + split.stop)
            lead = rows.lead(is_celled(layer, 0))
            bias = None if layer.bias is None else rows.cut(layer.bias, 0, lead)
            local = layer._with(rows.cut(layer.weight.codes, 0, lead), cut_scale(layer, rows, 0), bias)
            shards.append(shard := cls(local, split, lead))
            shard._gather, shard._others = gather, torch.nn.ModuleList()
            offset += size
        shards[0]._others.extend(shards[1:])
        return shards[0]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.local(x)[..., self._lead :]
        if self._gather:
            return without_gradient(self._split.gather(y.detach()), y)
        return torch.cat([y, *(other(x) for other in self._others)], -1) if self._others else y.contiguous()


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
        if share_scales and not layer.symmetric and layer.input_scale is None:
            raise ValueError(
                "RowLinear.shard: ranks cannot share the zero points of asymmetric inputs: drop share_scales"
            )
        split = Split.of(layer.in_features, group, multiple_of)
        lead = split.lead(is_celled(layer, 1) or layer.granularity_a == "group")
        bias = layer.bias.clone() if layer.bias is not None and dist.get_rank(group) == 0 else None
        local = layer._with(split.cut(layer.weight.codes, 1, lead), cut_scale(layer, split, 1), bias)
        shard = cls(local, split, lead)
        shard._share_scales = share_scales
        return shard

    def _shared_scale(self, x: torch.Tensor) -> torch.Tensor:
        """A scale grows with its cell's largest magnitude, so the largest of the ranks' scales is the whole cell's."""
        layer, split = self.local, self._split
        codes = layer.weight.codes.dtype
        own: torch.Tensor = gemm8.quantize(x.detach(), codes, layer.granularity_a, amax_limit=layer.amax_limit)[1]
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
        y = layer._multiply(x.detach(), scale, torch.float32 if self._share_scales else result_type(x)).detach()
        dist.all_reduce(y, group=split.group)
        return without_gradient(y.to(result_type(x)), x, layer.weight)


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
        _refuse_attached(cls, module)
        dim, table = int(by == "width"), _schemes.float_matrix(module)
        split = Split.of(table.shape[dim], group, multiple_of)
        if isinstance(module, nn.Embedding):
            lead = split.lead(is_celled(module, dim))
            codes, scale = split.cut(module.weight.codes, dim, lead), cut_scale(module, split, dim)
            shard = cls(nn.Embedding(codes, scale, dtype=module.dtype, granularity_w=module.granularity_w), split, lead)
        else:
            shard = cls(torch.nn.Embedding.from_pretrained(split.cut(table, dim)), split, 0)
        shard.check_ids = getattr(module, "check_ids", True)
        shard._by_width, shard._vocabulary = by == "width", len(table)
        return shard

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        table, split = self.local.weight, self._split
        first_id = 0 if self._by_width else split.start - self._lead
        rows = look_up(ids, table.detach(), self._vocabulary if self.check_ids else None, first_id)
        if self._by_width:
            rows = split.gather(rows[..., self._lead :])
        else:
            dist.all_reduce(rows, group=split.group)
        return without_gradient(rows, table)
