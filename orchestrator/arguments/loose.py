"""Loose arguments: those whose values are left out of a call's outline, so that one binding serves them all.

An argument, or a part of one, has one of three roles then:

    UNREAD      The forward never looks at it.
    WATCHED     A number that only the forward's Python uses, as in a branch. The guard checks conditions on it.
    CARRIED     A number that torch is given. A tensor, its carrier, takes it into the executable as one more input.

A float's carrier holds its value. An int may become a size, so its carrier is an empty tensor with a free first axis.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import tree

UNREAD, WATCHED, CARRIED = "unread", "watched", "carried"
# An executable computes sizes in 64 bits, where the product of two such numbers still fits.
_LARGEST_CARRIED = 2**31

Roles = Mapping[str, str]
"""By path."""
Places = tuple[tuple[int, str], ...]
"""The same by position, in the order in which an outline is made."""


class Loose(NamedTuple):
    """The outline of a loose argument."""

    tag: str
    kind: type
    role: str
    position: int
    """Among the call's loose arguments."""
    is_negative: bool = False
    """For a carried int. A size is at least 1, so the carrier's is `-n` for a negative `n`, and otherwise `n + 1`."""


class LooseLeaves(tree.Leaves):
    """Once `finish` has been called, the carriers follow the other tensors. An unread argument counts as a box."""

    __slots__ = ("_position", "_roles", "carriers", "loose", "numbers")

    def __init__(self, places: Places) -> None:
        super().__init__()
        self.loose: list[Any] = []
        self.numbers: list[float] = []
        """Those that conditions name after the free sizes: all but the carried ints, which are free sizes."""
        self._roles, self._position = dict(places), -1
        self.carriers: list[Tensor] = []

    def outline(self, value: Any) -> tree.Outline:
        self._position += 1
        role, kind = self._roles.get(self._position), type(value)
        if role == UNREAD and id(value) not in self._indices and not isinstance(value, Tensor):
            self._indices[id(value)] = len(self.boxes)
            self.boxes.append(value)
        elif role == CARRIED and kind is int and abs(value) < _LARGEST_CARRIED:
            self.carriers.append(torch.empty((-value if value < 0 else value + 1, 0), dtype=torch.uint8, device="cpu"))
        elif (role == WATCHED and kind is int) or (
            role in (WATCHED, CARRIED) and kind is float and math.isfinite(value)
        ):
            self.numbers.append(value)
            if role == CARRIED:
                self.carriers.append(torch.scalar_tensor(value, dtype=torch.float64, device="cpu"))
        else:
            return super().outline(value)
        self.values.append(value)
        self.loose.append(value)
        return Loose(tree.LOOSE, kind, role, len(self.loose) - 1, role == CARRIED and kind is int and value < 0)

    def finish(self) -> None:
        self.tensors += self.carriers


def places_of(named: Sequence[tuple[str, tree.Outline]], roles: Roles) -> Places:
    """`named` has each argument's name and plain outline, in the order of the call."""
    places, pending, position = [], [*reversed(named)], 0
    while pending and roles:
        path, outline = pending.pop()
        if path in roles:
            places.append((position, roles[path]))
        else:
            pending += reversed([*tree.children(outline, path)])
        position += 1
    return tuple(places)


def carrier_name(path: str) -> str:
    return f"<{path}>"
