"""The model as a dry run found it. Later calls are held against this.

It is made as the run ends, since a compile may lie between that and the binding, and other threads go on meanwhile.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..compat import cuda, private, purity
from ..guards.snapshot import Snapshot
from .calls import tensors_in

if TYPE_CHECKING:
    from .dry_run import DryRun


class Baseline(NamedTuple):
    snapshots: Sequence[Snapshot] = ()
    """The model's Python. Where the forward assigns constants, there is one from before that and one from after."""
    weights_fit: Callable[..., bool] | None = None
    """Whether its arguments are like the tensors that the forward consulted."""
    is_sure: bool = True
    """Whether the forward has read just this. Otherwise something changed meanwhile, and the run serves one call."""

    def followed_by(self, later: Baseline) -> Baseline:
        return Baseline([*self.snapshots, *later.snapshots], self.weights_fit, self.is_sure and later.is_sure)


def baseline_of(run: DryRun, first: DryRun) -> Baseline:
    """`run` is a dry run's `first` pass or its second. The model must be as it was before that pass."""
    notes, assignments = run.reach.notes, first.assignments
    # A buffer that is held elsewhere too stays watched, since after this call the two will be different tensors.
    if all(notes.count(assignment.old) == 1 for assignment in assignments):
        for table in {id(assignment.table): assignment.table for assignment in assignments}.values():
            notes.leave_out(table, [each.name for each in assignments if each.table is table])
    # The executable makes its own copy of a table that the forward assigns, and would miss a change to the model's.
    for constant in tensors_in([write.new for write in first.writes]):
        notes.note_reading(functools.partial(purity.version_of, constant))
    if run.interceptor.forward.device.type == "cuda":
        notes.note_reading(cuda.precision)
    snapshot, consulted = Snapshot(notes), [*run.interceptor.consulted.values()]
    weights_fit = private.tensor_guard(consulted, geometry=True)
    if run.vigil:
        is_sure = run.vigil.vouches_for(lambda: snapshot.is_as_noted() and weights_fit(*consulted))
    else:
        is_sure = snapshot.is_as_noted()  # A log's handler or a signal's may have changed something.
    return Baseline([snapshot], weights_fit, is_sure)
