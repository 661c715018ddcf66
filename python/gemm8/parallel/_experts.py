"""A layer's experts, dealt out to the ranks whole or cut by their width."""

from __future__ import annotations

import torch
import torch.distributed as dist

from gemm8 import nn
from gemm8.nn import _schemes
from gemm8.parallel._layers import _refuse_attached, _Shard
from gemm8.parallel._shards import Split


def _by_width(layer: nn.Experts, split: Split) -> tuple[list[torch.Tensor | None], list[torch.Tensor | None]]:
    (w13, scale13, bias13), (w2, scale2, bias2) = map(layer.operands, layer.names)
    granularity13, granularity2 = (layer._parameters[name].granularity for name in layer.names)
    halves = [split, split.moved(split.size + split.start, split.size + split.stop)][: w13.shape[1] // split.size]
    if getattr(layer.activation, "interleaved", False):
        halves = [split.moved(2 * split.start, 2 * split.stop)]

    def cut(rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([half.cut(rows, 1) for half in halves], 1)

    w13, scale13 = cut(w13), cut(_schemes.by_rows(scale13, granularity13, w13.shape[1]))
    bias13 = None if bias13 is None else cut(bias13)
    if granularity2 != "row":
        scale2 = scale2[..., split.cells()]
    bias2 = bias2.clone() if bias2 is not None and dist.get_rank(split.group) == 0 else None
    return [w13, _schemes.from_rows(scale13, granularity13)[0], bias13], [split.cut(w2, 2), scale2.clone(), bias2]


class Experts(_Shard):
    """Experts split over ranks, which gives every rank the whole result from the same tokens. Made by `shard`."""

    @classmethod
    def shard(cls, module: torch.nn.Module, group: dist.ProcessGroup | None = None, *, by: str = "expert") -> Experts:
        """Copies this rank's part of a `gemm8.nn.Experts`: whole experts by "expert", or some of each by "width"."""
        if by not in ("expert", "width"):
            raise ValueError(f"Experts.shard: by is {by!r}: expected 'expert' or 'width'")
        if not isinstance(module, nn.Experts):
            raise TypeError(
                f"Experts.shard: module is a {type(module).__name__}: expected gemm8.nn.Experts (quantize first)"
            )
        _refuse_attached(cls, module)
        if by == "expert":
            split = Split.of(module.num_experts, group, 1)
            first, second = (
                [None if each is None else split.cut(each, 0) for each in module.operands(name)]
                for name in module.names
            )
        elif callable(module.activation):
            raise ValueError("Experts.shard: these experts have an activation of their own: expected by='expert'")
        elif module._parameters["down_proj"].is_packed:
            raise ValueError("Experts.shard: packed MXFP4 experts cannot be cut by width: expected by='expert'")
        else:
            celled = module._parameters["down_proj"].granularity != "row"
            split = Split.of(module.intermediate_dim, group, _schemes.CELL if celled else 16)
            first, second = _by_width(module, split)
        if split.share * (dist.get_world_size(group) - 1) >= split.size:
            raise ValueError(
                f"Experts.shard: by {by}, {split.size} in shares of {split.share} leaves one of "
                f"{dist.get_world_size(group)} ranks with nothing: expected fewer ranks"
            )
        operands = *first[:2], *second[:2], first[2], second[2]
        dtype = module._parameters["down_proj"].dtype
        local = nn.Experts(*operands, activation=module.activation, transposed=module.transposed, dtype=dtype)  # type: ignore[arg-type]
        local.first_expert = module.first_expert + (split.start if by == "expert" else 0)
        return cls(module._with_options(local), split, 0)

    def forward(
        self, x: torch.Tensor, ids: torch.Tensor | None = None, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        if ids is None or weights is None:
            raise ValueError("parallel.Experts: expected each token's experts and weights, which Llama 4 does not give")
        y: torch.Tensor = self.local(x, ids, weights)
        dist.all_reduce(y.detach(), group=self._split.group)
        return y
