"""A graph: the ATen calls of one forward, as plain data.

It holds no weights, paths or line numbers, so its digest can name an executable, and a worker can be sent it as JSON.
In an operation's arguments, `{"tensor": name}` is a tensor and `{"size": expression}` a free size.
"""

import base64
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import private, recurrence  # noqa: F401 (A graph may name its operators.)
from ..notation import evaluate


class Input(NamedTuple):
    name: str
    shape: list[int | str]
    strides: list[int | str] | None
    """None if it is contiguous."""
    dtype: str
    device: str


class Operation(NamedTuple):
    operator: str
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[str | None]
    checkpoint: int
    """The number of the activation checkpoint that it lies in, or 0."""
    declaration: str
    """What a custom operator says of itself and its results, which the torch build does not fix."""


class Graph(NamedTuple):
    inputs: list[Input]
    """The call's, then the captured tensors, then any of the optimizer's, then the constants."""
    constants: list[str]
    """The bytes, in base 64, of tensors that the forward spells out."""
    operations: list[Operation]
    outputs: list[str]
    """With `faults`, the last is 0 or the number, from 1, of a check that failed."""
    returns: list[int]
    """For each tensor that the forward returns, its index among the outputs followed by the inputs."""
    storages: list[str]
    """For each output, the first input or output whose memory it shares in the plain model."""
    mutated: list[int]
    exposed: list[int]
    """The inputs that are changed, or whose memory is handed out or read past their strides."""
    faults: list[str]
    conditions: list[str]
    """What the free sizes must meet."""
    default_dtype: str
    deterministic: bool
    extras: dict[str, Any]
    """What `gradients` or `optimizers` adds."""
    rounds_products: bool = False
    """Whether the user lets float32 products round more coarsely, on a CPU that can."""

    @classmethod
    def from_json(cls, fields: list[Any]) -> Graph:
        graph = cls(*fields)
        return graph._replace(
            inputs=[Input(*item) for item in graph.inputs], operations=[Operation(*item) for item in graph.operations]
        )


def encode_constant(tensor: Tensor) -> str:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return base64.b64encode(flat.view(torch.uint8).numpy().tobytes()).decode()


def symbols_in(inputs: Sequence[Input], tensors: Sequence[Tensor]) -> list[Any]:
    """The free sizes `s0`, `s1`, ..., as `tensors` have them."""
    found: dict[str, Any] = {}
    for description, tensor in zip(inputs, tensors, strict=False):
        for expression, size in zip(description.shape, tensor.shape, strict=True):
            if isinstance(expression, str) and expression.isidentifier():
                found.setdefault(expression, size)
    return [found[f"s{index}"] for index in range(len(found))]


Caller = Callable[[Operation, Any, list[Any], dict[str, Any]], Any]
"""Makes the call of one operation. It is given the operation, the operator, and the arguments with their values."""


def all_inputs(graph: Graph) -> list[Input]:
    """The inputs, then the tangents: the gradient of each differentiable output."""
    return [*graph.inputs, *(Input(*item) for item in graph.extras.get("tangents", ()))]


def operator_of(operation: Operation) -> Any:
    return functools.reduce(getattr, operation.operator.split("."), torch.ops)


def interpret(graph: Graph, tensors: Sequence[Tensor], device: torch.device, call: Caller) -> list[Tensor]:
    """Run the operations on values for `all_inputs`, and return the outputs followed by any gradients."""
    inputs = all_inputs(graph)
    wanted = [*graph.outputs, *(name for _, name in graph.extras.get("gradients", ()))]
    last_use = {name: operation for operation in graph.operations for name in tensor_names(operation)}
    last_use = {name: operation for name, operation in last_use.items() if name not in wanted}
    values = {description.name: tensor for description, tensor in zip(inputs, tensors, strict=True)}
    symbols = symbols_in(graph.inputs, tensors)
    decoders: dict[str, Callable[[Any], Any]] = {
        "tensor": values.__getitem__,
        "size": lambda expression: evaluate(expression, symbols),
        "torch": lambda name: getattr(torch, name),
        "device": lambda kind: device if kind == device.type else torch.device(kind),
        "complex": lambda parts: complex(*parts),
    }

    def decode(value: Any) -> Any:
        if isinstance(value, dict):
            ((kind, content),) = value.items()
            return decoders[kind](content)
        return [*map(decode, value)] if isinstance(value, list) else value

    for operation in graph.operations:
        kwargs = {key: decode(item) for key, item in operation.kwargs.items()}
        result = call(operation, operator_of(operation), decode(operation.args), kwargs)
        values.update((name, item) for name, item in zip(operation.results, flatten(result), strict=True) if name)
        for name in tensor_names(operation):  # Real tensors would otherwise all stay in memory until the end.
            if last_use.get(name) is operation:
                values.pop(name, None)
    return [values[name] for name in wanted]


def tensor_names(operation: Operation) -> Iterator[str]:
    """The tensors among an operation's arguments."""
    for value in flatten([operation.args, [*operation.kwargs.values()]]):
        if isinstance(value, dict) and "tensor" in value:
            yield value["tensor"]


def modes_of(graph: Graph) -> contextlib.ExitStack:
    """The modes to run a graph in. Autocast and gradients are off, since their effects are in the operations already.

    The default dtype and determinism hold for the whole process, so they are set only if they differ, as in a worker.
    """
    stack = contextlib.ExitStack()
    for context in (torch.inference_mode(False), torch.no_grad(), private.without_autocast()):
        stack.enter_context(context)
    switches: Any = (
        (torch.get_default_dtype, torch.set_default_dtype, getattr(torch, graph.default_dtype)),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, graph.deterministic),
    )
    for get, put, wanted in switches:
        if get() != wanted:
            stack.callback(put, get())
            put(wanted)
    return stack


def flatten(result: Any) -> list[Any]:
    return [item for part in result for item in flatten(part)] if isinstance(result, (tuple, list)) else [result]
