"""The check, on every call, that nothing which a forward can read has changed.

Walking a model's modules costs 6% of a call to MiniLM. So everything is laid out flat beforehand, and compared by
identity at C speed.

A call has pushed all of it out of the CPU's caches. The lists are therefore copied before they are walked: a copy
touches each object in a loop so tight that the CPU fetches dozens at once, which halves the time of the check.
"""

import abc
import contextvars
import functools
import gc
import logging
import os
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from itertools import chain, filterfalse
from operator import call, is_
from types import FunctionType, MappingProxyType
from typing import Any

import numpy as np
from torch import Tensor

from ..compat import frames, private, purity
from . import natives, origins

ABSENT: Any = object()
_SIGNATURE_FIELDS = ("__code__", "__defaults__", "__kwdefaults__")
_FIELDS_OF_CLASSES = {"__name__", "__qualname__"}
_FIELDS_OF_FUNCTIONS = {*_FIELDS_OF_CLASSES, *_SIGNATURE_FIELDS, "__doc__", "__module__"}


class Notes:
    """Places, each with what it held."""

    def __init__(self) -> None:
        self.attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        """An object's `__dict__`, and a copy."""
        self.tables: list[tuple[str, dict[Any, Any], dict[Any, Any]]] = []
        """The name of a module's table of weights, children or hooks, the table, and a copy."""
        self.containers: list[tuple[Any, Any]] = []
        self.slots: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        """One name in the namespace of a class or a Python module."""
        self.classes: dict[int, Any] = {}
        """The namespaces of classes, functions and the user's Python modules, by their ids. Their sizes are watched."""
        self.fields: list[tuple[Any, str, Any]] = []
        """What `getattr` reaches in no dict: a closure's cell, a slot, a function's defaults."""
        self.polls: list[tuple[Callable[[], Any], Any]] = []
        """A function that reads something anew, and the very object that it gave."""
        self.readings: list[tuple[Callable[[], Any], Any]] = []
        """The same, for answers that need only be equal."""
        self._signed: set[int] = set()  # The ids of the functions whose signatures are noted.

    def note_reading(self, read: Callable[[], Any]) -> None:
        self.readings.append((read, read()))

    def note_array(self, array: np.ndarray) -> None:
        """A checksum stands for its content, so that the guard neither copies the array nor keeps it alive."""
        self.note_reading(functools.partial(_describe_array, weakref.ref(array)))

    def note_environment(self, name: Any) -> None:
        """Note one environment variable, or with None all."""
        table = frames.ENVIRONMENT
        if name is None:
            self.containers.append((table, table.copy()))
        elif isinstance(name, str):
            key: Any = os.fsencode(name)
            self.slots[id(table), key] = (table, key, table.get(key))

    def note_field(self, owner: Any, field: str) -> Any:
        """Gives what the field holds."""
        value = read_field(owner, field)
        if value is ABSENT:
            self.polls.append((functools.partial(read_field, owner, field), ABSENT))
        else:
            self.fields.append((owner, field, value))
        return value

    def note_cache(self, function: Any) -> None:
        """Call this after the forward. A cached function may be run once for each key, so its filling is no change."""
        table, held = purity.cache_of(function)
        for tensor in (each for each in held if type(each) is Tensor):  # The executable may make its own copy.
            self.note_reading(functools.partial(purity.version_of, tensor))
        self.containers.append((table, table.copy()))

    def note_order(self, table: OrderedDict[Any, Any]) -> None:
        """It keeps an order apart from its dict's, which `move_to_end` changes."""
        self.note_reading(lambda: [*map(id, OrderedDict.__iter__(table))])

    def note_logger(self, logger: logging.Logger | None, names: Collection[str]) -> None:
        """A forward may do more where the level is DEBUG. The other settings count if its code `names` them."""
        fields = {"level", "disabled", *(name for name in vars(logger) if name in names)}
        fields |= {"handlers", "propagate"} if "hasHandlers" in names else set()
        self.note_field(logging.root.manager, "disable")
        while logger:
            for field in sorted(fields):
                if type(held := self.note_field(logger, field)) is list:
                    self.containers.append((held, [*held]))
            logger = logger.parent

    def note_absence(self, namespace: dict[str, Any], names: set[str]) -> None:
        """Note that `namespace` lacks those of `names` that it lacks."""
        self.note_reading(functools.partial(namespace.keys().isdisjoint, [*filterfalse(namespace.__contains__, names)]))

    def note_variable(self, variable: contextvars.ContextVar[Any], context: contextvars.Context) -> Any:
        """Gives what it holds in `context`."""
        held = context.run(_value_of, variable)
        self.polls.append((functools.partial(_value_of, variable), held))
        return held

    def note_introspection(self, seen: Iterable[Any], names: set[str]) -> None:
        """Note the state that Python keeps in no dict, as far as code with these `names` can ask for it.

        Call this after the forward, which cannot have changed any of it. Few forwards ask, and the others pay nothing.
        """
        of_functions, of_classes = sorted(names & _FIELDS_OF_FUNCTIONS), sorted(names & _FIELDS_OF_CLASSES)
        probes, abstract = not names.isdisjoint(natives.PROBES), []
        for value in seen:
            kind = type(value)
            if kind is FunctionType:
                if probes:  # It may gain an attribute.
                    self.classes[id(vars(value))] = MappingProxyType(vars(value))
                for field in of_functions:
                    self.note_contents(value, field)
            elif issubclass(kind, type) and natives.is_python_class(value):
                self.fields += [(value, field, getattr(value, field)) for field in of_classes]
                if not origins.is_installed_class(value):
                    self.note_field(value, "__mro__")
                if issubclass(kind, abc.ABCMeta):
                    abstract.append(value)
            elif issubclass(kind, logging.Logger):
                self.note_logger(value, names)
        if abstract and not names.isdisjoint(("isinstance", "issubclass")):
            self.note_reading(functools.partial(frames.registrations, (*abstract,)))

    def note_signature(self, function: Any) -> None:
        if id(function) not in self._signed:
            self._signed.add(id(function))
            for field in _SIGNATURE_FIELDS:
                self.note_contents(function, field)

    def note_contents(self, owner: Any, field: str) -> None:
        """Note a field and, if it is a dict or a set, its entries."""
        if isinstance(held := self.note_field(owner, field), (dict, set)):
            self.containers.append((held, dict(held) if isinstance(held, dict) else [*held]))

    def leave_out(self, table: dict[str, Any], names: Collection[str]) -> None:
        """Stop watching these entries of a module's table. The others are then watched one by one."""
        ((_, _, old),) = (note for note in self.tables if note[1] is table)
        self.tables = [note for note in self.tables if note[1] is not table]
        self.slots |= {(id(table), name): (table, name, value) for name, value in old.items() if name not in names}

    def count(self, value: Any) -> int:
        """In how many places `value` was found."""
        held: list[Collection[Any]] = [old.values() for _, old in self.attributes]
        held += [views(old)[-1] for *_, old in self.tables + self.containers]
        held += [[note[-1] for note in (*self.slots.values(), *self.fields)]]
        return sum(item is value for item in chain.from_iterable(held))

    def own_slots(self) -> list[tuple[Any, str, Any]]:
        """A slot of torch's that was patched only while the dry run lasted is given with what it holds now."""
        return [
            (namespace, name, old if namespace.get(name) is old or not _is_torchs(namespace) else namespace.get(name))
            for namespace, name, old in self.slots.values()
        ]


