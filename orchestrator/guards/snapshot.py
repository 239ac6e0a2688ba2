"""The check, on every call, that nothing which a forward can read has changed.

Walking a model's modules costs 6% of a call to MiniLM. So everything is laid out flat beforehand, and compared by
identity at C speed.

Even that waits for memory most of the time, since a call has pushed it all out of the CPU's caches. So the check begins
with the words in which Python keeps these things, read in one loop. While those are as they were when it last passed,
what they stand for is not looked at.
"""

import contextvars
import copy
import functools
import gc
import os
import weakref
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from operator import attrgetter, call, is_
from typing import Any

import numpy as np
from torch import Tensor

from ..compat import frames, private, purity

ABSENT: Any = object()
Entry = tuple[dict[Any, Any], Any, Any]
"""A dict, a key, and what it has there, which may be `ABSENT`."""
_LONGEST_PIECE = 5 * 1024  # For the checksum of any more, zlib would let go of the GIL.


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
        """The namespaces of classes and of the user's Python modules, by their ids. Their names are watched."""
        self.fields: list[tuple[Any, str, Any]] = []
        """What `getattr` reaches in no dict: a closure's cell, a slot, a function's defaults."""
        self.alike: list[tuple[list[Any], tuple[str, ...], list[Any]]] = []
        """The same in bulk: functions or classes, the fields that each has, and all that those held."""
        self.polls: list[tuple[Callable[[], Any], Any]] = []
        """A function that reads something anew, and the very object that it gave."""
        self.readings: list[tuple[Callable[[], Any], Any]] = []
        """The same, for answers that need only be equal."""
        self.settings: list[tuple[Callable[[], Any], Any]] = []
        """The same, for those of torch's settings that a forward may switch as it goes, and that its steps name."""
        self.orders: list[tuple[OrderedDict[Any, Any], list[Any]]] = []
        """An OrderedDict and its keys. It keeps an order apart from its dict's, which `move_to_end` changes."""

    def note_slot(self, namespace: Any, name: Any) -> None:
        """A name that is missing is noted as None, since it may yet be defined."""
        self.slots.setdefault((id(namespace), name), (namespace, name, namespace.get(name)))

    def note_reading(self, read: Callable[[], Any]) -> None:
        self.readings.append((read, read()))

    def note_setting(self, read: Callable[[], Any]) -> None:
        self.settings.append((read, read()))

    def note_array(self, array: np.ndarray) -> None:
        """A checksum stands for its content, so that the guard neither copies the array nor keeps it alive."""
        self.note_reading(functools.partial(_describe_array, weakref.ref(array)))

    def note_environment(self, name: Any) -> None:
        """Note one environment variable, or with None all."""
        table = frames.ENVIRONMENT
        if name is None:
            self.containers.append((table, table.copy()))
        elif isinstance(name, str):
            self.note_slot(table, os.fsencode(name))

    def note_field(self, owner: Any, field: str) -> Any:
        """Gives what the field holds."""
        value = read_field(owner, field)
        if value is ABSENT:
            self.polls.append((functools.partial(read_field, owner, field), ABSENT))
        else:
            self.fields.append((owner, field, value))
        return value

    def note_alike(self, owners: list[Any], fields: tuple[str, ...]) -> None:
        self.alike.append((owners, fields, [*_read_alike(owners, fields)]))

    def note_cache(self, function: Any) -> None:
        """Call this after the forward. A cached function may be run once for each key, so its filling is no change."""
        table, held = purity.cache_of(function)
        for tensor in (each for each in held if type(each) is Tensor):  # The executable may make its own copy.
            self.note_reading(functools.partial(purity.version_of, tensor))
        self.containers.append((table, table.copy()))

    def note_order(self, table: OrderedDict[Any, Any]) -> None:
        self.orders.append((table, [*OrderedDict.__iter__(table)]))

    def note_variable(self, variable: contextvars.ContextVar[Any], context: contextvars.Context) -> Any:
        """Gives what it holds in `context`."""
        poll = functools.partial(variable.get, ABSENT)
        self.polls.append((poll, context.run(poll)))
        try:
            return context.run(variable.get)  # This may be its default.
        except LookupError:
            return None

    def note_contents(self, owner: Any, field: str) -> None:
        """Note a field and, if it is a dict or a set, its entries."""
        if isinstance(held := self.note_field(owner, field), (dict, set)):
            self.containers.append((held, dict(held) if isinstance(held, dict) else [*held]))

    def leave_out(self, table: dict[str, Any], names: Collection[str]) -> None:
        """Stop watching these entries of a module's table. The others are then watched one by one."""
        ((_, _, old),) = (note for note in self.tables if note[1] is table)
        self.tables = [note for note in self.tables if note[1] is not table]
        self.slots |= {(id(table), name): (table, name, value) for name, value in old.items() if name not in names}

    def make_import(self, lazy: Any) -> Any:
        """Do what Python does when a lazy import is first read. Gives what was imported, or `ABSENT` if that failed."""
        places = [(namespace, name) for namespace, name, value in self.slots.values() if value is lazy]
        places = [(namespace, name) for namespace, name in places if type(namespace) is dict]
        try:
            imported = lazy.resolve() if places else ABSENT
        except Exception:  # The plain forward will raise it.
            return ABSENT
        for namespace, name in places:
            if namespace.get(name) is lazy:
                namespace[name] = imported
        return imported

    def count(self, value: Any) -> int:
        """In how many places `value` was found."""
        held: list[Collection[Any]] = [old.values() for _, old in self.attributes]
        held += [views(old)[-1] for *_, old in self.tables + self.containers]
        held += [[note[-1] for note in (*self.slots.values(), *self.fields)]]
        return sum(item is value for item in chain.from_iterable(held))

    def size(self) -> int:
        """It grows with each note."""
        return sum(map(len, vars(self).values()))

    def midway(self, assigned: list[Entry]) -> Notes:
        """Those that hold while the forward runs, once it has `assigned` these entries."""
        notes = copy.copy(self)
        notes.settings, notes.classes, notes.slots = [], {}, {**self.slots}
        for table, key, value in assigned:
            if (id(table), key) in notes.slots:
                notes.slots[id(table), key] = table, key, None if value is ABSENT else value
            for wholes in ("attributes", "tables", "containers"):
                found = getattr(notes, wholes)
                setattr(notes, wholes, [_with(note, key, value) if note[-2] is table else note for note in found])
        return notes

    def own_slots(self) -> list[tuple[Any, str, Any]]:
        """A slot in which a patch of ours has come or gone is given with what it holds now."""
        return [
            (namespace, name, now if (now := namespace.get(name)) is old or purity.is_patching(old, now) else old)
            for namespace, name, old in self.slots.values()
        ]


