"""A graph with repeated layers as one library, in which each distinct stage is lowered and compiled once."""

import json
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ...compat import inductor_hooks
from ...compat.tracing import storage_of
from ...errors import CompileError
from ...notation import name_of
from ...timing.log import logger
from .. import graph as graphs
from ..graph import Graph, Input, Operation
from ..passes import repeats
from ..symbols import Symbols
from ..trace.operators import written
from . import inductor, lean
from .inductor import Function, Site

_MOST_LOWERED = 0.75
"""If the distinct stages hold more than this share of the operations, the whole graph is built faster."""


class _Piece(NamedTuple):
    """What equal stages have in common."""

    graph: Graph
    """Its tensors are numbered in the order in which they turn up."""
    results: list[Input | None]
    """Each output as the input of a later stage, or None if it is not a whole tensor with memory of its own."""
    storages: list[Hashable]
    """As `inductor.build_library` takes them."""


class _Unfit(Exception):
    """The stages would not do what the graph does."""


def build_library(
    graph: Graph, as_function: Callable[[Graph], Function], symbols: Symbols, site: Site, path: Path
) -> bool:
    """Build the graph into `path` stage by stage, or return False if it must be built whole."""
    if site.options or not site.is_lean or not (stages := repeats.stages_of(graph)):
        return False
    try:
        pieces, plan = _plan(graph, stages, symbols, site)
        if sum(len(piece.graph.operations) for piece in pieces) > _MOST_LOWERED * len(graph.operations):
            return False
        sources = [
            inductor.generate(
                as_function(piece.graph), [*map(symbols.tensor, piece.graph.inputs)], piece.storages, site
            )
            for piece in pieces
        ]
        inductor.link(sources, plan, site, path)
    except (_Unfit, CompileError) as error:
        logger.info("building the graph whole, and not layer by layer: %s", error)
        return False
    logger.info("built %d stages, of which %d are distinct", len(plan.calls), len(pieces))
    return True


def _plan(
    graph: Graph, stages: Sequence[repeats.Stage], symbols: Symbols, site: Site
) -> tuple[list[_Piece], lean.Plan]:
    """The distinct pieces, and the calls of them."""
    known: dict[str, Input | None] = {description.name: description for description in graph.inputs}
    slots = {name: index for index, name in enumerate(known)}
    witnesses = _witnesses(graph, len(symbols.values))
    numbers: dict[str, int] = {}
    pieces: list[_Piece] = []
    calls = []
    for stage in stages:
        described = [description for name in stage.inputs if (description := known[name])]
        if len(described) < len(stage.inputs):
            raise _Unfit("a tensor that passes between layers shares its memory or has gaps")
        part = _numbered(graph, stage, witnesses, described)
        number = numbers.setdefault(json.dumps([part.inputs, part.operations, part.outputs]), len(pieces))
        if number == len(pieces):
            pieces.append(_examined(part, symbols, site))
        known.update(zip(stage.outputs, pieces[number].results, strict=True))
        slots.update({name: len(slots) + index for index, name in enumerate(stage.outputs)})
        given = [slots[description.name] for description in witnesses] + [slots[name] for name in stage.inputs]
        calls.append(lean.Call(number, given, len(stage.outputs)))
    return pieces, lean.Plan(len(graph.inputs), calls, [slots[name] for name in graph.outputs])


def _witnesses(graph: Graph, count: int) -> list[Input]:
    """Inputs whose shapes show all `count` free sizes. Every stage is given them, only to read those."""
    first = {next(at for at, item in enumerate(graph.inputs) if f"s{index}" in item.shape) for index in range(count)}
    return [graph.inputs[at] for at in sorted(first)]


def _numbered(graph: Graph, stage: repeats.Stage, witnesses: list[Input], described: list[Input]) -> Graph:
    made = [name for operation in stage.operations for name in operation.results if name]
    names = {name: f"t{index}" for index, name in enumerate([*stage.inputs, *made])}
    return graph._replace(
        inputs=[item._replace(name=f"witness{index}") for index, item in enumerate(witnesses)]
        + [item._replace(name=names[name]) for name, item in zip(stage.inputs, described, strict=True)],
        operations=[repeats.renamed(operation, names) for operation in stage.operations],
        outputs=[names[name] for name in stage.outputs],
    )


def _examined(part: Graph, symbols: Symbols, site: Site) -> _Piece:
    """Run a stage on fake tensors, to see how its outputs lie in memory."""
    inputs = [*map(symbols.tensor, part.inputs)]
    owners = {storage_of(tensor): index for index, tensor in enumerate(inputs)}

    def call(operation: Operation, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if any(storage_of(tensor) in owners for tensor in written(operator, args, kwargs)):
            raise _Unfit("a layer writes a result of an earlier one")
        return operator(*args, **kwargs)

    with symbols.fake_mode:
        outputs = graphs.interpret(part, inputs, site.device, call)
    results = [
        _described(tensor, symbols) if storage_of(tensor) not in owners and _is_whole(tensor) else None
        for tensor in outputs
    ]
    memories = [*map(storage_of, outputs)]
    return _Piece(part, results, [owners.get(each, f"output {memories.index(each)}") for each in memories])


def _is_whole(tensor: Tensor) -> bool:
    """A library returns such a tensor with the strides that it was traced with."""
    is_plain = not (tensor.is_conj() or tensor.is_neg())
    return is_plain and inductor_hooks.is_known_to_be_dense(tensor)


def _described(tensor: Tensor, symbols: Symbols) -> Input:
    """An axis of size 1 may have any stride, which would tell equal stages apart."""
    shape, strides = [*map(symbols.size, tensor.shape)], [*map(symbols.size, tensor.stride())]
    plain = Input("", shape, None, name_of(tensor.dtype), tensor.device.type)
    usual = map(symbols.size, symbols.tensor(plain).stride())
    is_contiguous = all(size == 1 or one == other for size, one, other in zip(shape, strides, usual, strict=True))
    return plain if is_contiguous else plain._replace(strides=strides)
