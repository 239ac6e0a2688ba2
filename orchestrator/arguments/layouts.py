"""Where a tensor lies in memory, and the order of its axes there.

An executable reads its inputs densely, so one with gaps is copied. But a result's strides follow the order of the
input's axes, as a channels-last image gives channels-last features. So each order has an executable of its own.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Order = Sequence[int] | None
"""The axes from the outermost to the innermost, or None for the usual order."""


def address_of(tensor: Tensor) -> int:
    """That of its storage, which all its views have in common."""
    return tensor.untyped_storage().data_ptr()


def extent_of(tensor: Tensor) -> int:
    """How many elements of memory it spans, from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def view_of(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype) -> Tensor:
    """A view of the memory of `base`, from `offset` elements past its start. As in eager, it may have another dtype."""
    start = int(base.storage_offset()) * base.element_size() // dtype.itemsize + offset
    if dtype == base.dtype:
        return base.as_strided(shape, strides, start)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)


def order_of(tensor: Tensor) -> Order:
    if tensor.is_contiguous():
        return None
    strides = tensor.stride()
    movable = [axis for axis, stride in enumerate(strides) if stride]  # An expanded axis says nothing of order.
    by_stride = sorted(movable, key=lambda axis: -strides[axis])
    telling = [axis for axis in by_stride if tensor.shape[axis] > 1]
    if telling == sorted(telling):
        return None
    moved = dict(zip(movable, by_stride, strict=True))
    return [moved.get(axis, axis) for axis in range(tensor.dim())]


def is_dense(tensor: Tensor, order: Order) -> bool:
    return (tensor.permute(*order) if order else tensor).is_contiguous()


def made_dense(tensor: Tensor, order: Order) -> Tensor:
    """`tensor`, or a copy of it, with no gaps and its axes in `order`."""
    if not order:
        return tensor.contiguous()
    if is_dense(tensor, order):
        return tensor
    return tensor.permute(*order).contiguous().permute(*map(order.index, range(len(order))))


def dense_strides(shape: Sequence[int | str], order: Sequence[int]) -> list[int | str]:
    """A stride that depends on a free size is an expression."""
    strides: list[int | str] = []
    for axis in range(len(shape)):
        inner = [shape[each] for each in order[order.index(axis) + 1 :]]
        fixed = [size for size in inner if isinstance(size, int)]
        strides.append(math.prod(fixed) if len(fixed) == len(inner) else "*".join(map(str, inner)))
    return strides
