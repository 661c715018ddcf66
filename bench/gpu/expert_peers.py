"""The peers of an expert layer: vLLM's Triton kernel, DeepGEMM and PyTorch, each in every likely fastest variant."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import expert_glue as glue
import torch
import triton.language as tl
import vllm_wheel
from expert_layer import ExpertLayer
from layer import BF16, FP8
from triton import cdiv, next_power_of_2
from triton.errors import TritonError

REFUSALS = (RuntimeError, ValueError, TritonError)  # some tiles do not fit some layers
BLOCK = [128, 128]


class Tables(NamedTuple):
    """A routing, sorted by expert, in each form that some peer reads."""

    row_slots: torch.Tensor  # for padding, the count of slots
    row_experts: torch.Tensor  # for padding, -1
    tile_experts: torch.Tensor
    sizes: torch.Tensor  # of each expert's rows
    ends: torch.Tensor
    padded_ends: torch.Tensor


def integers(count: int) -> torch.Tensor:
    return torch.zeros(count, dtype=torch.int32)


class Pipeline(ABC):
    """A whole layer around a peer's grouped product.

    Args:
        tile: Each expert's rows are padded to a multiple of this.
        sorts: Whether the slots are sorted by expert at all.
        copies: Whether the input is copied into sorted rows, and the results read from them.
        sorted_hidden: Whether the hidden values lie in sorted rows.
        paged: Whether each expert has room for every token.
        column_major: The order of the activations' scales.
        describes_tiles: Whether the peer reads a table of rows or tiles, and not just one of experts.
    """

    def __init__(
        self, layer: ExpertLayer, tile: int, *, sorts: bool = True, copies: bool = True, sorted_hidden: bool = True,
        paged: bool = False, column_major: bool = False, describes_tiles: bool = True,
    ) -> None:  # fmt: skip
        self.layer, self.tile, self.paged = layer, tile, paged
        self.sorts, self.copies, self.sorted_hidden = sorts, copies, sorted_hidden
        experts, top, hidden, inner = layer.model
        self.slots = slots = layer.tokens * top
        tiles = experts * cdiv(layer.tokens, tile) if paged else (slots + min(slots, experts) * (tile - 1)) // tile
        rows = tiles * tile
        self.page = rows // experts if paged else rows if column_major else 1
        self.described = (tiles if describes_tiles else 1) if sorts else 0

        sides = (rows if copies else layer.tokens, hidden), (rows if sorted_hidden else slots, inner)
        self.codes = [torch.zeros(side, dtype=FP8) for side in sides]
        self.scales = [torch.zeros(m, k // 128 if layer.blocks else 1) for m, k in sides]
        sides = (rows if sorted_hidden else slots, 2 * inner), (rows if copies else slots, hidden)
        self.results = [torch.zeros(side, dtype=BF16) for side in sides]
        self.counts, self.ranks, self.slot_rows = map(integers, (experts, slots, slots))
        self.tables = [Tables(*map(integers, (rows, rows, tiles, experts, experts, experts))) for _ in layer.ids]

    @abstractmethod
    def product(self, step: int, copy: int) -> torch.Tensor:
        """Step 0 multiplies by the gate and up weights, and step 1 by the down weights."""

    def products(self, copy: int) -> None:
        """The peer's own kernels alone, on the tables that the last whole call with this routing left."""
        self.product(0, copy)
        self.product(1, copy)

    def _cells(self, length: int) -> tuple[int, int]:
        return (length // 128, 128) if self.layer.blocks else (1, next_power_of_2(length))

    def __call__(self, copy: int) -> None:
        layer, ids = self.layer, self.layer.ids[copy]
        experts, top, hidden, inner = layer.model
        if self.sorts:
            glue.rank_slots[cdiv(self.slots, 128),](ids, self.counts, self.ranks, self.slots, 128)
        glue.quantize_and_sort[layer.tokens + self.described,](
            layer.x, self.codes[0], self.scales[0], ids, self.counts, self.ranks, self.slot_rows,
            tuple(self.tables[copy]), layer.tokens, self.page, experts, top, hidden, *self._cells(hidden),
            self.tile, self.sorts, self.copies, self.paged, num_warps=4 if hidden <= 2048 else 8,
        )  # fmt: skip
        cells, width = self._cells(inner)
        block = cdiv(1024 if layer.tokens <= 64 else 2048, width)
        glue.silu_and_quantize[cdiv(self.slots * cells, block),](
            self.product(0, copy), self.codes[1], self.scales[1], self.slot_rows, self.slots, self.page,
            inner, cells, width, block, self.sorted_hidden, num_warps=4 if width <= 2048 else 16,
        )  # fmt: skip
        glue.sum_slots[layer.tokens * cdiv(hidden, 1024),](
            self.product(1, copy), layer.weights, self.slot_rows, layer.out, self.counts,
            experts, top, hidden, 1024, self.copies,
        )  # fmt: skip


class Triton(Pipeline):
    def __init__(self, wheel: Path, layer: ExpertLayer, config: dict[str, Any], sorted_hidden: bool = False) -> None:
        sorts = 4 * layer.tokens * layer.model.top > layer.model.experts  # else vLLM gives each slot its own tile
        super().__init__(layer, config["BLOCK_SIZE_M"], sorts=sorts, copies=False, sorted_hidden=sorted_hidden)
        self.launch, self.config = vllm_wheel.fused_moe(wheel).invoke_fused_moe_triton_kernel, config
        self.unsorted_rows = integers(1) + self.slots * self.tile

    def product(self, step: int, copy: int) -> torch.Tensor:
        layer, tables, (w, scale_w) = self.layer, self.tables[copy], self.layer.stacks[step]
        self.launch(
            self.codes[step], w, self.results[step].unsqueeze(1), self.scales[step], scale_w,
            topk_weights=None,
            sorted_token_ids=tables.row_slots if self.sorts else None,
            expert_ids=tables.tile_experts if self.sorts else layer.ids[copy].flatten(),
            num_tokens_post_padded=tables.padded_ends[-1:] if self.sorts else self.unsorted_rows,
            mul_routed_weight=False, top_k=(layer.model.top, 1)[step], config=self.config, compute_type=tl.bfloat16,
            use_fp8_w8a8=True, use_int8_w8a8=False, use_int8_w8a16=False, use_int4_w4a16=False,
            per_channel_quant=not layer.blocks, block_shape=BLOCK if layer.blocks else None,
            C_is_sorted=self.sorted_hidden and step == 0, A_is_sorted=self.sorted_hidden and step == 1,
        )  # fmt: skip
        return self.results[step]


class DeepGemm(Pipeline):
    """``layout`` is "contiguous" (an expert for each row), "psum" (an end for each expert) or "masked"."""

    def __init__(self, wheel: Path, layer: ExpertLayer, layout: str, tile: int) -> None:
        paged = layout == "masked"
        super().__init__(layer, tile, paged=paged, column_major=True, describes_tiles=layout == "contiguous")
        self.library, self.psum = vllm_wheel.deep_gemm(wheel), layout == "psum"

    def product(self, step: int, copy: int) -> torch.Tensor:
        tables, weights = self.tables[copy], self.layer.stacks[step]
        a, out = self.codes[step].unflatten(0, (-1, self.page)), self.results[step].unflatten(0, (-1, self.page))
        scale_a = self.scales[step].view(len(a), -1, self.page).mT
        self.library.set_mk_alignment_for_contiguous_layout(self.tile)
        if self.paged:
            self.library.m_grouped_fp8_gemm_nt_masked(
                (a, scale_a), weights, out, tables.sizes, cdiv(self.slots, self.layer.model.experts)
            )
        else:
            table = tables.ends if self.psum else tables.row_experts
            self.library.m_grouped_fp8_gemm_nt_contiguous(
                (a[0], scale_a[0]), weights, out[0], table, use_psum_layout=self.psum
            )
        return self.results[step]


class Torch(Pipeline):
    def __init__(self, layer: ExpertLayer) -> None:
        super().__init__(layer, 16, describes_tiles=False)

    def product(self, step: int, copy: int) -> torch.Tensor:
        w, scale_w = self.layer.stacks[step]
        operands = self.codes[step], w.mT, self.scales[step].squeeze(1), scale_w.squeeze(2)
        return torch._scaled_grouped_mm(*operands, self.tables[copy].padded_ends, out_dtype=BF16, use_fast_accum=True)


def triton_tiles(wheel: Path, layer: ExpertLayer, rows_each: float) -> dict[str, dict[str, Any]]:
    """vLLM's default, its tuned tables, and a few more tiles, since most layers have no table."""
    tokens, (experts, top, hidden, inner), blocks = layer.tokens, layer.model, layer.blocks
    problem = tokens, experts, inner, hidden, top, "fp8_w8a8", BLOCK if blocks else None
    configs = {"default": vllm_wheel.fused_moe(wheel).get_default_config(*problem)}
    configs |= vllm_wheel.tuned_tiles(wheel, tokens, experts, inner, blocks)
    if blocks:
        configs["default without TMA"] = configs["default"] | {"USE_TMA": False}
    if rows_each <= 8:
        tiles = [(16, 128, 128, 4, 4), (16, 64, 128 if blocks else 256, 4, 5)]
    elif rows_each <= 32:
        tiles = [(64, 128, 128, 4, 4), (32, 128, 128, 4, 4)]
    else:
        tiles = [(64, 128, 128, 4, 4)]
        tiles += [(128, 128, 128, 8, 4)] if blocks else [(128, 128, 128, 8, 3), (128, 256, 128, 8, 4)]
    keys = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages", "GROUP_SIZE_M"
    for tile in tiles:
        configs["{}x{}x{}".format(*tile)] = dict(zip(keys, (*tile, 16 if rows_each > 32 else 1), strict=True))
    return configs


def variants(wheel: Path, layer: ExpertLayer) -> Iterator[tuple[str, str, Callable[[], Pipeline]]]:
    """The peer, the variant's name, and its maker: a variant's buffers can take gigabytes."""
    rows_each = layer.tokens * layer.model.top / layer.model.experts
    configs = triton_tiles(wheel, layer, rows_each)
    for name, config in configs.items():
        yield "triton", name, partial(Triton, wheel, layer, config)
    if not layer.blocks:
        yield "torch", "_scaled_grouped_mm", partial(Torch, layer)
        return
    if rows_each >= 32 and layer.tokens >= 256:
        yield "triton", "default with sorted hidden values", partial(Triton, wheel, layer, configs["default"], True)
    yield "deepgemm", "contiguous", partial(DeepGemm, wheel, layer, "contiguous", 128)
    yield "deepgemm", "psum", partial(DeepGemm, wheel, layer, "psum", 128 if rows_each > 48 else 64)
    if layer.tokens <= 256:
        yield "deepgemm", "masked", partial(DeepGemm, wheel, layer, "masked", 128)
