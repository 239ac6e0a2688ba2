"""Cutting a graph into stages, so that each repeat of a layer is a stage of its own.

This only proposes where to cut. Any cut computes what the graph does, and two stages share their code only if
`build.stages` finds them equal in every operation, shape and stride.
"""

import collections
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..graph import Graph, Operation, operator_of, tensor_names

_LEAST_SAVED = 120
"""Each further stage costs about as much time to lower as half this many operations."""
_PERIODS_TO_TRY = 8
# Nothing is fused across a product, so a layer that has one loses next to nothing by being cut out.
_PRODUCTS = ("aten.mm.", "aten.addmm.", "aten.bmm.", "aten._int_mm.", "aten._weight_int")


class Stage(NamedTuple):
    inputs: list[str]
    """Inputs of the graph, and results of earlier stages that are no views."""
    operations: list[Operation]
    """The views that it needs of those, and then its share of the graph."""
    outputs: list[str]


def stages_of(graph: Graph) -> list[Stage]:
    """The graph's stages in order, or none if it is better built whole."""
    if graph.mutated or "tangents" in graph.extras or not all(map(_can_be_staged, graph.operations)):
        return []
    makers = {name: at for at, operation in enumerate(graph.operations) for name in operation.results if name}
    cuts = sorted({0, *_cuts(graph, makers), len(graph.operations)})
    if len(cuts) < 3:
        return []
    reshaped = {next(tensor_names(each)) for each in graph.operations if _reshapes_in_place(each)}
    shares = []
    for start, end in itertools.pairwise(cuts):
        views = _earlier_views(graph.operations, makers, start, end)
        if any(reshaped & {*view.results, *tensor_names(view)} for view in views):
            return []  # Made anew, such a view would not be the one that the graph means.
        operations = [*views, *graph.operations[start:end]]
        made = {name for operation in operations for name in operation.results}
        used = (name for operation in operations for name in tensor_names(operation))
        shares.append(([*dict.fromkeys(name for name in used if name not in made)], operations))
    wanted = {*graph.outputs, *(name for inputs, _ in shares for name in inputs)}
    stages = [
        Stage(*share, [name for each in graph.operations[start:end] for name in each.results if name in wanted])
        for share, (start, end) in zip(shares, itertools.pairwise(cuts), strict=True)
    ]
    stages = [stage for stage in stages if stage.outputs or not all(map(_is_view, stage.operations))]
    return stages if all(stage.outputs for stage in stages) else []


def renamed(operation: Operation, names: dict[str, str]) -> Operation:
    """The operation with other names for its tensors. One that `names` lacks becomes the empty name."""

    def rename(value: Any) -> Any:
        if isinstance(value, dict) and "tensor" in value:
            return {"tensor": names.get(value["tensor"], "")}
        return [*map(rename, value)] if isinstance(value, list) else value

    return operation._replace(
        args=rename(operation.args),
        kwargs={key: rename(value) for key, value in operation.kwargs.items()},
        results=[name and names.get(name, "") for name in operation.results],
    )


def _can_be_staged(operation: Operation) -> bool:
    """A collective must stay with its wait, and `as_strided` can read memory that no stage is known to need."""
    return operation.operator.startswith("aten.") and "as_strided" not in operation.operator


def _is_view(operation: Operation) -> bool:
    return bool(operator_of(operation).is_view) or operation.operator.startswith(("aten._unsafe_view", "aten.unsafe_"))


def _reshapes_in_place(operation: Operation) -> bool:
    return torch.Tag.inplace_view in operator_of(operation).tags


def _earlier_views(operations: Sequence[Operation], makers: dict[str, int], start: int, end: int) -> list[Operation]:
    """The views from before `start` that the operations up to `end` need. Only whole tensors pass between stages."""
    found: set[int] = set()
    waiting = [*operations[start:end]]
    while waiting:
        for name in tensor_names(waiting.pop()):
            if (at := makers.get(name, start)) < start and at not in found and _is_view(operations[at]):
                found.add(at)
                waiting.append(operations[at])
    return [operations[at] for at in sorted(found)]


def _cuts(graph: Graph, makers: dict[str, int]) -> Iterator[int]:
    """The positions between the repeats of each run of equal layers."""
    numbers: dict[str, int] = {}
    kinds = [numbers.setdefault(json.dumps(renamed(each, {})), len(numbers)) for each in graph.operations]
    crossing = _crossing(graph, makers)
    spans = [(0, len(kinds))]
    while spans:
        start, end = spans.pop()
        runs = [run for run in _runs(kinds, start, end) if _is_layer(graph.operations[run[0] : run[0] + run[2]])]
        first, last, period = max(runs, key=_saved, default=(0, 0, 1))
        if _saved((first, last, period)) < _LEAST_SAVED:
            continue
        count = (last - first) // period
        # The run may begin and end within a layer. The best place to cut is where the fewest results pass.
        first = min(range(last - count * period, first - 1, -1), key=lambda at: crossing[at + period])
        yield from range(first, first + count * period + 1, period)
        spans += [(start, first), (first + count * period, end)]


def _runs(kinds: Sequence[int], start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The start, end and period of stretches that repeat themselves. A layer's length is a common gap between twins."""
    gaps: collections.Counter[int] = collections.Counter()
    seen: dict[int, int] = {}
    for at in range(start, end):
        if kinds[at] in seen:
            gaps[at - seen[kinds[at]]] += at - seen[kinds[at]]
        seen[kinds[at]] = at
    for period, _ in gaps.most_common(_PERIODS_TO_TRY):
        breaks = [
            start - 1,
            *(at for at in range(start, end - period) if kinds[at] != kinds[at + period]),
            end - period,
        ]
        before, after = max(itertools.pairwise(breaks), key=lambda pair: pair[1] - pair[0])
        yield before + 1, after + period, period


def _saved(run: tuple[int, int, int]) -> int:
    """How many operations need no lowering."""
    start, end, period = run
    return ((end - start) // period - 1) * period


def _is_layer(operations: Sequence[Operation]) -> bool:
    """Inductor chooses the layout of all convolutions together, which a cut would undo."""
    names = [operation.operator for operation in operations]
    return any(name.startswith(_PRODUCTS) for name in names) and "aten.convolution.default" not in names


def _crossing(graph: Graph, makers: dict[str, int]) -> list[int]:
    """For each position, how many results are made before it and used after it. Views count twice."""
    last_uses = {name: at for at, operation in enumerate(graph.operations) for name in tensor_names(operation)}
    changes = [0] * (len(graph.operations) + 1)
    for name in last_uses.keys() & makers.keys():
        weight = 1 + _is_view(graph.operations[makers[name]])
        changes[makers[name] + 1] += weight
        changes[last_uses[name] + 1] -= weight
    return [*itertools.accumulate(changes)]
