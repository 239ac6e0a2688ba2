"""Which object a tuple, a string or a number is. An outline leaves that out, since it compares them by value.

A dry run is given a copy of each, and so shows where each goes. A call then puts the caller's own object there. A line
that might compare a copy by `is` halts the dry run.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import tree


class Copier(tree.Builder):
    """Builds a dry run's arguments."""

    __slots__ = ("copies", "values")

    def __init__(self, tensors: Sequence[Any], loose: Any) -> None:
        super().__init__(tensors, loose=loose)
        self.values: list[Any] = []
        """What stands for each of the `values` of the call's leaves."""
        self.copies: dict[int, int] = {}
        """By id, the positions there of all that are not the caller's own objects, but for boxes."""

    def build(self, outline: tree.Outline) -> Any:
        if type(outline) is int:
            return super().build(outline)
        position = len(self.values)
        self.values.append(None)
        built = super().build(outline)
        self.values[position] = value = _copy_of(built) if outline[0] == tree.VALUE else built
        is_a_number = outline[0] == tree.LOOSE and outline.kind in (int, float)
        if value is not built or is_a_number or (outline[0] == tree.TUPLE and outline[1:] != (tuple, ())):
            self.copies[id(value)] = position
        return value

    def put(self, box: Any, outline: tree.Outline) -> None:
        keys = [*map(_copy_of_key, outline[2])]
        for key, own in zip(keys, outline[2], strict=True):
            if key is not own:
                self.copies[id(key)] = len(self.values)
            self.values.append(key)
        super().put(box, (*outline[:2], keys, *outline[3:]))


def _copy_of_key(key: Any) -> Any:
    return (*key,) if type(key) is tuple else _copy_of(key) if type(key) in (str, bytes, int, float) else key


def _copy_of(value: Any) -> Any:
    """Python has only one None and one of each small int. A NaN is told by its identity, so it stays too."""
    is_unique = value is None or isinstance(value, (bool, torch.dtype, torch.memory_format)) or value != value
    return value if is_unique else pickle.loads(pickle.dumps(value))


class Identities:
    """The parts of a result that are not made anew, each by the id of its outline, or of a dict's key itself."""

    def __init__(self) -> None:
        self.given: dict[int, int] = {}
        """Its position among the `values` of the call's leaves."""
        self.held: dict[int, Any] = {}
        """The model's own object."""
        self.repeated: dict[int, int] = {}
        """The id of an earlier outline of the same object."""

    def __bool__(self) -> bool:
        return bool(self.given or self.held or self.repeated)


class Restorer(tree.Builder):
    """Builds a result that has `Identities`."""

    __slots__ = ("_known", "_repeated")

    def __init__(
        self, tensors: Sequence[Any], leaves: tree.Leaves, size: Callable[[str], Any], identities: Identities
    ) -> None:
        super().__init__(tensors, leaves.boxes, size)
        self._known = identities.held | {part: leaves.values[at] for part, at in identities.given.items()}
        self._repeated = identities.repeated

    def build(self, outline: tree.Outline) -> Any:
        if type(outline) is int:
            return super().build(outline)
        part = self._repeated.get(id(outline), id(outline))
        if part not in self._known:
            self._known[part] = super().build(outline)
        return self._known[part]

    def put(self, box: Any, outline: tree.Outline) -> None:
        keys = [self._known.get(id(key), key) for key in outline[2]]
        super().put(box, (*outline[:2], keys, *outline[3:]))