class Snapshot:
    def __init__(self, notes: Notes) -> None:
        self._dicts = _Dicts(notes)
        sequences = [(now, old) for now, old in notes.containers if not isinstance(now, dict)]
        fields = notes.fields
        self._sequences, self._lengths = [now for now, _ in sequences], [len(old) for _, old in sequences]
        self._owners, self._fields = [field[0] for field in fields], [field[1] for field in fields]
        self._values = [*chain.from_iterable(old for _, old in sequences), *(field[2] for field in fields)]
        self._polls, self._values = [poll for poll, _ in notes.polls], self._values + [old for _, old in notes.polls]
        self._readers, self._readings = [read for read, _ in notes.readings], [old for _, old in notes.readings]
        self._weights = [(table, old) for name, table, old in notes.tables if old and name in private.OWNED_TABLES]

    def holds(self) -> bool:
        fields = map(getattr, self._owners.copy(), self._fields)
        present = chain(chain.from_iterable(self._sequences), fields, map(call, self._polls))
        try:
            return (
                self._dicts.hold()
                and [*map(len, self._sequences)] == self._lengths
                and all(map(is_, present, self._values))
                and [*map(call, self._readers)] == self._readings
            )
        except (AttributeError, RuntimeError, ValueError):  # A field was deleted, or another thread resized a dict.
            return False

    def has_same_weights(self) -> bool:
        """If not, this only keeps the old ones in memory. Other changes, such as `train()`, are often undone."""
        return all(table.get(name) is value for table, old in self._weights for name, value in old.items())

    def can_stand_for(self, other: "Snapshot") -> bool:
        """Whether this checks what `other` does, so that the calls of many shapes can share one."""
        mine, theirs = (each._values + each._dicts.values for each in (self, other))
        return (
            (len(mine), self._dicts.names, self._fields, self._lengths, self._readings)
            == (len(theirs), other._dicts.names, other._fields, other._lengths, other._readings)
            and all(map(is_, mine, theirs))
            and self.holds()
        )


