"""Where CPython keeps an object's fields, and a way to read thousands of them at once.

A call pushes the model's Python objects out of the CPU's caches. To ask each for a field then waits for memory several
times in a row, whereas one loop over their addresses lets the CPU fetch dozens at once. Only words inside an object's
own block are read, which stays in place for as long as the object lives.
"""

import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from types import CellType, FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from . import frames

Words = tuple[int, ...]
"""Positions in an object, in pointers from its start. They are negative for what Python keeps in front of it."""

_WORD = 8
_CLASS, _LENGTH, _VERSION, _MANAGED_DICT = 1, 2, 3, -3
_HAS_A_MANAGED_DICT = 1 << 4


def words_of_dict() -> Words:
    return (_VERSION if frames.HAS_DICT_VERSIONS else _LENGTH,)


def words_of_order() -> Words:
    """One of these counts the changes to an OrderedDict's order."""
    return _all_words(OrderedDict)


@functools.lru_cache(maxsize=4096)
def words_of_field(kind: Any, field: str) -> Words:
    """Some of these change whenever that field of such an object does. Empty where that is not known."""
    if field == "__class__":
        return (_CLASS,)
    if kind in (FunctionType, CellType):
        return _all_words(kind)
    if issubclass(kind, type):
        return _words_of_classes().get(field, ())
    if field == "__dict__":
        is_managed = kind.__flags__ & _HAS_A_MANAGED_DICT
        return (_MANAGED_DICT,) if is_managed else (kind.__dictoffset__ // _WORD,) * (kind.__dictoffset__ > 0)
    is_slot = type(inspect.getattr_static(kind, field, None)) is MemberDescriptorType
    return _all_words(kind) if is_slot else ()


def reader(places: Mapping[Words, Iterable[Any]]) -> Callable[[], bytes]:
    """A function that gives those words of those objects. The caller must keep the objects alive."""
    # The array begins at the second word of memory, since NumPy takes no null pointer.
    starts = {words: np.array([*{*map(id, owners)}], np.intp) // _WORD - 1 for words, owners in places.items() if words}
    indices = np.concatenate([np.add.outer(found, words).ravel() for words, found in starts.items()])
    indices.sort()
    take = _all_of_memory()
    return (lambda: take(indices).tobytes()) if len(indices) else bytes


@functools.cache
def is_as_expected() -> bool:
    """Whether this Python lays its objects out as this file assumes. One without the GIL, for example, does not."""
    if sys.implementation.name != "cpython" or object.__basicsize__ != 2 * _WORD or sys.maxsize < 1 << 32:
        return False
    kind: Any = type("Sample", (), {})
    sample, ordered = kind(), OrderedDict(first=1, second=2)
    attributes = vars(sample)
    order = reader({words_of_order(): [ordered]})
    before = order()
    ordered.move_to_end("first")
    return (
        _word(sample, _CLASS) == id(kind)
        and [_word(sample, at) for at in words_of_field(kind, "__dict__")] == [id(attributes)]
        and _word(ordered, _LENGTH) == len(ordered)
        and order() != before
        and all(_words_of_classes().values())
    )


def _all_words(kind: type) -> Words:
    """All but the count of references and the class."""
    return (*range(2, kind.__basicsize__ // _WORD),)


@functools.cache
def _words_of_classes() -> dict[str, Words]:
    """These move from release to release, so they are looked for in a sample."""
    sample = type("Sample", (), {"__qualname__": "Outer.Sample"})
    words = _all_words(type)
    held = np.frombuffer(reader({words: [sample]})(), np.uint64).tolist()
    return {
        field: tuple(at for at, pointer in zip(words, held, strict=True) if pointer == id(getattr(sample, field)))
        for field in ("__name__", "__qualname__", "__mro__")
    }


def _word(owner: Any, at: int) -> int:
    return int.from_bytes(reader({(at,): [owner]})(), sys.byteorder)


@functools.cache
def _all_of_memory() -> Callable[[np.ndarray], np.ndarray]:
    """Only a method of the array is handed out, since to print the array itself would crash."""
    interface = {"version": 3, "data": (_WORD, True), "shape": (1 << 56,), "typestr": np.dtype(np.uint64).str}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).take
