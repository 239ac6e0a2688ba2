"""What a hand-written backward or a gradient hook reads of Python's state.

An executable holds what these read when it was traced, and its guard checks that at the forward. In eager they run
later, so the same places are checked once more as the backward begins. Unlike `Reach`, this notes only the very places,
so that a change to any other is no obstacle to the backward.
"""

import os
from types import FrameType, MemberDescriptorType
from typing import Any

from torch import Tensor, nn

from ..compat import private
from . import natives
from .bytecode import Expression
from .places import CANNOT_TELL, own_attributes, parts_of, values_of
from .reach import Reach
from .snapshot import Notes, read_field


class BackwardReads:
    """`boxes` are the ids of the dry run's copies of the containers among the arguments. Each call has its own."""

    def __init__(self, notes: Notes, reach: Reach, boxes: set[int]) -> None:
        self._notes, self._reach, self._boxes = notes, reach, boxes
        self._noted: set[int] = set()

    def note(self, frame: FrameType, read: Expression) -> bool:
        """False if what is read cannot be checked again."""
        if read.name in natives.LOOKUPS:
            return False
        if read.kind == "variable":
            cells = self._reach.cells.get((id(frame.f_code), read.name), ())
            self._notes.fields += [(cell, "cell_contents", read_field(cell, "cell_contents")) for cell in cells]
        elif read.kind == "global":
            self._notes.note_slot(frame.f_globals, read.name)
        elif not all(self._note_attribute(owner, read.name) for owner in values_of(read.of, frame)):
            return False
        return all(map(self._note_value, values_of(read, frame)))

    def _note_attribute(self, owner: Any, name: str) -> bool:
        if owner is CANNOT_TELL:
            return hasattr(Tensor, name)
        if id(owner) in self._reach.seen:
            attributes = own_attributes(owner)
            tables = [attributes[table] for table in private.OWNED_TABLES] if isinstance(owner, nn.Module) else []
            classes = [*map(vars, (owner if isinstance(owner, type) else type(owner)).__mro__)]
            for namespace in (attributes, *tables, *classes):
                self._notes.note_slot(namespace, name)
            if not isinstance(owner, type) and any(type(each.get(name)) is MemberDescriptorType for each in classes):
                self._notes.fields.append((owner, name, read_field(owner, name)))
        return True

    def _note_value(self, value: Any) -> bool:
        """The attributes of an object are noted as they are read, and the items of a container at once."""
        if id(value) in self._boxes or value is os.environ or value is os.getenv:
            return False
        if id(value) not in self._reach.seen or id(value) in self._noted:
            return True
        self._noted.add(id(value))
        if isinstance(value, natives.CONTAINERS):
            self._notes.containers.append((value, dict(value) if isinstance(value, dict) else [*value]))
        if not all(map(self._note_value, parts_of(value))):
            return False
        kind: Any = type(value)
        return callable(value) or isinstance(value, (Tensor, type(os))) or natives.has_only_visible_state(kind)
