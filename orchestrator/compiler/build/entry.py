"""A graph to the files and details of an entry."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...details import Details
from ...errors import CompileError, Error
from ...notation import evaluate
from .. import graph as graphs
from ..cures import table
from ..graph import Graph, Input, Operation
from ..passes import rewrite
from ..symbols import Symbols
from . import inductor, partition, stages
from .inductor import Site


def build(graph: Graph, hints: Sequence[int], site: Site, folder: Path, level: int = 0) -> Details:
    """Write the libraries into `folder`, and return what `acquire.executable` needs to know of them.

    `level` is an index into `cures.table.CAUTIONS`.
    """
    with table.applied(site, level) as cured:
        return _build(graph, hints, cured, folder, may_rewrite=not level)


def _build(graph: Graph, hints: Sequence[int], site: Site, folder: Path, may_rewrite: bool) -> Details:
    compute = rewrite.for_graph(graph, site.target, site.is_lean) if may_rewrite else rewrite.unchanged
    as_function = functools.partial(_as_function, site=site, compute=compute)
    whole = as_function(graph)
    symbols = Symbols(hints, site.device)
    # The dynamic loader knows a library by its path, so a rebuilt entry must not reuse one.
    stem = os.urandom(4).hex()
    libraries: dict[str, str] = {}
    routes = set()

    def add(role: str, function: inductor.Function, inputs: Sequence[Tensor], storages: Sequence[Any]) -> None:
        libraries[role] = f"{role}-{stem}.so"
        routes.add(inductor.build_library(function, inputs, storages, site, folder / libraries[role]))

    try:
        with graphs.modes_of(graph), symbols.oblivious():
            for condition in graph.conditions:
                bool(evaluate(condition, symbols.values))  # Evaluating it makes torch assume it in this build too.
            extras = {key: value for key, value in graph.extras.items() if key != "tangents"}
            if "tangents" in graph.extras:
                inputs = [*map(symbols.tensor, graph.inputs)]
                tangents = [symbols.tensor(Input(*description)) for description in graph.extras["tangents"]]
                halves = partition.split(graph, whole, inputs, tangents, symbols, site)
                add("forward", *halves.forward)
                add("backward", *halves.backward)
                extras["saved_inputs"] = halves.saved_inputs
            elif may_rewrite and stages.build_library(graph, as_function, symbols, site, folder / f"forward-{stem}.so"):
                libraries["forward"] = f"forward-{stem}.so"
            elif graph.outputs or graph.mutated:
                indices = {description.name: index for index, description in enumerate(graph.inputs)}
                storages = [indices.get(name, name) for name in graph.storages]
                add("forward", whole, [*map(symbols.tensor, graph.inputs)], storages)
    except Error, OSError:
        raise
    except Exception as error:
        raise CompileError(f"Inductor cannot build the model: {type(error).__name__}: {error}") from error
    constants = graph.inputs[len(graph.inputs) - len(graph.constants) :]
    return Details(
        libraries=libraries,
        route="stock" if "stock" in routes else "lean",
        constants=[
            (text, item.shape, item.dtype, item.device)  # type: ignore[misc]
            for text, item in zip(graph.constants, constants, strict=True)
        ],
        conditions=[*dict.fromkeys(graph.conditions + symbols.conditions())],
        output_count=len(graph.outputs),
        returns=graph.returns,
        mutated=graph.mutated,
        exposed=graph.exposed,
        faults=graph.faults,
        **extras,
    )


def _as_function(graph: Graph, site: Site, compute: rewrite.Rewrite) -> inductor.Function:
    """From the inputs and any tangents to the outputs and any gradients."""

    def call(operation: Operation, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        with partition.marked(operation):
            return compute(operator, args, kwargs)

    def run(*tensors: Tensor) -> list[Tensor]:
        before = {index: tensors[index].clone() for index in graph.mutated if graph.faults}
        results = graphs.interpret(graph, tensors, site.device, call)
        for index, old in before.items():  # A call that fails a check changes nothing.
            tensors[index].copy_(torch.where(results[len(graph.outputs) - 1] == 0, tensors[index], old))
        return results

    return run
