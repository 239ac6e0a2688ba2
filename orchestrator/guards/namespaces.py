"""The namespaces of classes and Python modules. They are too large to note whole, so they are noted name by name."""

import builtins
import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from ..compat import purity
from . import bytecode, natives, origins
from .snapshot import Notes, read_field

_DEEPEST_SUBMODULE = 3


class Namespaces:
    """`hold` is given each value that is noted, with its name."""

    def __init__(self, notes: Notes, hold: Callable[[Any, str], None]) -> None:
        self._notes, self._hold = notes, hold
        self._noted: set[tuple[int, str]] = set()
        self._watched: list[Any] = []
        self._names: set[str] = set()  # All that the watched ones have.
        self._sizes: list[int] = []
        self._loose: set[int] = set()
        self._libraries: dict[str, list[ModuleType]] = defaultdict(list)  # By the name under which each is held.
        self._users_code: list[CodeType] = []

    def note(self, namespace: Any, name: str) -> None:
        if (id(namespace), name) not in self._noted and not purity.counts_hooks(namespace, name):
            self._noted.add((id(namespace), name))
            self._notes.note_slot(namespace, name)
            self._hold(namespace[name], name)

    def watch(self, namespace: Any, mentioned: set[str]) -> None:
        """Note the names that have been `mentioned` so far, and from now on those that will be."""
        names = {*namespace}
        self._watched.append(namespace)
        self._sizes.append(len(names))
        self._names |= names
        for name in sorted(mentioned & names):
            self.note(namespace, name)

    def mention(self, names: set[str]) -> None:
        if (sizes := [*map(len, self._watched)]) != self._sizes:  # An import may have added to one.
            self._names, self._sizes = set().union(*self._watched), sizes
        if held := names & self._names:  # Few are, and to ask each namespace for all would be slow.
            for namespace in [each for each in self._watched if not each.keys().isdisjoint(held)]:
                for name in sorted(namespace.keys() & held):
                    self.note(namespace, name)

    def add_library(self, library: ModuleType, name: str, mentioned: set[str]) -> None:
        """A library has thousands of names, so only those in code that has this `name` for it are noted: `F.relu`."""
        if library not in self._libraries[name]:
            self._libraries[name].append(library)
            if any(name in code.co_names and bytecode.handed_on(code, {name}) for code in self._users_code):
                self.let_loose(library, mentioned)

    def let_loose(self, value: Any, mentioned: set[str]) -> None:
        """A library that travels under no name of its own may meet any code, so all its names are watched."""
        if issubclass(type(value), ModuleType) and origins.is_library(value) and id(value) not in self._loose:
            self._loose.add(id(value))
            self.watch(vars(value), mentioned)

    def enter(self, code: CodeType, namespace: dict[str, Any], names: set[str], mentioned: set[str]) -> None:
        """Note the globals, imports and libraries of `code`. It has `names`, and all code so far has `mentioned`."""
        used = bytecode.globals_used(code)
        for name in sorted(used):
            if name in namespace:
                self.note(namespace, name)
                continue
            self._notes.note_slot(namespace, name)
            if name in vars(builtins):
                self.note(vars(builtins), name)
        if origins.is_users(code):
            for imported in filter(origins.is_standard, map(sys.modules.get, bytecode.modules_imported(code))):
                self.let_loose(imported, mentioned)
        for name in code.co_names if bytecode.has(code, "IMPORT_NAME") else ():
            for module in (name, f"{namespace.get('__package__')}.{name}".rstrip(".")):
                self._hold(sys.modules.get(module), name)
        at_hand = {*names, *code.co_freevars, *code.co_varnames}
        for name in sorted(self._libraries.keys() & at_hand):
            for library in self._libraries[name][:]:
                self._note_library(library, names, _probed_by(code, names))
        if origins.is_users(code):
            self._users_code.append(code)
            held = self._libraries.keys() & at_hand
            for name in sorted(bytecode.handed_on(code, held)) if held else ():
                for library in self._libraries[name][:]:
                    self.let_loose(library, mentioned)

    def _note_library(self, library: ModuleType, names: set[str], probed: set[str], depth: int = 0) -> None:
        namespace = vars(library)
        for name in sorted(probed.difference(namespace)):
            self._notes.note_slot(namespace, name)
        for name in sorted(names.intersection(purity.settings_in(library))):
            self._notes.note_reading(functools.partial(read_field, library, name))
        for name in sorted(namespace.keys() & names):
            self.note(namespace, name)
            inner = namespace[name]
            if isinstance(inner, ModuleType) and origins.is_library(inner) and depth < _DEEPEST_SUBMODULE:
                self._note_library(inner, names - {name}, probed, depth + 1)


def _probed_by(code: CodeType, names: set[str]) -> set[str]:
    """Those of the `names` in `code` of which it could tell that a library lacks them."""
    if natives.PROBES.isdisjoint(code.co_names):
        return set()
    return {*filter(str.isidentifier, names if "AttributeError" in names else bytecode.strings_in(code))}
