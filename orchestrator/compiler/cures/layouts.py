"""The cures that concern strides."""

import itertools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from ...compat import inductor_hooks
from ..build.inductor import memory_root

aten = torch.ops.aten


def keep_views_among_results(graph: fx.Graph) -> None:
    """Keep the strides of a result that is a view with gaps or overlaps, such as a slice or the frames of a signal.

    Inductor hands out a dense copy in place of such a view, unless it is a plain view of memory that is laid out
    already. A backward library would read that copy by the view's strides.
    """
    for node in graph.output_node().all_input_nodes:
        value, root = node.meta.get("val"), memory_root(node)
        if not isinstance(value, Tensor) or root is node or inductor_hooks.is_known_to_be_dense(value):
            continue
        if root.op != "placeholder":
            inductor_hooks.lay_out_as_in_eager(root)
        while node is not root:
            if node.target in (aten.unfold.default, aten.diagonal.default):  # Inductor has no plain view for these.
                inductor_hooks.leave_to_aten(node)
            node = node.all_input_nodes[0]


def order_without_comparing(sort: Any, strides: Sequence[Any], *rest: Any, **keywords: Any) -> Any:
    """Strides that are each a multiple of the next smaller have one order at all sizes."""
    formulas = [*map(sympy.sympify, strides)]
    if any(each.free_symbols for each in formulas) and 0 not in formulas:
        order = sort([each.xreplace(dict.fromkeys(each.free_symbols, sympy.Integer(1024))) for each in formulas])
        ascending = [formulas[order.index(place)] for place in range(len(order))]
        if all(sympy.denom(outer / inner) == 1 for inner, outer in itertools.pairwise(ascending)):
            return order
    return sort(strides, *rest, **keywords)
