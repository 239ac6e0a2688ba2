"""A graph: the ATen calls of one forward, as plain data.

It holds no weights, paths or line numbers, so its digest can name an executable, and a worker can be sent it as JSON.
In an operation's arguments, `{"tensor": name}` is a tensor and `{"size": expression}` a free size.
"""

import base64
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..notation import evaluate


class Input(NamedTuple):
    name: str
    shape: list[int | str]
    strides: list[int] | None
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

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Graph":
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


def interpret(
    graph: Graph, tensors: Sequence[Tensor], device: torch.device, around: Callable[[Operation], Any]
) -> dict[str, Tensor]:
    """Run the operations, each inside the context `around(operation)`. Returns every tensor by name."""
    inputs = [*graph.inputs, *(Input(*item) for item in graph.extras.get("tangents", ()))]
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
        operator: Any = functools.reduce(getattr, operation.operator.split("."), torch.ops)
        with around(operation):
            result = operator(*decode(operation.args), **{key: decode(item) for key, item in operation.kwargs.items()})
        values.update((name, item) for name, item in zip(operation.results, flatten(result), strict=True) if name)
    return values


def flatten(result: Any) -> list[Any]:
    return [item for part in result for item in flatten(part)] if isinstance(result, (tuple, list)) else [result]
