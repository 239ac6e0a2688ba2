"""The check, on every call, that nothing which a forward can read has changed.

Walking a model's modules costs 6% of a call to MiniLM. So everything is laid out flat beforehand, and compared by
identity at C speed.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from operator import call, is_
from typing import Any

import numpy as np

_END = (object(),)  # Makes a change of length show as a change of value.


class Snapshot:
    """Each argument pairs places with what they held."""

    def __init__(
        self,
        views: list[tuple[Collection[Any], Iterable[Any]]],
        slots: list[tuple[Mapping[str, Any], str, Any]],
        fields: list[tuple[Any, str, Any]],
        classes: list[tuple[Mapping[str, Any], int]],
        arrays: list[tuple[np.ndarray, bytes]],
        weights: list[tuple[dict[str, Any], dict[str, Any]]],
    ) -> None:
        self._weights = weights
        self._views = [view for view, old in views if old]
        self._empty = [view for view, old in views if not old]
        self._getters = [owner.get for owner, _, _ in slots]
        self._names = [name for _, name, _ in slots]
        self._owners = [owner for owner, _, _ in fields]
        self._fields = [field for _, field, _ in fields]
        self._values = [*chain.from_iterable(old for _, old in views), *(note[2] for note in slots + fields), *_END]
        self._classes = [namespace for namespace, _ in classes]
        self._lengths = [length for _, length in classes]  # A class that gains a method may override one.
        self._arrays = arrays

    def holds(self) -> bool:
        present = chain(
            chain.from_iterable(self._views),
            map(call, self._getters, self._names),
            map(getattr, self._owners, self._fields),
            _END,
        )
        try:
            return (
                all(map(is_, present, self._values))
                and not any(self._empty)
                and [*map(len, self._classes)] == self._lengths
                and (not self._arrays or all(array.tobytes() == content for array, content in self._arrays))
            )
        except (AttributeError, RuntimeError, ValueError):  # A field was deleted, or another thread resized a dict.
            return False

    def has_same_weights(self) -> bool:
        """If not, this only keeps the old ones in memory. Other changes, such as `train()`, are often undone."""
        return all(table.get(name) is value for table, old in self._weights for name, value in old.items())

    def can_stand_for(self, other: "Snapshot") -> bool:
        """Whether this checks what `other` does, so that the calls of many shapes can share one."""
        return (
            (self._names, self._fields, len(self._empty), len(self._arrays))
            == (other._names, other._fields, len(other._empty), len(other._arrays))
            and all(map(is_, self._values, other._values))
            and self.holds()
        )
