"""A binding ties an executable to a live model for one kind of call, and guards every such call."""

import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor

from ..acquire.executable import Executable, Recompute
from ..acquire.lookup import Match
from ..arguments import layouts, tree
from ..arguments.call import Call, Shape, sizes_in
from ..arguments.identities import Identities, Restorer
from ..capture.baseline import Baseline
from ..capture.dry_run import Assignment
from ..capture.forward import Entry
from ..compat import private
from ..errors import Unsupported, UnsupportedMode, UsageError
from ..guards import bytecode, origins
from ..guards.arguments import ArgumentGuard
from ..guards.effects import Write
from ..guards.snapshot import Notes, Snapshot
from ..notation import conjunction, evaluate, is_met


class Plan(NamedTuple):
    """What a call needs to know of the model, beside the executable. An export stores it."""

    shapes: list[Shape]
    conditions: list[str]
    reads_layout: bool
    captured: list[Tensor]
    result: tree.Outline
    updates: list[tuple[int, tree.Outline]]
    assignments: Sequence[Assignment] = ()
    writes: Sequence[Write] = ()
    identities: Identities | None = None


class Watch(NamedTuple):
    """What a binding watches of a live model. An export has no model, and so has the defaults."""

    baseline: Baseline = Baseline([Snapshot(Notes())])
    consulted: list[Tensor] | None = None
    """All the tensors of the model that the forward touched, if only for their shapes."""
    arguments: ArgumentGuard = ArgumentGuard()
    codes: Sequence[CodeType] = ()
    """The user's functions that the forward ran."""
    backward: Snapshot | None = None
    """What a hand-written backward or a gradient hook reads."""


class Binding:
    """Its methods take the tensors in the order of the arguments' outline.

    A buffer that the forward assigns is another tensor on each call, so it is looked up each time.
    """

    def __init__(self, executable: Executable, call: Call, plan: Plan, watch: Watch | None = None) -> None:
        self.executable, self.plan = executable, plan
        baseline, consulted, self.arguments, self._codes, self._backward = watch or Watch()
        self.snapshots, weights_fit, self._is_sure = baseline
        consulted = plan.captured if consulted is None else consulted
        self.captured = _following(plan.captured, plan.assignments)
        self._consulted = _following(consulted, plan.assignments)
        self.places = call.places
        """Those of the loose arguments. Its methods take the leaves of an outline that leaves these loose."""
        self.is_free = bool(call.leaves.numbers) or any(type(size) is str for shape in plan.shapes for size in shape)
        self.listing: dict[str, Any] = {}
        """How an export recognises such a call."""
        self.entry: Entry = "call"
        self.doubt: object = None
        """Why every process must trace the model to find this executable."""
        self._order, self._exact, self._orders = call.order, call.exact, call.orders
        self._number_order = call.number_order
        self._keeps_orders = watch is not None  # An export has no other executable to turn to, so it copies.
        self._is_usually_laid_out = not any(call.orders)
        self._covers = conjunction(dict.fromkeys(plan.conditions))
        # A copy of an input would not do where the model can tell, or changes it, or returns part of it.
        self._needs_layout = plan.reads_layout or any(at < len(call.inputs) for at in executable.details.exposed)
        self._inputs_fit = private.tensor_guard(call.inputs, geometry=call.exact)
        self._weights_fit = weights_fit or private.tensor_guard(consulted, geometry=True)
        self._addresses = {*map(layouts.address_of, plan.captured)} if executable.mutated else None
        self._obstacle = _obstacle(executable, call.inputs + plan.captured)

    def accepts(self, leaves: tree.Leaves) -> bool:
        """The outline and the modes, and the shapes unless some are free, have been compared already."""
        inputs = [*map(leaves.tensors.__getitem__, self._order)]
        if not self._inputs_fit(*inputs) or (self.is_free and not self.covers(inputs, leaves.numbers)):
            return False
        return self.can_lay_out(inputs) and self.is_current() and not self.arguments.objection(leaves)

    def is_current(self) -> bool:
        """Whether the model is as it was."""
        return self._is_sure and any(map(Snapshot.holds, self.snapshots)) and self._weights_fit(*self._consulted)

    def covers(self, inputs: list[Tensor], numbers: Sequence[float]) -> bool:
        return (free := self._symbols(inputs, numbers)) is not None and is_met(self._covers, free)

    def _symbols(self, inputs: list[Tensor], numbers: Sequence[float]) -> list[Any] | None:
        free = sizes_in(self.plan.shapes, inputs)
        return None if free is None else [*free, *map(numbers.__getitem__, self._number_order)]

    def can_lay_out(self, inputs: list[Tensor]) -> bool:
        if self._exact or (self._is_usually_laid_out and all(map(Tensor.is_contiguous, inputs))):
            return True
        if self._keeps_orders and [*map(layouts.order_of, inputs)] != self._orders:
            return False
        return not self._needs_layout or all(map(layouts.is_dense, inputs, self._orders, strict=True))

    def may_catch_errors(self) -> bool:
        return any(map(bytecode.may_catch, self._codes))

    def run(
        self, tensors: list[Tensor], state: Sequence[Tensor] = (), recompute: Recompute | None = None
    ) -> list[Tensor]:
        if self._obstacle:
            raise copy.copy(self._obstacle)
        executable, plan = self.executable, self.plan
        inputs = [*map(tensors.__getitem__, self._order)]
        if self._addresses is not None:
            addresses = {*map(layouts.address_of, inputs)}
            may_overlap = len(addresses) < len(inputs) or not addresses.isdisjoint(self._addresses) or plan.assignments
            if may_overlap and (obstacle := _obstacle(executable, [*inputs, *self.captured])):
                raise obstacle
        laid_out = inputs if self._exact else map(layouts.made_dense, inputs, self._orders, strict=True)
        outputs = executable([*laid_out, *self.captured, *state, *executable.constants], recompute)
        if self._backward:
            for node in {output.grad_fn for output in outputs if output.grad_fn} - {each.grad_fn for each in inputs}:
                node.register_prehook(functools.partial(_require_unchanged, self._backward))
        for table, name, _, output in plan.assignments:
            table[name] = outputs[output]
        for write in plan.writes:
            write.apply()
        return outputs

    def rebuild(self, outputs: list[Tensor], leaves: tree.Leaves) -> Any:
        """The model's result. Boxes among the arguments are changed as the model changes them."""
        if type(self.plan.result) is int and not self.plan.updates:
            return outputs[self.plan.result]

        def size(expression: str) -> Any:
            return evaluate(expression, self._symbols([leaves.tensors[at] for at in self._order], leaves.numbers) or [])

        identities = self.plan.identities
        builder = (
            Restorer(outputs, leaves, size, identities) if identities else tree.Builder(outputs, leaves.boxes, size)
        )
        for index, outline in self.plan.updates:
            builder.fill(leaves.boxes[index], outline)
        return builder.build(self.plan.result)


