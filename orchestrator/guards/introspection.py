"""What functions and classes tell of themselves: names, defaults, annotations, bases and registrations.

Much of this is read where no line shows it, as by `repr`, `inspect` or `isinstance`. So it is noted for each function
and class in reach, whoever's it is. That costs a call next to nothing, since it lies in the objects' own memory.
"""

import abc
import operator
from collections.abc import Iterable
from itertools import repeat
from types import FunctionType
from typing import Any

from ..compat import frames
from . import natives
from .snapshot import Notes

_OF_FUNCTIONS = ("__name__", "__qualname__", "__doc__", "__module__", "__code__", "__defaults__", "__kwdefaults__")
_OF_FUNCTIONS += ("__dict__", *frames.LAZY_ANNOTATIONS)  # type: ignore[assignment]
_OF_CLASSES = ("__name__", "__qualname__", "__mro__", "__class__")
_IN_A_CLASS = frozenset({"__doc__", "__module__", *frames.ANNOTATIONS_IN_A_CLASS})
_read_function, _read_class = operator.attrgetter(*_OF_FUNCTIONS), operator.attrgetter(*_OF_CLASSES)
_WAYS_TO_DEFAULTS = frozenset({"__defaults__", "__kwdefaults__", "signature", "getfullargspec"})
_WAYS_TO_ANNOTATIONS = frozenset({"__annotations__", "annotation", "annotations", "get_annotations", "get_type_hints"})


def handed_out(seen: Iterable[Any], names: set[str]) -> list[Any]:
    """The defaults and annotations that code with these `names` can get hold of, and so look into."""
    found: list[Any] = []
    if not names.isdisjoint(_WAYS_TO_DEFAULTS):
        found += [
            held for each in seen if type(each) is FunctionType for held in (each.__defaults__, each.__kwdefaults__)
        ]
    if not names.isdisjoint(_WAYS_TO_ANNOTATIONS):
        found += [frames.annotations_of(each) for each in seen if type(each) is FunctionType or _is_a_class(each)]
    return found


def note(seen: Iterable[Any], notes: Notes) -> None:
    """Call this after the forward, which cannot have changed any of it."""
    for value in seen:
        if type(value) is FunctionType:
            notes.fields += zip(repeat(value), _OF_FUNCTIONS, _read_function(value))
            if value.__kwdefaults__:
                notes.note_contents(value, "__kwdefaults__")
            if frames.annotations_of(value) is not None:
                notes.note_contents(value, "__annotations__")
        elif _is_a_class(value):
            _note_class(value, notes)


def note_registrations(seen: Iterable[Any], notes: Notes, are_all_asked: bool) -> None:
    """Imports register classes with abstract ones all the time. That counts only where it changes an answer.

    `are_all_asked` means that the questions that the forward has asked cannot be told.
    """
    abstract = [each for each in seen if issubclass(type(each), abc.ABCMeta)]
    if are_all_asked:
        notes.note_reading(abc.get_cache_token)
    elif refusals := [(refused, kind) for kind in abstract for refused in frames.refused_by(kind)]:
        notes.note_reading(_Refusals(refusals).stand)


class _Refusals:
    """Weak references to classes, each with an abstract class that it is no subclass of."""

    def __init__(self, pairs: list[tuple[Any, type]]) -> None:
        self._pairs, self._token = pairs, abc.get_cache_token()

    def stand(self) -> bool:
        if (token := abc.get_cache_token()) != self._token:  # Python changes it at each registration.
            if any((refused := reference()) and issubclass(refused, kind) for reference, kind in self._pairs):
                return False
            self._token = token
        return True


def _note_class(kind: type, notes: Notes) -> None:
    namespace = vars(kind)
    notes.fields += zip(repeat(kind), _OF_CLASSES, _read_class(kind))
    for name in sorted(_IN_A_CLASS.intersection(namespace)):
        notes.note_slot(namespace, name)
    if (annotations := frames.annotations_of(kind)) is not None:
        notes.containers.append((annotations, annotations.copy()))


def _is_a_class(value: Any) -> bool:
    return issubclass(type(value), type) and natives.is_python_class(value)
