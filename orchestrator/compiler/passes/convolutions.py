"""Convolutions, and the batch norms that follow them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...compat import inductor, tracing
from . import products
from .setting import Setting, are_fixed

_MOST_POSITIONS = 400
"""Over more output positions than this, oneDNN earns back the reordering of the weight that it does in every call."""
_TYPICAL_BATCH = 8
"""What a free batch size counts as."""
_SMALLEST_WEIGHT = 2**16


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
    """A large weight over a small image, as a linear layer over the image's patches. The weight is then not copied."""
    if x.dim() != 4 or x.dtype != torch.float32 or transposed or groups != 1 or {*dilation} != {1}:
        return None
    if not are_fixed(*x.shape[1:], *weight.shape, *weight.stride(), *stride, *padding):
        return None
    if weight.numel() < _SMALLEST_WEIGHT or not weight.is_contiguous():
        return None
    batch, (channels, _, *window) = x.shape[0], weight.shape
    stride, padding = ([*values] * (2 // len(values)) for values in (stride, padding))
    height, width = ((x.shape[2 + axis] + 2 * padding[axis] - window[axis]) // stride[axis] + 1 for axis in (0, 1))
    if not 0 < (batch if are_fixed(batch) else _TYPICAL_BATCH) * height * width <= _MOST_POSITIONS:
        return None
    plain = torch.convolution(x, weight, bias, stride, padding, dilation, False, output_padding, groups)
    if any(padding):
        x = torch.constant_pad_nd(x, [padding[1], padding[1], padding[0], padding[0]])
        # Once stored, the padding is not tested for again at each place of the window.
        x = inductor.stored(x.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)).permute(0, 3, 1, 2)
    patches = x.unfold(2, window[0], stride[0]).unfold(3, window[1], stride[1]).permute(0, 2, 3, 1, 4, 5)
    matrix = weight.view(channels, -1).t()
    rows = patches.clone(memory_format=torch.contiguous_format).view(batch * height * width, matrix.shape[0])
    product = products.by_column_slices(rows, matrix)
    if bias is not None:
        product = product + bias
    # Later views rely on the plain strides. Inductor drops `plain`, and makes this copy only where something can tell.
    image = product.view(batch, height, width, channels).permute(0, 3, 1, 2)
    return image.clone(memory_format=tracing.suggest_memory_format(plain))


def batch_norm(
    setting: Setting,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor] | None:
    """One scale and one shift for each channel, as in ATen. Inductor would take a square root for each element."""
    if setting.has_gradients or x.dim() < 3:
        return None
    if any(tensor is not None and tensor.dtype != torch.float32 for tensor in (x, weight, bias, mean, variance)):
        return None
    scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = [-1] + [1] * (x.dim() - 2)
    result = x * inductor.stored(scale).view(shape) + inductor.stored(shift).view(shape)
    return result, x.new_empty(0), x.new_empty(0)  # Only training has statistics to return.
