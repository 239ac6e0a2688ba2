"""What a hand-written backward or a gradient hook reads of Python's state.

An executable holds what these read when it was traced, and its guard checks that at the forward. In eager they run
later, so the same places are checked once more as the backward begins.
"""

from types import FrameType
from typing import Any

from . import natives
from .bytecode import Expression
from .places import own_attributes, values_of
from .reach import Reach
from .snapshot import Notes, read_field


def note_read(notes: Notes, reach: Reach, frame: FrameType, read: Expression) -> None:
    """Unlike `Reach`, this notes only the very place, so that a change to any other is no obstacle to the backward."""
    if read.kind == "variable":
        cells = reach.cells.get((id(frame.f_code), read.name), ())
        notes.fields += [(cell, "cell_contents", read_field(cell, "cell_contents")) for cell in cells]
    namespaces: list[Any] = [frame.f_globals] if read.kind == "global" else []
    for owner in values_of(read.of, frame) if read.kind == "attribute" else ():
        if id(owner) in reach.seen:
            classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
            namespaces += [own_attributes(owner), *map(vars, classes)]
    for namespace in namespaces:
        notes.slots[id(namespace), read.name] = (namespace, read.name, namespace.get(read.name))
    for value in values_of(read, frame):
        if id(value) in reach.seen and isinstance(value, natives.CONTAINERS):
            notes.containers.append((value, dict(value) if isinstance(value, dict) else [*value]))
