"""Block scales finer than 128 x 128, re-expressed at load in those that gemm8's kernels take."""

from typing import Any

import torch
from torch import Tensor

from gemm8._rescale import granularity_of, rescale_

from ._vllm import current_config, keys

BLOCK_32, BLOCK_64 = (keys.create_fp8_quant_key(True, keys.GroupShape(size, size)) for size in (32, 64))


def checkpoint_block() -> Any:
    """The side of the checkpoint's own scale blocks, or None. vLLM asks for smaller ones where a shard cuts them."""
    return (getattr(getattr(current_config(), "quant_config", None), "weight_block_size", None) or [None])[0]


def is_exact_by_32(weight_key: Any) -> bool:
    """Whether the scales are by 32 x 32 and powers of two. Any others would round the codes a second time."""
    if weight_key != BLOCK_32 or checkpoint_block() != 32:
        return False
    stated = getattr(current_config().model_config.hf_config, "quantization_config", None) or {}
    return bool(stated.get("scale_fmt") == "ue8m0")


def coarsen_(layer: Any, *weights: tuple[Tensor, Tensor]) -> list[Tensor]:
    """Rewrites a layer's codes with power-of-two scales by 32, and returns scales that are all by block or by group.

    A reload must give scales of the first load's shape, since compiled and captured graphs go on reading those.
    """
    first = getattr(layer, "gemm8_granularity", None)
    pairs = [(codes, rescale_(codes.data, scale.data, blocks=first != "group")) for codes, scale in weights]
    if first != "group" and all(granularity_of(*pair) == "block" for pair in pairs):
        layer.gemm8_granularity = "block"
        return [scale for _, scale in pairs]
    if first == "block":
        raise ValueError(
            "gemm8 cannot reload these weights: their rows differ too much in size to share the 128 x 128 scales that"
            " the first weights were given. Start vLLM on the new weights."
        )
    layer.gemm8_granularity = "group"
    return [scale if granularity_of(codes, scale) == "group" else _by_row(codes, scale, 128) for codes, scale in pairs]


def _by_row(codes: Tensor, scale: Tensor, rows: int) -> Tensor:
    """The rows' scales for one group of K lie together, which is how the kernels load them."""
    return scale.repeat_interleave(rows, -2)[..., : codes.shape[-2], :].mT.contiguous().mT


def join_halves_(w13: Tensor, w2: Tensor, scale13: Tensor, scale2: Tensor, first_channel: int) -> list[Tensor]:
    """Scales for a shard of experts that holds half a 128 x 128 block, from the 64 x 64 that vLLM has cut them into.

    No code changes its value. The first weight gets a scale for each row. The second one's last block may be a half,
    so a shard that begins with one has those channels moved to its end, in both weights.
    """
    scale13, inner = _by_row(w13, scale13[..., ::2], 64), w2.shape[-1]
    if first_channel % 128:
        for rows in w13.view(torch.uint8), scale13:
            parts = rows.unflatten(1, (-1, inner))
            parts.copy_(parts.roll(-64, 2))
        w2.view(torch.uint8).copy_(w2.view(torch.uint8).roll(-64, 2))
        scale2 = scale2.roll(-1, 2)
    return [scale13, scale2[:, ::2, ::2].contiguous()]
