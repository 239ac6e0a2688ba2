"""Convolutions, and the pools that follow them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...compat import inductor, tracing
from . import onednn, products
from .setting import Setting, are_fixed

_MOST_POSITIONS = 400
"""Over more output positions than this, oneDNN earns back the reordering of the weight that it does in every call."""
_TYPICAL_BATCH = 8
"""What a free batch size counts as."""
_SMALLEST_WEIGHT = 2**16
_LARGEST_GENERATED_WINDOW = 9
"""Each place of a window adds to the time of a compile."""


class _Geometry(NamedTuple):
    padding: list[int]
    stride: list[int]
    dilation: list[int]
    groups: int


_Way = Callable[[Setting, Tensor, Tensor, Tensor | None, _Geometry], Tensor]
"""It takes and gives an image as (batch, height, width, channels)."""


def convolution(
    setting: Setting,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor | None:
    """A convolution of images, with their channels last. Inductor then lays out all that lies between two so."""
    if x.dim() != 4 or x.dtype != torch.float32 or transposed:
        return None
    if not are_fixed(*x.shape[1:], *weight.shape, *weight.stride(), *stride, *padding, *dilation):
        return None
    geometry = _Geometry(_pair(padding), _pair(stride), _pair(dilation), groups)
    plain = torch.convolution(x, weight, bias, stride, padding, dilation, False, output_padding, groups)
    positions = (x.shape[0] if are_fixed(x.shape[0]) else _TYPICAL_BATCH) * plain.shape[2] * plain.shape[3]
    if not positions or not weight.numel():
        return None
    way = _choose(setting, x, weight, geometry, positions)
    return None if way is None else _like(plain, way(setting, x.permute(0, 2, 3, 1), weight, bias, geometry))


def _choose(setting: Setting, x: Tensor, weight: Tensor, geometry: _Geometry, positions: int) -> _Way | None:
    is_plain = geometry.groups == 1 and geometry.dilation == [1, 1] and weight.is_contiguous()
    # Gathering the patches costs as much for each position as reordering the weight does for each of its channels.
    if is_plain and weight.numel() >= _SMALLEST_WEIGHT and positions <= min(len(weight), _MOST_POSITIONS):
        return _by_patches
    if not setting.puts_channels_last or 1 in x.shape[1:]:  # At size 1, strides do not tell oneDNN the layout.
        return None
    window = weight.shape[2] * weight.shape[3]
    if geometry.groups == x.shape[1] == weight.shape[0] and window <= _LARGEST_GENERATED_WINDOW:
        return _by_shifts
    return _by_patches if is_plain and window == 1 else _by_onednn


def _by_patches(setting: Setting, image: Tensor, weight: Tensor, bias: Tensor | None, geometry: _Geometry) -> Tensor:
    """A linear layer over the image's patches. The weight is read where it lies."""
    if weight.shape[2:] == (1, 1) and not any(geometry.padding):
        patches = image[:, :: geometry.stride[0], :: geometry.stride[1]]
    else:
        patches = _windows(inductor.stored_contiguous(_padded(image, geometry, 0)), weight.shape[2:], geometry)
        # Copying whole runs of channels and then transposing them takes half as long as gathering each number.
        patches = inductor.stored_contiguous(patches.movedim(3, 5)).movedim(5, 3)
    matrix = weight.view(len(weight), -1).t()
    batch, height, width = patches.shape[:3]
    rows = inductor.stored_contiguous(patches).view(batch * height * width, len(matrix))
    return _product(setting, rows, matrix, bias).view(batch, height, width, len(weight))


def _product(setting: Setting, rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    if setting.has_wide_vectors or setting.puts_channels_last:
        product = products.in_tiles(setting, rows, matrix) if setting.has_wide_vectors else None
        if product is None:
            return onednn.product(rows, matrix, bias)
    else:
        product = products.by_column_slices(rows, matrix)
    return product if bias is None else product + bias


def _by_shifts(setting: Setting, image: Tensor, weight: Tensor, bias: Tensor | None, geometry: _Geometry) -> Tensor:
    """A depthwise convolution as a sum of shifted images. Inductor fuses the norm and activation after it."""
    padded = _padded(image, geometry, 0)
    if geometry.stride == [1, 1]:  # Each number is then read at every place of the window, and is best computed once.
        padded = inductor.stored_contiguous(padded)
    windows = _windows(padded, weight.shape[2:], geometry)
    factors = inductor.stored_contiguous(weight[:, 0].permute(1, 2, 0)).flatten(0, 1)
    first, *others = (shifted * factor for shifted, factor in zip(_places(windows), factors.unbind(), strict=True))
    return sum(others, first if bias is None else first + bias)


def _by_onednn(setting: Setting, image: Tensor, weight: Tensor, bias: Tensor | None, geometry: _Geometry) -> Tensor:
    return onednn.convolution(image, weight, bias, *geometry)


def max_pool(
    setting: Setting,
    x: Tensor,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor] | None:
    """The largest of shifted images, which keeps the layout of a convolution's result. Inductor's own way does not."""
    if not setting.puts_channels_last or ceil_mode or x.dim() != 4 or x.dtype != torch.float32:
        return None
    geometry = _Geometry(_pair(padding), _pair(stride or window), _pair(dilation), 1)
    if not are_fixed(*x.shape[1:], *window) or math.prod(_pair(window)) > _LARGEST_GENERATED_WINDOW:
        return None
    plain, indices = torch.ops.aten.max_pool2d_with_indices(x, window, stride, padding, dilation)
    windows = _windows(_padded(x.permute(0, 2, 3, 1), geometry, -math.inf), _pair(window), geometry)
    return _like(plain, functools.reduce(torch.maximum, _places(windows))), indices


def _padded(image: Tensor, geometry: _Geometry, value: float) -> Tensor:
    height, width = geometry.padding
    return torch.constant_pad_nd(image, [0, 0, width, width, height, height], value) if height or width else image


def _windows(image: Tensor, window: Sequence[int], geometry: _Geometry) -> Tensor:
    """A view as (batch, height, width, channels, *window)."""
    for axis, step in enumerate(geometry.dilation):
        image = image.unfold(1 + axis, (window[axis] - 1) * step + 1, geometry.stride[axis])[..., ::step]
    return image


def _places(windows: Tensor) -> list[Tensor]:
    """The image as it is seen from each place of the window, row by row."""
    return [place for row in windows.unbind(4) for place in row.unbind(4)]


def _like(plain: Tensor, image: Tensor) -> Tensor:
    """Later views rely on the plain strides. Inductor drops `plain`, and copies only where something can tell."""
    return image.permute(0, 3, 1, 2).clone(memory_format=tracing.suggest_memory_format(plain))


def _pair(values: Sequence[int]) -> list[int]:
    return [*values] * (2 // len(values))
