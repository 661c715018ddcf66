"""Decides, without ever waiting for the device, whether a layer may promise `constant_weight`."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

_MARK = "_gemm8_settled"
_pending: Any = WeakIdKeyDictionary()  # beside the tensors, since an event cannot be copied or pickled


def countable(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or for one that was made under inference_mode, a view of its memory whose writes PyTorch counts."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return blank.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def settled(w: torch.Tensor, scale: torch.Tensor) -> bool:
    """Whether no queued work writes these tensors on a GPU.

    The first call after a write records an event behind it, and the answer is yes once that event has passed. The mark
    is kept on the tensor, where a compiled call finds it too, and holds the addresses so that no copy inherits it.
    """
    try:
        state = w.data_ptr(), w._version, scale.data_ptr(), scale._version
    except RuntimeError:  # an inference tensor that was put in behind the layer's back
        return False
    if w.__dict__.get(_MARK) == state:
        return True
    seen, event = _pending.get(w, (None, None))
    with torch.cuda.device(w.device):
        if torch.cuda.is_current_stream_capturing():
            return bool(seen == state)  # a graph starts only after all the work before it
        if seen != state:
            _pending[w] = state, torch.cuda.current_stream().record_event()
            return False
        if not event.query():
            return False
    w.__dict__[_MARK] = state
    _pending.pop(w, None)  # another thread may have been sooner
    return True


def unsettle(tensor: torch.Tensor) -> None:
    tensor.__dict__.pop(_MARK, None)
    _pending.pop(tensor, None)
