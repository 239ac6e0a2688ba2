"""Where CPython keeps an object's fields, and a way to read thousands of them at once.

A call pushes the model's Python objects out of the CPU's caches. To ask each for a field then waits for memory several
times in a row, whereas one loop over their addresses lets the CPU fetch dozens at once. Only words inside an object's
own block are read, which stays in place for as long as the object lives.
"""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np

Words = tuple[int, ...]
"""Positions in an object, in pointers from its start. They are negative for what Python keeps in front of it."""

_WORD = 8
_CLASS, _LENGTH, _CONTENTS, _MANAGED_DICT = 1, 2, 2, -3
_HAS_A_MANAGED_DICT = 1 << 4


class Reader:
    """Reads words of many objects at once. The caller must keep the objects alive.

    A counter never comes back to an earlier value. Any other word can, so it is added with what it should hold.
    """

    def __init__(self) -> None:
        self._counters: list[np.ndarray] = []
        self._others = [np.empty(0, np.intp)]
        self._expected: list[int] = []

    def add_lengths(self, lengths: Iterable[tuple[dict[Any, Any], int]]) -> None:
        """Each dict comes with the length that it should have. None of its words shows a change to an entry."""
        by_id = {id(table): (table, length) for table, length in lengths}
        self._others.append(_indices((table for table, _ in by_id.values()), (_LENGTH,)))
        self._expected += [length or id(None) for _, length in by_id.values()]

    def add_orders(self, tables: Iterable[Any]) -> None:
        """One of an OrderedDict's words counts the changes to its order."""
        self._counters.append(_indices(tables, _all_words(OrderedDict)))

    def add_fields(self, owners: Iterable[Any], words: Words, held: Iterable[Any]) -> None:
        """`held` has, for one owner after another, the object that each of these words should point to."""
        self._others.append(_indices(owners, words))
        self._expected += map(id, held)

    def finish(self) -> Callable[[], bytes]:
        """Gives the function that reads them all."""
        others = np.concatenate(self._others)
        indices = np.sort(np.concatenate([*self._counters, others]))
        self._places, take = indices.searchsorted(others), _all_of_memory()
        return (lambda: take(indices).tobytes()) if len(indices) else bytes

    def are_as_expected(self, words: bytes) -> bool:
        """Python keeps None in some fields as a null pointer, so a zero counts as None throughout."""
        found = np.frombuffer(words, np.uint64)[self._places]
        return bool(np.where(found, found, np.uint64(id(None))).tolist() == self._expected)


@functools.lru_cache(maxsize=4096)
def words_of_field(kind: Any, field: str) -> Words:
    """The one word that points to what that field of such an object holds. Empty where that is not known."""
    if field == "__class__":
        return (_CLASS,)
    if kind is CellType:
        return (_CONTENTS,)
    if kind is FunctionType:
        return _words_of_functions().get(field, ())
    if issubclass(kind, type):
        return _words_of_classes().get(field, ())
    if field == "__dict__":
        is_managed = kind.__flags__ & _HAS_A_MANAGED_DICT
        return (_MANAGED_DICT,) if is_managed else (kind.__dictoffset__ // _WORD,) * (kind.__dictoffset__ > 0)
    return ()


@functools.cache
def is_as_expected() -> bool:
    """Whether this Python lays its objects out as this file assumes. One without the GIL, for example, does not."""
    if sys.implementation.name != "cpython" or object.__basicsize__ != 2 * _WORD or sys.maxsize < 1 << 32:
        return False
    kind: Any = type("Sample", (), {})
    sample, ordered = kind(), OrderedDict(first=1, second=2)
    attributes = vars(sample)
    before = _read(ordered, _all_words(OrderedDict))
    ordered.move_to_end("first")
    return (
        _read(sample, (_CLASS,)) == [id(kind)]
        and _read(sample, words_of_field(kind, "__dict__")) == [id(attributes)]
        and _read(CellType(sample), (_CONTENTS,)) == [id(sample)]
        and _read(ordered, (_LENGTH,)) == [len(ordered)]
        and _read(ordered, _all_words(OrderedDict)) != before
        and all(len(words) == 1 for words in (*_words_of_classes().values(), *_words_of_functions().values()))
    )


def _all_words(kind: type) -> Words:
    """All but the count of references and the class."""
    return (*range(2, kind.__basicsize__ // _WORD),)


@functools.cache
def _words_of_classes() -> dict[str, Words]:
    """These move from release to release, so they are looked for in a sample."""
    sample = type("Sample", (), {"__qualname__": "Outer.Sample"})
    return {field: _find(sample, field) for field in ("__name__", "__qualname__", "__mro__")}


@functools.cache
def _words_of_functions() -> dict[str, Words]:
    """The same for functions. Each field is first given an object that no other has."""

    def sample() -> None:
        pass

    values: dict[str, Any] = {field: field for field in ("__name__", "__qualname__", "__doc__", "__module__")}
    values |= {field: {} for field in ("__dict__", "__kwdefaults__", "__annotations__")}
    values |= {"__code__": sample.__code__, "__defaults__": (1,), "__annotate__": id}
    found = {}
    for field, value in values.items():
        setattr(sample, field, value)
        found[field] = _find(sample, field)
    return found


def _find(sample: Any, field: str) -> Words:
    words = _all_words(type(sample))
    return tuple(at for at, held in zip(words, _read(sample, words), strict=True) if held == id(getattr(sample, field)))


def _read(owner: Any, words: Words) -> list[int]:
    return [*map(int, _all_of_memory()(_indices([owner], words)))]


def _indices(owners: Iterable[Any], words: Words) -> np.ndarray:
    """The array of all memory begins at its second word, since NumPy takes no null pointer."""
    return np.add.outer(np.array([*map(id, owners)], np.intp) // _WORD - 1, np.array(words, np.intp)).ravel()


@functools.cache
def _all_of_memory() -> Callable[[np.ndarray], np.ndarray]:
    """Only a method of the array is handed out, since to print the array itself would crash."""
    interface = {"version": 3, "data": (_WORD, True), "shape": (1 << 56,), "typestr": np.dtype(np.uint64).str}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).take
