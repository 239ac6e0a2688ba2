"""Where `nn.TransformerEncoder` looks at the values in a mask, the same result without looking."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import private
from .patches import patched


@contextlib.contextmanager
def as_in_eager() -> Iterator[None]:
    with (
        patched(nn.TransformerEncoder, "forward", _with_padding_cleared),
        patched(*private.DETECT_CAUSAL_MASK, _as_told),
    ):
        yield


def _as_told(detect: Any, mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """That a mask is causal only picks a faster kernel."""
    return is_causal is True


def _with_padding_cleared(
    forward: Callable[..., Tensor],
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """In inference, eager drops padding that ends every row, and puts zeros there before the last norm."""
    output = forward(encoder, src, mask, src_key_padding_mask, is_causal)
    first = encoder.layers[0]
    if (
        src_key_padding_mask is None
        or mask is not None
        or src.dim() != 3
        or first.training
        or not (torch.backends.mha.get_fastpath_enabled() and encoder.use_nested_tensor)
        or torch.is_autocast_enabled()
        or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (src, *first.parameters())))
    ):
        return output
    padding = src_key_padding_mask != 0
    ends_every_row = (padding == (padding.cumsum(1) > 0)).all()
    zeros = torch.zeros_like(output)
    return torch.where((padding & ends_every_row)[..., None], encoder.norm(zeros) if encoder.norm else zeros, output)
