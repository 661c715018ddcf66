"""Random weights as published checkpoints store them, each with the floats that it stands for."""

import math
from dataclasses import dataclass

import torch

FP8, INT8 = torch.float8_e4m3fn, torch.int8


@dataclass(frozen=True)
class Scheme:
    method: str
    dtype: torch.dtype
    weights: str
    static: bool = False
    zero_points: bool = False
    block: int = 128
    float_inputs: bool = False

    def config(self, ignore=()):
        """The quantization_config of config.json."""
        if self.method == "fbgemm_fp8":
            return {"quant_method": self.method, "activation_scale_ub": 1200.0, "modules_to_not_convert": [*ignore]}
        if self.method == "mxfp8":
            return {"quant_method": self.method, "ignored_layers": [*ignore]}
        block = [self.block] * 2 if self.weights == "block" else None
        if self.method == "fp8":
            return {
                "quant_method": "fp8",
                "activation_scheme": "static" if self.static else "dynamic",
                "weight_block_size": block,
                "ignored_layers": [*ignore],
                "scale_fmt": "ue8m0" if self.block == 32 else None,
            }
        common = {"num_bits": 8, "type": "float" if self.dtype == FP8 else "int", "symmetric": True}
        strategy = "tensor" if self.static else "group" if block else "token"
        inputs = {"strategy": strategy, "dynamic": not self.static, "group_size": self.block if block else None}
        group = {
            "targets": ["Linear"],
            "weights": common | {"strategy": self.weights, "dynamic": False, "block_structure": block},
            "input_activations": common | inputs | {"symmetric": not self.zero_points},
        }
        if self.weights == "group":
            group["weights"] |= {"group_size": 32, "scale_dtype": "torch.uint8"}
            group["input_activations"] = None if self.float_inputs else group["weights"] | {"dynamic": True}
        return {
            "quant_method": self.method,
            "format": f"{'mxfp8' if self.weights == 'group' else common['type']}-quantized",
            "config_groups": {"group_0": group},
            "ignore": [*ignore],
        }

    def tensors(self, n, k, input_range=(-6.0, 6.0), gain=1.0):
        """A layer's tensors by name, and its weight in float32. Neighbouring scales differ up to threefold."""
        codes = (torch.randn(n, k) * (100 if self.dtype == FP8 else 32)).clamp(-127, 127).round().to(self.dtype)
        cells = {"tensor": (n, k), "channel": (1, k), "group": (1, 32), "block": (self.block, self.block)}
        rows, columns = cells[self.weights]
        scale = (torch.rand(-(-n // rows), -(-k // columns)) + 0.5) * gain / (codes.float().std() * k**0.5)
        if columns == 32:
            scale = scale.log2().round().exp2()
        weight = codes.float() * scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
        name = "weight_scale_inv" if (self.method, self.weights) == ("fp8", "block") else "weight_scale"
        if self.weights == "group":
            scale = (scale.log2() + 127).to(torch.uint8)
        tensors = {"weight": codes, name: scale.reshape(1) if self.weights == "tensor" else scale}
        low, high = input_range
        if self.static and self.zero_points:
            tensors["input_scale"] = torch.tensor([(high - low) / 255])
            tensors["input_zero_point"] = (-128 - low / tensors["input_scale"]).round().to(INT8)
        elif self.static:
            tensors["input_scale"] = torch.tensor([max(-low, high) / (448 if self.dtype == FP8 else 127)])
        return tensors, weight


_CT = "compressed-tensors"
SCHEMES = {
    "fp8-tensor": Scheme("fp8", FP8, "tensor"),
    "fp8-tensor-static": Scheme("fp8", FP8, "tensor", static=True),
    "fp8-block": Scheme("fp8", FP8, "block"),
    "fbgemm": Scheme("fbgemm_fp8", FP8, "channel"),
    "ct-fp8-tensor": Scheme(_CT, FP8, "tensor"),
    "ct-fp8-tensor-static": Scheme(_CT, FP8, "tensor", static=True),
    "ct-fp8-channel": Scheme(_CT, FP8, "channel"),
    "ct-fp8-channel-static": Scheme(_CT, FP8, "channel", static=True),
    "ct-fp8-block": Scheme(_CT, FP8, "block"),
    "fp8-32x32": Scheme("fp8", FP8, "block", block=32),
    "mxfp8": Scheme("mxfp8", FP8, "group"),
    "ct-mxfp8": Scheme(_CT, FP8, "group"),
    "ct-int8-tensor": Scheme(_CT, INT8, "tensor"),
    "ct-int8-tensor-static": Scheme(_CT, INT8, "tensor", static=True),
    "ct-int8-channel": Scheme(_CT, INT8, "channel"),
    "ct-int8-channel-static": Scheme(_CT, INT8, "channel", static=True),
    "ct-int8-channel-azp": Scheme(_CT, INT8, "channel", zero_points=True),
    "ct-int8-channel-static-azp": Scheme(_CT, INT8, "channel", static=True, zero_points=True),
    "ct-int8-tensor-static-azp": Scheme(_CT, INT8, "tensor", static=True, zero_points=True),
}

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Mxfp4:
    """For experts alone. ``activation_bits`` is what the checkpoint declares."""

    method: str
    activation_bits: int = 16
    has_groups: bool = False  # those of compressed-tensors
    dtype, static = FP8, False

    def config(self, ignore=()):
        if self.method == "quark":
            weight = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
            inputs = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False, "symmetric": True}
            layers = {"weight": weight, "input_tensors": inputs if self.activation_bits == 8 else None}
            return {
                "quant_method": self.method,
                "global_quant_config": layers,
                "layer_quant_config": {},
                "layer_type_quant_config": {},
                "exclude": [*ignore],
                "export": {"kv_cache_group": [], "pack_method": "reorder"},
            }
        if "fp8" in self.method:
            return SCHEMES["fp8-block"].config(ignore) | {"scale_fmt": "ue8m0", "store_dtype": "mxfp4"}
        if not self.has_groups:
            return {"quant_method": self.method}
        weights = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "group", "group_size": 32}
        inputs = weights | {"num_bits": self.activation_bits, "dynamic": True} if self.activation_bits < 16 else None
        return {
            "quant_method": self.method,
            "format": "mxfp4-pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
            "ignore": [*ignore],
        }

    def tensors(self, n, k, input_range=None):
        """As in :class:`Scheme`. Neighbouring scales differ up to fourfold."""
        blocks = torch.randint(256, (n, k // 2))
        powers = torch.randint(-1, 2, (n, k // 32)) - round(math.log2(4 * k**0.5))
        weight = _E2M1[torch.stack([blocks % 16, blocks // 16], -1)].view(n, k) * 2.0 ** powers.repeat_interleave(32, 1)
        name = "weight_packed" if self.method == _CT else "weight"
        tensors = {name: blocks.to(torch.uint8), "weight_scale": (powers + 127).to(torch.uint8)}
        if (self.method, self.activation_bits) == ("quark", 8):
            tensors["input_scale"] = torch.tensor([6 / 448])
        return tensors, weight


MXFP4_SCHEMES = {
    "mxfp4": Mxfp4("mxfp4"),
    "fp8-with-mxfp4": Mxfp4("fp8"),
    "deepseek-v4": Mxfp4("deepseek_v4_fp8", 8),
    "kimi-k3": Mxfp4("mxfp4", 8, has_groups=True),  # as vLLM renames it
    "ct-w4a16": Mxfp4(_CT, has_groups=True),
    "ct-w4a8": Mxfp4(_CT, 8, has_groups=True),
    "ct-w4a4": Mxfp4(_CT, 4, has_groups=True),
    "quark-w4a16": Mxfp4("quark"),
    "quark-w4a8": Mxfp4("quark", 8),
}


def assert_near(got, expected, dtype, products=1):
    """Within the noise of quantized activations, in each 32 columns: a wrong scale is off by tens of percent."""
    assert got.shape == expected.shape
    got, expected = got.detach().float().cpu(), expected.float().cpu()
    parts = zip(got.split(32, -1), expected.split(32, -1), strict=True)
    error = max(((a - b).norm() / b.norm()).nan_to_num(1).item() for a, b in parts)
    assert error < (0.055 if dtype == FP8 else 0.025) * products
