"""What a forward can read, found by following it as it runs.

A `Reach` starts with the model's modules. Each time that a new function runs, it adds that function's globals and
closure, and whatever the names in its code lead to in the objects seen so far. Everything is noted before the function
can change it, so the notes serve twice: they show the forward's own `effects`, and they make the `Snapshot` that guards
later calls.
"""

import functools
import random
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import chain
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..compat import private
from . import bytecode, origins
from .snapshot import Notes, read_field

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_MODULE_TABLES = (*private.WEIGHT_TABLES, private.CHILD_TABLE, *private.HOOK_TABLES)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
# Python calls these without their names appearing in any code.
_IMPLICIT_NAMES = ("__call__", "__getattr__", "__getattribute__", "__getitem__", "__iter__", "__len__")
_IMMUTABLE_TYPE = 1 << 8


class Reach:
    def __init__(self, model: nn.Module, others: Iterable[Any]) -> None:
        self.notes = Notes()
        self.seen: dict[int, Any] = {}
        """By id, all that was in place before the forward could reach it."""
        self.entered: dict[int, CodeType] = {}
        """By id, since code from two files can compare equal."""
        self.generators: list[tuple[str, Callable[[], Any], Callable[[Any], Any], Any]] = []
        """A name, how to get and set the state, and the state. They matter only if the forward draws from them."""
        self._names = set(_IMPLICIT_NAMES)
        self._waiting: dict[str | int, list[Any]] = defaultdict(list)  # By the name or code that will make them matter.
        self._namespaces: list[Any] = []  # Too large to note whole, so noted name by name.
        for root in (model, *others):
            self._visit(root, "an argument")

    def enter(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Note what `code` can read. Call this before it first runs."""
        self.entered[id(code)] = code
        names = bytecode.mentioned(code)
        if new := names - self._names:
            self._names |= new
            for owner in self._namespaces[:]:
                for name in sorted(owner.keys() & new):
                    self._note_slot(owner, name)
            for name in sorted(filter(self._waiting.__contains__, new)):
                for value in self._waiting.pop(name):
                    self._visit(value, name)
        for function in self._waiting.pop(id(code), ()):
            self._note_function(function)
        for name in bytecode.globals_used(code):
            if name in namespace:
                self._note_global(namespace, name, names)
        for name in bytecode.imported(code):
            for module in (name, f"{namespace.get('__package__')}.{name}".rstrip(".")):
                self._visit(sys.modules.get(module), name)

    def _visit(self, value: Any, name: str) -> None:
        kind = type(value)
        if kind in ATOMS or id(value) in self.seen:
            return
        self.seen[id(value)] = value
        if issubclass(kind, Tensor):
            return
        if issubclass(kind, nn.Module):
            self._note_module(value)
        elif kind is FunctionType:
            if id(value.__code__) in self.entered:
                self._note_function(value)
            elif origins.is_neutral_file(value.__code__.co_filename):  # A decorator's wrapper.
                self._visit(getattr(value, "__wrapped__", None), name)
            else:
                self._waiting[id(value.__code__)].append(value)
        elif issubclass(kind, type):
            self._note_class(value)
        elif issubclass(kind, ModuleType):
            if not origins.is_library(value):
                self._note_namespace(vars(value))
        elif issubclass(kind, np.ndarray):
            self.notes.arrays.append((name, value, value.tobytes()))
        elif not self._note_generator(value, name):
            if issubclass(kind, (dict, list, set, deque, bytearray)):
                self.notes.containers.append(
                    (name, value, dict(dict.items(value)) if issubclass(kind, dict) else [*value])
                )
            for part in _parts(value):
                self._visit(part, name)
            self._note_object(value)

    def _note_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        self._note_attributes(module, [name for name in attributes if name not in _MODULE_INTERNALS])
        for name in _MODULE_TABLES:
            table = attributes[name]
            if not isinstance(table, dict):  # A scripted module keeps its state in C++.
                table = dict(table.items())
                self.notes.fields += [(key, module, key, getattr(module, key)) for key in (*table, "training")]
            self.notes.tables.append((name, table, {**table} if table else {}))
            if table:
                for value in table.values():
                    self._visit(value, name)

    def _note_object(self, value: Any) -> None:
        kind: Any = type(value)
        if origins.is_machinery(kind):
            return
        if type(getattr(value, "__dict__", None)) is dict:
            self._note_attributes(value, [*vars(value)])
        for slot in chain.from_iterable(vars(base).get("__slots__", ()) for base in kind.__mro__):
            if not slot.startswith("__"):
                self._note_field(slot, value, slot)
        self._visit(kind, "")

    def _note_attributes(self, owner: Any, names: list[str]) -> None:
        attributes = vars(owner)
        self.notes.attributes.append((attributes, attributes.copy()))
        self.notes.fields.append(("__class__", owner, "__class__", owner.__class__))
        for name in names:
            if type(value := attributes[name]) in ATOMS:
                continue
            if name in self._names or isinstance(value, Tensor):
                self._visit(value, name)
            else:
                self._waiting[name].append(value)
        self._visit(type(owner), "")

    def _note_class(self, kind: Any) -> None:
        if not kind.__flags__ & _IMMUTABLE_TYPE and not issubclass(kind, Tensor) and not origins.is_machinery(kind):
            namespace = vars(kind)
            self.notes.classes[id(namespace)] = kind, namespace
            self._note_namespace(namespace)
            for base in kind.__bases__:
                self._visit(base, "")

    def _note_namespace(self, namespace: Any) -> None:
        self._namespaces.append(namespace)
        for name in sorted(self._names.intersection(namespace)):
            self._note_slot(namespace, name)

    def _note_slot(self, namespace: Any, name: str) -> None:
        if (id(namespace), name) not in self.notes.slots:
            self.notes.slots[id(namespace), name] = (namespace, name, namespace[name])
            self._visit(namespace[name], name)

    def _note_global(self, namespace: dict[str, Any], name: str, names: set[str], depth: int = 0) -> None:
        """A library has thousands of names, so only those in the code that names the library are noted: `F.relu`."""
        self._note_slot(namespace, name)
        if isinstance(value := namespace[name], ModuleType) and origins.is_library(value) and depth < 3:
            for inner in sorted(vars(value).keys() & names):
                self._note_global(vars(value), inner, names, depth + 1)

    def _note_function(self, function: FunctionType) -> None:
        if origins.is_users_file(function.__code__.co_filename):
            for field in ("__code__", "__defaults__", "__kwdefaults__"):
                self._note_field(function.__name__, function, field)
            if vars(function).keys() - {"__wrapped__"}:
                self._note_attributes(function, [*vars(function)])
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._note_field(name, cell, "cell_contents")

    def _note_field(self, name: str, owner: Any, field: str) -> None:
        value = read_field(owner, field)
        self.notes.fields.append((name, owner, field, value))
        self._visit(value, name)

    def _note_generator(self, value: Any, name: str) -> bool:
        owner = value.__self__ if type(value) in (MethodType, BuiltinFunctionType) else value
        if type(owner) is random.Random:
            self.generators.append((name, owner.getstate, owner.setstate, owner.getstate()))
        elif type(owner).__module__.startswith("numpy.random") and hasattr(owner, "_bit_generator"):
            bits = owner._bit_generator
            restore = functools.partial(setattr, bits, "state")
            self.generators.append((name, lambda: bits.state, restore, bits.state))
        else:
            return False
        return True


def _parts(value: Any) -> Iterable[Any]:
    """What a container or a wrapper of functions holds."""
    kind = type(value)
    if issubclass(kind, dict):
        return [*dict.values(value)]
    if issubclass(kind, (list, tuple, set, frozenset, deque)):
        return [*value]
    if kind is MethodType:
        return value.__func__, value.__self__
    if kind is BuiltinFunctionType:  # As `Function.apply` is, from torch 2.14.
        return (value.__self__,)
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if kind in (staticmethod, classmethod):
        return (value.__func__,)
    return (value.fget,) if kind is property else ()
