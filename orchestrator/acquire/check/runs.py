"""The three ways to get the results for a sample: from the library, from the graph run by ATen, and from the model."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...arguments import tree
from ...compat import children, cuda, private
from ...compiler.cures.trusted import named_arguments
from ...compiler.graph import Caller, Graph, Operation, interpret, operator_of
from ..executable import Executable
from . import memory
from .precision import quick_products
from .samples import RealCall, Sample, copy_of

aten = torch.ops.aten
Place = tuple[str, int]
"""("result", its position among the returned tensors), or "after" or "gradient" with the index of an input."""
Results = dict[Place, Tensor]

OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)
UNINITIALISED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


class Refused(Exception):
    """Eager raises on this sample."""


def by_library(executable: Executable, graph: Graph, sample: Sample) -> Results:
    tensors = sample.copies()
    count = len(graph.outputs)
    inputs, tangents = tensors[: len(graph.inputs)], tensors[len(graph.inputs) :]
    uncopied = [(_name(index, sample), tensor) for index, tensor in enumerate(inputs) if index not in sample.copied]
    with cuda.blaming_the_library(sample.device), _same_draws(graph, sample.device), memory.only_read(uncopied):
        results = executable.forward(inputs, waits=True)
        memory.require_own_memory(graph, inputs, results[:count])
        if "backward" in executable.details.libraries:
            given = results[count:] + tangents
            with memory.only_read([("what its backward is given", tensor) for tensor in given]):
                results[count:] = executable.run("backward", [*given])
    return _by_place(graph, sample, tensors, results)


def plain_call(operation: Operation, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if operator in (aten.view.default, aten._unsafe_view.default):
        return args[0].reshape(args[1])  # A real kernel may have laid out its result otherwise than the fake one did.
    result = operator(*args, **kwargs)
    return result.zero_() if operator.overloadpacket in UNINITIALISED else result


def by_aten(graph: Graph, sample: Sample, call: Caller = plain_call) -> Results:
    tensors = sample.copies()
    with _refusing(), _same_draws(graph, sample.device), quick_products(graph, sample.device):
        results = interpret(graph, tensors, sample.device, call)
    if graph.faults and results[len(graph.outputs) - 1]:
        raise Refused
    return _by_place(graph, sample, tensors, results)


def leaves_model_alone(graph: Graph, call: RealCall) -> bool:
    assigns = call.run.assignments or call.run.writes
    return not assigns and all(index < len(call.request.call.inputs) for index in graph.mutated)


def by_model(graph: Graph, sample: Sample, call: RealCall) -> Results:
    """The results of the forward. Unless `leaves_model_alone`, this changes the model, so it is for a forked child."""
    request, run = call
    count = len(request.call.inputs)
    updated = {count + index for index in graph.extras.get("updated", ())}
    tensors = [
        (copy_of(tensor) if index in sample.copied else tensor.detach()).requires_grad_(given.requires_grad)
        for index, (tensor, given) in enumerate(zip(sample.tensors, request.call.inputs, strict=False))
    ] + run.interceptor.captured
    written = [index for index in sample.copied if index < len(tensors) and index not in updated]
    for index in written:
        if index >= count:  # The sample keeps the old memory, which may even be shared with other processes.
            tensors[index].data = copy_of(tensors[index].detach())
    args, kwargs, boxes = request.call.rebuild(tensors[:count])
    with (
        _refusing(),
        children.plainly(),
        torch.set_grad_enabled(request.mode != "inference"),
        # The caller's own hooks, such as a checkpoint's, must not see these tensors.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        _same_draws(graph, sample.device),
        quick_products(graph, sample.device),
    ):
        result = request.run(args, kwargs)
    cuda.wait(sample.device)  # If the caller's data has failed an assertion, no library must get the blame.
    returned = _returned(call, result, boxes)
    results = {("result", position): tensor for position, tensor in returned.items()}
    results |= {("after", index): tensors[index] for index in written}
    return {place: tensor.detach() for place, tensor in results.items()}


def describe(place: Place, sample: Sample) -> str:
    kind, index = place
    if kind == "result":
        return f"result {index}"
    name = _name(index, sample)
    return f"the gradient of {name}" if kind == "gradient" else f"{name} after the call"


def _name(index: int, sample: Sample) -> str:
    return f"`{sample.names[index]}`" if index < len(sample.names) and sample.names[index] else f"input {index}"


def draws(graph: Graph) -> bool:
    """Whether it may draw random numbers. A custom operator need not say so."""
    return any(operation.declaration or _draws(operation) for operation in graph.operations)


def _draws(operation: Operation) -> bool:
    operator = operator_of(operation)
    if "scaled_dot_product" in operation.operator:  # It is tagged as random even without dropout.
        return bool(named_arguments(operator, operation.args, operation.kwargs).get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in operator.tags


def _returned(call: RealCall, result: Any, boxes: list[Any]) -> dict[int, Tensor]:
    """The model's tensors by their position among the executable's."""
    run, leaves = call.run, tree.Leaves(boxes)
    pairs = [(outline, leaves.outline_box(boxes[index])) for index, outline in run.updates]
    pairs.append((run.result, leaves.outline(result)))
    pairs += [(each.output, leaves.outline(each.table[each.name])) for each in run.assignments]
    return {position: leaves.tensors[index] for traced, real in pairs for position, index in tree.paired(traced, real)}


def _by_place(graph: Graph, sample: Sample, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> Results:
    outputs, gradients = results[: len(graph.outputs)], results[len(graph.outputs) :]
    returnable = [*outputs, *tensors]
    found = {("result", position): returnable[index] for position, index in enumerate(graph.returns)}
    found |= {("after", index): tensors[index] for index in sample.copied}
    sources = graph.extras.get("gradients", ())
    return found | {("gradient", index): gradient for (index, _), gradient in zip(sources, gradients, strict=True)}


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except OUT_OF_MEMORY:
        raise
    except Exception as error:
        if private.is_autograds_refusal_to_fork(error):
            raise  # That says nothing of the sample. The child gives up, and its parent makes the check.
        raise Refused from error


@contextlib.contextmanager
def _same_draws(graph: Graph, device: torch.device) -> Iterator[None]:
    """Every run draws the same dropout masks, and the generators are left as they were."""
    with contextlib.ExitStack() as stack:
        for generator in cuda.generators(device) if draws(graph) else ():
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(0)
        yield
