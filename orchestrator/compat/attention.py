"""What torch's fused attention modules compute for a mask, which is not quite what their Python does.

In inference, `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call one fused operator, but never while they
are traced. That operator masks wherever a mask is not 0, and gives NaN for a query whose keys are all masked.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .patches import patched


@contextlib.contextmanager
def masks_as_in_eager() -> Iterator[None]:
    with patched(nn.MultiheadAttention, "forward", _attention), patched(nn.TransformerEncoderLayer, "forward", _layer):
        yield


def _attention(forward: Callable[..., Any], module: nn.MultiheadAttention, *args: Any, **kwargs: Any) -> Any:
    output, weights = forward(module, *args, **kwargs)
    given = (
        dict(zip(("query", "key", "value", "key_padding_mask", "need_weights", "attn_mask"), args, strict=False))
        | kwargs
    )
    query, masks = given["query"], (given.get("attn_mask"), given.get("key_padding_mask"))
    if (
        not any(mask is not None and mask.is_floating_point() for mask in masks)
        and query is given["key"] is given["value"]
        and module.bias_k is None
        and not module.add_zero_attn
        and _is_fused(module, module, query, masks)
    ):
        output = _with_nan(output, module, *masks)
    return output, weights


def _layer(
    forward: Callable[..., Tensor],
    layer: nn.TransformerEncoderLayer,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    masks = src_mask, src_key_padding_mask
    if not (
        _is_fused(layer, layer.self_attn, src, masks)
        and layer.activation_relu_or_gelu
        and layer.norm1.eps == layer.norm2.eps
        and not any(module._forward_hooks or module._forward_pre_hooks for module in layer.modules())
    ):
        return forward(layer, src, *masks, is_causal)
    flags = [None if mask is None else mask != 0 for mask in masks]
    return _with_nan(forward(layer, src, *flags, is_causal), layer.self_attn, *flags)


def _is_fused(owner: nn.Module, attention: nn.MultiheadAttention, query: Tensor, masks: tuple[Any, Any]) -> bool:
    """Whether there is a mask, and the conditions that both modules put on their fused operator hold."""
    return (
        any(mask is not None for mask in masks)
        and not owner.training
        and query.dim() == 3
        and attention.batch_first
        and attention._qkv_same_embed_dim
        and attention.in_proj_bias is not None
        and attention.num_heads % 2 == 0
        and torch.backends.mha.get_fastpath_enabled()
        and not torch.is_autocast_enabled()
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, *owner.parameters())))
    )


def _with_nan(output: Tensor, attention: nn.MultiheadAttention, mask: Tensor | None, padding: Tensor | None) -> Tensor:
    """Both masks are flags. They are combined as (batch, head, query, key)."""
    parts = []
    if mask is not None:
        parts.append(mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (-1, attention.num_heads)))
    if padding is not None:
        parts.append(padding[:, None, None])
    return output.masked_fill((parts[0] | parts[-1]).all(-1).any(1)[..., None], torch.nan)
