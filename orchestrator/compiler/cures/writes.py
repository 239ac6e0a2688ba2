"""Keeping writes in place right.

Inductor is handed a graph that changes nothing, followed by one `copy_` into each input that the forward writes. It
drops copies as if those last writes were not there, and then moves writes forward as if the copies still were.
"""

from typing import Any

import torch
from torch import fx

from ...compat import inductor_hooks
from ..build.inductor import memory_root

aten = torch.ops.aten
_BY_STRIDES = (aten.as_strided.default, aten.as_strided_scatter.default, aten.as_strided_copy.default)


def drop_copies_unless_strided(original: Any, graph: fx.Graph, *rest: Any, **keywords: Any) -> None:
    """A copy starts at the beginning of its memory and its source need not, which `as_strided` can tell."""
    if not any(node.target in _BY_STRIDES for node in graph.nodes):
        original(graph, *rest, **keywords)


def read_before_writing(graph: fx.Graph) -> None:
    """Copy the old values of a written input that a write or an output still needs, before the first write."""
    writes = _writes(graph)
    written = {write.args[0] for write in writes}
    copies: dict[fx.Node, fx.Node] = {}
    for user in [*writes, graph.output_node()] if writes else ():
        sources = user.all_input_nodes if user.op == "output" else [user.args[1]]
        for source in sources:
            assert isinstance(source, fx.Node)
            if memory_root(source) not in written:
                continue
            if source not in copies:
                with graph.inserting_before(writes[0]):
                    copies[source] = graph.call_function(aten.clone.default, (source,))
                with source.meta["val"].fake_mode:
                    copies[source].meta["val"] = source.meta["val"].clone()
            if user.op == "output":
                user.replace_input_with(source, copies[source])
            else:
                user.update_arg(1, copies[source])


def write_in_place_where_sound(original: Any, graph: fx.Graph, *rest: Any, **keywords: Any) -> None:
    """Write a few rows of an input, as of a KV cache, without copying the others, if nothing else can tell."""
    for write in _writes(graph):
        target, change = write.args[:2]
        assert isinstance(target, fx.Node) and isinstance(change, fx.Node)
        if not (in_place := inductor_hooks.in_place_form(change.target)) or change.args[0] is not target:
            continue
        operands: list[fx.Node] = []
        fx.node.map_arg((change.args[1:], change.kwargs), operands.append)
        others = [user for user in target.users if user not in (write, change)]
        if target in operands or any(_reads_values(user, target) for user in others) or _is_handed_on(change, write):
            continue
        change.target = in_place
        write.replace_all_uses_with(target)
        graph.erase_node(write)


def compute_before_writing(original: Any, target: Any, source: Any, *rest: Any, **keywords: Any) -> Any:
    """Inductor stores what it computes from the target before it writes there, unless the source is a view of that."""
    if inductor_hooks.is_view_computed_from(source, target):
        source.realize()
    return original(target, source, *rest, **keywords)


def _writes(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.target is aten.copy_.default and node.args[0].op == "placeholder"]


def _reads_values(user: fx.Node, tensor: fx.Node) -> bool:
    if user.target is aten.copy.default:  # Its first argument gives only the shape.
        return user.args[1] is tensor
    if user.target in (aten.sym_size.int, aten.sym_stride.int):
        return False
    is_view = memory_root(user) is not user
    return not is_view or any(_reads_values(following, user) for following in user.users)


def _is_handed_on(tensor: fx.Node, own_write: fx.Node) -> bool:
    """Whether the tensor, or a view of it, is returned or written to another input."""
    return any(
        user.op == "output"
        or user.target is aten.copy_.default
        or (memory_root(user) is not user and _is_handed_on(user, own_write))
        for user in tensor.users
        if user is not own_write
    )
