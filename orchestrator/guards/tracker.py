"""Following a forward's Python as it runs, to learn of each side effect before it happens.

Each function that starts is shown to the `Reach`. Few of them write at all or name anything opaque, and only those are
followed line by line. A write counts if its target was there before the forward began. All this sees one thread, so
what other threads write is never taken for the forward's doing.
"""

import contextlib
import copy
import functools
import importlib
import logging
import operator
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import collector
from ..compat import frames, purity
from . import arguments, bytecode, natives, origins, places
from .bytecode import Expression, Use
from .places import CANNOT_TELL, own_attributes, values_of
from .reach import Reach

if TYPE_CHECKING:
    from .vigil import Vigil

_NOTABLE_NAMES = natives.LOOKUPS | natives.WRITERS | {"attrgetter", "globals", "hash", "id"}
_INTROSPECTING_NAMES = natives.FORMATTERS | natives.UNGUARDED
_COPY, _DEEP_COPY = copy.copy.__code__, copy.deepcopy.__code__
_IMPORT_MODULE = importlib.import_module.__code__
_HASHED_NATIVELY = (str, int, float, bool, type(None), tuple, *purity.VALUE_TYPES)


class Tracker:
    """A subclass decides what to do about each finding, in the methods whose names begin with `before`."""

    def __init__(self, reach: Reach, has_stand_ins: bool = False) -> None:
        self.reach = reach
        self._has_stand_ins = has_stand_ins  # For arguments that are no tensors.
        self.copies: dict[int, Any] = {}
        """By id, the tuples, strings and numbers that stand for the caller's, which `is` would tell."""
        self.parameters: set[int] = set()
        """The ids of the stand-ins for inputs that are Parameters, which their class would tell."""
        self.vigil: Vigil | None = None
        self._follows_lines: dict[int, bool] = {}  # By the id of each code that has run.
        self._waking_lines: dict[int, set[int] | None] = {}  # Likewise. None once each of its lines is examined.
        self._kept: list[CodeType] = []  # An id is unique only while its object lives.
        self._opaque_names: set[str] = set()
        self._is_aside = self._follows_all = False

    def before_opaque(self, frame: FrameType, name: str, found: Any) -> None:
        """The line is about to use `found`, or something that holds it."""

    def before_importing(self, frame: FrameType, name: str, lazy: Any) -> None:
        """The line is certain to read a lazy import that has yet to be made."""

    def before_assigning(self, frame: FrameType, namespace: dict[Any, Any], key: Any, name: str) -> None:
        """The line is about to set or delete one entry of a dict, which may be an object's attributes or globals."""

    def before_counting(self, frame: FrameType, namespace: dict[Any, Any], key: Any, name: str) -> None:
        """The same, with an operator such as `+=`."""
        self.before_assigning(frame, namespace, key, name)

    def before_changing(self, frame: FrameType, target: Any, name: str) -> None:
        """The line is about to change `target` in some other way. The target may be `CANNOT_TELL`."""

    def before_rebinding(self, frame: FrameType, cell: Any, name: str) -> None:
        """The line is about to assign a variable of a closure."""
        self.before_changing(frame, cell, name)

    def before_setting(self, frame: FrameType, module: nn.Module, name: str, value: Any) -> None:
        """An attribute of a module is about to be set."""

    def before_reading(self, frame: FrameType, expression: Expression) -> None:
        """A line that is followed is about to read a variable, a global or an attribute."""

    def before_telling(self, frame: FrameType) -> None:
        """The line may be about to tell a copy of an argument, or its stand-in, from the real thing."""

    def after_line(self, frame: FrameType) -> None:
        """A line that was followed has ended."""

    def follow_every_line(self) -> None:
        """From now on, of all the user's code."""
        self._follows_lines, self._follows_all = {}, True

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        debugger = sys.gettrace()
        with collector.paused():  # Its callbacks and finalizers would pass for the forward's own code.
            try:
                sys.settrace(self._on_call_in_vigil if self.vigil else self._on_call)
                yield
            finally:
                sys.settrace(debugger)

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        follows = self._follows_lines.get(id(frame.f_code))
        if follows is False or self._is_aside:
            return None
        return self._on_line if follows else self._guarded(frame, self._on_unknown_code)

    def _on_call_in_vigil(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self.vigil:
            self.vigil.end_instruction()
        on_event = self._on_call(frame, event, arg)
        if self._is_aside or not self.vigil:
            return on_event
        if self.vigil.covers(frame):
            frame.f_trace = on_event = on_event or self.vigil.on_event
            frame.f_trace_opcodes = True
            self.vigil.on_event(frame, event, arg)
        elif not on_event and frame.f_back and frame.f_back.f_trace_opcodes:
            # It may return to a function in C, such as `map`, that reads on before the caller's next instruction.
            on_event, frame.f_trace_lines = self.vigil.on_event, False
        return on_event

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self.vigil:
            self.vigil.end_instruction()
        if event in ("line", "return"):
            self._guarded(frame, self._examine_line if event == "line" else self.after_line)
        elif event == "exception" and self._has_stand_ins and arg[0] is TypeError:  # C may have refused one.
            self._guarded(frame, self.before_telling)
        if self.vigil:
            self.vigil.on_event(frame, event, arg)
        return self._on_line

    def _guarded(self, frame: FrameType, work: Any) -> Any:
        try:
            return work(frame)
        except BaseException:
            frames.keep_tracing_after_a_raise(frame, self._on_line)
            raise

    def _on_unknown_code(self, frame: FrameType) -> Any:
        """Code is known once the same can be done at each of its calls. Gives the frame's own trace function."""
        code, reach = frame.f_code, self.reach
        origin = origins.origin_of(code)
        if code is purity.SET_ATTRIBUTE or code is purity.REGISTER_BUFFER:
            module, name, value = (frame.f_locals[variable] for variable in code.co_varnames[:3])
            if id(module) in reach.seen:
                self.before_setting(frame, module, name, value)
            return None
        if code is purity.ASKS_FOR_A_TYPE and self._has_stand_ins:
            if arguments.is_a_stand_in(frame.f_locals[code.co_varnames[0]]):
                self.before_telling(frame)
            return None
        if code is _COPY or code is _DEEP_COPY:  # These read every attribute, the second by calling itself.
            self._look_up(frame, frame.f_locals[code.co_varnames[0]], [], is_named=False)
            return None
        if origin == "standard" and not origins.is_called_by_the_model(frame):
            return None
        if code is frames.READS_A_VARIABLE or any(code is each for each in frames.READS_ALL_VARIABLES):
            reach.notes.note_environment(frame.f_locals.get("key"))
        if self._fills_a_cache(code) or origins.is_aside(frame):
            self._is_aside, frame.f_trace_lines = True, False
            return self._on_aside
        if origins.enters_torch_compile(code):
            self.before_opaque(frame, "compile", torch.compile)
        if origin != "skipped" and id(code) not in reach.entered:
            reach.enter(code, frame.f_globals)
            if origin == "users":
                reach.hold_variables(frame)
            self._look_back(frame.f_back)
        follows = origin not in ("skipped", "trusted") and self._is_notable(code)
        if origin != "standard" and id(code) not in reach.cached_functions:
            self._follows_lines[id(code)] = follows
            self._kept.append(code)
        return self._on_line if follows else None

    def _on_aside(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "return":
            self._is_aside = False
            if frame.f_back and origins.is_called_by_the_model(frame.f_back):
                take_over = functools.partial(self._take_over, frame.f_code, arg)
                if id(frame.f_code) in self.reach.cached_functions:
                    self._before_next_instruction(frame.f_back, take_over)
                else:
                    self._guarded(frame, lambda frame: take_over(frame.f_back))
        return self._on_aside

    def _before_next_instruction(self, frame: FrameType, work: Any) -> None:
        """A halt at a cached function's return would keep its result out of the cache, and so it would run twice."""
        before = frame.f_trace, frame.f_trace_opcodes

        def once(frame: FrameType, event: str, arg: Any) -> None:
            frame.f_trace, frame.f_trace_opcodes = before
            self._guarded(frame, work)
            if frame.f_trace:
                frame.f_trace(frame, event, arg)

        frame.f_trace, frame.f_trace_opcodes = once, True

    def _take_over(self, aside: CodeType, result: Any, caller: FrameType) -> None:
        """What it has set up is shared from now on, and the line that called it may be about to use that."""
        if (found := self.reach.hold_result(result)) is not None:
            self.before_opaque(caller, aside.co_name, found)
        if aside is _IMPORT_MODULE or id(aside) in self.reach.cached_functions:
            self.reach.let_loose(result)
        self._look_back(caller)

    def _fills_a_cache(self, code: CodeType) -> bool:
        """Such a call happens once in eager too, so its effects may happen now. The guard watches the cache."""
        if not (function := self.reach.cached_functions.get(id(code))):
            return False
        before, facts = self.reach.cache_misses[id(code)], function.cache_info()
        self.reach.cache_misses[id(code)] = facts.misses
        # A full cache drops a result to make room, so there the call may well happen again.
        return bool(facts.misses > before and (facts.maxsize is None or facts.currsize < facts.maxsize))

    def _is_notable(self, code: CodeType) -> bool:
        return bytecode.may_write(code) or not _NOTABLE_NAMES.isdisjoint(code.co_names) or self._needs_each_line(code)

    def _needs_each_line(self, code: CodeType) -> bool:
        if self._follows_all and origins.is_users(code):
            return True
        if self.reach.arrays and origins.is_users(code):
            return True
        if "isinstance" in code.co_names and not purity.LEGACY_TYPE_NAMES.isdisjoint(code.co_names):
            return True
        if self._has_stand_ins and ("type" in code.co_names or bytecode.has(code, "IS_OP", "PUSH_EXC_INFO")):
            return True
        if self.copies and bytecode.may_compare_identities(code):
            return True
        if self.parameters and ("isinstance" in code.co_names or bytecode.may_ask_for_a_class(code)):
            return True
        if not _INTROSPECTING_NAMES.isdisjoint(code.co_names) and origins.is_users(code):
            return True
        return not self._opaque_names.isdisjoint((*code.co_names, *code.co_freevars, *code.co_varnames))

    def _examine_introspection(self, frame: FrameType, attribute: Expression) -> None:
        if attribute.name in natives.UNGUARDED:
            self.before_opaque(frame, attribute.name, getattr(logging.Logger, attribute.name, {}))
        for owner in values_of(attribute.of, frame) if attribute.name in natives.FORMATTERS else ():
            if isinstance(owner, str):
                self.reach.note_paths(bytecode.paths_in(owner))
                self._look_back(frame)
            elif owner is str or type(owner) is object:  # The template cannot be told, so it may read anything.
                self.before_opaque(frame, attribute.name, str.format)

    def _look_back(self, frame: FrameType | None) -> None:
        """Something opaque may just have come into reach, under a name that a running or known function uses."""
        for name in self.reach.fetched:
            if name in self.reach.opaque or name in _NOTABLE_NAMES:
                self.before_opaque(frame or sys._getframe(), name, operator.attrgetter)
        if len(self.reach.opaque) == len(self._opaque_names):
            return
        new = self.reach.opaque.keys() - self._opaque_names
        self._opaque_names |= new
        self._waking_lines = {identity: None for identity, lines in self._waking_lines.items() if lines is None}
        for identity, code in self.reach.entered.items():
            if not new.isdisjoint((*code.co_names, *code.co_freevars)):
                self._follows_lines.pop(identity, None)
        while frame:
            code = frame.f_code
            if id(code) in self.reach.entered and not new.isdisjoint(code.co_names) and origins.is_users(code):
                frame.f_trace = self._on_line
                for use in bytecode.uses_by_line(code).get(frame.f_lineno, ()):
                    if use.action == "read":
                        self._examine_read(frame, use.target)
            frame = frame.f_back

    def _is_dormant(self, frame: FrameType) -> bool:
        """Code that is followed for a write or a name is decoded only once it comes to such a line. Few do."""
        code, known = frame.f_code, self._waking_lines
        if id(code) not in known:
            known[id(code)] = None if self._needs_each_line(code) else bytecode.lines_with(code, _NOTABLE_NAMES)
        if frame.f_lineno in (known[id(code)] or ()) or self._follows_all or self.reach.arrays:
            known[id(code)] = None
        return known[id(code)] is not None

    def _examine_line(self, frame: FrameType) -> None:
        self.after_line(frame)
        if self._is_dormant(frame):
            return
        if self.copies and arguments.may_identify(self.copies, frame):
            self.before_telling(frame)
        for use in self._past_plain_getters(frame):
            target = use.target
            if self._has_stand_ins and arguments.may_tell_a_stand_in(use, frame):
                self.before_telling(frame)
            if self.parameters and arguments.may_tell_a_parameter(self.parameters, use, frame):
                self.before_telling(frame)
            if use.action == "read":
                self.before_reading(frame, target)
                self._examine_read(frame, target)
                if target.name in purity.LEGACY_TYPE_NAMES and "isinstance" in frame.f_code.co_names:
                    self.before_opaque(frame, target.name, isinstance)  # No stand-in is an instance of these.
                if target.kind == "attribute" and origins.is_users(frame.f_code):
                    self._examine_introspection(frame, target)
                if target.kind == "attribute" and target.name in _NOTABLE_NAMES:
                    self._examine_method(frame, target)
            elif use.action == "call":
                self._examine_call(frame, target)
            elif use.action == "pass on":
                self._examine_passing_on(frame, target)
            elif use.action == "write":
                self._examine_write(frame, use)
            elif use.action == "update":
                for value in values_of(target, frame):
                    if issubclass(type(value), natives.CHANGEABLE) and self._is_shared(value):
                        self.before_changing(frame, value, places.name_of(target))

    def _past_plain_getters(self, frame: FrameType) -> list[Use]:
        """The uses on the present line. `attrgetter` is opaque, but not where it is called with constant paths."""
        uses = bytecode.uses_by_line(frame.f_code).get(frame.f_lineno, [])
        for call in [use.target for use in uses if use.action == "call"] if "attrgetter" in self.reach.opaque else ():
            paths = [each.name for each in call.arguments if each.kind == "constant" and type(each.name) is str]
            if len(paths) == len(call.arguments) and [*map(id, values_of(call.of, frame))] == [id(operator.attrgetter)]:
                self.reach.note_paths(paths)
                self._look_back(frame)
                uses = [use for use in uses if use.target is not call.of]
        return uses

    def _examine_read(self, frame: FrameType, expression: Expression) -> None:
        if held := self.reach.opaque.get(expression.name):
            for value in values_of(expression, frame):
                is_lazy = type(value) in frames.LAZY_IMPORT
                if is_lazy and bytecode.is_sure_to_read(frame.f_code, frame.f_lasti, expression.name):
                    self.before_importing(frame, expression.name, value)
                elif value is CANNOT_TELL or id(value) in held:
                    self.before_opaque(frame, expression.name, held.get(id(value), next(iter(held.values()))))

    def _examine_method(self, frame: FrameType, method: Expression) -> None:
        """Taking a method such as `append` counts as calling it, since it may be called from anywhere later."""
        name = method.name
        for owner in values_of(method.of, frame):
            if name in natives.LOOKUPS:
                self._open_up(frame, owner)
            elif owner is CANNOT_TELL:
                if not hasattr(str, name) or name in natives.SETTERS:
                    self.before_changing(frame, owner, places.name_of(method.of))
            elif self._is_shared(owner) and natives.is_changed_by(owner, name):
                self.before_changing(frame, owner, places.name_of(method.of))

    def _examine_passing_on(self, frame: FrameType, function: Expression) -> None:
        """Where `getattr` or `list.append` is handed on, as to `reduce`, its first argument cannot be told."""
        if function.kind == "global" and function.name in ("getattr", "setattr", "delattr", "vars"):
            self.before_opaque(frame, function.name, frame.f_builtins[function.name])
        elif function.kind == "attribute" and function.name in natives.WRITERS:
            owners = values_of(function.of, frame)
            if any(owner in (object, *natives.CONTAINERS) for owner in owners if type(owner) is type):
                self.before_changing(frame, CANNOT_TELL, places.name_of(function.of))

    def _examine_call(self, frame: FrameType, call: Expression) -> None:
        """Some functions work on their first argument, as `setattr(owner, ...)` and `list.append(owner, ...)` do."""
        assert call.of
        name = call.of.name
        for argument in places.written_by_numpy(call, frame) if self.reach.arrays else ():
            for value in values_of(argument, frame):
                if type(value) is np.ndarray and self._is_shared(value):
                    self.before_changing(frame, value, places.name_of(argument))
        if call.of.kind not in ("global", "attribute") or name not in _NOTABLE_NAMES or not call.arguments:
            return
        if call.of.kind == "attribute" and not any(isinstance(each, type) for each in values_of(call.of.of, frame)):
            return
        is_named = len(call.arguments) > 1 and call.arguments[1].kind == "constant"
        for owner in values_of(call.arguments[0], frame):
            if name in natives.LOOKUPS:
                keys = values_of(call.arguments[1], frame) if call.arguments[1:] else []
                self._look_up(frame, owner, keys, is_named)
                may_write = any(type(key) is not str or key in natives.CHANGING_METHODS for key in keys)
                if may_write and issubclass(type(owner), natives.CHANGEABLE) and self._is_shared(owner):
                    self.before_changing(frame, owner, places.name_of(call.arguments[0]))
            elif name in ("id", "hash"):  # A stand-in or a copy has another id than the real thing.
                if not self._is_shared(owner) and (name == "id" or natives.is_hashed_by_id(owner)):
                    self.before_opaque(frame, name, frame.f_builtins[name])
            elif name == "setattr" and issubclass(type(owner), nn.Module):
                continue  # `before_setting` hears of it, with its value.
            elif owner is CANNOT_TELL or self._is_shared(owner):
                self.before_changing(frame, owner, places.name_of(call.arguments[0]))

    def _look_up(self, frame: FrameType, owner: Any, keys: list[Any], is_named: bool) -> None:
        """A constant name is among those that `Reach` knows. For any other, all that `owner` holds is noted."""
        if not is_named:
            self._open_up(frame, owner)
        are_known = bool(keys) and all(type(key) is str for key in keys)
        if owner is CANNOT_TELL and are_known:  # It may be any object, even one that has yet to come into reach.
            self.reach.note_paths(keys)
            self._look_back(frame)
        elif owner is CANNOT_TELL and keys:
            self.before_opaque(frame, "getattr", getattr)
        names = keys if are_known else [*own_attributes(owner)]
        namespaces: list[Any] = [own_attributes(owner)] if self._is_shared(owner) else []
        if keys or issubclass(type(owner), type):  # Neither `vars` nor a copy of an instance reads its class.
            namespaces += map(vars, places.classes_behind(owner))
        for namespace in namespaces:
            for name in filter(self.reach.opaque.__contains__, keys if are_known else [*namespace]):
                if found := self.reach.opaque[name].get(id(namespace.get(name))):
                    self.before_opaque(frame, name, found)
        if not is_named and isinstance(owner, ModuleType) and origins.is_library(owner):
            self.reach.enter(frame.f_code.replace(co_consts=(*frame.f_code.co_consts, *names)), frame.f_globals)

    def _open_up(self, frame: FrameType, owner: Any) -> None:
        if owner is not CANNOT_TELL:
            self.reach.open_up(owner)
        else:
            for candidate in [*frame.f_locals.values()]:
                self.reach.open_up(candidate)
        self._look_back(frame)

    def _examine_write(self, frame: FrameType, use: Use) -> None:
        target = use.target
        name = places.name_of(target)
        if target.kind == "variable":
            for cell in self.reach.cells.get((id(frame.f_code), name), ()):
                self.before_rebinding(frame, cell, name)
            return
        for owner in [frame.f_globals] if target.kind == "global" else values_of(target.of, frame):
            kind = type(owner)
            if target.kind != "global" and owner is not CANNOT_TELL and not self._is_shared(owner):
                continue
            if target.kind == "item" and not issubclass(kind, natives.CHANGEABLE) and owner is not CANNOT_TELL:
                continue  # On a tensor this is a torch call, and any other class does it in Python, which is followed.
            if target.kind == "attribute" and issubclass(kind, nn.Module) and places.holds_a_buffer(owner, name):
                continue
            namespace, keys = places.entry_of(target, owner, frame)
            if namespace is None or len(keys) != 1 or type(keys[0]) not in _HASHED_NATIVELY:
                self.before_changing(frame, owner, name)
            elif use.is_cumulative and not any(isinstance(value, Tensor) for value in values_of(target, frame)):
                self.before_counting(frame, namespace, keys[0], name)
            else:
                self.before_assigning(frame, namespace, keys[0], name)

    def _is_shared(self, value: Any) -> bool:
        """Whether it was there before the forward."""
        array = value.base if type(value) is np.flatiter else value
        if type(array) is np.ndarray and self.reach.shares_memory_with(array):
            return True
        return id(value) in self.reach.seen
