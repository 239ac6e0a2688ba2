"""Conditions on free sizes that an operator needs, and that torch does not note by itself.

Each function here only compares sizes. Evaluating a comparison makes torch record its outcome as a condition.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..cures.trusted import named_arguments
from ..graph import flatten
from ..symbols import Symbols

aten = torch.ops.aten
_Arguments = dict[str, Any]
"""An operator's arguments by their names in its schema, without those left at their defaults."""


def note(symbols: Symbols, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    if compare := _COMPARISONS.get(operator.overloadpacket):
        # Inside a call such as attention, these questions would pass for ones about layout, which leave no condition.
        with symbols.inside("bounds"):
            compare(named_arguments(operator, args, kwargs))


def _squeezed_sizes(given: _Arguments) -> None:
    """Squeezing differs at size 1."""
    shape = given["self"].shape
    for axis in flatten(given.get("dim", [*range(len(shape))])) if shape else ():
        if not statically_known_true(shape[axis] != 1):
            bool(shape[axis] == 1)


def _lengths_for_cudnn(given: _Arguments) -> None:
    """torch has chosen this kernel since there are several keys, and with dropout several queries."""
    for name in ("key", "query") if given.get("dropout_p") else ("key",):
        bool(given[name].shape[2] == 1)


def _index_within_axis(given: _Arguments) -> None:
    """Torch takes it on trust that a free index lies within its axis, and a library would read past the tensor."""
    tensor, axis, index = given["self"], given["dim"], given["index"]
    size = tensor.shape[axis] if tensor.dim() else 0
    if not (index < size if index >= 0 else -index <= size):
        raise IndexError(f"index {index} is out of bounds for dimension {axis} with size {size}")


def _view_within_memory(given: _Arguments) -> None:
    """At a smaller free size the view could reach past the tensor's memory. One that does already fixes the size."""
    tensor, offset = given["self"], given.get("storage_offset")
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    steps = zip(given["size"], given["stride"], strict=True)
    last = (tensor.storage_offset() if offset is None else offset) + sum((size - 1) * stride for size, stride in steps)
    if not last < length:
        int(length)


def _operands_of_put_match(given: _Arguments) -> None:
    _masks_match_axes(given)
    if not any(map(_is_mask, given["indices"])):  # With a mask, the library calls ATen, which counts for itself.
        _values_fit(given["values"].shape, aten.index.Tensor(given["self"], given["indices"]).shape)


def _values_fit(shape: torch.Size, places: torch.Size) -> None:
    """Generated code would pass over the values that are too many, and read past the end where they are too few."""
    pairs = zip(reversed(shape), reversed(places), strict=False)
    if not all(statically_known_true(size == 1) or size == wanted or size == 1 for size, wanted in pairs):
        raise RuntimeError("shape mismatch: the values cannot be broadcast to the result of the indexing")


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _masks_match_axes(given: _Arguments) -> None:
    """Torch compares a mask with the axes that it covers only when both are real."""
    shape, axis = given["self"].shape, 0
    for index in given["indices"]:
        covered = index.shape if _is_mask(index) else shape[axis : axis + 1]
        if any(mine != its for mine, its in zip(covered, shape[axis:], strict=False)):
            raise IndexError("the shape of a mask does not match that of the tensor which it indexes")
        axis += len(covered)


def _ends_of_slice(given: _Arguments) -> None:
    """Inductor cannot write to a slice unless it knows on which side of the axis's ends each bound lies."""
    size, bounds = given["self"].shape[given.get("dim", 0)], []
    for bound, default in ((given.get("start"), 0), (given.get("end"), size)):
        if bound is None or statically_known_true(bound == sys.maxsize):
            bounds.append(default)
        else:
            bounds.append(min(bound, size) if bound >= 0 else max(bound + size, 0))
    bool(bounds[1] >= bounds[0])


def _cuts_within_axes(given: _Arguments) -> None:
    """Negative padding cuts an axis, which must be long enough for that before the other end is padded."""
    pad = given["pad"]
    for size, before, after in zip(reversed(given["self"].shape), pad[::2], pad[1::2], strict=False):
        if size + torch.sym_min(before, 0) + torch.sym_min(after, 0) < 0:
            raise RuntimeError("narrow(): length must be non-negative")


def _end_of_diagonal(given: _Arguments) -> None:
    """Inductor must know whether a diagonal ends at the last row or at the last column, and whether it is empty."""
    shape, offset = given["self"].shape, given.get("offset", 0)
    rows, columns = shape[given.get("dim1", 0)] + min(offset, 0), shape[given.get("dim2", 1)] - max(offset, 0)
    bool(min(rows, columns) >= 0)


_COMPARISONS: dict[Any, Callable[[_Arguments], None]] = {
    **dict.fromkeys((aten.squeeze, aten.squeeze_, aten.squeeze_copy), _squeezed_sizes),
    aten._scaled_dot_product_cudnn_attention: _lengths_for_cudnn,
    aten.select: _index_within_axis,
    **dict.fromkeys((aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter), _view_within_memory),
    **dict.fromkeys((aten.index_put, aten.index_put_, aten._index_put_impl_), _operands_of_put_match),
    aten.slice: _ends_of_slice,
    aten.constant_pad_nd: _cuts_within_axes,
    **dict.fromkeys((aten.diagonal, aten.diagonal_copy, aten.diagonal_scatter), _end_of_diagonal),
}
