"""Keeping the strides of a result that is a view with gaps or overlaps, such as a slice or the frames of a signal.

Inductor hands out a dense copy in place of such a view, unless it is a plain view of memory that is laid out already.
A backward library would read that copy by the view's strides.
"""

import torch
from torch import Tensor, fx

from ...compat import inductor_hooks
from ..build.inductor import memory_root

aten = torch.ops.aten


def keep_views_among_results(graph: fx.Graph) -> None:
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
