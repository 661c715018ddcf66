"""Re-expresses MXFP8 and 32x32 block scales in the granularities that the kernels take.

Such scales are powers of two, so giving a code a coarser scale only shifts its exponent. Bits are lost only if the code
falls below 2^-6, among e4m3's subnormals.
"""

from collections.abc import Iterator
from typing import Literal

import torch
from torch.nn.functional import pad

FINE_CELL, _CELL = 32, 128
_EXACT_BINADES = 11  # below a row's largest weight
_SMALLEST_NORMAL_EXPONENT = -6
_PIECE = 1 << 22  # how many codes are widened at a time


def _pieces(rows: int, columns: int) -> Iterator[slice]:
    step = max(_PIECE // max(columns, 1), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def _maxima(values: torch.Tensor, width: int) -> torch.Tensor:
    """The largest of each `width` values along the last dimension, none of which is negative."""
    return torch.unflatten(pad(values, (0, -values.shape[-1] % width)), -1, (-1, width)).amax(-1)


def _scale_for(amax: torch.Tensor) -> torch.Tensor:
    """The smallest power of two under which `amax` is at most 448, among float32's normal numbers."""
    fraction, exponent = torch.frexp(amax)
    exponent = torch.where(amax > 0, exponent - 9 + (fraction > 448 / 512), -126).clamp(-126, 127)
    return ((exponent.int() + 127) << 23).view(torch.float32)


def fine_shapes(codes: torch.Tensor) -> list[list[int]]:
    """The shapes of these codes' scales by 1x32, and by 32x32."""
    *stack, rows, columns = codes.shape
    return [[*stack, height, -(-columns // FINE_CELL)] for height in (rows, -(-rows // FINE_CELL))]


def granularity_of(codes: torch.Tensor, scale: torch.Tensor) -> Literal["group", "block"]:
    """Tells which scales `rescale_` has given."""
    return "group" if scale.shape[-2] == codes.shape[-2] else "block"


def _fine_scales(codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    if codes.dtype != torch.float8_e4m3fn or codes.ndim not in (2, 3):
        raise TypeError(
            f"rescale_: codes is {list(codes.shape)} {codes.dtype}: expected a float8_e4m3fn matrix or stack"
        )
    shapes = fine_shapes(codes)
    if list(scale.shape) not in shapes:
        raise ValueError(
            f"rescale_: scale has shape {list(scale.shape)}, but codes is {list(codes.shape)}: "
            f"expected {shapes[0]} or {shapes[1]}"
        )
    return scale.to(codes.device)


def _multipliers(scale: torch.Tensor, rows: int) -> torch.Tensor:
    """One matrix's scales in float64, with a row for each row of codes."""
    values = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float().double()
    if not ((torch.frexp(values).mantissa == 0.5) | (values == 0)).all():
        raise ValueError("rescale_: scale holds a value that is no power of two, so its codes would be rounded again")
    return values if len(values) == rows else values.repeat_interleave(FINE_CELL, 0)[:rows]


def _coarse_scales(codes: torch.Tensor, fine: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """One matrix's scales by group and by block, and whether the latter keep the bound."""
    amax = torch.empty_like(fine)
    for piece in _pieces(*codes.shape):
        amax[piece] = _maxima(codes[piece].float().abs_().nan_to_num_(0), FINE_CELL)
    amax = _maxima(amax * fine, _CELL // FINE_CELL)
    groups, blocks = _scale_for(amax), _scale_for(_maxima(amax.mT, _CELL).mT.contiguous())
    largest = amax.amax(1)
    lowest_exact = torch.frexp(largest).exponent - 1 - _EXACT_BINADES
    coarsest = torch.frexp(blocks.amax(1)).exponent.repeat_interleave(_CELL)[: len(codes)] - 1
    return groups, blocks, bool(((coarsest + _SMALLEST_NORMAL_EXPONENT <= lowest_exact) | (largest == 0)).all())


@torch.no_grad()
def rescale_(codes: torch.Tensor, scale: torch.Tensor, *, blocks: bool = True) -> torch.Tensor:
    """Rewrites FP8 `codes` of [R, K] or [E, R, K] in place, and returns their new float32 scales.

    `scale` has a power of two for each 1x32 or 32x32 cell: floats, E8M0, or E8M0's bytes. A weight keeps its value if
    its exponent is within 11 of its row's largest, and is otherwise off by under 2^-12 of that largest weight.

    The result has a scale for each 128x128 block if `blocks` allows it and every row then keeps that bound. Otherwise
    it has one for each 1x128 group. Nothing is written if the call raises. It waits for the device.
    """
    scale = _fine_scales(codes, scale)
    pairs = list(zip(codes, scale, strict=True)) if codes.ndim == 3 else [(codes, scale)]
    *stack, rows, columns = codes.shape
    if not codes.numel():
        return torch.ones((*stack, rows, -(-columns // _CELL)), dtype=torch.float32, device=codes.device)
    choices = [_coarse_scales(matrix, _multipliers(fine, rows)) for matrix, fine in pairs]
    blocks = blocks and all(fits for *_, fits in choices)
    chosen = [by_block if blocks else by_group for by_group, by_block, _ in choices]
    for (matrix, fine), coarse in zip(pairs, chosen, strict=True):
        by_row = coarse.repeat_interleave(_CELL if blocks else 1, 0)[:rows].repeat_interleave(_CELL // FINE_CELL, 1)
        # Only a cell of zeros can have a larger ratio, which must stay finite.
        ratio = (_multipliers(fine, rows) / by_row[:, : fine.shape[1]]).clamp(max=2.0**20).float()
        for piece in _pieces(rows, columns):
            matrix[piece] = matrix[piece].float().mul_(ratio[piece].repeat_interleave(FINE_CELL, 1)[:, :columns])
    return torch.stack(chosen) if stack else chosen[0]
