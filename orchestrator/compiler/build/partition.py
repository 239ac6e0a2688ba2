"""Splitting a graph that has gradients into a forward and a backward, by torch's min-cut partitioner."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from ...compat import inductor
from ...notation import evaluate
from .. import graph as graphs
from ..graph import Graph, Input, Operation
from ..symbols import Symbols
from .inductor import AS_IN_EAGER, Function, Site, as_module, memory_root

Half = tuple[Function, Sequence[Tensor], Sequence[Hashable]]
"""The first three arguments of `build_library`."""


class Halves(NamedTuple):
    forward: Half
    """From the inputs to the outputs, then the saved tensors."""
    backward: Half
    """From the saved tensors and the tangents to the gradients."""
    saved_inputs: list[int]
    """The inputs whose memory is saved, and so must not change before the backward."""


def marked(operation: Operation) -> contextlib.AbstractContextManager[Any]:
    """Marks what an activation checkpoint asks to recompute."""
    return (
        fx.traceback.annotate({"recompute": operation.checkpoint}) if operation.checkpoint else contextlib.nullcontext()
    )


def split(
    graph: Graph, joint: Function, inputs: list[Tensor], tangents: list[Tensor], symbols: Symbols, site: Site
) -> Halves:
    count = len(graph.outputs) + len(graph.extras["gradients"])
    options = {**AS_IN_EAGER, **site.settings}
    module, written = inductor.functional_graph(as_module(joint, inputs + tangents, count), inputs + tangents, options)
    placeholders = module.graph.find_nodes(op="placeholder")
    names = [node.name for node in placeholders]
    mutated = [names.index(name) for name in written]  # Their new values come first.
    _label(module, placeholders, len(inputs))
    kept = len(mutated) + len(graph.outputs)
    forward, backward = inductor.min_cut(module, kept, options)

    # Only tensors can cross between libraries. The free sizes cross as the shape of an empty one.
    returned: Any = forward.graph.output_node().args[0]
    positions = [at for at in range(kept, len(returned)) if isinstance(returned[at].meta["val"], Tensor)]
    saved = {returned[at].name: returned[at] for at in positions}
    input_indices = {node: index for index, node in enumerate(forward.graph.find_nodes(op="placeholder"))}
    roots = [input_indices.get(memory_root(node)) for node in saved.values()]
    axes: list[int | str] = [0, *(f"s{index}" for index in range(len(symbols.values)))]
    strides: list[Any] = [0] * len(axes)  # Contiguous ones would overflow where the sizes are many or large.
    carrier = Input("sizes", axes, strides, "uint8", symbols.device.type)

    def run_forward(*tensors: Tensor) -> list[Tensor]:
        results = forward(*tensors)
        shape = [0, *graphs.symbols_in(graph.inputs, tensors)]
        keep = [
            results[at].clone() if root in mutated else results[at] for at, root in zip(positions, roots, strict=True)
        ]
        for index, value in zip(mutated, results, strict=False):
            tensors[index].copy_(value)
        sizes = torch.empty_strided(shape, strides, dtype=torch.uint8, device=symbols.device)
        return [*results[len(mutated) : kept], sizes, *keep]

    def run_backward(sizes: Tensor, *tensors: Tensor) -> list[Tensor]:
        values = dict(zip([*saved, *(node.name for node in placeholders[len(inputs) :])], tensors, strict=True))
        free = graphs.symbols_in([carrier], [sizes])
        arguments = [
            values[node.name] if node.name in values else evaluate(symbols.size(node.meta["val"]), free)
            for node in backward.graph.find_nodes(op="placeholder")
        ]
        return [*backward(*arguments)]

    # Autograd cannot see memory shared through a library, so no output may share any with an input or a saved tensor.
    labels = [*(f"output {name}" for name in graph.storages), "sizes"]
    labels += ["saved" if root is None or root in mutated else root for root in roots]  # type: ignore[misc]
    examples = [symbols.tensor(carrier), *(_like(node.meta["val"], symbols) for node in saved.values()), *tangents]
    return Halves(
        forward=(run_forward, inputs, labels),
        backward=(run_backward, examples, [name + str(index) for index, name in graph.extras["gradients"]]),
        saved_inputs=sorted({root for root in roots if root is not None and root not in mutated}),
    )


def _label(module: fx.GraphModule, placeholders: list[fx.Node], input_count: int) -> None:
    """The partitioner tells tangents by their names, and checkpoints by their tags."""
    for index, node in enumerate(placeholders):
        node.target = node.name = f"primals_{index}" if index < input_count else f"tangents_{index}"
    for node in module.graph.nodes:
        if node.meta.get("custom", {}).get("recompute"):
            node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
            node.meta["ac_graph_id"] = node.meta["custom"]["recompute"]
    module.recompile()


def _like(tensor: Tensor, symbols: Symbols) -> Tensor:
    """A tensor of the same geometry that shares no memory."""
    with symbols.fake_mode:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
