"""Linear layers: `x @ weight`, where `weight` is (inner, columns) and is read where it lies.

One large MKL product first copies its right operand into a packed form, which costs as much as the arithmetic unless x
has hundreds of rows, and on AMD it runs one row on one thread. A batch of products over slices of the weight does
neither: each thread streams its own slices. That is about the fastest way from one row to a thousand, so it also serves
a free number of rows. The kernel that Inductor generates for the next operation puts the slices together as it reads.
"""

import torch
from torch import Tensor

from ...compat import inductor
from .setting import Setting, are_fixed

_SMALLEST_WEIGHT = 128 * 128
"""Below this many elements a product takes a few microseconds either way."""
_MANY_ROWS = 384
"""From here on, packing the weight pays."""
_FEW_ROWS = 4
_MOST_SLICES = 8
_NARROWEST_SLICE = 96
"""Each slice packs x anew, which narrower ones do not earn back."""
_VECTOR = 16
"""Inductor vectorises a read across slices only if their width is a multiple of its vectors'."""
_INNER_SLICES = 4
_ROWS_TO_WIDEN = 32
"""With fewer rows, as a free number may be, copying a 16-bit weight to float32 costs more than it saves."""
_LARGEST_WIDENED = 4 * 2**20
"""The most elements of a 16-bit weight that are held as float32 at one time."""


def mm(setting: Setting, x: Tensor, weight: Tensor) -> Tensor | None:
    return addmm(setting, None, x, weight)


def addmm(
    setting: Setting, bias: Tensor | None, x: Tensor, weight: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    if not are_fixed(*weight.shape, *weight.stride(), beta, alpha) or (beta, alpha) != (1, 1):
        return None
    if weight.numel() < _SMALLEST_WEIGHT or not (weight.is_contiguous() or weight.t().is_contiguous()):
        return None
    if x.dtype == torch.float32:
        product = _in_slices(setting, x, weight)
    elif x.dtype in (torch.bfloat16, torch.float16) and not setting.has_16_bit_products:
        product = _in_float32(setting, x, weight)
    else:
        return None
    if product is None:
        return None
    # A 16-bit result is rounded once, after the bias, as in eager.
    return (product if bias is None else product + bias).to(x.dtype)


def _in_slices(setting: Setting, x: Tensor, weight: Tensor) -> Tensor | None:
    rows = x.shape[0]
    if are_fixed(rows) and not 0 < rows < _MANY_ROWS:
        return None
    if are_fixed(rows) and rows == 1 and weight.is_contiguous():  # The generated loop would read down its columns.
        return None
    has_few_rows = rows <= _FEW_ROWS if are_fixed(rows) else setting.is_decoding
    if has_few_rows and weight.is_contiguous() and weight.shape[0] % _INNER_SLICES == 0:
        return _by_inner_slices(x, weight)
    return by_column_slices(x, weight)


def by_column_slices(x: Tensor, weight: Tensor) -> Tensor:
    (rows, inner), columns = x.shape, weight.shape[1]
    if columns < _NARROWEST_SLICE:
        return torch.mm(x, weight)
    # An even count shares out evenly between two threads. Columns that fill no whole slice get a product of their own.
    counts = [count for count in range(_MOST_SLICES, 2, -2) if columns // count >= _NARROWEST_SLICE] + [2]
    if are_fixed(rows) and rows == 1:  # For one row Inductor generates the loop itself, which is as fast.
        x = _computed_once(x)
    count = next((count for count in counts if columns % (count * _VECTOR) == 0), counts[0])
    width = columns // (count * _VECTOR) * _VECTOR
    sliced = count * width
    slices = (weight if sliced == columns else weight[:, :sliced]).view(inner, count, width).transpose(0, 1)
    parts = torch.bmm(x.expand(count, rows, inner), slices)
    product = _side_by_side(parts)
    return product if sliced == columns else torch.cat([product, torch.mm(x, weight[:, sliced:])], 1)


def _side_by_side(parts: Tensor) -> Tensor:
    """(slices, rows, width) as (rows, slices * width). `reshape` would ask whether there is only one row."""
    count, rows, width = parts.shape
    return parts.transpose(0, 1).clone(memory_format=torch.contiguous_format).view(rows, count * width)


def _by_inner_slices(x: Tensor, weight: Tensor) -> Tensor:
    """GPT-2 stores a weight row by row, so only these slices are each one run of memory. Their results are summed."""
    (rows, inner), columns = x.shape, weight.shape[1]
    depth = inner // _INNER_SLICES
    pieces = x.view(rows, _INNER_SLICES, depth).transpose(0, 1)
    first, *others = torch.bmm(pieces, weight.view(_INNER_SLICES, depth, columns)).unbind()
    return sum(others, first)


def _in_float32(setting: Setting, x: Tensor, weight: Tensor) -> Tensor | None:
    """The product of 16-bit operands, which eager too accumulates in float32."""
    rows = x.shape[0]
    if are_fixed(rows) and rows >= _ROWS_TO_WIDEN and weight.numel() <= _LARGEST_WIDENED:
        x, weight = x.float(), weight.float()
        product = _in_slices(setting, x, weight)
        return torch.mm(x, weight) if product is None else product
    if not weight.t().is_contiguous():
        return None
    # One generated loop widens each row of the stored weight in registers, and uses it for every row of x.
    sums = (weight.t().float()[:, None] * _computed_once(x.float())).sum(2)
    sums = inductor.stored(sums.view(-1)).view(sums.shape)  # Flat, or ordering its strides would ask about the rows.
    return sums.t().clone(memory_format=torch.contiguous_format)


def _computed_once(x: Tensor) -> Tensor:
    """A generated product would otherwise compute x anew for each column of the weight."""
    return inductor.stored(x.clone(memory_format=torch.contiguous_format))
