"""What a forward can reach, found by following it as it runs.

A `Reach` starts with the model's modules. Each time that a new function runs, it adds that function's globals and
closure, and whatever the names in its code lead to in the objects seen so far. What it finds is either noted, for the
`Snapshot` that guards later calls, or listed as opaque. A forward that uses anything opaque cannot be skipped.
"""

import abc
import contextvars
import enum
import functools
import logging
import operator
import sys
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from itertools import filterfalse, islice, repeat
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..arguments import tree
from ..compat import frames, gil, private, purity
from . import bytecode, introspection, natives, origins
from .bodies import TENSOR_METHODS
from .namespaces import Namespaces
from .natives import ATOMS
from .places import classes_behind, own_attributes, parts_of
from .snapshot import Notes

AN_ARGUMENT = "an argument"
_MODULE_TABLES = (*private.OWNED_TABLES, *private.HOOK_TABLES)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_SIDE_TABLES = _MODULE_INTERNALS.difference(_MODULE_TABLES, purity.NAMES_IN_A_CALL)
NAMES_NOTED_LATE = _SIDE_TABLES | introspection.WAYS_IN
"""`note_late` notes more once the forward has mentioned one of these."""
# A function may be given one of these libraries as an argument, and so use it without naming it.
_HANDED_AROUND = ("datetime", "numpy.random", "random", "secrets", "time", "uuid")
_CALLS_ON = (staticmethod, classmethod, functools.partial, BuiltinFunctionType, MethodType, MethodWrapperType)
_CachedFunction = type(functools.cache(id))
_AUTOCAST_DTYPES = [functools.partial(torch.get_autocast_dtype, kind) for kind in ("cpu", "cuda")]
# Each call takes the checksum of an array that the forward can read. At this size that takes 0.1 ms.
_LARGEST_ARRAY = 1 << 18


