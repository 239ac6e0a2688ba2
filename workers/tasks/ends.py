"""An example's arguments at the ends of its free axes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.arguments.call import Call, Shape, parameter_names, sizes_in
from orchestrator.example import Example
from orchestrator.job import Job
from orchestrator.notation import evaluate, first_broken

_LONGEST = 4096
"""An axis that reaches this far counts as having no end."""


class Variant(NamedTuple):
    name: str
    args: list[Any]
    kwargs: dict[str, Any]


def at_ends(example: Example, job: Job, conditions: list[str]) -> Iterator[Variant]:
    """Each axis at its least and its greatest size, the others staying. With no end, at twice the example's and one."""
    call, shapes, free = _axes(example, job)
    for index, size in enumerate(free):
        resized = ([*free[:index], other, *free[index + 1 :]] for other in range(1, max(_LONGEST, 2 * size + 1) + 1))
        allowed = [candidate for candidate in resized if not first_broken(conditions, candidate)]
        if allowed and allowed[-1][index] > _LONGEST // 2:
            allowed = [candidate for candidate in allowed if candidate[index] <= 2 * size + 1]
        for end in {end[index]: end for end in allowed[:1] + allowed[-1:] if end != free}.values():
            yield _variant(call, shapes, end, job)


def at_ones(example: Example, job: Job) -> Iterator[Variant]:
    """Each axis at size 1, where a model may do something else, and then all of them."""
    call, shapes, free = _axes(example, job)
    singles = [(*free[:index], 1, *free[index + 1 :]) for index in range(len(free))]
    for ones in dict.fromkeys([*singles, (1,) * len(free)]):
        if [*ones] != free:
            yield _variant(call, shapes, [*ones], job)


def _axes(example: Example, job: Job) -> tuple[Call, list[Shape], list[int]]:
    """The sizes are those of a micro-batch."""
    call = Call(parameter_names(example.model.forward), example.args, example.kwargs)
    shapes, count = call.free_shapes(job.dynamic), job.accumulate * job.iterations
    if count > 1:
        call.inputs = [tensor[: len(tensor) // count] if tensor.dim() else tensor for tensor in call.inputs]
        shapes = [
            [size // count if not axis and type(size) is int else size for axis, size in enumerate(shape)]
            for shape in shapes
        ]
    return call, shapes, sizes_in(shapes, call.inputs) or []


def _variant(call: Call, shapes: list[Shape], free: list[int], job: Job) -> Variant:
    count = job.accumulate * job.iterations
    wanted = [[evaluate(str(size), free) for size in shape] for shape in shapes]
    inputs = [
        _tiled(tensor, [shape[0] * count, *shape[1:]] if shape else shape)
        for tensor, shape in zip(call.inputs, wanted, strict=True)
    ]
    name = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in zip(call.names, inputs, strict=True))
    return Variant(name, *call.rebuild(inputs)[:2])


def _tiled(tensor: Tensor, shape: list[int]) -> Tensor:
    """Cut or repeated, so that ids and masks stay valid."""
    result = tensor.detach()
    for axis, size in enumerate(shape):
        result = result.index_select(axis, torch.arange(size, device=tensor.device) % max(tensor.shape[axis], 1))
    return result.requires_grad_(tensor.requires_grad)
