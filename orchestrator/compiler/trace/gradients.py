"""Tracing the backward pass."""

import functools
from collections import defaultdict
from collections.abc import KeysView, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat import private, purity
from ...compat.tracing import saved_by_product, storage_of
from ..graph import Graph
from . import recurrent
from .tracer import Tracer, Untraceable


def trace_backward(tracer: Tracer, returned: list[Tensor]) -> dict[str, Any]:
    """Append the backward to the graph, with a tangent as an input for each output that needs a gradient."""
    sources = {*map(id, tracer.sources)}
    outputs = [output for output in returned if id(output) not in sources]
    positions = [position for position, output in enumerate(outputs) if output.requires_grad]
    if not positions:
        return {}
    differentiable = [outputs[position] for position in positions]
    reaches = [sources_of(tracer, output) for output in differentiable]
    ancestors = [_nodes(output) - {output.grad_fn} for output in differentiable]
    inner = [at for at in positions if any(outputs[at].grad_fn in before for before in ancestors)]
    storages = [*map(storage_of, outputs)]
    tangents = [
        tracer.declare("tangent", tracer.layout_of(output)[0], output.dtype, output.device) for output in differentiable
    ]
    divide_products(differentiable)
    if len(differentiable) > 1:
        _silence_unused(differentiable, tracer.declare("tangent", [len(positions)], torch.bool, tangents[0].device))
    checked = tracer.faults.state()
    found = gradients_of(tracer, differentiable, tangents)
    tracer.faults.forget_since(checked)  # The backward runs only after the forward has passed its checks.
    return {
        "differentiable": positions,
        "reaches": reaches,
        "inner": sorted(inner, key=lambda at: len(ancestors[positions.index(at)])),  # Each after its own ancestors.
        "shared": [at for at in positions if storages.count(storages[at]) > 1],
        "gradients": [(index, tracer.name_of(gradient)) for index, gradient in found.items()],
    }


def require_no_views_of_inputs(graph: Graph) -> None:
    """Autograd learns only of an executable's outputs, so a gradient may reach the caller in no other way."""
    inputs = {description.name for description in graph.inputs}
    if not inputs.isdisjoint(graph.storages):
        raise Untraceable("with gradients on, it returns a view of an input or a weight")


def require_no_gradient_in_writes(tracer: Tracer) -> None:
    if any(source.grad_fn for source in tracer.sources):
        raise Untraceable("it writes something that needs a gradient into an input or a buffer, in place")


def _silence_unused(outputs: list[Tensor], are_used: Tensor) -> None:
    """Cut off, at run time, whatever only unused outputs lead to.

    Their tangents are zeros, but zero times an infinite derivative is NaN, which would reach the shared parameters.
    """
    users: dict[Any, set[int]] = defaultdict(set)
    for position, output in enumerate(outputs):
        for node in _nodes(output):
            users[node].add(position)

    def silence(mine: set[int], shared: list[bool], gradients: Sequence[Tensor | None], _: Any) -> Any:
        is_used = functools.reduce(torch.logical_or, (are_used[position] for position in sorted(mine)))
        pairs = zip(gradients, shared, strict=True)
        return tuple(torch.where(is_used, each, 0) if cut and each is not None else each for each, cut in pairs)

    for node, mine in users.items():
        shared = [following is not None and users[following] != mine for following, _ in node.next_functions]
        if any(shared):
            node.register_hook(functools.partial(silence, mine, shared))


def divide_products(outputs: Sequence[Tensor]) -> None:
    """Make the gradient of each `prod` eager's: the product divided by each factor, unless a factor is 0.

    A trace cannot look for a 0, so torch always multiplies the other factors there. That differs at NaN and overflow.
    """

    def choose(factors: Tensor, product: Tensor, axis: int | None, found: Any, given: Any) -> Any:
        if found[0] is None or not factors.dim():
            return None
        tangent, is_zero = given[0].to(factors.dtype), factors == 0
        if axis is not None and product.dim() < factors.dim():
            tangent, product = tangent.unsqueeze(axis), product.unsqueeze(axis)
        with_zeros = found[0] if axis is not None else found[0].masked_fill(is_zero.sum() > 1, 0)
        return (torch.where(is_zero.any(), with_zeros, tangent * (product / factors).conj()).to(factors.dtype),)

    for node in dict.fromkeys(node for output in outputs for node in _nodes(output)):
        if saved := saved_by_product(node):
            node.register_hook(functools.partial(choose, *saved))


def gradients_of(tracer: Tracer, outputs: Sequence[Tensor], tangents: Sequence[Tensor]) -> dict[int, Tensor]:
    """The gradient of each source that has one, by its index."""
    leaves = {id(leaf): leaf for output in outputs for leaf in _leaves(tracer, output)}
    # Modes of the forward do not reach the backward of a loop that calls it outside them, as torch advises.
    with private.without_autocast():
        gradients = torch.autograd.grad(outputs, [*leaves.values()], tangents, allow_unused=True)
        found: dict[int, Tensor] = {}
        for leaf, gradient in zip(leaves.values(), gradients, strict=True):
            if gradient is not None and (index := _index(tracer, leaf)) is not None:
                found[index] = found[index] + gradient if index in found else gradient
    return dict(sorted(found.items()))


def sources_of(tracer: Tracer, output: Tensor) -> list[int]:
    return sorted({index for leaf in _leaves(tracer, output) if (index := _index(tracer, leaf)) is not None})


def _index(tracer: Tracer, leaf: Tensor) -> int | None:
    return tracer.source_index(tracer.twin(leaf))


def _leaves(tracer: Tracer, output: Tensor) -> list[Tensor]:
    """The leaves of the autograd graph. A weight that is handed straight to a `Function` is there as itself."""
    leaves = [] if output.grad_fn else [output]
    for node in _nodes(output):
        if isinstance(node, torch.autograd.function.BackwardCFunction) and not recurrent.is_ours(node):
            tracer.doubt = "replay cannot see a hand-written backward"
        if hasattr(node, "variable"):
            if purity.has_gradient_hooks(node.variable) and not tracer.is_fake(node.variable):
                raise Untraceable("a weight with a gradient hook is handed straight to an autograd.Function")
            leaves.append(node.variable)
    return leaves


def _nodes(output: Tensor) -> KeysView[Any]:
    """The autograd graph behind `output`, in an order that is the same in every process."""
    found: dict[Any, None] = {}
    waiting = [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found[node] = None
            waiting += [following for following, _ in node.next_functions]
    return found.keys()
