"""MXFP8 and 32x32 block scales, re-expressed in scales that the kernels take."""

import pytest
import torch

from gemm8 import _rescale
from gemm8._rescale import rescale_

FP8 = torch.float8_e4m3fn


def values(codes, scale, height, width):
    spread = scale.double().repeat_interleave(height, -2).repeat_interleave(width, -1)
    return codes.double() * spread[..., : codes.shape[-2], : codes.shape[-1]]


def any_codes(*shape):
    """Every finite code, the subnormals included."""
    return (torch.randint(127, shape) + 128 * torch.randint(2, shape)).to(torch.uint8).view(FP8)


@pytest.mark.parametrize("height", [1, 32])
@pytest.mark.parametrize("shape", [(256, 384), (3, 150, 200)])
@pytest.mark.parametrize(("spread", "blocks", "cell"), [(2, True, 128), (2, False, 1), (40, True, 1)])
def test_the_bound_holds_in_the_coarsest_cells_that_keep_it(shape, height, spread, blocks, cell, device, monkeypatch):
    monkeypatch.setattr(_rescale, "_PIECE", 20_000)
    *stack, rows, columns = shape
    codes, exponents = any_codes(*shape), torch.randint(spread, (*stack, -(-rows // height), -(-columns // 32))) - 30
    before = values(codes, 2.0**exponents, height, 32)
    codes = codes.to(device)
    scale = rescale_(codes, (exponents + 127).to(torch.uint8), blocks=blocks)
    assert (scale.dtype, scale.shape) == (torch.float32, (*stack, -(-rows // cell), -(-columns // 128)))
    error, largest = (values(codes.cpu(), scale.cpu(), cell, 128) - before).abs(), before.abs().amax(-1, True)
    assert not error[before.abs() >= 2 ** (largest.log2().floor() - 11)].any()
    assert (error < 2**-12 * largest).all()


def test_zeros_stay_zeros_and_a_nan_stays_in_its_place():
    codes, scale = torch.ones(2, 128), torch.tensor([[2.0**127, 2.0**-100, 2.0**-100, 2.0**-100], [1, 1, 1, 0]])
    codes[0, :32], codes[1, 5] = 0, torch.nan
    before = values(codes := codes.to(FP8), scale, 1, 32)
    torch.testing.assert_close(values(codes, rescale_(codes, scale), 1, 128), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("last", "message"), [(0.3, "power of two"), (-1.0, "power of two"), (torch.nan, "power of two"), (None, "shape")]
)
def test_a_refusal_writes_nothing(last, message):
    codes, scale = any_codes(2, 64, 64), torch.ones(2, 64, 2 if last else 3)
    scale[0, 0, 0], scale[-1, -1, -1] = 2, last or 1
    before = codes.clone()
    with pytest.raises(ValueError, match=message):
        rescale_(codes, scale)
    assert torch.equal(codes.view(torch.uint8), before.view(torch.uint8))
