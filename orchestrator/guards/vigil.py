"""Making sure that a dry run reads what was noted, while other threads run.

Another thread could change a value and change it back, so that the guard would hold one value and the executable
another. It can do so only while it has the GIL. So before each instruction of the forward, a `Vigil` looks whether the
GIL has been away, and if so checks all that has been noted. The instruction then reads what was checked.

The exception is an array, whose memory NumPy and torch read without the GIL. No check can vouch for such a read, so a
run during which another thread may have run beside one is not sure.

Most dry runs never lose the GIL, and need none of this.
"""

import abc
import functools
import itertools
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import gil, private
from . import origins
from .reach import NAMES_NOTED_LATE, Reach
from .snapshot import ABSENT, Entry, Notes, Snapshot

# A check counts only if the GIL stayed here all through it. A thread that has just taken the GIL keeps it for 5 ms,
# which is what the check of a BERT of 24 layers takes. So a turn is made as long as a few checks, and more at each try.
_TRIES = 20
_CHECKS_IN_A_TURN = 3
_LONGEST_TURN = 1.0


class Vigil:
    """`root` is the code that calls the forward. `written` gives the dicts and keys that the forward assigns itself.

    `ask_for_turn` is that of an open block of `gil.turn`.
    """

    def __init__(
        self,
        reach: Reach,
        root: CodeType,
        written: Callable[[], list[tuple[dict[Any, Any], Any]]],
        ask_for_turn: Callable[[int], None],
    ) -> None:
        self.has_failed = False
        """Whether it has seen a change, or could not rule one out."""
        self._reach, self._root, self._written, self._ask_for_turn = reach, root, written, ask_for_turn
        self._switches = gil.switches()
        self._count = self._first_count = reach.switches_at_start
        self._running: FrameType | None = None  # That whose instruction has begun, until the next event.
        self._early = Notes()  # What the reach notes only at the end, as it was before the forward could read it.
        self._sizes = (0, 0)
        self._late_names: set[str] = set()
        self._seen_count = self._class_count = 0
        self._own: list[Entry] = []
        self._registrations = abc.get_cache_token()
        self._snapshots: list[Snapshot] = []
        self._snapshots_are_of: Any = None

    def covers(self, frame: FrameType) -> bool:
        """Whether a frame that is starting may read the model's Python objects."""
        code = frame.f_code
        if id(code) in self._reach.entered or code is self._root:
            return True
        return bool(frame.f_back and frame.f_back.f_trace_opcodes) and not origins.works_on_stand_ins(code)

    def on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        """A frame's trace function. Nothing that could lose the GIL may come between its end and the instruction."""
        self.end_instruction()
        running = frame.f_back if event == "return" else frame if event == "opcode" else None
        if event != "opcode" or self._own or self._switches.value != self._count:
            self._check()
        self._running = running if running and running.f_trace_opcodes else None

    def end_instruction(self) -> None:
        """Call this first in each trace function. A switch since the last one has happened inside a call of C."""
        running, self._running = self._running, None
        if running and self._switches.value != self._count and self._reach.arrays and origins.may_call_numpy(running):
            self.has_failed = True

    def _check(self) -> None:
        for failures in range(0 if self.has_failed else _TRIES):
            count = self._switches.value
            self._note_early()
            is_unchanged = count == self._count or (
                not self._reach.has_lent_an_array and self._timed(self._is_unchanged, failures)
            )
            own = [(table, key, table.get(key, ABSENT)) for table, key in self._written()]
            registrations = abc.get_cache_token()
            if self._switches.value == count:
                self._count, self._own, self._registrations = count, own, registrations
                self.has_failed = not is_unchanged
                return
        self.has_failed = True

    def vouches_for(self, holds: Callable[[], bool]) -> bool:
        """Whether the forward has read what the finished guard `holds`."""
        if self.has_failed or self._switches.value == self._first_count:
            return not self.has_failed and holds()
        early = Snapshot(self._early)
        for failures in range(_TRIES):
            count = self._switches.value
            agree = self._timed(lambda: early.is_as_noted() and holds(), failures)
            if self._switches.value == count:
                may_have_missed = self._reach.has_lent_an_array or self._registrations != abc.get_cache_token()
                return agree and (count == self._count or not may_have_missed)
        return False

    def _timed(self, check: Callable[[], bool], failures: int) -> bool:
        """Make the check, and see to it that the next has time to end."""
        start = time.thread_time()
        passes = check()
        seconds = (time.thread_time() - start) * _CHECKS_IN_A_TURN * 1.5**failures
        self._ask_for_turn(round(min(seconds, _LONGEST_TURN) * 1e6))
        return passes

    def _note_early(self) -> None:
        reach, early = self._reach, self._early
        while self._sizes != (sizes := (len(reach.seen), len(reach.names))):
            self._sizes = sizes
            if self._late_names != (names := reach.names & NAMES_NOTED_LATE):
                self._late_names, self._seen_count = names, 0
            new = [*itertools.islice(reach.seen.values(), self._seen_count, None)]
            classes = [*itertools.islice(reach.notes.classes.values(), self._class_count, None)]
            self._seen_count, self._class_count = len(reach.seen), len(reach.notes.classes)
            with private.without_function_modes():
                reach.note_late(new, early)
                early.note_reading(functools.partial(_describe, [*filter(_has_strides, new)]))
            for namespace in classes:
                early.note_reading(functools.partial(frozenset(namespace).issuperset, namespace))

    def _is_unchanged(self) -> bool:
        """One of our own patches may have come or gone, which a new snapshot allows for."""
        state = self._reach.notes.size(), self._early.size(), [id(value) for _, _, value in self._own]
        with private.without_function_modes():
            if state != self._snapshots_are_of or not self._hold():
                self._snapshots = [Snapshot(self._reach.notes.midway(self._own)), Snapshot(self._early)]
                self._snapshots_are_of = state
                if not self._hold():
                    return False
        return self._registrations == abc.get_cache_token()

    def _hold(self) -> bool:
        """The forward may have set a ContextVar for the moment."""
        return all(self._reach.context.run(snapshot.is_as_noted) for snapshot in self._snapshots)


def _has_strides(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested


def _describe(tensors: list[Tensor]) -> list[Any]:
    """What `half()` or a new `.data` changes, though the tensor stays the same object."""
    return [(each.dtype, each.device, each.shape, each.stride(), each.requires_grad) for each in tensors]
