"""What functions and classes tell of themselves: names, defaults, annotations, bases and registrations.

Much of this is read where no line shows it, as by `repr`, `inspect` or `isinstance`. So it is noted for each function
and class in reach, whoever's it is. That costs a call next to nothing, since it lies in the objects' own memory.
"""

import abc
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from ..compat import frames
from . import natives
from .snapshot import Notes

_OF_FUNCTIONS = (
    *("__name__", "__qualname__", "__doc__", "__module__", "__dict__"),
    *("__code__", "__defaults__", "__kwdefaults__", "__annotate__"),
)
_OF_CLASSES = ("__name__", "__qualname__", "__mro__", "__class__")
_IN_A_CLASS = ("__doc__", "__module__", *frames.ANNOTATIONS_IN_A_CLASS)
_WAYS_TO_DEFAULTS = frozenset({"__defaults__", "__kwdefaults__", "signature", "getfullargspec"})
_WAYS_TO_ANNOTATIONS = frozenset({"__annotations__", "annotation", "annotations", "get_annotations", "get_type_hints"})
WAYS_IN = _WAYS_TO_DEFAULTS | _WAYS_TO_ANNOTATIONS


def handed_out(seen: Iterable[Any], names: set[str]) -> list[Any]:
    """The defaults and annotations that code with these `names` can get hold of, and so look into."""
    functions, classes = _functions_and_classes(seen)
    found: list[Any] = []
    if not names.isdisjoint(_WAYS_TO_DEFAULTS):
        found += [held for each in functions for held in (each.__defaults__, each.__kwdefaults__) if held]
    if not names.isdisjoint(_WAYS_TO_ANNOTATIONS):
        found += [each.__annotations__ for each in frames.with_annotations(functions)] + frames.annotations_in(classes)
    return found


def note(seen: Iterable[Any], notes: Notes) -> None:
    """The forward cannot change any of this."""
    functions, classes = _functions_and_classes(seen)
    notes.note_alike(functions, _OF_FUNCTIONS)
    notes.note_alike(classes, _OF_CLASSES)
    defaults = [each.__kwdefaults__ for each in functions if each.__kwdefaults__]
    notes.containers += [(table, table.copy()) for table in defaults + frames.annotations_in(classes)]
    for function in frames.with_annotations(functions):
        notes.note_contents(function, "__annotations__")
    for namespace in map(vars, classes):
        for name in filter(namespace.__contains__, _IN_A_CLASS):
            notes.note_slot(namespace, name)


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


def _functions_and_classes(seen: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    callables: list[Any] = [*filter(callable, seen)]
    classes = [each for each in callables if issubclass(type(each), type) and natives.is_python_class(each)]
    return [each for each in callables if type(each) is FunctionType], classes
