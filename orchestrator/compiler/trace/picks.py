"""Indexing by a number that a trace does not know, as in `frames[which]`: a tensor with no axes, or a free size.

Eager reads the number out of such a tensor and returns a view. A trace has no numbers, so it copies the row that the
index picks. That is the same as long as neither the copy nor its source is written afterwards.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...compat.tracing import storage_of

if TYPE_CHECKING:
    from .tracer import Tracer


class Picks:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._frozen: list[Tensor] = []

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`function(*args, **kwargs)`, on fake tensors."""
        if (name := getattr(function, "__name__", "")) not in ("__getitem__", "__setitem__"):
            return function(*args, **kwargs)
        tensor, indices = args[0], [*args[1]] if isinstance(args[1], tuple) else [args[1]]
        for position, index in enumerate(indices):
            if isinstance(index, torch.SymInt):  # Torch's own indexing would fix the size at its present value.
                axis = _axis_of(position, indices, tensor.dim())
                tensor, indices[position] = tensor.select(axis, index).unsqueeze(axis), 0
            elif name == "__getitem__" and self._is_unknown_number(index):
                self._frozen.append(tensor)
                before = (slice(None),) * _axis_of(position, indices, tensor.dim())
                tensor, indices[position] = tensor[(*before, index.long().unsqueeze(0))], 0
                self._frozen.append(tensor)
        return function(tensor, args[1] if tensor is args[0] else tuple(indices), *args[2:])

    def refuse_writes(self, written: Sequence[Tensor]) -> None:
        """Eager would see such a write through a view that is only a copy here."""
        from .tracer import Untraceable

        if self._frozen and not {*map(storage_of, written)}.isdisjoint(map(storage_of, self._frozen)):
            raise Untraceable("it writes to a tensor that it has indexed by a tensor with no axes, or to that row")

    def _is_unknown_number(self, index: Any) -> bool:
        is_number = isinstance(index, Tensor) and not index.dim() and index.dtype in (torch.int64, torch.int32)
        return is_number and not self._tracer._has_value(index)


def _axis_of(position: int, indices: Sequence[Any], rank: int) -> int:
    if any(index is ... for index in indices[:position]):
        return rank - sum(map(_axes_taken, indices[position:]))
    return sum(map(_axes_taken, indices[:position]))


def _axes_taken(index: Any) -> int:
    if isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8):
        return index.dim()
    return 0 if index is None or isinstance(index, bool) else 1