def make_binding(executable: Executable, match: Match, known: Iterable[Snapshot]) -> Binding:
    """Tie `executable` to the model as the dry run found it. One of the `known` snapshots is used if it will do."""
    run, call = match.run, match.request.call
    interceptor, assignments = run.interceptor, run.assignments
    own, *after_writes = run.baseline.snapshots
    shared = next((other for other in known if other.can_stand_for(own)), own)
    baseline = run.baseline._replace(snapshots=[shared, *after_writes])
    codes = [*filter(origins.is_users, run.reach.entered.values())]
    read = run.read_in_backward
    backward = Snapshot(read) if read.slots or read.fields or read.containers else None
    arguments = ArgumentGuard(run.reach, call.box_types())
    watch = Watch(baseline, [*interceptor.consulted.values()], arguments, codes, backward)
    plan = Plan(
        match.recording.shapes,
        match.conditions,
        interceptor.reads_layout,
        interceptor.captured,
        run.result,
        run.updates,
        assignments,
        run.writes,
        run.identities or None,
    )
    binding = Binding(executable, call, plan, watch)
    binding.listing, binding.entry, binding.doubt = match.request.listing(), match.request.entry, match.recording.doubt
    return binding


class _Following:
    """Tensors, with each assigned buffer as it is at the moment."""

    def __init__(self, tensors: list[Tensor], assignments: Sequence[Assignment]) -> None:
        places = {id(old): (table, name) for table, name, old, _ in assignments}
        self._places = [places.get(id(tensor), ({"": tensor}, "")) for tensor in tensors]

    def __iter__(self) -> Iterator[Any]:
        return (table.get(name) for table, name in self._places)


def _following(tensors: list[Tensor], assignments: Sequence[Assignment]) -> Iterable[Tensor]:
    return _Following(tensors, assignments) if assignments else tensors


def _require_unchanged(snapshot: Snapshot, gradients: Any) -> None:
    if not snapshot.holds():
        raise UsageError(
            "a hand-written backward or a gradient hook reads a Python value that has changed since the forward, and "
            "the executable holds the old one; change it before the forward, or after the backward"
        )


def _obstacle(executable: Executable, tensors: list[Tensor]) -> UsageError | None:
    """Why an executable that could be prepared cannot be called."""
    if not executable.is_runnable:
        return UsageError(f"this machine cannot run target {executable.target}; it can only prepare it")
    if any(tensor.is_meta for tensor in tensors):
        return UnsupportedMode(
            "a tensor on the meta device holds no data, so an executable can be prepared but not run"
        )
    by_address: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors if executable.mutated else ()):
        by_address.setdefault(layouts.address_of(tensor), []).append(index)
    for index in (index for index in executable.mutated if index < len(tensors)):
        if any(
            other != index and _overlap(tensors[index], tensors[other])
            for other in by_address[layouts.address_of(tensors[index])]
        ):
            return Unsupported("it changes a tensor in place that overlaps another input or a weight; pass a clone")
    return None


def _overlap(first: Tensor, second: Tensor) -> bool:
    def end(tensor: Tensor) -> int:
        return tensor.data_ptr() + layouts.extent_of(tensor) * tensor.element_size()

    return bool(first.numel() and second.numel()) and first.data_ptr() < end(second) and second.data_ptr() < end(first)
