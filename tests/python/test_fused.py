"""Norms, routers and activations, as Python passes them. Kernels are tested in C++."""

import numpy as np
import pytest
import reference as ref
import torch
from reference import FP8, INT8
from test_experts import Layer
from torch.nn.functional import gelu, silu

import gemm8
from gemm8 import Activation, RmsNorm, Router

BF16, F32 = torch.bfloat16, torch.float32


def assert_near(got, expected, tolerance=0.06):
    errors = (got.double() - expected).norm(dim=-1)
    assert (errors <= tolerance * expected.double().norm(dim=-1)).all()


def normalized(h, norm):
    unit = h.float() * (h.float().square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()
    return (unit * (norm.offset + norm.weight.float())).to(h.dtype) if norm.offset else unit.to(h.dtype) * norm.weight


def random_norm(width, device, offset=0.0):
    return RmsNorm((torch.rand(width, device=device) + 0.5 - offset).to(BF16), 1e-5, offset)


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_linear_is_rms_norm_quantize_and_scaled_mm(device, offset):
    x, residual = torch.randn(2, 2, 5, 272, dtype=BF16, device=device)
    w, scale = gemm8.quantize(torch.randn(48, 272, device=device), INT8)
    norm, before = random_norm(272, device, offset), residual.clone()
    y, h = gemm8.linear(x, w, scale, norm=norm, residual=residual)
    ref.assert_identical(residual, before)
    ref.assert_identical(h, x + residual)
    ref.assert_identical(gemm8.linear(h, w, scale, norm=norm), y)
    assert_near(y, normalized(h, norm).float() @ (w * scale).T, 0.02)

    a, scale_a = gemm8.rms_norm_quantize(x, norm.weight, INT8, eps=norm.epsilon, offset=offset, residual=before)
    assert_near(y, gemm8.scaled_mm(a, w, scale_a, scale), 0.005)
    assert gemm8.candidates(x, w, None, scale, norm=norm, residual=residual)


def test_numpy_arrays_and_rows_that_do_not_fold():
    x, residual = np.random.default_rng(0).standard_normal((2, 3, 4, 64), np.float32)[:, :, 1:]
    w, scale = gemm8.quantize(np.eye(64, dtype=np.float32), "int8")
    y, h = gemm8.linear(x, w, scale, norm=RmsNorm(np.ones(64, np.float32)), residual=residual)
    np.testing.assert_array_equal(h, x + residual)
    np.testing.assert_allclose(y, h / np.sqrt((h * h).mean(-1, keepdims=True)), atol=0.02)


def test_the_sum_is_written_without_weights(device):
    layer, norm = Layer(device), random_norm(272, device)
    x, residual = layer.x, torch.randn_like(layer.x)
    none = [each[:0] for each in layer.weights]
    y, h = gemm8.linear(x, layer.weights[0][0, :0], layer.weights[1][0, :0], norm=norm, residual=residual)
    assert y.shape == (9, 0)
    ref.assert_identical(h, x + residual)
    y, h = gemm8.moe(x, *none, router=Router(2, x[:, :4]), first_expert=4, norm=norm, residual=residual)
    assert not y.any()
    ref.assert_identical(h, x + residual)


def capped(x, softcap):
    return softcap * (x / softcap).tanh()


FORMULAS = {
    Activation("gelu"): lambda gate, up: gelu(gate) * up,
    Activation("relu2", gated=False): lambda gate, _: gate.relu() ** 2,
    Activation(limit=0.7, alpha=1.702, beta=1.0, interleaved=True): lambda gate, up: (
        gate.clamp(max=0.7) * (1.702 * gate.clamp(max=0.7)).sigmoid() * (up.clamp(-0.7, 0.7) + 1)
    ),
    Activation(limit=0.7, clamp_after=True): lambda gate, up: silu(gate).clamp(max=0.7) * up.clamp(-0.7, 0.7),
    Activation("situ", softcap=0.8, up_softcap=1.5): lambda gate, up: (
        capped(gate, 0.8) * gate.sigmoid() * capped(up, 1.5)
    ),
}


@pytest.mark.parametrize("activation", FORMULAS, ids=lambda activation: activation.function)
def test_mlp_from_the_residual_stream(device, activation):
    x, residual = torch.randn(2, 7, 256, dtype=BF16, device=device)
    first = gemm8.quantize(torch.randn(256 if activation.gated else 128, 256, device=device) / 16, INT8)
    second = gemm8.quantize(torch.randn(256, 128, device=device), INT8)
    norm = random_norm(256, device)
    both = normalized(x + residual, norm).float() @ gemm8.dequantize(*first, F32).T
    parts = (both[:, ::2], both[:, 1::2]) if activation.interleaved else (both[:, :128], both[:, 128:])
    hidden = FORMULAS[activation](*parts)
    w2, steps = gemm8.dequantize(*second, F32), hidden.abs().amax(-1) / 127
    expected = hidden @ w2.T
    for scale_hidden, step in (None, steps), (steps.max(), steps.max()):
        y, h = gemm8.mlp(
            x, *first, *second, norm=norm, residual=residual, activation=activation, scale_hidden=scale_hidden
        )
        ref.assert_identical(h, x + residual)
        # Rounding the hidden activations adds noise that follows their scale, however small the row is.
        noise = step * w2.norm() / 12**0.5
        assert ((y - expected).norm(dim=-1) <= torch.hypot(0.035 * expected.norm(dim=-1), 1.25 * noise)).all()


def test_a_router_of_logits_over_shards_and_padding(device):
    layer = Layer(device, experts=6)
    logits = torch.randn(9, 6, device=device)
    gates, ids = logits.softmax(-1).topk(2)
    layer.route = ids, gates / gates.sum(-1, keepdim=True)
    whole = gemm8.moe(layer.x, *layer.weights, router=Router(2, logits), out_dtype=F32)
    layer.assert_result(whole)

    low = gemm8.moe(layer.x, *(each[:2] for each in layer.weights), router=Router(2, logits), out_dtype=F32)
    high = [each[2:] for each in layer.weights]
    for shard in {"first_expert": 2}, {"expert_map": torch.tensor([-1, -1, 0, 1, 2, 3], device=device)}:
        layer.assert_result(low + gemm8.moe(layer.x, *high, router=Router(2, logits), out_dtype=F32, **shard))

    padding = torch.arange(9, device=device) >= 6
    padded = gemm8.moe(layer.x, *layer.weights, router=Router(2, logits, padding=padding), out_dtype=F32)
    ref.assert_identical(padded, whole.masked_fill(padding[:, None], 0))


def test_a_router_like_deepseeks(device):
    layer, norm = Layer(device, experts=9), random_norm(272, device)
    weight, correction = torch.randn(8, 272, dtype=BF16, device=device) / 16, torch.rand(8, device=device) / 4
    router = Router(
        3, weight=weight, scoring="sigmoid", correction_bias=correction, groups=4, top_groups=2, scaling_factor=2.5,
        shared_experts=1,
    )  # fmt: skip
    got = gemm8.moe(layer.x, *layer.weights, router=router, norm=norm)
    assert gemm8.expert_candidates(layer.x, *layer.weights, router=router, norm=norm, residual=layer.x)

    layer.x = normalized(layer.x, norm)
    scores = (layer.x.float() @ weight.float().T).sigmoid()
    keys = (scores + correction).view(9, 4, 2)
    ids = keys.scatter(1, keys.sum(-1).topk(2, largest=False)[1][..., None].expand(-1, -1, 2), -1).view(9, 8).topk(3)[1]
    gates = 2.5 * scores.gather(1, ids) / scores.gather(1, ids).sum(-1, keepdim=True)
    layer.route = torch.nn.functional.pad(ids, (0, 1), value=8), torch.nn.functional.pad(gates, (0, 1), value=1)
    layer.assert_result(got)


def test_a_graph_follows_new_inputs(gpu):
    layer, norm = Layer(gpu), random_norm(272, gpu)
    residual, router = torch.randn_like(layer.x), Router(2, weight=torch.randn(4, 272, dtype=BF16, device=gpu))

    def step():
        y, h = gemm8.moe(layer.x, *layer.weights, router=router, norm=norm, residual=residual)
        y, h = gemm8.mlp(y, *(each[0] for each in layer.weights), norm=norm, residual=h)
        return gemm8.linear(y, layer.weights[0][1], layer.weights[1][1], norm=norm, residual=h)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    for _ in range(2):
        layer.x.normal_()
        graph.replay()
        for got, expected in zip(results, step(), strict=True):
            ref.assert_identical(got, expected)


LOGITS, ONES = torch.zeros(9, 4), torch.ones(272, dtype=BF16)
MISTAKES = [
    (ValueError, "residual is given without norm", {"residual": torch.zeros(9, 272, dtype=BF16)}),
    (ValueError, r"residual has shape \[272\]", {"norm": RmsNorm(ONES), "residual": ONES}),
    (TypeError, "norm is Tensor: expected a gemm8.RmsNorm", {"norm": ONES}),
    (TypeError, "norm.weight is None", {"norm": RmsNorm(None)}),
    (TypeError, "norm.weight has type float32: expected bfloat16", {"norm": RmsNorm(ONES.float())}),
    (TypeError, "activation is NoneType", {"activation": None}),
    (ValueError, "activation.limit is 0", {"activation": Activation(limit=0)}),
    (ValueError, "activation is interleaved, but not gated", {"activation": Activation(gated=False, interleaved=True)}),
    (ValueError, "limit is set, but the function is situ", {"activation": Activation("situ", limit=3)}),
    (ValueError, "router has no logits", {"router": Router(2)}),
    (ValueError, "router.top_k is 0", {"router": Router(0, LOGITS)}),
    (ValueError, "router.top_k is 5: expected 1 to 4", {"router": Router(5, LOGITS)}),
    (ValueError, 'router.scoring is "tanh"', {"router": Router(2, LOGITS, scoring="tanh")}),
    (TypeError, "router.padding has type float32: expected bool", {"router": Router(2, LOGITS, padding=LOGITS[:, 0])}),
    (ValueError, "w13 holds 4 experts from id 0 on", {"router": Router(2, LOGITS[:, :3])}),
    (TypeError, "topk_ids is absent", {"router": None, "norm": RmsNorm(ONES)}),
]


@pytest.mark.parametrize(("error", "message", "changes"), MISTAKES, ids=[mistake[1] for mistake in MISTAKES])
def test_mistakes_are_named(error, message, changes):
    layer, out = Layer(dtype=FP8), torch.zeros(9, 272)
    with pytest.raises(error, match=f"^moe: {message}"):
        gemm8.moe(layer.x, *layer.weights, out=out, **{"router": Router(2, LOGITS)} | changes)
    assert not out.any()
