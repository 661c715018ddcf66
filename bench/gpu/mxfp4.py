"""Expert layers with MXFP4 weights, beside gemm8's own with block FP8."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import torch
from expert_layer import ExpertLayer, Model, Stack, stack
from layer import SUITES
from timing import Row, race

import gemm8

E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6


@lru_cache(2)
def checkpoint(experts: int, n: int, k: int) -> Stack:
    """Random bytes, and exponents that keep the results near the inputs."""
    exponents = 127 - int(3 * k**0.5).bit_length() + torch.randint(-1, 3, (experts, n, k // 32))
    return torch.randint(256, (experts, n, k // 2), dtype=torch.uint8), exponents.to(torch.uint8)


class Mxfp4Layer(ExpertLayer):
    def weights_of(self, n: int, k: int) -> Stack:
        return gemm8.pack_mxfp4(*checkpoint(self.model.experts, n, k))

    def values(self, gemm: int, expert: int) -> torch.Tensor:
        _, _, hidden, inner = self.model
        blocks, exponents = checkpoint(self.model.experts, *((2 * inner, hidden), (hidden, inner))[gemm])
        nibbles = torch.stack([blocks[expert] & 15, blocks[expert] >> 4], -1).flatten(1).long()
        signed = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float64)
        return signed[nibbles] * (exponents[expert].double() - 127).exp2().repeat_interleave(32, 1)


def run(models: Sequence[Model], groups: Mapping[str, Sequence[int]], skew: float, turn_ms: float) -> Iterator[Row]:
    print("microseconds, by layer and tokens, and MXFP4's share of FP8's time")
    for model in models:
        for tokens in (count for counts in groups.values() for count in counts):
            kinds = {"fp8-block": ExpertLayer, "mxfp4": Mxfp4Layer}
            layers = {name: kind(SUITES["fp8-block"], model, tokens, skew) for name, kind in kinds.items()}
            right = all(layer.trial(layer.run) is not None for layer in layers.values())
            us = race({name: layer.run for name, layer in layers.items()}, layers["mxfp4"].calls, turn_ms)
            times = [f"{name} {time:.2f}" for name, time in us.items()]
            share = f"{us['mxfp4'] / us['fp8-block']:.3f}" if right else "WRONG RESULT"
            print(f"{model!s:17} {tokens:5}", *times, share, flush=True)
            yield {"layer": model, "tokens": tokens, "skew": skew, "us": us, "right": right}
    stack.cache_clear()
    checkpoint.cache_clear()
