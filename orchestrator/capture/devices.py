"""Telling a forward's own GPU from the others.

Every GPU of a kind shares an entry, so neither a step nor a graph holds a device's index. A step says instead whether
it names another GPU than the forward's. No trace accepts a tensor there, so such a forward runs plainly.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..compat import cuda, private
from ..guards.snapshot import Notes

_MOVES = ("Tensor.to", "Tensor.cuda", "Tensor.type")


def names_another_gpu(own: torch.device, name: str, args: Sequence[Any], kwargs: dict[str, Any], notes: Notes) -> bool:
    """Whether the torch call `name` does. If the answer depends on which GPU is current, `notes` come to guard that."""
    device = kwargs.get("device")
    if device is None and name in _MOVES:
        device = args[1] if args[1:] else kwargs.get("dtype")
        device = "cuda" if device is None and name == "Tensor.cuda" else device
    elif device is None and private.function_mode_count():
        device = torch.get_default_device()
    if device is None or isinstance(device, torch.Tensor) or not (type(device) is int or "cuda" in str(device)):
        return False
    if own.type != "cuda":
        return True
    if (index := str(device).rpartition(":")[2]).isdigit():
        return int(index) != own.index
    notes.note_reading(cuda.current_index)
    return cuda.current_index() != own.index
