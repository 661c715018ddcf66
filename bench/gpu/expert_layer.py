"""The expert layers that are measured, and the operands of one."""

from functools import cached_property, lru_cache
from statistics import mean
from typing import NamedTuple

import torch
from layer import BF16, Suite, quantized, real
from timing import Call, Replay
from torch.nn import functional

import gemm8

Stack = tuple[torch.Tensor, torch.Tensor]  # codes and scales, with the experts in front

TOLERANCE = 0.06  # of a token's norm; rounding the hidden values to FP8 uses nearly half of it
FLOPS_PER_US = 1400e6  # about what a Hopper GPU sustains on a large dense 8-bit product


class Model(NamedTuple):
    experts: int
    top: int
    hidden: int
    inner: int

    def __str__(self) -> str:
        return ",".join(map(str, self))


MODELS = [
    Model(128, 8, 2048, 768),  # Qwen3-30B-A3B
    Model(128, 8, 4096, 384),  # Qwen3-235B-A22B on one of four ranks
    Model(256, 8, 7168, 256),  # DeepSeek-V3 on one of eight
    Model(8, 2, 4096, 7168),  # Mixtral-8x7B on one of two
]
TOKENS = {"decode": [1, 4, 16, 64], "batch": [256, 1024], "prefill": [4096, 8192]}


@lru_cache(4)  # a layer's two, in FP8 and in INT8
def stack(dtype: torch.dtype, granularity: str, experts: int, n: int, k: int) -> Stack:
    """Random weights. Their scales are scattered, so that using the wrong one gives a wrong result."""
    codes, scales = torch.empty(experts, n, k, dtype=dtype), []
    for expert in range(experts):
        codes[expert], scale = quantized(torch.randn(n, k) / k**0.5, dtype, granularity)
        scales.append(scale * torch.empty_like(scale).uniform_(-1, 1).exp2())
    return codes, torch.stack(scales)


def routings(model: Model, tokens: int, skew: float, calls: int) -> list[torch.Tensor]:
    """Each call's ids. Its r-th favourite expert is drawn with weight ``r ** -skew``."""
    if tokens == 1:  # so few experts fit in L2: take them in rotation
        turns = torch.arange(calls * model.top).view(calls, 1, -1) % model.experts
        return [ids.int() for ids in torch.randperm(model.experts)[turns]]
    favour = [(torch.randperm(model.experts) + 1.0) ** -skew for _ in range(calls)]
    return [torch.multinomial(odds.expand(tokens, -1), model.top).int() for odds in favour]


class ExpertLayer:
    """Random operands, with a routing for each call of the row. Every suite gets the same tokens and routings."""

    def __init__(self, suite: Suite, model: Model, tokens: int, skew: float) -> None:
        self.suite, self.model, self.tokens, self.blocks = suite, model, tokens, suite.scales == "block"
        sides = (2 * model.inner, model.hidden), (model.hidden, model.inner)
        self.stacks = [self.weights_of(n, k) for n, k in sides]
        torch.manual_seed(tokens)
        self.calls = 16 if tokens <= 64 else 4 if tokens <= 1024 else 2
        self.ids = routings(model, tokens, skew, self.calls)
        self.weights = torch.randn(tokens, model.top).softmax(1)
        self.x = torch.randn(tokens, model.hidden, dtype=BF16)
        self.out = torch.empty_like(self.x)
        self.sampled = torch.linspace(0, tokens - 1, min(tokens, 4)).long()
        torch.cuda.synchronize()  # the weights are constant from here on

    def weights_of(self, n: int, k: int) -> Stack:
        return stack(self.suite.dtype, self.suite.scales, self.model.experts, n, k)

    def values(self, gemm: int, expert: int) -> torch.Tensor:
        codes, scales = self.stacks[gemm]
        return real(codes[expert], scales[expert])

    def run(self, copy: int) -> None:
        operands = self.x, *self.stacks[0], *self.stacks[1], self.ids[copy], self.weights
        gemm8.moe(*operands, out=self.out, fast_accum=self.suite.fast_accum, constant_weight=True)

    @cached_property
    def expected(self) -> torch.Tensor:
        """The sampled tokens' results under the last routing, in float64, with the hidden values unrounded."""
        inputs = real(*quantized(self.x[self.sampled], self.suite.dtype, "group" if self.blocks else "row"))
        sums = torch.zeros_like(inputs)
        for row, token in enumerate(self.sampled.tolist()):
            for slot, expert in enumerate(self.ids[-1][token].tolist()):
                gate, up = (self.values(0, expert) @ inputs[row]).chunk(2)
                sums[row] += self.values(1, expert) @ (functional.silu(gate) * up) * self.weights[token, slot]
        return sums

    def _out_is_right(self) -> bool:
        errors = (self.out[self.sampled] - self.expected).norm(dim=1) / self.expected.norm(dim=1)
        return bool(self.out.isfinite().all() and errors.max() < TOLERANCE)

    def trial(self, call: Call) -> float | None:
        """A quick time for a call, if it gets the layer right both when made directly and when replayed."""
        self.out.fill_(float("nan"))
        call(self.calls - 1)
        if not self._out_is_right():
            return None
        replay = Replay(call, self.calls)
        replay.stretch()
        self.out.fill_(float("nan"))
        us = min(replay.microseconds(), replay.microseconds())
        return us if self._out_is_right() else None

    def limit_us(self, bytes_per_us: float) -> float:
        """The longer of reading each chosen expert once and of the arithmetic."""
        expert_size = 3 * self.model.hidden * self.model.inner
        chosen = mean(len(ids.unique()) for ids in self.ids)
        return expert_size * max(chosen / bytes_per_us, 2 * self.tokens * self.model.top / FLOPS_PER_US)
