"""The norms that follow convolutions, each as one scale and one shift for a channel, as ATen applies them."""

import torch
from torch import Tensor

from ...compat import inductor
from .setting import Setting, are_fixed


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
    """Inductor would take a square root for each element."""
    if setting.has_gradients or x.dim() < 3 or not _are_float32(x, weight, bias, mean, variance):
        return None
    scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = [-1] + [1] * (x.dim() - 2)
    result = x * inductor.stored(scale).view(shape) + inductor.stored(shift).view(shape)
    return result, x.new_empty(0), x.new_empty(0)  # Only training has statistics to return.


def group_norm(
    setting: Setting,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    positions: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor] | None:
    """A group's statistics from its channels'. With the channels last, one group would fill only part of a vector."""
    if not setting.puts_channels_last or x.dim() != 4 or not _are_float32(x, weight, bias):
        return None
    if not are_fixed(*x.shape[1:]) or not positions:
        return None
    variances, means = (
        each.view(batch, groups, channels // groups) for each in torch.var_mean(x, (2, 3), correction=0)
    )
    between, mean = torch.var_mean(means, 2, correction=0)
    inverse = torch.rsqrt(variances.mean(2) + between + eps)
    by_channel = [each[..., None].expand_as(means).reshape(batch, channels) for each in (inverse, mean)]
    scale = by_channel[0] * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - by_channel[1] * scale
    return x * inductor.stored(scale)[..., None, None] + inductor.stored(shift)[..., None, None], mean, inverse


def _are_float32(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.dtype == torch.float32 for tensor in tensors)
