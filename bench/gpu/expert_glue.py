"""Triton kernels for the steps around a peer's two grouped products: four launches, as in vLLM.

A slot is one of a token's choices. Sorting by expert gives it a row. An expert's rows start at a multiple of TILE or,
if PAGED, of ``page``. Scales are column-major within each ``page`` rows, so a page of 1 makes them row-major. A cell is
the values that share a scale; WIDTH is their count, rounded up to a power of two.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def to_fp8(cells: tensor) -> tuple[tensor, tensor]:
    scales = tl.maximum(tl.max(tl.abs(cells), axis=1), 1e-10) * (1 / 448)
    return (cells * (1 / scales[:, None])).to(tl.float8e4nv), scales


@triton.jit
def scale_index(row: tensor, cell: tensor, page: tensor, CELLS: constexpr) -> tensor:
    return row + (row // page * (CELLS - 1) + cell) * page


@triton.jit
def rank_slots(ids: tensor, counts: tensor, ranks: tensor, slots: tensor, BLOCK: constexpr) -> None:
    """Numbers each expert's slots. ``counts`` start at zero."""
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = slot < slots
    rank = tl.atomic_add(counts + tl.load(ids + slot, live, 0), 1, live, sem="relaxed")
    tl.store(ranks + slot, rank, live)


@triton.jit
def describe_tile(tile: tensor, counts: tensor, tables: tl.tuple, slots: tensor, E: constexpr, TILE: constexpr) -> None:
    """Writes a tile's share of the tables, which ``expert_peers.Tables`` describes."""
    row_slots, row_experts, tile_experts, sizes, ends, padded_ends = tables
    experts = tl.arange(0, triton.next_power_of_2(E))
    size = tl.load(counts + experts, experts < E, 0)
    padded = tl.cdiv(size, TILE) * TILE
    padded_end = tl.cumsum(padded, 0)
    end = padded_end - padded + size
    if tile == 0:
        tl.store(sizes + experts, size, experts < E)
        tl.store(ends + experts, end, experts < E)
        tl.store(padded_ends + experts, padded_end, experts < E)
    owner = tl.sum((padded_end <= tile * TILE).to(tl.int32))
    row = tile * TILE + tl.arange(0, TILE)
    padding = row >= tl.sum(tl.where(experts == owner, end, 0))
    tl.store(row_slots + row, slots, padding)
    tl.store(row_experts + row, tl.where(padding, -1, owner))
    tl.store(tile_experts + tile, owner)


@triton.jit(do_not_specialize=["tokens"])
def quantize_and_sort(
    x: tensor, codes: tensor, scales: tensor, ids: tensor, counts: tensor, ranks: tensor, slot_rows: tensor,
    tables: tl.tuple, tokens: tensor, page: tensor, E: constexpr, TOP: constexpr, H: constexpr, CELLS: constexpr,
    WIDTH: constexpr, TILE: constexpr, SORTS: constexpr, COPIES: constexpr, PAGED: constexpr,
) -> None:  # fmt: skip
    """One program for each token, then one for each tile to describe. With COPIES, each slot's row gets the codes."""
    token = tl.program_id(0)
    if token < tokens:
        cell = tl.arange(0, triton.next_power_of_2(CELLS))
        column = cell[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
        values = tl.load(x + token.to(tl.int64) * H + column, column < H, 0.0)
        if SORTS:
            choices = tl.arange(0, triton.next_power_of_2(TOP))
            slot, live = token * TOP + choices, choices < TOP
            chosen, rows = tl.load(ids + slot, live, 0), tl.load(ranks + slot, live, 0)
            if PAGED:
                rows += chosen * page
            else:
                experts = tl.arange(0, triton.next_power_of_2(E))
                tiles = tl.cdiv(tl.load(counts + experts, experts < E, 0), TILE)
                rows += TILE * tl.sum(tl.where(chosen[:, None] > experts[None, :], tiles[None, :], 0), axis=1)
            tl.store(slot_rows + slot, rows, live)
            if not COPIES:
                tl.store(tables[0] + rows, slot, live)
        fp8, scale = to_fp8(values.to(tl.float32))
        for choice in tl.static_range(TOP if COPIES else 1):
            row = tl.sum(tl.where(choices == choice, rows, 0)) if COPIES else token
            tl.store(codes + row.to(tl.int64) * H + column, fp8, column < H)
            tl.store(scales + scale_index(row, cell, page, CELLS), scale, cell < CELLS)
    elif SORTS:
        describe_tile(token - tokens, counts, tables, tokens * TOP, E, TILE)


@triton.jit(do_not_specialize=["slots"])
def silu_and_quantize(
    gate_up: tensor, codes: tensor, scales: tensor, slot_rows: tensor, slots: tensor, page: tensor,
    INNER: constexpr, CELLS: constexpr, WIDTH: constexpr, BLOCK: constexpr, SORTED: constexpr,
) -> None:  # fmt: skip
    """BLOCK cells a program. It goes by slot, so padding costs nothing."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot, cell = index // CELLS, index % CELLS
    row = tl.load(slot_rows + slot, slot < slots, 0) if SORTED else slot
    column = cell[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    live = (slot < slots)[:, None] & (column < INNER)
    first = row.to(tl.int64)[:, None] * INNER
    gates = gate_up + 2 * first + column
    gate, up = tl.load(gates, live, 0.0).to(tl.float32), tl.load(gates + INNER, live, 0.0).to(tl.float32)
    fp8, scale = to_fp8(tl.sigmoid(gate) * gate * up)
    tl.store(codes + first + column, fp8, live)
    tl.store(scales + scale_index(row, cell, page, CELLS), scale, slot < slots)


@triton.jit
def sum_slots(
    results: tensor, weights: tensor, slot_rows: tensor, out: tensor, counts: tensor,
    E: constexpr, TOP: constexpr, H: constexpr, BLOCK: constexpr, SORTED: constexpr,
) -> None:  # fmt: skip
    """BLOCK columns of a token a program. The first also zeroes the counts, which saves the next call a launch."""
    parts: constexpr = (H + BLOCK - 1) // BLOCK
    token, column = tl.program_id(0) // parts, tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP):
        slot = token * TOP + choice
        row = tl.load(slot_rows + slot) if SORTED else slot
        result = tl.load(results + row.to(tl.int64) * H + column, column < H, 0.0)
        total += result.to(tl.float32) * tl.load(weights + slot)
    tl.store(out + token.to(tl.int64) * H + column, total, column < H)
    if tl.program_id(0) == 0:
        experts = tl.arange(0, triton.next_power_of_2(E))
        tl.store(counts + experts, 0, experts < E)
