"""A forward's side effects: what differs from a `Reach`'s notes, and how to put it back."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

from . import bytecode, origins
from .reach import ATOMS, Reach
from .snapshot import ABSENT, read_field, views

_TABLE_WRITERS = ("register_", "add_module", "__delattr__")


class Change(NamedTuple):
    name: str
    """The attribute, global or variable that changed, or that holds the container that did."""
    new: list[Any]
    undo: Callable[[], Any]
    matters: bool = True
    """False where a value was replaced by an equal one."""


def changes(reach: Reach, assigned: Collection[str]) -> Iterator[Change]:
    """`assigned` are the attributes that the forward set on modules.

    A place that none of its code can write was changed by another thread, and is left alone.
    """
    notes, codes = reach.notes, reach.entered.values()
    for name, new, old, undo in _rebindings(reach):
        if name in assigned or any(bytecode.may_write(code, name) for code in codes):
            yield Change(name, [new], undo, not _equal(new, old))
    for name, table, old in notes.tables:
        if (table or old) and not _same(table.values(), old.values()) and (assigned or _writes_table(reach, name)):
            yield Change(name, [*table.values()], partial(_refill, table, old))
    for name, container, old in notes.containers:
        for view, before in zip(views(container), views(old), strict=True):
            if not _same(view, before):
                yield Change(name, [*view], partial(_refill, container, old), not _equal((*view,), (*before,)))
    for name, array, content in notes.arrays:
        if array.tobytes() != content:
            yield Change(name, [], partial(np.copyto, array, np.frombuffer(content, array.dtype).reshape(array.shape)))
    for name, state, restore, old in reach.generators:
        if repr(state()) != repr(old):
            yield Change(f"the random generator behind {name}", [], partial(restore, old))


def _rebindings(reach: Reach) -> Iterator[tuple[str, Any, Any, Callable[[], Any]]]:
    """The name, the new value, the old one and the way back."""
    notes = reach.notes
    for namespace, name, old in notes.own_slots():
        if (new := namespace.get(name, ABSENT)) is not old:
            kind = notes.classes.get(id(namespace))  # A class's namespace is read-only.
            yield name, new, old, partial(setattr, kind[0], name, old) if kind else partial(_put, namespace, name, old)
    for attributes, before in notes.attributes:
        for name in () if _same(attributes.values(), before.values()) else attributes | before:
            if (new := attributes.get(name, ABSENT)) is not (old := before.get(name, ABSENT)):
                yield name, new, old, partial(_put, attributes, name, old)
    for name, owner, field, old in notes.fields:
        if (new := read_field(owner, field)) is not old:
            yield name, new, old, partial(setattr, owner, field, old)


def _writes_table(reach: Reach, name: str) -> bool:
    return any(
        code.co_name.startswith(_TABLE_WRITERS) or (name in code.co_names and origins.is_users_file(code.co_filename))
        for code in reach.entered.values()
    )


def _same(first: Collection[Any], second: Collection[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return first is second or (type(first) in (*ATOMS, torch.SymInt) and repr(first) == repr(second))


def _put(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is ABSENT:
        namespace.pop(name, None)
    else:
        namespace[name] = value


def _refill(container: Any, old: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(old)
