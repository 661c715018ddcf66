"""Gives transformers' multi-token prediction the values of an 8-bit draft layer.

`generate` builds that layer itself, in float, from the checkpoint's files. It knows nothing of scales, and has no hook.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import modeling_layers

from gemm8.models import _formats, _read
from gemm8.models._checkpoint import Checkpoint


class _Values:
    """Stands in for an open safetensors file."""

    def __init__(self, path: str, *, dtype: torch.dtype, **_: Any) -> None:
        self.checkpoint, self.dtype = Checkpoint(Path(path).parent), dtype
        self.names, self.recipes = list(self.checkpoint.beside(Path(path))), _formats.recipes(self.checkpoint)

    def keys(self) -> list[str]:
        scales = {name for key in self.checkpoint if self.checkpoint.is_8_bit(key) for name in _read.companions(key)}
        return [key for key in self.names if key not in scales]

    def get_slice(self, key: str) -> Any:
        if not (self.recipes and self.checkpoint.is_8_bit(key)):
            return self.checkpoint.lazy(key)
        matrix = _read.stored(self.checkpoint, key, self.recipes(_read.names_of(key), None))
        return matrix.values(self.checkpoint.read(key), self.dtype)

    def __exit__(self, *_: object) -> None:
        """The files close with the checkpoint."""


def candidate_generator(model: Any, generation_config: Any, *arguments: Any, **options: Any) -> Any:
    make: Callable[..., Any] = partial(type(model)._get_candidate_generator, model, generation_config, *arguments)
    if not getattr(generation_config, "use_mtp", False):
        return make(**options)
    with patch.object(modeling_layers, "safe_open", side_effect=partial(_Values, dtype=model.dtype)) as opened:
        generator = make(**options)
    if hasattr(generator, "mtp_model") and not opened.called:
        raise NotImplementedError(
            "use_mtp: this transformers read the draft layer without gemm8, and so without scales"
        )
    return generator
