"""The operators that stand for gemm8's layers in vLLM's compiled graph.

A linear layer is traced as ``linear``. Fusing gives it a norm, or joins two of them into ``mlp``. Each operator returns
its result and, if it has a residual, the sum of that and ``x``.

All that is no tensor travels in one string. The dispatcher converts every argument on every call, while the string is
decoded once; and being part of the graph, it still tells what was fused when the graph comes from vLLM's cache.
"""

import json
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

import gemm8

from . import logger

LIBRARY = torch.library.Library("gemm8_vllm", "DEF")


@dataclass(frozen=True)
class Settings:
    name: str
    scheme: str
    options: dict[str, Any]
    out_dtype: str | None = None
    epsilon: float = 0.0
    offset: float = 0.0
    activation: dict[str, Any] | None = None
    fused: tuple[str, ...] = ()  # the steps that have been joined
    apart: str = ""  # why no more were

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def decode(text: str) -> "Settings":
        fields = json.loads(text)
        return Settings(**fields | {"fused": tuple(fields["fused"])})


@cache
def announce(verb: str, name: str, words: str) -> None:
    logger.info("gemm8 %s %s: %s", verb, name, words)


@cache
def read(text: str) -> tuple[dict[str, Any], float, float]:
    """An operator's keywords, and its norm's epsilon and offset. The first call logs what the graph has fused."""
    settings = Settings.decode(text)
    if settings.fused:
        announce("fuses", settings.name, ", ".join(settings.fused))
    if settings.apart:
        announce("does not fuse", settings.name, settings.apart)
    keywords = dict(settings.options)
    if settings.out_dtype:
        keywords["out_dtype"] = getattr(torch, settings.out_dtype)
    if settings.activation:
        keywords["activation"] = gemm8.Activation(**settings.activation)
    return keywords, settings.epsilon, settings.offset


def _linear(
    x: Tensor,
    w: Tensor,
    scale_w: Tensor,
    settings: str,
    norm: Tensor | None = None,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    scale_x: Tensor | None = None,
    amax_limit: Tensor | None = None,
    zero_point: Tensor | None = None,
    weight_sums: Tensor | None = None,
) -> list[Tensor]:
    keywords, epsilon, offset = read(settings)
    results = gemm8.linear(
        x, w, scale_w, bias, norm=None if norm is None else gemm8.RmsNorm(norm, epsilon, offset), residual=residual,
        scale_x=scale_x, amax_limit=amax_limit, zero_point=zero_point, weight_sums=weight_sums, **keywords,
    )  # fmt: skip
    return [results] if residual is None else [*results]


def _mlp(
    x: Tensor,
    w13: Tensor,
    scale13: Tensor,
    w2: Tensor,
    scale2: Tensor,
    settings: str,
    norm: Tensor | None = None,
    residual: Tensor | None = None,
    scale_x: Tensor | None = None,
    scale_hidden: Tensor | None = None,
    bias13: Tensor | None = None,
    bias2: Tensor | None = None,
) -> list[Tensor]:
    keywords, epsilon, offset = read(settings)
    results = gemm8.mlp(
        x, w13, scale13, w2, scale2, norm=None if norm is None else gemm8.RmsNorm(norm, epsilon, offset),
        residual=residual, scale_x=scale_x, scale_hidden=scale_hidden, bias13=bias13, bias2=bias2, **keywords,
    )  # fmt: skip
    return [results] if residual is None else [*results]


def define(name: str, function: Any, weight: str | None = None) -> Any:
    """Registers an operator whose result is as wide as the argument ``weight`` is tall, or else as ``x``."""

    def fake(*arguments: Any, **keywords: Any) -> list[Tensor]:
        given = dict(zip(function.__annotations__, arguments, strict=False)) | keywords
        x, out_dtype = given["x"], Settings.decode(given["settings"]).out_dtype
        width = given[weight].shape[0] if weight else x.shape[-1]
        y = x.new_empty((*x.shape[:-1], width), dtype=getattr(torch, out_dtype) if out_dtype else None)
        return [y] if given.get("residual") is None else [y, x.new_empty(x.shape)]

    schema = torch.library.infer_schema(function, mutates_args=())
    LIBRARY.define(name + schema, tags=[torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"gemm8_vllm::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.gemm8_vllm, name).default


LINEAR = define("linear", _linear, "w")
MLP = define("mlp", _mlp)
