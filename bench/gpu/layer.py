"""The shapes that are measured, and the operands of one product."""

from dataclasses import dataclass
from typing import Any

import torch

import gemm8

Shape = tuple[int, int, int]  # M, N, K

FP8, INT8, BF16 = torch.float8_e4m3fn, torch.int8, torch.bfloat16
COLD_BYTES = 200 << 20  # four times an H100's L2 cache

# N x K of Llama-3-8B's four projections, then of Llama-3-70B's on one of eight ranks.
LLAMA = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
LLAMA += [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)]
TOKENS = {"decode": [1, 16, 32, 64], "batch": [128, 256, 512], "prefill": [1024, 4096, 8192]}
GROUPS: dict[str, list[Shape]] = {name: [(m, n, k) for n, k in LLAMA for m in ms] for name, ms in TOKENS.items()}
GROUPS["small"] = [(128, 1536, 512), (128, 2048, 512), (32, 1024, 1024), (32, 1024, 512)]
GROUPS["small"] += [(128, 128, 64), (150, 128, 64), (128, 128, 96), (128, 256, 128)]


@dataclass(frozen=True)
class Suite:
    dtype: torch.dtype
    scales: str = "row"  # of the weight; beside blocks, the activation has groups
    fast_accum: bool = False
    quantizes: bool = False  # whether quantizing the activation is part of the timed work


SUITES = {
    "fp8-fast": Suite(FP8, fast_accum=True),
    "fp8": Suite(FP8),
    "fp8-tensor": Suite(FP8, "tensor", fast_accum=True),
    "int8": Suite(INT8),
    "fp8-block": Suite(FP8, "block"),
    "linear-fp8": Suite(FP8, fast_accum=True, quantizes=True),
    "linear-int8": Suite(INT8, quantizes=True),
}


def quantized(x: torch.Tensor, dtype: torch.dtype, granularity: Any) -> tuple[torch.Tensor, torch.Tensor]:
    codes, scale = gemm8.quantize(x, dtype, granularity)
    return codes, scale.reshape(len(scale), -1)


def real(codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Codes times scales, in float64."""
    spread = scale.double()
    for axis, length in enumerate(codes.shape):
        if 1 < scale.shape[axis] < length:
            spread = spread.repeat_interleave(128, axis).narrow(axis, 0, length)
    return codes.double() * spread


class Layer:
    """Random operands, with enough copies of the weight that a row of calls never finds one in the cache."""

    def __init__(self, suite: Suite, shape: Shape, most_copies: int = 48) -> None:
        self.suite, self.shape = suite, shape
        m, n, k = shape
        blocks = suite.scales == "block"
        self.x = torch.randn(m, k, dtype=BF16)
        self.dense = torch.randn(n, k, dtype=BF16) / k**0.5
        self.a, self.scale_a = quantized(self.x, suite.dtype, "group" if blocks else suite.scales)
        w, self.scale_w = quantized(self.dense, suite.dtype, suite.scales)
        if blocks:  # the order that cuBLASLt needs
            self.scale_a = self.scale_a.t().contiguous().t()
        fewest = 16 if m <= 512 else 2  # launches overlap only inside one graph, so short ones need many
        self.calls = min(most_copies, max(fewest, -(-COLD_BYTES // (n * k))))
        self.w = [w.clone() for _ in range(self.calls)]
        self.bias = None if blocks else torch.randn(n, dtype=BF16)
        self.out = torch.empty(m, n, dtype=BF16)

        self.sampled = torch.linspace(0, m - 1, min(m, 67)).long()
        self.expected = real(self.a, self.scale_a)[self.sampled] @ real(w, self.scale_w).t()
        if self.bias is not None:
            self.expected += self.bias.double()
        torch.cuda.synchronize()  # the weights are constant from here on

    def options(self) -> dict[str, Any]:
        options = {"out": self.out, "fast_accum": self.suite.fast_accum, "constant_weight": True}
        return options | ({"granularity_a": "group", "granularity_w": "block"} if self.suite.scales == "block" else {})

    def run(self, copy: int, **changes: Any) -> torch.Tensor:
        """gemm8's call. ``changes`` replace its options, or ``a``."""
        a, options = changes.pop("a", self.a), self.options() | changes
        if self.suite.quantizes:
            gemm8.linear(self.x, self.w[copy], self.scale_w, self.bias, **options)
        else:
            gemm8.scaled_mm(a, self.w[copy], self.scale_a, self.scale_w, self.bias, **options)
        result: torch.Tensor = options["out"]
        return result

    def candidates(self) -> list[str]:
        return list(gemm8.candidates(self.a, self.w[0], self.scale_a, self.scale_w, self.bias, **self.options()))

    def is_right(self, result: torch.Tensor) -> bool:
        """Whether a result agrees with float64. It is then spoilt, so that no later call can pass on its strength."""
        error = (result[self.sampled].double() - self.expected).norm() / self.expected.norm()
        right = bool(result.isfinite().all() and error < (6e-3 if self.suite.fast_accum else 3e-3))
        result.fill_(float("nan"))
        return right
