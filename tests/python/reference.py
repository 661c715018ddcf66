"""docs/arithmetic.md in NumPy, and operands to try it on."""

import numpy as np
import torch

FP8, INT8 = torch.float8_e4m3fn, torch.int8
FLOATS = torch.float16, torch.bfloat16, torch.float32
GRANULARITIES = "tensor", "row", "group", "block"
LAYOUTS = "contiguous", "transposed", "padded", "stepped", "inner"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def numbers(tensor):
    return tensor.detach().cpu().double().numpy()


def matrix(tensor):
    return numbers(tensor).reshape(int(np.prod(tensor.shape[:-1])), tensor.shape[-1])


def cell_of(granularity, rows, k):
    """For each element of a matrix the number of its cell; and the shape of the grid."""
    height = {"tensor": None, "row": 1, "group": 1, "block": 128}[granularity]
    width = 128 if granularity in ("group", "block") else None
    grid = -(-rows // height) if height else 1, -(-k // width) if width else 1
    return (np.arange(rows) // (height or rows + 1))[:, None] * grid[1] + np.arange(k) // (width or k + 1), grid


def real(codes, scale, granularity):
    values = matrix(codes)
    return values * numbers(scale).ravel()[cell_of(granularity, *values.shape)[0]]


def mxfp4_values(blocks, exponents):
    """The weights that a checkpoint's bytes and exponents stand for, as a float64 tensor."""
    blocks = blocks.cpu().long()
    scales = 2.0 ** (exponents.cpu().double() - 127)
    return E2M1[torch.stack([blocks % 16, blocks // 16], -1)].flatten(-2) * scales.repeat_interleave(32, -1)


def swiglu(both):
    gate, up = both.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def dynamic_scale(x, dtype, granularity, amax_limit=np.inf, min_scale=2.0**-126):
    values = matrix(x).astype(np.float32)
    cells, grid = cell_of(granularity, *values.shape)
    amax = np.zeros(grid[0] * grid[1], np.float32)
    np.maximum.at(amax, cells.ravel(), np.abs(values).ravel())
    scale = np.minimum(amax, np.float32(amax_limit)) / np.float32(448 if dtype == FP8 else 127)
    return np.maximum(scale, np.float32(min_scale))


def code_values(x, dtype, scale, granularity):
    values = matrix(x).astype(np.float32)
    ratio = values / np.asarray(scale, np.float32).ravel()[cell_of(granularity, *values.shape)[0]]
    if dtype == INT8:
        return np.rint(ratio.clip(-128, 127))
    ratio = ratio.clip(-448, 448).astype(np.float64)
    spacing = 2.0 ** np.maximum(np.frexp(ratio)[1] - 4, -9)
    return np.rint(ratio / spacing) * spacing


def assert_quantized(result, x, dtype, granularity, **limits):
    codes, scale = result
    expected = dynamic_scale(x, dtype, granularity, **limits)
    assert (codes.dtype, codes.shape, scale.dtype) == (dtype, x.shape, torch.float32)
    np.testing.assert_array_equal(numbers(scale).ravel(), expected)
    np.testing.assert_array_equal(matrix(codes), code_values(x, dtype, expected, granularity))


def assert_product(got, a, w, scale_a, scale_w, bias=None, granularities=("row", "row")):
    left, right = real(a, scale_a, granularities[0]), real(w, scale_w, granularities[1])
    expected = left @ right.T + (0 if bias is None else numbers(bias))
    summing = (2.0**-9 if w.dtype == FP8 else 2.0**-20) * (np.abs(left) @ np.abs(right).T)
    bound = summing + torch.finfo(got.dtype).eps * np.abs(expected) + 2.0**-24
    assert got.shape == (*a.shape[:-1], w.shape[0])
    wrong = np.argwhere(~(np.abs(matrix(got) - expected) <= bound))
    assert not len(wrong), (
        f"{len(wrong)} wrong, first at {wrong[0]}: {matrix(got)[tuple(wrong[0])]} for {expected[tuple(wrong[0])]}"
    )


def assert_identical(got, expected):
    assert got.dtype == expected.dtype
    np.testing.assert_array_equal(numbers(got), numbers(expected), strict=True)


def random_codes(dtype, *shape, device="cpu"):
    values = torch.randint(-128, 128, shape) if dtype == INT8 else torch.randn(shape) * 8
    return values.to(dtype).to(device)


def random_scale(granularity, rows, k, device="cpu"):
    return ((torch.rand(cell_of(granularity, rows, k)[1]) + 0.5) / 64).to(device)


def random_product(dtype, m, n, k, granularities=("row", "row"), device="cpu"):
    """a, w, scale_a and scale_w."""
    scales = random_scale(granularities[0], m, k, device), random_scale(granularities[1], n, k, device)
    return random_codes(dtype, m, k, device=device), random_codes(dtype, n, k, device=device), *scales


def laid_out(tensor, layout):
    """The same values, as a view into a buffer whose other elements are 7."""
    if layout == "contiguous":
        return tensor.clone()
    if layout == "transposed":
        backwards = list(reversed(range(tensor.dim())))
        return tensor.permute(backwards).contiguous().permute(backwards)
    *leading, k = tensor.shape
    shape, window = {
        "padded": ((*leading, k + 3), (..., slice(1, k + 1))),
        "stepped": ((*leading, 2 * k), (..., slice(0, None, 2))),
        "inner": ([size + 16 for size in tensor.shape], tuple(slice(16, None) for _ in tensor.shape)),
    }[layout]
    return torch.full(shape, 7.0, device=tensor.device).to(tensor.dtype)[window].copy_(tensor)


def assert_surroundings_untouched(view):
    """For a view from laid_out, which this overwrites."""
    view.copy_(torch.full(view.shape, 7.0))
    whole = torch.empty(0, dtype=view.dtype, device=view.device).set_(view.untyped_storage())
    assert (numbers(whole) == 7).all()