class Snapshot:
    def __init__(self, notes: Notes) -> None:
        self._dicts, self._fields, self._orders = _Dicts(notes), notes.fields, notes.orders
        self._alike = notes.alike
        sequences = [(now, old) for now, old in notes.containers if not isinstance(now, dict)]
        self._sequences, self._lengths = [now for now, _ in sequences], [len(old) for _, old in sequences]
        self._polls = [poll for poll, _ in notes.polls]
        self._values = [*chain.from_iterable(old for _, old in sequences), *(old for _, old in notes.polls)]
        readings = notes.readings + notes.settings
        self._readers, self._readings = [read for read, _ in readings], [old for _, old in readings]
        self._weights = [(table, old) for name, table, old in notes.tables if old and name in private.OWNED_TABLES]
        # To find the words takes 2 ms for MiniLM. That is left to the second check, so no first result waits for it.
        self._has_been_checked = False
        self._read_words: Callable[[], Any] | None = None
        self._words: Any = None
        self._are_as_expected: Callable[[Any], bool] = bool
        self._fields_without_words: list[tuple[Any, str, Any]] = []

    def holds(self) -> bool:
        return self._holds(self._read_words or self._find_words())

    def is_as_noted(self) -> bool:
        """The same without the words, which take long to find, and for which NumPy lets go of the GIL."""
        return self._holds(object)

    def _holds(self, read: Callable[[], Any]) -> bool:
        try:
            if (words := read()) != self._words and not self._check_anew(read, words):
                return False
            return (
                self._dicts.have_same_entries()
                and (not self._fields_without_words or _are_as_noted(self._fields_without_words))
                and [*map(len, self._sequences)] == self._lengths
                and all(map(is_, chain(*self._sequences, map(call, self._polls)), self._values, strict=False))
                and [*map(call, self._readers)] == self._readings
            )
        except AttributeError, RuntimeError, ValueError:  # A field was deleted, or another thread resized a dict.
            return False

    def _check_anew(self, read: Callable[[], Any], words: Any) -> bool:
        """Look at all that the words stand for. They also change where a change is undone."""
        holds = (
            self._dicts.have_same_lengths()
            and _are_as_noted(self._fields)
            and all(
                all(map(is_, _read_alike(owners, fields), old, strict=False)) for owners, fields, old in self._alike
            )
            and all(all(map(is_, OrderedDict.__iter__(table), keys, strict=False)) for table, keys in self._orders)
        )
        # Otherwise another thread has written meanwhile, and the words may stand for what was not looked at.
        if holds and read() == words and self._are_as_expected(words):
            self._words = words
        return holds

    def _find_words(self) -> Callable[[], Any]:
        """Where it gives `object`, no two answers are equal, and so all is checked anew."""
        if not self._has_been_checked:
            self._has_been_checked = True
            return object
        from ..compat import memory

        if not memory.is_as_expected():
            return object
        reader = memory.Reader()
        reader.add_lengths(self._dicts.lengths())
        reader.add_orders(table for table, _ in self._orders)
        kind: Any
        for owners, fields, held in self._alike:
            if owners:  # They are all functions or all classes, and so have one layout.
                kind = type(owners[0])
                reader.add_fields(owners, sum((memory.words_of_field(kind, field) for field in fields), ()), held)
        by_words: dict[memory.Words, list[tuple[Any, str, Any]]] = defaultdict(list)
        for note in self._fields:
            kind = type(note[0])
            is_disguised = note[1] == "__class__" and note[2] is not kind
            by_words[() if is_disguised else memory.words_of_field(kind, note[1])].append(note)
        self._fields_without_words = by_words.pop((), [])
        for words, notes in by_words.items():
            reader.add_fields((owner for owner, _, _ in notes), words, (old for _, _, old in notes))
        read = reader.finish()
        self._are_as_expected, self._read_words = reader.are_as_expected, read
        return read

    def has_same_weights(self) -> bool:
        """If not, this only keeps the old ones in memory. Other changes, such as `train()`, are often undone."""
        return all(table.get(name) is value for table, old in self._weights for name, value in old.items())

    def can_stand_for(self, other: Snapshot) -> bool:
        """Whether this checks what `other` does, so that the calls of many shapes can share one."""
        (my_places, mine), (their_places, theirs) = self._listing(), other._listing()
        return (
            my_places == their_places
            and len(mine) == len(theirs)
            and all(map(is_, mine, theirs, strict=True))
            and self.holds()
        )

    def _listing(self) -> tuple[Any, list[Any]]:
        """What must be equal in two snapshots that check the same, and what must be identical."""
        places = self._dicts.names, [field for _, field, _ in self._fields], self._lengths, self._readings
        others = chain.from_iterable(note[-1] for note in (*self._orders, *self._alike))
        return places, [*self._values, *self._dicts.values, *(old for _, _, old in self._fields), *others]


