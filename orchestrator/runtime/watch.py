"""What a forward can read, found by following it as it runs.

A `Watch` starts with the model's modules. Each time that a new function runs, it adds that function's globals and
closure, and whatever the names in its code lead to in the objects seen so far. Everything is noted before the function
can change it, so the notes serve twice: they show the forward's own side effects, and they make the `Snapshot` that
guards later calls.
"""

import functools
import opcode
import random
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from operator import is_
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from . import origins, private
from .snapshot import Snapshot

_ABSENT: Any = object()
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_OWNED_TABLES = (*private.WEIGHT_TABLES, private.CHILD_TABLE)
_MODULE_TABLES = (*_OWNED_TABLES, *private.HOOK_TABLES)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_TABLE_WRITERS = ("register_", "add_module", "__delattr__")
# Python calls these without their names appearing in any code.
_IMPLICIT_NAMES = ("__call__", "__getattr__", "__getattribute__", "__getitem__", "__iter__", "__len__")
_IMMUTABLE_TYPE = 1 << 8


class Change(NamedTuple):
    name: str
    """The attribute, global or variable that changed, or that holds the container that did."""
    new: list[Any]
    undo: Callable[[], Any]
    matters: bool = True
    """False where a value was replaced by an equal one."""


class Watch:
    def __init__(self, model: nn.Module, others: Iterable[Any]) -> None:
        self.tensors: set[int] = set()
        """The ids of the tensors that were in place before the forward ran."""
        self._assigned: set[str] = set()
        self._seen: dict[int, Any] = {}
        self._names = set(_IMPLICIT_NAMES)
        self._waiting: dict[Any, list[Any]] = defaultdict(list)  # By the name or the code that will make them matter.
        self._entered: set[CodeType] = set()
        self._namespaces: list[tuple[Any, int]] = []  # Too large to note whole, so noted name by name.
        self._classes: dict[int, type] = {}  # By the id of their namespace.
        self._slots: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._containers: list[tuple[str, Any, Any]] = []
        self._fields: list[tuple[str, Any, str, Any]] = []
        self._arrays: list[tuple[str, np.ndarray, bytes]] = []
        self._generators: list[tuple[str, Callable[[], Any], Callable[[Any], Any], Any]] = []
        for root in (model, *others):
            self._visit(root, "an argument")

    def enter(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Note what `code` can read. Call this before it first runs."""
        self._entered.add(code)
        names = {*code.co_names, *(constant for constant in code.co_consts if type(constant) is str)}
        if new := names - self._names:
            self._names |= new
            for owner, _ in self._namespaces[:]:
                for name in sorted(owner.keys() & new):
                    self._note_slot(owner, name)
            for name in sorted(new & self._waiting.keys()):
                for value in self._waiting.pop(name):
                    self._visit(value, name)
        for function in self._waiting.pop(code, ()):
            self._note_function(function)
        for name in _operands(code, "LOAD_GLOBAL") + _operands(code, "STORE_GLOBAL"):
            if name in namespace:
                self._note_global(namespace, name, names)

    def assign(self, name: str) -> None:
        """Note that the forward assigns a module's attribute."""
        self._assigned.add(name)

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._seen

    def changes(self) -> list[Change]:
        """What the forward changed. A place that none of its code writes was changed by another thread."""
        found = []
        for owner, name, old in self._slots.values():
            if owner.get(name, _ABSENT) is not old and self._is_written(name) and not _was_borrowed(owner, name, old):
                found.append(_item_change(owner, name, old, self._classes.get(id(owner))))
        for attributes, old in self._attributes:
            if not _same(attributes.values(), old.values()):
                for name in attributes.keys() | old.keys():
                    if attributes.get(name, _ABSENT) is not old.get(name, _ABSENT) and self._is_written(name):
                        found.append(_item_change(attributes, name, old.get(name, _ABSENT)))
        for name, container, old in self._containers:
            for view, before in zip(_views(container), _views(old), strict=True):
                if (view or before) and not _same(view, before) and self._may_write(name):
                    undo = functools.partial(_refill, container, old)
                    found.append(Change(name, [*view], undo, not _equal((*view,), (*before,))))
        for name, owner, field, old in self._fields:
            if (new := _field(owner, field)) is not old and self._is_written(name):
                found.append(Change(name, [new], functools.partial(setattr, owner, field, old), not _equal(new, old)))
        for name, array, content in self._arrays:
            if array.tobytes() != content:
                old = np.frombuffer(content, array.dtype).reshape(array.shape)
                found.append(Change(name, [], functools.partial(np.copyto, array, old)))
        for name, state, restore, old in self._generators:
            if state() != old[0]:
                found.append(Change(f"the random generator behind {name}", [], functools.partial(restore, old[1])))
        return found

    def snapshot(self) -> Snapshot:
        """A check that all is as it was noted. Random generators matter only if the forward draws from them."""
        views: list[tuple[Collection[Any], Iterable[Any]]] = []
        views += [(attributes.values(), old.values()) for attributes, old in self._attributes]
        for _, container, old in self._containers:
            views += zip(_views(container), _views(old), strict=True) if old else [(_views(container)[0], ())]
        return Snapshot(
            views,
            slots=[slot for slot in self._slots.values() if not _was_borrowed(*slot)],
            fields=[(owner, field, old) for _, owner, field, old in self._fields if old is not _ABSENT],
            classes=[(namespace, length) for namespace, length in self._namespaces if id(namespace) in self._classes],
            arrays=[(array, content) for _, array, content in self._arrays],
            weights=[(table, old) for name, table, old in self._containers if old and name in _OWNED_TABLES],
        )

    def _is_written(self, name: str) -> bool:
        return name in self._assigned or any(
            name in _operands(code, operation) or "setattr" in _operands(code, "LOAD_GLOBAL")
            for code in self._entered
            for operation in ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
        )

    def _may_write(self, container_name: str) -> bool:
        if container_name not in _MODULE_TABLES or self._assigned:
            return True
        return any(
            code.co_name.startswith(_TABLE_WRITERS)
            or (container_name in code.co_names and origins.is_users_file(code.co_filename))
            for code in self._entered
        )

    def _visit(self, value: Any, name: str) -> None:
        kind = type(value)
        if kind in _ATOMS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if issubclass(kind, Tensor):
            self.tensors.add(id(value))
        elif issubclass(kind, nn.Module):
            self._note_module(value)
        elif kind is FunctionType:
            if value.__code__ in self._entered:
                self._note_function(value)
            elif origins.is_neutral_file(value.__code__.co_filename):  # A decorator's wrapper.
                self._visit(getattr(value, "__wrapped__", None), name)
            else:
                self._waiting[value.__code__].append(value)
        elif issubclass(kind, type):
            self._note_class(value)
        elif issubclass(kind, ModuleType):
            if not origins.is_library(value):
                self._note_namespace(vars(value))
        elif issubclass(kind, np.ndarray):
            self._arrays.append((name, value, value.tobytes()))
        elif not self._note_generator(value, name):
            if issubclass(kind, (dict, list, set, deque, bytearray)):
                self._containers.append((name, value, dict(dict.items(value)) if issubclass(kind, dict) else [*value]))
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
                self._fields += [(key, module, key, getattr(module, key)) for key in (*table, "training")]
            self._containers.append((name, table, {**table} if table else {}))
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
        self._attributes.append((attributes, attributes.copy()))
        self._fields.append(("__class__", owner, "__class__", owner.__class__))
        for name in names:
            if type(value := attributes[name]) in _ATOMS:
                continue
            if name in self._names or isinstance(value, Tensor):
                self._visit(value, name)
            else:
                self._waiting[name].append(value)
        self._visit(type(owner), "")

    def _note_class(self, kind: Any) -> None:
        if not kind.__flags__ & _IMMUTABLE_TYPE and not issubclass(kind, Tensor) and not origins.is_machinery(kind):
            namespace = vars(kind)
            self._classes[id(namespace)] = kind
            self._note_namespace(namespace)
            for base in kind.__bases__:
                self._visit(base, "")

    def _note_namespace(self, namespace: Any) -> None:
        self._namespaces.append((namespace, len(namespace)))
        for name in sorted(self._names.intersection(namespace)):
            self._note_slot(namespace, name)

    def _note_slot(self, namespace: Any, name: str) -> None:
        if (id(namespace), name) not in self._slots:
            self._slots[id(namespace), name] = (namespace, name, namespace[name])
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
        value = _field(owner, field)
        self._fields.append((name, owner, field, value))
        self._visit(value, name)

    def _note_generator(self, value: Any, name: str) -> bool:
        owner = value.__self__ if type(value) in (MethodType, BuiltinFunctionType) else value
        if type(owner) is random.Random:
            self._generators.append((name, owner.getstate, owner.setstate, (owner.getstate(),) * 2))
        elif type(owner).__module__.startswith("numpy.random") and hasattr(owner, "_bit_generator"):
            bits = owner._bit_generator
            restore = functools.partial(setattr, bits, "state")
            self._generators.append((name, lambda: repr(bits.state), restore, (repr(bits.state), bits.state)))
        else:
            return False
        return True


def _was_borrowed(namespace: Any, name: str, old: Any) -> bool:
    """Tracing sets some of torch's globals while it lasts. A snapshot with those values would never hold."""
    home = namespace.get("__name__") or namespace.get("__module__")
    return namespace.get(name) is not old and str(home).startswith("torch.")


def _parts(value: Any) -> Iterable[Any]:
    """What a container or a wrapper of functions holds."""
    kind = type(value)
    if issubclass(kind, dict):
        return [*dict.values(value)]
    if issubclass(kind, (list, tuple, set, frozenset, deque)):
        return [*value]
    if kind is MethodType:
        return value.__func__, value.__self__
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if kind in (staticmethod, classmethod):
        return (value.__func__,)
    return (value.fget,) if kind is property else ()


@functools.lru_cache(maxsize=8192)
def _operands(code: CodeType, operation: str) -> list[str]:
    """The names that one operation takes in `code`. `dis` would be ten times slower."""
    instructions = code.co_code
    operations = instructions[::2]

    def arguments() -> Iterator[int]:
        at = -1
        while (at := operations.find(opcode.opmap[operation], at + 1)) >= 0:
            high = instructions[2 * at - 1] if operations[at - 1] == opcode.EXTENDED_ARG else 0
            yield high << 8 | instructions[2 * at + 1]

    if operation == "STORE_DEREF":
        return [*code.co_freevars] if any(True for _ in arguments()) else []
    return [*dict.fromkeys(code.co_names[index >> (operation == "LOAD_GLOBAL")] for index in arguments())]


def _field(owner: Any, field: str) -> Any:
    try:
        return getattr(owner, field)
    except (AttributeError, ValueError):  # An unset slot or an empty cell.
        return _ABSENT


def _views(container: Any) -> tuple[Collection[Any], ...]:
    """Live views of a container, past any method that its class overrides."""
    return (dict.keys(container), dict.values(container)) if isinstance(container, dict) else (container,)


def _same(first: Collection[Any], second: Collection[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return first is second or (type(first) in (*_ATOMS, torch.SymInt) and repr(first) == repr(second))


def _item_change(namespace: Any, name: str, old: Any, kind: type | None = None) -> Change:
    def undo() -> None:
        if kind:  # A class's namespace is read-only.
            setattr(kind, name, old)
        elif old is _ABSENT:
            namespace.pop(name, None)
        else:
            namespace[name] = old

    new = namespace.get(name, _ABSENT)
    return Change(name, [new], undo, not _equal(new, old))


def _refill(container: Any, old: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(old)
