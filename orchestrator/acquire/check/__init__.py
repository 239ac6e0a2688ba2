"""The check: running a new library beside the plain model, before anybody uses it. docs/checks.md describes it.

The reference is the model itself wherever it can be called, since a fault can arise before the tracer sees an operator.
For gradients, for an optimizer's update and for seeded inputs, it is the graph, run by ATen one operator at a time.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat import private
from ...compiler.graph import Graph, modes_of
from ...errors import RunError
from ..executable import Executable
from . import child, compare, memory, noise, runs, samples
from .samples import RealCall, Sample

GRAPH_FILE = "graph.json"
"""An entry that awaits its check holds its graph, so that the check needs no trace."""

# If comparing the real call takes longer than both of these, seeded inputs are tried only where they are vital.
_LEAST_CPU_SECONDS, _SHARE_OF_BUILD = 0.75, 0.06
_Run = Callable[[Sample], runs.Results]


class Finding(NamedTuple):
    text: str
    """How the library was checked."""
    is_final: bool = True
    """False if the library has yet to be compared on a real call."""
    problem: str = ""
    """How the library differs, if it does."""
    is_in_graph: bool = False
    """True if the graph differs from the model as well, so that no other build of it can agree."""
    axis_orders: Sequence[tuple[int, list[int]]] = ()
    """See `Details.axis_orders`."""
    has_nan: bool = False
    """True if the two sides agree on a NaN, which may have spread over whatever is wrong."""

    def as_details(self) -> dict[str, Any]:
        """The fields of `Details` that record it."""
        return {
            "check": f"failed its check: {self.problem}" if self.problem else self.text,
            "awaits_check": not self.is_final,
            "is_wrong": bool(self.problem),
            "axis_orders": self.axis_orders,
        }


def check(
    executable: Executable, graph: Graph, device: torch.device, call: RealCall | None, build_seconds: float = 0
) -> Finding:
    """Compare the executable with eager, on `call` and on seeded inputs. No tensor, model or generator is changed."""
    if not executable.details.libraries:
        return Finding("not needed, since it computes nothing")
    if not executable.is_runnable:
        return Finding(f"awaits a real call, since this machine cannot run {executable.target}", False)
    if any("c10d" in operation.operator for operation in graph.operations):
        return Finding("skipped, since one rank cannot run its collectives alone")
    work = functools.partial(_check, executable, graph, device, call, build_seconds)
    try:
        if device.type == "cpu":  # CUDA does not survive a fork.
            with contextlib.suppress(child.Unusable):
                return _in_a_child(work, call.run.interceptor.captured if call else [])
        return work(None)
    except child.Crashed as crash:
        return Finding("", problem=f"the library {crash}")
    except runs.OUT_OF_MEMORY:
        return Finding("skipped, for lack of memory")


def _in_a_child(work: Callable[[child.Watch], Finding], weights: Sequence[Tensor]) -> Finding:
    """Other processes may be training weights in shared memory, so a problem counts only if copies show it too.

    The first try copies nothing, since torch also calls a large model shared if it is mapped from a file.
    """
    shared = [weight for weight in weights if weight.is_shared()]

    def on_copies(watch: child.Watch) -> Finding:
        for weight in shared:
            weight.data = samples.copy_of(weight.detach())
        return work(watch)

    finding = child.run(work)
    return child.run(on_copies) if finding.problem and shared else finding


def _check(
    executable: Executable,
    graph: Graph,
    device: torch.device,
    call: RealCall | None,
    build_seconds: float,
    watch: child.Watch | None,
) -> Finding:
    """`watch` is given in a forked child, where the model may be changed freely."""
    patience = time.monotonic() + _SHARE_OF_BUILD * build_seconds, time.process_time() + _LEAST_CPU_SECONDS
    real = samples.real(executable, graph, device, call) if call else None
    by_model, model_refuses = None, False
    if call and real and (watch or runs.leaves_model_alone(graph, call)):
        try:
            by_model = runs.by_model(graph, real, call)
        except runs.Refused:
            model_refuses = True

    def by_library(sample: Sample) -> runs.Results:
        if not watch:
            return runs.by_library(executable, graph, sample)
        with watch(), memory.poisoned():
            return runs.by_library(executable, graph, sample)

    agreed: list[str] = []
    on_real, is_in_vain = None, False
    with modes_of(graph), private.without_function_modes():
        for kind in ("real", "seeded", "mild"):
            is_late = time.monotonic() > patience[0] and time.process_time() > patience[1]
            if on_real and call and is_late and not on_real.has_nan and not samples.is_blank(call):
                break
            if kind == "mild" and not is_in_vain:
                break
            sample = real if kind == "real" else samples.seeded(executable, graph, device, real, kind == "mild")
            if sample is None:
                continue
            inputs = "the call's inputs" if sample is real else "seeded inputs"
            known = by_model if sample is real else None
            try:
                finding = _compare(by_library, graph, sample, known)
            except runs.Refused:
                if sample is real and model_refuses and not _fails(by_library, sample):
                    return Finding("", problem=f"on {inputs}, eager raises an error and the library does not")
                is_in_vain = True
                continue
            if finding.problem:
                return finding._replace(problem=f"on {inputs}, {finding.problem}")
            agreed.append(f"with the {'graph' if known is None else 'model'} on {inputs}")
            on_real, is_in_vain = finding if sample is real else on_real, finding.has_nan
    parts = [f"agrees {', and '.join(dict.fromkeys(agreed))}"] if agreed else []
    return on_real._replace(text=parts[0]) if on_real else Finding("; ".join([*parts, "awaits a real call"]), False)


def _compare(by_library: _Run, graph: Graph, sample: Sample, by_model: runs.Results | None) -> Finding:
    """It raises `Refused` if there is nothing to compare the library with."""
    by_aten = functools.cache(lambda: runs.by_aten(graph, sample))
    expected = by_aten() if by_model is None else by_model
    if {"gradients", "updated"} & graph.extras.keys():
        try:
            expected = by_aten() | expected
        except runs.Refused as refusal:  # The model has accepted this sample, so to go on would pass unseen gradients.
            cause = str(refusal.__cause__ or "a value is out of range").partition("\n")[0]
            return Finding("", problem=f"its gradients cannot be checked: {cause}", is_in_graph=True)
    try:
        found = by_library(sample)
    except RunError as error:
        return Finding("", problem=f"the library fails: {str(error).splitlines()[0]}")
    except memory.Misused as misuse:
        return Finding("", problem=f"the library {misuse}")
    differing = [place for place in expected if not compare.is_close(found[place], expected[place])]
    is_in_graph = False
    with contextlib.suppress(runs.Refused):
        differing = differing and noise.unexplained(differing, found, expected, by_aten(), graph, sample)
        is_in_graph = any(compare.is_close(found[place], by_aten()[place]) for place in differing)
    if not differing:
        has_nan = any(map(compare.has_nan, expected.values()))
        return Finding("", axis_orders=_axis_orders(graph, found, expected), has_nan=has_nan)
    place = differing[0]
    problem = f"{runs.describe(place, sample)} {compare.describe(found[place], expected[place])}"
    return Finding("", problem=problem, is_in_graph=is_in_graph)


def _axis_orders(graph: Graph, found: runs.Results, expected: runs.Results) -> list[tuple[int, list[int]]]:
    """Eager's layout for each result that has another. One that shares its memory must stay as it is."""
    orders = []
    for position, index in enumerate(graph.returns):
        place = "result", position
        is_alone = index < len(graph.outputs) and graph.storages.count(graph.outputs[index]) == 1
        if is_alone and place in expected and (order := compare.other_order(found[place], expected[place])):
            orders.append((position, order))
    return orders


def _fails(by_library: _Run, sample: Sample) -> bool:
    try:
        with contextlib.suppress(memory.Misused):
            by_library(sample)
    except RunError:
        return True
    return False