class _Dicts:
    """Attributes, tables, globals and classes, which are most of what is watched. Lists are made when first needed."""

    def __init__(self, notes: Notes) -> None:
        self._pairs = notes.attributes + [
            (note[-2], note[-1]) for note in notes.tables + notes.containers if isinstance(note[-2], dict)
        ]
        self._slots = notes.own_slots()
        # A class that gains a method may override one.
        self._classes = gc.get_referents(*notes.classes.values())
        self._class_names = [*map(list, self._classes)]

    @functools.cached_property
    def names(self) -> list[str]:
        return [name for _, name, _ in self._slots]

    @functools.cached_property
    def values(self) -> list[Any]:
        copies = [old for _, old in self._pairs if old]
        return [*chain(*copies), *chain(*map(dict.values, copies)), *(old for _, _, old in self._slots)]

    @functools.cached_property
    def _ways_to_values(self) -> tuple[list[Any], list[Any], list[Any]]:
        filled = [now for now, old in self._pairs if old]
        return filled, [*map(dict.keys, filled), *map(dict.values, filled)], [owner.get for owner, _, _ in self._slots]

    def lengths(self) -> Iterator[tuple[dict[Any, Any], int]]:
        """The dicts that are watched whole, each with the length that it had."""
        return ((now, len(old)) for now, old in self._pairs)

    def have_same_lengths(self) -> bool:
        return all(dict.__len__(now) == len(old) for now, old in self._pairs)

    def have_same_entries(self) -> bool:
        """A copy of a list touches its objects in so tight a loop that the CPU fetches many at once."""
        filled, views, getters = self._ways_to_values
        filled.copy()  # The views lead to these.
        present = chain(chain.from_iterable(views.copy()), map(call, getters, self.names, strict=False))
        return (
            all(map(is_, present, self.values.copy(), strict=False))
            and [*map(list, self._classes)] == self._class_names
        )


def _read_alike(owners: list[Any], fields: tuple[str, ...]) -> Iterator[Any]:
    return chain.from_iterable(map(attrgetter(*fields), owners))


def _are_as_noted(fields: list[tuple[Any, str, Any]]) -> bool:
    return all(getattr(owner, field) is old for owner, field, old in fields)


def _with(note: tuple[Any, ...], key: Any, value: Any) -> tuple[Any, ...]:
    """The note of a whole dict, with another value for one entry."""
    entries = note[-1] | {key: value}
    if value is ABSENT:
        del entries[key]
    return *note[:-1], entries


def _describe_array(reference: Callable[[], np.ndarray | None]) -> Any:
    if (array := reference()) is None:
        return None
    content, checksum = array.ravel(order="K").view(np.uint8).data, 0
    for start in range(0, len(content), _LONGEST_PIECE):
        checksum = zlib.crc32(content[start : start + _LONGEST_PIECE], checksum)
    return array.shape, array.dtype, checksum


def views(container: Any) -> tuple[Collection[Any], ...]:
    """Live views of a container, past any method that its class overrides."""
    return (dict.keys(container), dict.values(container)) if isinstance(container, dict) else (container,)


def read_field(owner: Any, field: str) -> Any:
    try:
        return getattr(owner, field)
    except AttributeError, ValueError:  # An unset slot or an empty cell.
        return ABSENT
