"""Quantizers, producers and the embedding, against a device copy's bandwidth and against PyTorch."""

from collections.abc import Iterator
from typing import Any

import torch
from layer import BF16, FP8, INT8
from timing import Call, Row, race
from torch.nn import functional

import gemm8

ELEMENTS = 1 << 26  # of a large input: 128 MB of bf16
COPIES = 2  # calls alternate between inputs, so that none starts on what the last one left in the cache
SHORT_CALLS = 64


def copy_bytes_per_us() -> float:
    source = torch.randn(COPIES, ELEMENTS, dtype=BF16)
    target = torch.empty_like(source)
    return 2 * source[0].nbytes / race({"copy": lambda i: target[i].copy_(source[i])}, COPIES)["copy"]


def torch_quantize(x: torch.Tensor, dtype: torch.dtype, granularity: str, scale: torch.Tensor | None) -> torch.Tensor:
    """The same job in eager PyTorch."""
    rows, cols = x.shape
    cell = {"tensor": (rows, cols), "row": (1, cols), "group": (1, 128), "block": (128, 128)}[granularity]
    cells = x.view(rows // cell[0], cell[0], cols // cell[1], cell[1])
    if scale is None:
        scale = cells.abs().amax((1, 3), keepdim=True).float() / (448 if dtype == FP8 else 127)
    quotients = cells / scale
    return (quotients if dtype == FP8 else quotients.round()).to(dtype)


class Quantizer:
    """``kind`` is a granularity or "static"; ``producer`` is "", "norm", "add+norm" or "silu"."""

    def __init__(self, x: torch.Tensor, dtype: torch.dtype, kind: Any, producer: str) -> None:
        self.x, self.dtype, self.producer = x, dtype, producer
        self.other = torch.randn_like(x) if producer in ("add+norm", "silu") else x
        self.weight = torch.ones_like(x[0, 0])
        self.granularity: Any = "tensor" if kind == "static" else kind
        codes, scale = gemm8.quantize(x[0], dtype, self.granularity)
        self.static = scale if kind == "static" else None
        self.results: dict[str, Any] = {"out": codes, "scale" if kind == "static" else "out_scale": scale}
        passes = {"": 2 if kind == "tensor" else 1, "norm": 1, "add+norm": 3, "silu": 2}[producer]
        self.bytes = passes * x[0].nbytes + codes.nbytes + scale.nbytes

    def ours(self, index: int) -> object:
        x, other = self.x[index % COPIES], self.other[index % COPIES]
        if self.producer == "silu":
            return gemm8.silu_mul_quantize(x, other, self.dtype, self.granularity, **self.results)
        if self.producer:
            residual = other if self.producer == "add+norm" else None
            return gemm8.rms_norm_quantize(
                x, self.weight, self.dtype, self.granularity, residual=residual, **self.results
            )
        return gemm8.quantize(x, self.dtype, self.granularity, **self.results)

    def eager(self, index: int) -> object:
        x, other = self.x[index % COPIES], self.other[index % COPIES]
        if self.producer == "silu":
            x = functional.silu(x) * other
        elif self.producer:
            x = functional.rms_norm(other.add_(x) if self.producer == "add+norm" else x, x.shape[1:], self.weight, 1e-6)
        return torch_quantize(x, self.dtype, self.granularity, self.static)


def measured(name: str, ours: Call, eager: Call, moved: int, copy_rate: float) -> Row:
    large = moved > 32 << 20
    us = race({"gemm8": ours, "torch": eager}, COPIES if large else SHORT_CALLS, turn_ms=0.5)
    torch.cuda.empty_cache()  # PyTorch's temporaries, which a later capture could not reclaim
    share = moved / us["gemm8"] / copy_rate if large else None
    speed = f"{moved / us['gemm8'] / 1e3:5.0f} GB/s {share:5.0%} of a copy" if share else ""
    print(f"{name:58} {us['gemm8']:8.2f} us   PyTorch {us['torch']:8.2f} us   {speed}")
    return {"case": name, "us": us, "share_of_copy": share}


def short(dtype: torch.dtype) -> str:
    return "fp8" if dtype == FP8 else str(dtype).removeprefix("torch.")


def quantizers(copy_rate: float) -> Iterator[Row]:
    kinds = ("row", "group", "block", "static", "tensor")
    cases = [(0, 4096, BF16, dtype, kind, "") for kind in kinds for dtype in (FP8, INT8)]
    cases += [(0, k, BF16, FP8, "row", "") for k in (128, 1024, 7168, 14336, 28672)]
    cases += [(0, 4096, source, FP8, kind, "") for source in (torch.float16, torch.float32) for kind in kinds[:2]]
    fused = [("norm", 4096), ("add+norm", 4096), ("add+norm", 8192), ("silu", 3584), ("silu", 14336), ("silu", 28672)]
    cases += [(0, k, BF16, FP8, kind, producer) for producer, k in fused for kind in kinds[:2]]
    cases += [(m, k, BF16, FP8, "row", "") for k in (1024, 4096, 14336) for m in (1, 16, 64, 512)]
    cases += [(16, 4096, BF16, FP8, kind, "") for kind in ("group", "static", "tensor")]
    cases += [(16, 4096, BF16, FP8, "row", "add+norm"), (16, 14336, BF16, FP8, "row", "silu")]
    cases += [(m, 4099, BF16, FP8, "row", "") for m in (16, 0)]
    for tokens, k, source, dtype, kind, producer in cases:
        m = tokens or ELEMENTS // k // 128 * 128
        job = Quantizer(torch.randn(COPIES, m, k, dtype=source), dtype, kind, producer)
        name = f"{producer or 'quantize'} {m}x{k} {short(source)} to {short(dtype)}, {kind}"
        yield measured(name, job.ours, job.eager, job.bytes, copy_rate)


def embedding(table: torch.Tensor, scale: torch.Tensor | None, tokens: int, copy_rate: float) -> Row:
    ids = torch.randperm(len(table))[: COPIES * tokens].view(COPIES, tokens)
    out = torch.empty(tokens, table.shape[1], dtype=BF16)

    def ours(index: int) -> object:
        return gemm8.embedding(ids[index % COPIES], table, scale, out=out)

    def eager(index: int) -> object:
        if scale is None:
            return functional.embedding(ids[index % COPIES], table)
        codes = functional.embedding(ids[index % COPIES], table.view(torch.uint8)).view(table.dtype)
        return (codes.float() * scale[ids[index % COPIES]]).to(BF16)

    name = f"embedding {tokens} ids x {table.shape[1]} {short(table.dtype)}"
    return measured(name, ours, eager, out.numel() * (table.element_size() + 2), copy_rate)


def dequantization(codes: torch.Tensor, scale: torch.Tensor, copy_rate: float) -> Row:
    out = torch.empty_like(codes, dtype=BF16)
    return measured(
        f"dequantize {len(codes)}x{codes.shape[1]} {short(codes.dtype)}",
        lambda _: gemm8.dequantize(codes, scale, out=out),
        lambda _: (codes.float() * scale).to(BF16),
        codes.nbytes + out.nbytes,
        copy_rate,
    )


def run() -> Iterator[Row]:
    copy_rate = copy_bytes_per_us()
    print(f"a device copy moves {copy_rate / 1e3:.0f} GB/s, reads and writes together")
    yield from quantizers(copy_rate)
    for width in (768, 4096):
        table = torch.randn(COPIES * ELEMENTS // width, width, dtype=BF16)
        for tokens in (10, 512, ELEMENTS // width):
            yield embedding(table, None, tokens, copy_rate)
    for dtype in (FP8, INT8):
        codes, scale = gemm8.quantize(table, dtype)
        for tokens in (10, len(table) // COPIES):
            yield embedding(codes, scale, tokens, copy_rate)
        yield dequantization(codes, scale, copy_rate)
