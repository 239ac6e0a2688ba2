"""Which pass takes which operator.

A pass is given the arguments of one operation, as fake tensors, and returns its result computed another way, or None
to leave it alone. It chooses by shapes and the target alone, and asks nothing about a free size, since every answer
would become a condition of the executable.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..graph import Graph
from . import attention, convolutions, norms, products, quantized
from .setting import Setting

aten = torch.ops.aten
_PASSES: dict[Any, Callable[..., Any]] = {
    aten.mm.default: products.mm,
    aten.addmm.default: products.addmm,
    aten._scaled_dot_product_flash_attention_for_cpu.default: attention.attention,
    aten.convolution.default: convolutions.convolution,
    aten.max_pool2d_with_indices.default: convolutions.max_pool,
    aten._native_batch_norm_legit_no_training.default: norms.batch_norm,
    aten.native_group_norm.default: norms.group_norm,
}

Rewrite = Callable[[Any, list[Any], dict[str, Any]], Any]
"""Is given an operator and its arguments, and returns what the operator would, with the same strides."""


def unchanged(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return operator(*args, **kwargs)


def for_graph(graph: Graph, target: str, is_lean: bool) -> Rewrite:
    """The passes were chosen for the libraries that torch uses on x86, so other targets get none."""
    has_libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if not target.startswith("x86") or "+" in target or not has_libraries:
        return unchanged
    if graph.rounds_products:  # A convolution would round so too once it was a product, and in eager it does not.
        return unchanged
    setting = Setting.of(graph, target, is_lean)
    int8 = quantized.Int8Products(setting)

    def compute(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if (result := int8.product(operator, args)) is None:
            result = rewritten(setting, operator, args, kwargs)
        int8.note(operator, args, result)
        return result

    return compute


def rewritten(setting: Setting, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    faster = _PASSES[operator](setting, *args, **kwargs) if operator in _PASSES else None
    return operator(*args, **kwargs) if faster is None else faster