class _Dicts:
    """Attributes, tables, globals and classes, which are most of what is watched."""

    def __init__(self, notes: Notes) -> None:
        pairs = notes.attributes + [
            (now, old) for *_, now, old in notes.tables + notes.containers if isinstance(now, dict)
        ]
        slots, classes = notes.own_slots(), [*notes.classes.values()]
        filled = [(now, old) for now, old in pairs if old]
        self._views = [view(now) for view in (dict.keys, dict.values) for now, _ in filled]
        self._getters, self.names = [owner.get for owner, _, _ in slots], [name for _, name, _ in slots]
        copies = [old for _, old in filled]
        self.values = [*chain(*copies), *chain(*map(dict.values, copies)), *(slot[2] for slot in slots)]
        # A class that gains a method may override one.
        self._sized = [dict.keys(now) for now, _ in pairs] + classes
        self._lengths = [len(old) for _, old in pairs] + [*map(len, classes)]
        namespaces = {id(owner): owner for owner, _, _ in slots if isinstance(owner, dict)}
        self._all = [*(now for now, _ in pairs), *namespaces.values(), *gc.get_referents(*classes)]
        self._version: int | None = None

    def hold(self) -> bool:
        # A dict's version only ever rises, so the sum changes whenever one of the dicts does.
        version = private.dict_version and sum(map(private.dict_version, self._all.copy()))
        if version and version == self._version:
            return True
        self._all.copy()  # The views lead to these.
        present = chain(chain.from_iterable(self._views.copy()), map(call, self._getters, self.names))
        if [*map(len, self._sized.copy())] != self._lengths or not all(map(is_, present, self.values.copy())):
            return False
        self._version = version
        return True


def _is_torchs(namespace: Any) -> bool:
    return str(namespace.get("__name__") or namespace.get("__module__")).startswith("torch.")


def _describe_array(reference: Callable[[], np.ndarray | None]) -> Any:
    array = reference()
    return array is not None and (array.shape, array.dtype, zlib.crc32(array.ravel(order="K").view(np.uint8).data))


def views(container: Any) -> tuple[Collection[Any], ...]:
    """Live views of a container, past any method that its class overrides."""
    return (dict.keys(container), dict.values(container)) if isinstance(container, dict) else (container,)


def read_field(owner: Any, field: str) -> Any:
    try:
        return getattr(owner, field)
    except (AttributeError, ValueError):  # An unset slot or an empty cell.
        return ABSENT


def _value_of(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT
