"""Calls of oneDNN, which torch ships, past ATen's choice of a library and a layout.

ATen gives float32 products and 1 x 1 convolutions to MKL, which uses AVX-512 only on Intel's CPUs. oneDNN uses it
wherever it is, and on AMD's is then twice as fast. The operators here have no kernels: `onednn.h` passes each call on
to torch's C interface. oneDNN could apply a ReLU as well, but would turn NaN into 0.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat.inductor import contiguous, stored_contiguous
from .setting import are_fixed

NO_AXIS, ROWS, INNER = -1, 0, 1
"""The axes of x, as `onednn.h` knows them."""


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, padded: int = NO_AXIS) -> Tensor:
    """`x @ weight + bias` in float32. A weight that is dense, either way round, is read where it lies.

    oneDNN keeps half a megabyte of code for each shape that it has met, and refuses an inner size of 0. So an axis that
    is free should be `padded`: zeros then fill it up to one of a few sizes.
    """
    is_transposed = are_fixed(weight.stride(0)) and weight.stride(0) == 1
    rows = contiguous(weight.t()) if is_transposed else contiguous(weight).t()
    is_by_column = bias is not None and bias.dim() == 1 and are_fixed(*bias.shape) and len(bias) == weight.shape[1]
    result: Tensor = LINEAR(
        contiguous(x), rows, contiguous(bias) if bias is not None and is_by_column else None, padded
    )
    return result if bias is None or is_by_column else result + bias


def convolution(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """The image and the result are (batch, height, width, channels). Each call reorders the weight."""
    x = stored_contiguous(image).permute(0, 3, 1, 2)
    result: Tensor = CONVOLUTION(
        x, weight, None if bias is None else contiguous(bias), padding, stride, dilation, groups
    )
    return result.permute(0, 2, 3, 1)


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """An empty result of `CONVOLUTION`."""
    padding, stride, dilation, _ = geometry
    sizes = [
        (x.shape[2 + axis] + 2 * padding[axis] - dilation[axis] * (weight.shape[2 + axis] - 1) - 1) // stride[axis] + 1
        for axis in (0, 1)
    ]
    return x.new_empty(x.shape[0], *sizes, weight.shape[0]).permute(0, 3, 1, 2)


_library = torch.library.Library("orchestrate", "FRAGMENT")
_EXACT = torch.Tag.needs_exact_strides
_library.define("onednn_linear(Tensor x, Tensor weight, Tensor? bias, int padded) -> Tensor", tags=_EXACT)
_library.impl("onednn_linear", lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]), "Meta")
_GEOMETRY = "int[] padding, int[] stride, int[] dilation, int groups"
_library.define(f"onednn_convolution(Tensor x, Tensor weight, Tensor? bias, {_GEOMETRY}) -> Tensor", tags=_EXACT)
_library.impl("onednn_convolution", _convolved, "Meta")
LINEAR = torch.ops.orchestrate.onednn_linear.default
CONVOLUTION = torch.ops.orchestrate.onednn_convolution.default
