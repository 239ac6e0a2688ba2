"""Linear layers: `x @ weight`, where `weight` is (inner, columns) and is read where it lies.

One large MKL product first copies its right operand into a packed form, which costs as much as the arithmetic unless x
has hundreds of rows, and on AMD it runs one row on one thread. The generated loops of `tiles` do neither. Where they do
not apply, a batch of products over slices of the weight comes next: each thread streams its own slices, and the kernel
that Inductor generates for the next operation puts them together as it reads. With AVX-512, oneDNN takes
MKL's place there for all but a few rows.
"""

import torch
from torch import Tensor

from ...compat import inductor
from . import onednn, tiles
from .setting import Setting, are_fixed
from .tiles import Way

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SMALLEST_WEIGHT = 128 * 128
"""Below this many elements a product takes a few microseconds either way."""
_MANY_ROWS = 384
"""From here on, packing the weight pays."""
_PANEL = 16
_DOTS = Way("by_dots", 6)
"""A panel of 16 rows takes about as long as this many rows by themselves."""
_ROWS_FOR_PANELS = 256
"""From about here on a library is faster, unless the panels are wide and the weight stays in the cache."""
_WIDE_PANEL = 2 * _PANEL
"""With AVX-512 it takes fewer loads for each product, and reaches 95% of the peak. A wider one gains nothing."""
_WORTH_A_ROUTINE = 2**20
"""For one row and a smaller weight, as in a classifier's head, `tiles` would add seconds to a compile for little."""
_SUMS = (12, 8)
"""The sizes of a tile. AVX2 has 16 registers, and two units whose results take four cycles need eight sums."""
_SUMS_WITH_AVX512 = (8,)
"""There each sum reads a slice of its own, and more streams than eight evict each other from the first cache."""
_LARGEST_CACHED = 4 * 2**20
"""The most elements of a weight that can be expected to stay in the CPU's last cache."""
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
    if not are_fixed(beta, alpha) or (beta, alpha) != (1, 1) or x.dtype not in _DTYPES:
        return None
    if not are_fixed(*weight.shape, *weight.stride()):
        return _over_free_rows(setting, bias, x, weight)
    if weight.numel() < _SMALLEST_WEIGHT or not (weight.is_contiguous() or weight.t().is_contiguous()):
        return None
    product = in_tiles(setting, x, weight)
    if product is None and _may_use_onednn(setting, x) and not _has_few_rows(setting, x):
        return onednn.product(x, weight, bias, onednn.NO_AXIS if are_fixed(x.shape[0]) else onednn.ROWS)
    if product is None:
        product = _in_slices(setting, x, weight) if x.dtype == torch.float32 else _in_float32(setting, x, weight)
    if product is None:
        return None
    # A 16-bit result is rounded once, after the bias, as in eager.
    return (product if bias is None else product + bias).to(x.dtype)


def _over_free_rows(setting: Setting, bias: Tensor | None, x: Tensor, weight: Tensor) -> Tensor | None:
    """The gradient of a weight is a sum over a free number of rows."""
    is_large = are_fixed(x.shape[0], weight.shape[1]) and x.shape[0] * weight.shape[1] >= _SMALLEST_WEIGHT
    return onednn.product(x, weight, bias, onednn.INNER) if is_large and _may_use_onednn(setting, x) else None


def _may_use_onednn(setting: Setting, x: Tensor) -> bool:
    return setting.has_wide_vectors and x.dtype == torch.float32


def in_tiles(setting: Setting, x: Tensor, weight: Tensor) -> Tensor | None:
    """The product in float32, if the weight is stored as in `nn.Linear` and generated loops beat MKL on these rows."""
    rows, (inner, columns) = x.shape[0], weight.shape
    if not setting.lanes or not weight.t().is_contiguous() or min(inner, columns) < _NARROWEST_SLICE:
        return None
    if are_fixed(rows) and rows == 1 and weight.numel() < _WORTH_A_ROUTINE and not setting.is_decoding:
        return None
    ways = _ways(setting, x, weight)
    if are_fixed(rows):
        ways = tiles.needed_for(rows, ways)
    if not any(way.name in tiles.GENERATED for way in ways):
        return None
    sums = _SUMS_WITH_AVX512 if setting.has_wide_vectors else _SUMS
    counts = [each * setting.lanes // _PANEL for each in sums]
    count = next((count for count in counts if columns % count == 0), counts[0])
    sliced = columns // count * count
    product = tiles.product(x, weight.t()[:sliced].view(count, sliced // count, inner), ways)
    return product if sliced == columns else torch.cat([product, torch.mm(x.float(), weight[:, sliced:].float())], 1)


def _ways(setting: Setting, x: Tensor, weight: Tensor) -> list[Way]:
    if weight.dtype.is_floating_point and weight.dtype != torch.float32 and setting.has_16_bit_products:
        return [_DOTS, Way("whole")] if are_fixed(x.shape[0]) or setting.is_decoding else []
    if weight.dtype != torch.float32:
        return [_DOTS, Way("by_panels", panel=_PANEL)]
    # Each panel reads the weight anew, which main memory does not allow for long.
    is_cached = weight.numel() <= _LARGEST_CACHED
    if setting.has_wide_vectors:
        few = [_DOTS, Way("by_panels", _PANEL, _PANEL)]
        if is_cached:
            return [*few, Way("by_panels", panel=_WIDE_PANEL)]
        return [*few, Way("by_panels", _ROWS_FOR_PANELS, _WIDE_PANEL), Way("by_onednn")]
    if is_cached:
        return [_DOTS, Way("by_panels", _ROWS_FOR_PANELS, _PANEL), Way("whole")]
    return [_DOTS, Way("by_panels", 2 * _PANEL, _PANEL), Way("by_slices")]


def _has_few_rows(setting: Setting, x: Tensor) -> bool:
    return x.shape[0] <= _FEW_ROWS if are_fixed(x.shape[0]) else setting.is_decoding


def _in_slices(setting: Setting, x: Tensor, weight: Tensor) -> Tensor | None:
    rows = x.shape[0]
    if are_fixed(rows) and not 0 < rows < _MANY_ROWS:
        return None
    if are_fixed(rows) and rows == 1 and weight.is_contiguous():  # The generated loop would read down its columns.
        return None
    if _has_few_rows(setting, x) and weight.is_contiguous() and weight.shape[0] % _INNER_SLICES == 0:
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
    product = tiles.side_by_side(parts)
    return product if sliced == columns else torch.cat([product, torch.mm(x, weight[:, sliced:])], 1)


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
    if setting.has_16_bit_products or not are_fixed(rows) or rows < _ROWS_TO_WIDEN or weight.numel() > _LARGEST_WIDENED:
        return None
    x, weight = x.float(), weight.float()
    product = _in_slices(setting, x, weight)
    return torch.mm(x, weight) if product is None else product


def _computed_once(x: Tensor) -> Tensor:
    """A generated product would otherwise compute x anew for each column of the weight."""
    return inductor.stored(x.clone(memory_format=torch.contiguous_format))
