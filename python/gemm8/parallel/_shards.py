"""Divides a side of a matrix among ranks, and cuts codes and scales to match."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist

from gemm8._operators import cells_along
from gemm8.nn._layers import Quantized
from gemm8.nn._schemes import CELL


class Split(NamedTuple):
    """One rank's place in a side of `size`, which is dealt out in rank order, `share` at a time until none is left."""

    group: dist.ProcessGroup | None
    size: int
    share: int
    start: int
    stop: int

    @classmethod
    def of(cls, size: int, group: dist.ProcessGroup | None, multiple_of: int) -> Split:
        if not dist.is_initialized():
            raise ValueError("shard: there is no process group: call torch.distributed.init_process_group first")
        if (rank := dist.get_rank(group)) < 0:
            raise ValueError(f"shard: rank {dist.get_rank()} is not in the group")
        if not isinstance(multiple_of, int) or multiple_of < 1:
            raise ValueError(f"shard: multiple_of is {multiple_of!r}: expected a positive integer")
        share = -(-size // (dist.get_world_size(group) * multiple_of)) * multiple_of
        return cls(group, size, share, min(rank * share, size), min((rank + 1) * share, size))

    def moved(self, start: int, stop: int) -> Split:
        return self._replace(start=start, stop=stop)

    @property
    def width(self) -> int:
        return self.stop - self.start

    def lead(self, celled: bool) -> int:
        """How far the shard starts inside a cell of 128, if scales along this side come in such cells."""
        return self.start % CELL if celled and self.width else 0

    def cut(self, tensor: torch.Tensor, dim: int, lead: int = 0) -> torch.Tensor:
        """A copy, so that the whole can be freed, behind `lead` zeros."""
        piece = tensor.detach().narrow(dim, self.start - lead, self.width + lead)
        piece = piece.clone(memory_format=torch.contiguous_format)
        piece.narrow(dim, 0, lead).zero_()
        return piece

    def cells(self) -> slice:
        first = self.start // CELL
        return slice(first, cells_along(self.stop) if self.width else first)

    def gather(self, piece: torch.Tensor) -> torch.Tensor:
        """Joins the ranks' last dimensions. Collectives want equal sizes, so short pieces travel padded."""
        padded = torch.nn.functional.pad(piece, (0, self.share - self.width)).contiguous()
        pieces = [torch.empty_like(padded) for _ in range(dist.get_world_size(self.group))]
        dist.all_gather(pieces, padded, group=self.group)
        return torch.cat(pieces, -1)[..., : self.size].contiguous()


def is_celled(layer: Quantized, dim: int) -> bool:
    return layer.granularity_w == "block" or (layer.granularity_w == "group" and dim == 1)


def cut_scale(layer: Quantized, split: Split, dim: int) -> torch.Tensor:
    scale = layer.weight_scale
    if is_celled(layer, dim):
        scale = scale[split.cells()] if dim == 0 else scale[:, split.cells()]
    elif dim == 0 and layer.granularity_w != "tensor":
        scale = scale[split.start : split.stop]
    return scale.clone(memory_format=torch.contiguous_format)