class Reach:
    def __init__(self, model: nn.Module, arguments: Iterable[Any]) -> None:
        self.switches_at_start = gil.switches().value
        self.notes = Notes()
        self.seen: dict[int, Any] = {}
        """By id, all that was in place before the forward could reach it."""
        self.entered: dict[int, CodeType] = {}
        """By id, since code from two files can compare equal."""
        self.opaque: dict[str, dict[int, Any]] = defaultdict(dict)
        """By the name of an attribute, global or variable: the id of what it holds, and the opaque object in that."""
        self.names = set(natives.IMPLICIT_NAMES)
        """The attributes and globals that the code so far has named."""
        self.cached_functions: dict[int, Any] = {}
        """Those behind a `functools.lru_cache`, by the id of their code."""
        self.cache_misses: dict[int, int] = {}
        """How often each of those had run when it was last looked at."""
        self.cells: dict[tuple[int, str], list[Any]] = defaultdict(list)
        """By the id of a function's code and a name: the variables that it brought from before the forward."""
        self.fetched: set[str] = set()
        """The names that an `attrgetter` or a format follows. No line shows when, so none may be opaque."""
        self.arrays: list[np.ndarray] = []
        self.has_lent_an_array = False
        """Whether torch may have a tensor in the memory of one of those, and so read it at any time."""
        self.weak_keys: set[int] = set()
        """The ids of the objects that are keys of a weak dict or members of a weak set."""
        self.has_tensors_as_keys = self.opens_tensors = False
        self.context = contextvars.copy_context()
        """The ContextVars as they were before the forward."""
        self._registrations = abc.get_cache_token()
        self._opened: set[int] = set()
        self._opaque_in: dict[int, Any] = {}
        self._opaque_methods: dict[int, Any] = {}  # By the id of a class: what a special method of it would call.
        self._waiting: dict[str | int, list[Any]] = defaultdict(list)  # By the name or code that will make them matter.
        weak = weakref.proxy(self)  # A cycle would keep replaced weights in memory until the collector comes by.
        self._namespaces = Namespaces(self.notes, lambda value, name: weak._hold_from_a_namespace(value, name))
        self.notes.classes[id(TENSOR_METHODS)] = TENSOR_METHODS
        self._namespaces.watch(TENSOR_METHODS, self.names)
        self._hold(model, "the model")
        for argument in arguments:
            self._hold(argument, AN_ARGUMENT)
            if isinstance(argument, np.ndarray):  # It is most likely new on each call, and a guard would keep it alive.
                self.opaque[AN_ARGUMENT][id(argument)] = argument

    def enter(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Note what `code` can read. Call this before it first runs."""
        self.entered[id(code)] = code
        names = {*code.co_names} if code is purity.MAKES_A_MODULE else bytecode.mentioned(code)
        self._mention(names)
        for function in self._waiting.pop(id(code), ()):
            self._note_function(function)
        self._namespaces.enter(code, namespace, names, self.names)

    def _mention(self, names: set[str]) -> None:
        """Note what these names lead to, in all that has been seen so far and will be."""
        if new := names - self.names:
            if "hasHandlers" in new:  # Logging's own code is not followed.
                new.add("handlers")
            self.names |= new
            self._namespaces.mention(new)
            for name in sorted(filter(self._waiting.__contains__, new)):
                for value in self._waiting.pop(name):
                    self._hold(value, name)

    def hold_result(self, value: Any) -> Any:
        """Note what an import or a cached function has just given, and give what is opaque in it.

        A tensor is known by the calls that made it.
        """
        return None if issubclass(type(value), Tensor) else self._visit(value)

    def let_loose(self, value: Any) -> None:
        """The forward has got hold of `value`, which may be a library, in a way that gives it no name."""
        self._namespaces.let_loose(value, self.names)

    def hold_variables(self, frame: FrameType) -> None:
        """A function can run without having been reached, as one that torch keeps for a hook does.

        Its closure is then found in its frame. One that the forward has just made holds nothing from before.
        """
        code = frame.f_code
        if code.co_freevars and (id(code), code.co_freevars[0]) not in self.cells and not self._is_inner(code):
            for name in code.co_freevars:
                self._hold(frame.f_locals.get(name), name)

    def _is_inner(self, code: CodeType) -> bool:
        return any(constant is code for outer in self.entered.values() for constant in outer.co_consts)

    def shares_memory_with(self, array: np.ndarray) -> bool:
        """A view of an array that was there before the forward is new, but its memory is not."""
        return any(np.may_share_memory(array, each) for each in self.arrays)

    def open_up(self, owner: Any) -> None:
        """Note every attribute of `owner`, since the forward is about to look one up by a name that it computes."""
        self.opens_tensors |= issubclass(type(owner), Tensor) and id(owner) not in self.seen
        if issubclass(type(owner), ModuleType) and origins.is_library(owner):
            return
        # A class may be shared even where its instance is new, or a copy.
        for each in (*classes_behind(owner), *(owner.__mro__ if issubclass(type(owner), type) else (owner,))):
            self._open(each)

    def _open(self, owner: Any) -> None:
        if id(owner) not in self.seen or id(owner) in self._opened:
            return
        self._opened.add(id(owner))
        if isinstance(owner, (type, ModuleType)):
            namespace = vars(owner)
            for name in [name for name in namespace if not name.startswith("__")]:
                self._namespaces.note(namespace, name)
        elif not natives.is_machinery(owner.__class__):
            for name, value in [*own_attributes(owner).items()]:
                if name not in _MODULE_INTERNALS:
                    self._hold(value, name)

    def note_paths(self, paths: Iterable[str]) -> None:
        """Note what an `attrgetter` or a format string with these dotted paths can read."""
        names = {name for path in paths for name in path.split(".")}
        self.fetched |= names
        self._mention(names)

    def finish(self) -> None:
        """Call this once the forward has ended."""
        self.note_late([*self.seen.values()], self.notes)
        # A registration erases Python's memory of what was asked, and `match` and `singledispatch` leave none.
        matches = any(bytecode.has(code, "MATCH_SEQUENCE", "MATCH_MAPPING") for code in self.entered.values())
        is_untold = matches or "get_cache_token" in self.names or self._registrations != abc.get_cache_token()
        introspection.note_registrations(self.seen.values(), self.notes, is_untold)

    def note_late(self, values: list[Any], notes: Notes) -> None:
        """What is quicker to note for many of the `values` that have been seen at once, or has to be filled first."""
        count = len(self.seen)
        self._visit_all(introspection.handed_out(values, self.names))
        values = [*values, *islice(self.seen.values(), count, None)]
        for function in self.cached_functions.values():
            if any(map(operator.is_, values, repeat(function))):
                notes.note_cache(function)
        introspection.note(values, notes)
        for name in sorted(self.names & _SIDE_TABLES):
            for module in [value for value in values if issubclass(type(value), nn.Module)]:
                notes.note_contents(module, name)

    def _hold(self, value: Any, name: str) -> None:
        """Note what an attribute or a variable of that name holds. Python's own modules are watched whole."""
        self._hold_from_a_namespace(value, name)
        if origins.is_standard(value):
            self.let_loose(value)

    def _hold_from_a_namespace(self, value: Any, name: str) -> None:
        if type(value) in ATOMS:
            return
        if (found := self._visit(value)) is not None:
            self.opaque[name][id(value)] = found
        elif natives.works_on_any_object(value) and name not in natives.LOOKUPS | natives.WRITERS:
            self.opaque[name][id(value)] = value
        elif issubclass(type(value), ModuleType) and origins.is_library(value):
            self._namespaces.add_library(value, name, self.names)

    def _visit(self, value: Any) -> Any:
        """Gives what is opaque in `value`: itself, or something that it holds under no name. None if nothing is."""
        if type(value) in ATOMS:
            return None
        if id(value) not in self.seen:
            self.seen[id(value)] = value
            if (found := self._note(value)) is None and self._opaque_methods:
                found = self._opaque_method_of(value if issubclass(type(value), type) else type(value))
            if found is not None:
                self._opaque_in[id(value)] = found
        return self._opaque_in.get(id(value))

    def _opaque_method_of(self, kind: type) -> Any:
        """No line shows when Python calls a special method, so an opaque one makes its class and instances opaque."""
        return next((self._opaque_methods[id(base)] for base in kind.__mro__ if id(base) in self._opaque_methods), None)

    def _visit_all(self, values: Iterable[Any]) -> Any:
        found = []
        for value in values:
            if (inside := self._visit(value)) is not None:
                found.append(inside)
            elif type(value) is ModuleType:
                self.let_loose(value)
        return found[0] if found else None

    def _note(self, value: Any) -> Any:
        kind: Any = type(value)
        if value is frames.ENVIRONMENT:  # It is noted variable by variable, since programs set unrelated ones.
            return None
        if value is sys.modules:  # It changes with each import, and leads everywhere.
            return value
        if purity.is_switch(value) or (issubclass(kind, defaultdict) and value.default_factory):
            return value  # Even a read of a defaultdict may add to it.
        if _can_change_class(kind):
            self.notes.fields.append((value, "__class__", value.__class__))
        if issubclass(kind, Tensor):
            self._note_attributes(value, [*vars(value)], with_class=not natives.is_torchs_class(kind))
        elif issubclass(kind, nn.Module):
            return self._note_module(value)
        elif kind is FunctionType:
            return self._await_function(value)
        elif kind is BuiltinFunctionType:
            if value is torch.get_autocast_dtype:  # The modes have it only while autocast is on.
                self.notes.settings += [(read, read()) for read in _AUTOCAST_DTYPES]
            if type(value.__self__) is str and value.__name__ in natives.FORMATTERS:
                self.note_paths(bytecode.paths_in(value.__self__))
            return self._visit(natives.owner_of(value)) if natives.is_pure_function(value) else value
        elif issubclass(kind, type):
            self._note_class(value)
            return None if natives.is_pure_class(value) else value
        elif issubclass(kind, ModuleType):
            self._visit(kind)
            namespace = vars(value)
            if not origins.is_library(value):
                self.notes.classes[id(namespace)] = MappingProxyType(namespace)  # It may gain a name.
                self._namespaces.watch(namespace, self.names)
            elif value.__name__ in _HANDED_AROUND:
                self.let_loose(value)
        elif issubclass(kind, (logging.Logger, logging.Manager)):  # A forward may do more where the level is DEBUG.
            self._note_attributes(value, ["handlers", "filters"], with_class=False)
            self._visit_all([vars(value).get("parent"), logging.root.manager])
        elif natives.is_machinery(kind):
            self._visit(own_attributes(value).get("__wrapped__"))
        elif natives.has_only_visible_state(kind):
            return self._note_object(value)
        else:
            return self._note_native(value)
        return None

    def _note_native(self, value: Any) -> Any:
        """The few natives whose state is cheap to read again on each call. Any other is opaque."""
        kind: Any = type(value)
        if kind is np.ndarray and value.nbytes <= _LARGEST_ARRAY and value.flags.forc and not value.dtype.hasobject:
            self.notes.note_array(value)
            self.arrays.append(value)
            return None
        if kind is operator.attrgetter:
            self.note_paths(value.__reduce__()[1])
            return None
        if kind is contextvars.ContextVar:
            return self._visit(self.notes.note_variable(value, self.context))
        if kind is weakref.ref and id(value()) in self.seen and isinstance(value(), (Tensor, nn.Module)):
            return None  # Guarding any other object would keep it alive.
        if kind is _CachedFunction and hasattr(value.__wrapped__, "__code__"):
            self.cached_functions[id(value.__wrapped__.__code__)] = value
            self.cache_misses[id(value.__wrapped__.__code__)] = value.cache_info().misses
            self._note_attributes(value, [name for name in vars(value) if not name.startswith("__")], with_class=False)
            return self._visit_all(purity.cache_of(value)[1])
        return None if natives.is_pure_in_numpy(value) or purity.is_pure_script(value) else value

    def _note_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        self._note_attributes(module, [*filterfalse(_MODULE_INTERNALS.__contains__, attributes)])
        self.notes.fields.append((module, "__dict__", attributes))
        for name in _MODULE_TABLES:
            table = attributes[name]
            self.seen[id(table)] = table
            if not isinstance(table, dict):  # A scripted module keeps its state in C++.
                table = dict(table.items())
                self.notes.fields += [(module, key, getattr(module, key)) for key in (*table, "training")]
            self.notes.tables.append((name, table, dict(dict.items(table)) if table else {}))
            if type(table) is OrderedDict and len(table) > 1:
                self.notes.note_order(table)
            if table and (found := self._visit_all([*table.values()])) is not None:
                self.opaque[name][id(table)] = found

    def _note_object(self, value: Any) -> Any:
        kind: Any = type(value)
        if issubclass(kind, natives.CONTAINERS):
            self.notes.containers.append((value, dict(dict.items(value)) if issubclass(kind, dict) else [*value]))
        if issubclass(kind, OrderedDict):
            self.notes.note_order(value)
        if issubclass(kind, BaseException):
            self._visit_all([self.notes.note_field(value, field) for field in ("args", "__cause__", "__context__")])
        if issubclass(kind, (dict, set, frozenset, *frames.FROZEN_DICT)):
            self.has_tensors_as_keys |= any(issubclass(type(key), Tensor) for key in [*value])
            self.weak_keys |= {id(key()) for key in [*value] if type(key) is weakref.ref}
        if issubclass(kind, functools.partial) and natives.works_on_any_object(value.func):
            return value
        if kind.__dictoffset__ and kind is not MethodType:
            self._note_attributes(value, [*own_attributes(value)])
            has_own_lookup = type(kind.__getattribute__) is FunctionType
            if not has_own_lookup and getattr(value, "__dict__", None) is own_attributes(value):
                self.notes.note_field(value, "__dict__")  # It may be replaced as a whole, as `__setstate__` often does.
            # The first may answer to one name with another's value. The second compares and prints them all, in C.
            if has_own_lookup or issubclass(kind, SimpleNamespace):
                self.open_up(value)
        for slot in tree.slot_names(kind):
            self._hold(self.notes.note_field(value, slot), slot)
        self._visit(kind)
        return self._visit_all(parts_of(value))

    def _note_attributes(self, owner: Any, names: list[str], with_class: bool = True) -> None:
        attributes = own_attributes(owner)
        self.seen[id(attributes)] = attributes
        before = attributes.copy()
        self.notes.attributes.append((attributes, before))
        for name in names:
            if type(value := before.get(name)) in ATOMS:
                continue
            if name in self.names or issubclass(type(value), Tensor):
                self._hold(value, name)
            else:
                self._waiting[name].append(value)
        if with_class:
            self._visit(type(owner))

    def _note_class(self, kind: Any) -> None:
        if (
            natives.is_python_class(kind)
            and not (issubclass(kind, Tensor) and natives.is_torchs_class(kind))
            and not natives.is_machinery(kind)
        ):
            namespace = vars(kind)
            self.notes.classes[id(namespace)] = namespace
            self._namespaces.watch(namespace, self.names)
            for name, method in [*namespace.items()]:  # Python calls these without their names appearing in any code.
                if name.startswith("__") and _is_special_method(kind, method):
                    self._namespaces.note(namespace, name)
                    found = self._opaque_in.get(id(method)) if type(method) in _CALLS_ON else None
                    if found is not None and not isinstance(found, (FunctionType, type)):
                        self._opaque_methods[id(kind)] = found
            self._visit_all((*kind.__bases__, type(kind)))
            self._mention({*namespace.get("__match_args__", ())})
            if issubclass(kind, enum.Enum):  # Code that is not followed finds them, as in `Speed(2)` or a loop.
                self._visit_all(kind.__members__.values())

    def _await_function(self, function: FunctionType) -> Any:
        """What a function reads matters only once it runs. One that is not followed must be known to be pure."""
        code = function.__code__
        if origins.origin_of(code) == "skipped":
            return self._visit(vars(function).get("__wrapped__")) if natives.is_pure_unfollowed(function) else function
        self._note_attributes(function, [*vars(function)], with_class=False)
        if id(code) in self.entered:
            self._note_function(function)
        else:
            self._waiting[id(code)].append(function)
        return None

    def _note_function(self, function: FunctionType) -> None:
        code = function.__code__
        if origins.is_users(code):
            self.notes.note_field(function, "__code__")
            positional = self.notes.note_field(function, "__defaults__") or ()
            defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(positional), strict=False)
            self._visit(keywords := self.notes.note_field(function, "__kwdefaults__"))
            for name, value in (*defaults, *(keywords or {}).items()):
                self._hold(value, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.cells[id(code), name].append(cell)
            self._hold(self.notes.note_field(cell, "cell_contents"), name)


@functools.lru_cache(maxsize=4096)
def _can_change_class(kind: Any) -> bool:
    """Whether an instance's `__class__` is noted. That of a class is noted in bulk, once the forward has ended."""
    if issubclass(kind, type) or natives.is_machinery(kind):
        return False
    return issubclass(kind, (Tensor, nn.Module, ModuleType)) or (
        natives.is_python_class(kind) and natives.has_only_visible_state(kind)
    )


def _is_special_method(kind: type, held: Any) -> bool:
    """Torch patches its own now and then, so those are left out. None counts, since it switches a method off."""
    if natives.is_torchs_class(kind):
        return type(held) is FunctionType and origins.is_users(held.__code__)
    return held is None or callable(held) or (hasattr(type(held), "__get__") and type(held) is not GetSetDescriptorType)
