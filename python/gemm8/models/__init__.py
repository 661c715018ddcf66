"""Whole models in 8 bits: convert, fuse, save and load."""

try:
    from gemm8.models._capture import capture_
    from gemm8.models._convert import quantize_
    from gemm8.models._fuse import fuse_
    from gemm8.models._load import load, load_config
    from gemm8.models._quantizer import Gemm8Config
    from gemm8.models._save import save
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: gemm8.models needs the extra, gemm8[models]", name=error.name) from error

__all__ = ["Gemm8Config", "capture_", "fuse_", "load", "load_config", "quantize_", "save"]
