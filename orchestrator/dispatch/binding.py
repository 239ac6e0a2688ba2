"""A binding ties an executable to a live model for one kind of call, and guards every such call."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..acquire.executable import Executable
from ..arguments import tree
from ..arguments.call import Call, Shape, sizes_in
from ..capture.dry_run import Assignment
from ..compat import private
from ..errors import UsageError
from ..guards.snapshot import Snapshot
from ..notation import conjunction, evaluate


class Plan(NamedTuple):
    """What a call needs to know of the model, beside the executable. An export stores it."""

    shapes: list[Shape]
    conditions: list[str]
    reads_layout: bool
    captured: list[Tensor]
    result: tree.Outline
    updates: list[tuple[int, tree.Outline]]
    assignments: Sequence[Assignment] = ()


class Binding:
    """Its methods take the tensors in the order of the arguments' outline.

    `snapshot` watches the model's Python, and `consulted` are all the tensors of the model that it touched. A buffer
    that the forward assigns is another tensor on each call, so it is looked up each time.
    """

    def __init__(
        self, executable: Executable, call: Call, plan: Plan, snapshot: Snapshot, consulted: list[Tensor]
    ) -> None:
        self.executable, self.plan, self.snapshot = executable, plan, snapshot
        self.captured = _following(plan.captured, plan.assignments)
        self._consulted = _following(consulted, plan.assignments)
        self.is_free = any(type(size) is str for shape in plan.shapes for size in shape)
        self.listing: dict[str, Any] = {}
        """How an export recognises such a call."""
        self._order = call.order
        self._result, self._updates = plan.result, plan.updates
        self._shapes, self._covers = plan.shapes, conjunction(dict.fromkeys(plan.conditions))
        self._exact = call.exact
        # A copy of an input would not do where the model can tell, or changes it, or returns part of it.
        self._needs_layout = plan.reads_layout or any(at < len(call.inputs) for at in executable.details.exposed)
        self._inputs_fit = private.tensor_guard(call.inputs, geometry=call.exact)
        self._weights_fit = private.tensor_guard(consulted, geometry=True)
        self._addresses = {*map(_address, plan.captured)} if executable.mutated else None
        self._obstacle = _obstacle(executable, call.inputs + plan.captured)

    def accepts(self, tensors: list[Tensor]) -> bool:
        """The outline and the modes, and the shapes unless some are free, have been compared already."""
        inputs = [*map(tensors.__getitem__, self._order)]
        if not self._inputs_fit(*inputs) or (self.is_free and not self.covers(inputs)):
            return False
        return self.is_current() and self.can_lay_out(inputs)

    def is_current(self) -> bool:
        """Whether the model is as it was."""
        return self.snapshot.holds() and self._weights_fit(*self._consulted)

    def covers(self, inputs: list[Tensor]) -> bool:
        return (free := sizes_in(self._shapes, inputs)) is not None and bool(evaluate(self._covers, free))

    def can_lay_out(self, inputs: list[Tensor]) -> bool:
        return self._exact or not self._needs_layout or all(map(Tensor.is_contiguous, inputs))

    def run(self, tensors: list[Tensor], state: Sequence[Tensor] = ()) -> list[Tensor]:
        if self._obstacle:
            raise UsageError(self._obstacle)
        executable = self.executable
        inputs = [*map(tensors.__getitem__, self._order)]
        if self._addresses is not None:
            addresses = {*map(_address, inputs)}
            may_overlap = (
                len(addresses) < len(inputs) or not addresses.isdisjoint(self._addresses) or self.plan.assignments
            )
            if may_overlap and (obstacle := _obstacle(executable, [*inputs, *self.captured])):
                raise UsageError(obstacle)
        laid_out = inputs if self._exact else map(Tensor.contiguous, inputs)
        outputs = executable([*laid_out, *self.captured, *state, *executable.constants])
        for table, name, _, output in self.plan.assignments:
            table[name] = outputs[output]
        return outputs

    def rebuild(self, outputs: list[Tensor], leaves: tree.Leaves) -> Any:
        """The model's result. Boxes among the arguments are changed as the model changes them."""
        if type(self._result) is int and not self._updates:
            return outputs[self._result]

        def size(expression: str) -> Any:
            return evaluate(expression, sizes_in(self._shapes, [leaves.tensors[at] for at in self._order]) or [])

        builder = tree.Builder(outputs, leaves.boxes, size)
        for index, outline in self._updates:
            builder.fill(leaves.boxes[index], outline)
        return builder.build(self._result)


class _Following:
    """Tensors, with each assigned buffer as it is at the moment."""

    def __init__(self, tensors: list[Tensor], assignments: Sequence[Assignment]) -> None:
        places = {id(old): (table, name) for table, name, old, _ in assignments}
        self._places = [places.get(id(tensor), ({"": tensor}, "")) for tensor in tensors]

    def __iter__(self) -> Iterator[Any]:
        return (table.get(name) for table, name in self._places)


def _following(tensors: list[Tensor], assignments: Sequence[Assignment]) -> Iterable[Tensor]:
    return _Following(tensors, assignments) if assignments else tensors


def _obstacle(executable: Executable, tensors: list[Tensor]) -> str | None:
    """Why an executable that could be prepared cannot be called."""
    if not executable.is_runnable:
        return f"this machine cannot run target {executable.target}; it can only prepare it"
    if any(tensor.is_meta for tensor in tensors):
        return "a tensor on the meta device holds no data; such a model can be prepared, but not called"
    by_address: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors if executable.mutated else ()):
        by_address.setdefault(_address(tensor), []).append(index)
    for index in (index for index in executable.mutated if index < len(tensors)):
        if any(
            other != index and _overlap(tensors[index], tensors[other])
            for other in by_address[_address(tensors[index])]
        ):
            return "the model changes a tensor in place that overlaps another of its inputs or weights; pass a clone"
    return None


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _overlap(first: Tensor, second: Tensor) -> bool:
    def end(tensor: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    return bool(first.numel() and second.numel()) and first.data_ptr() < end(second) and second.data_ptr() < end(first)
