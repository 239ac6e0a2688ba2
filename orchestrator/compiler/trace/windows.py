"""Writes through a view that `unfold` or `expand` has made, which a build would carry back to its base wrongly.

It would zero the elements between windows. To an expanded tensor it would add the change, which loses a small value
beside a huge one and never replaces a NaN. So the graph writes to a copy of the view, and puts each value in its place.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..graph import flatten

if TYPE_CHECKING:
    from .tracer import Tracer

aten = torch.ops.aten


class _Origin(NamedTuple):
    base: Tensor
    """What the first `unfold` or `expand` on the way to the view was given."""
    overlaps: bool
    """Whether windows on that way may overlap."""


class Windows:
    def __init__(self, tracer: Tracer) -> None:
        self._emit = tracer.emit
        self._origins: dict[int, _Origin] = {}

    def note(self, operator: Any, args: Sequence[Any], result: Any) -> None:
        origin = self._origins.get(id(args[0])) if operator.is_view else None
        if operator in (aten.unfold.default, aten.expand.default):
            overlaps = operator is aten.unfold.default and not statically_known_true(args[2] <= args[3])
            origin = _Origin(origin.base, origin.overlaps or overlaps) if origin else _Origin(args[0], overlaps)
        if origin:
            self._origins |= {id(view): origin for view in flatten(result)}

    def view_among(self, written: Sequence[Tensor], args: Sequence[object]) -> Tensor | None:
        """The one of these views that a call writes, if any."""
        from .tracer import Untraceable

        if not any(id(tensor) in self._origins for tensor in written):
            return None
        if len(written) > 1 or written[0] is not args[0] or not self._has_own_places(written[0]):
            raise Untraceable("it writes to an expanded or unfolded tensor; write to the tensor itself, or to a clone")
        return written[0]

    def put(self, view: Tensor, values: Tensor) -> None:
        """Do what `view.copy_(values)` does."""
        emit, base = self._emit, self._origins[id(view)].base
        extent = base.untyped_storage().nbytes() // base.element_size()
        addresses = emit(aten.arange.default, extent, dtype=torch.int64, device=base.device)
        of_base, of_view = (
            [emit(aten.as_strided.default, addresses, each.shape, each.stride(), each.storage_offset())]
            for each in (base, view)
        )
        memory = emit(aten.new_zeros.default, base, [extent])
        for places, content in ((of_base, base), (of_view, values)):
            memory = emit(aten.index_put.default, memory, places, content)
        emit(aten.copy_.default, base, emit(aten.index.Tensor, memory, of_base))

    def _has_own_places(self, view: Tensor) -> bool:
        """Whether each of its elements is another one of its base's."""
        base, overlaps = self._origins[id(view)]
        axes = zip(view.shape, view.stride(), strict=True)
        repeats = any(statically_known_true(step == 0) and not statically_known_true(size == 1) for size, step in axes)
        return view.dtype == base.dtype and not overlaps and not repeats
