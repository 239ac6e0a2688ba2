"""What following a forward needs to know of CPython's insides."""

import abc
import builtins
import collections
import gc
import operator
import os
import sys
import types
from collections.abc import Callable
from itertools import chain
from types import FrameType
from typing import Any

ENVIRONMENT: dict[bytes, bytes] = vars(os.environ)["_data"]
"""The table behind `os.environ`."""
READS_A_VARIABLE = type(os.environ).__getitem__.__code__
READS_ALL_VARIABLES = (type(os.environ).__iter__.__code__, type(os.environ).__len__.__code__)
NAMED_TUPLE_NAMES = collections.namedtuple("Pair", "first").__new__.__code__.co_names
"""Those in a named tuple's constructor, which is generated, and so has no file that tells whose code it is."""
# Python 3.14 has none of these three, so each is a tuple that may be empty.
FROZEN_DICT: tuple[Any, ...] = (vars(builtins)["frozendict"],) if sys.version_info >= (3, 15) else ()
SENTINEL: tuple[Any, ...] = (vars(builtins)["sentinel"],) if sys.version_info >= (3, 15) else ()
LAZY_IMPORT: tuple[Any, ...] = (vars(types)["LazyImportType"],) if sys.version_info >= (3, 15) else ()
"""The class of what `lazy import` leaves in a module's namespace until the name is first read."""
ANNOTATIONS_IN_A_CLASS = ("__annotations__", "__annotations_cache__", "__annotate__", "__annotate_func__")
_OTHER_DICTS_OF_A_FUNCTION = operator.attrgetter("__globals__", "__builtins__", "__dict__", "__kwdefaults__")


def keep_tracing_after_a_raise(frame: FrameType, on_line: Callable[..., Any]) -> None:
    """Call this before a trace function raises, so that the forward's `finally` blocks are followed too.

    Python answers the raise by removing the thread's trace function, and then the frame's. So the frame is given one
    that puts both back as it is dropped.
    """
    frame.f_trace = _PutsTracingBack(frame, sys.gettrace(), on_line)


class _PutsTracingBack:
    def __init__(self, frame: FrameType, on_call: Any, on_line: Callable[..., Any]) -> None:
        self._frame, self._on_call, self._on_line = frame, on_call, on_line

    def __call__(self, *event: Any) -> Any:
        return self._on_line(*event)

    def __del__(self) -> None:
        sys.settrace(self._on_call)
        self._frame.f_trace = self._on_line


def with_annotations(functions: list[Any]) -> list[Any]:
    """Those whose annotations anyone has asked for. Python makes the dict only then, and may run code to do so."""
    others = {*map(id, chain.from_iterable(map(_OTHER_DICTS_OF_A_FUNCTION, functions)))}
    made = {id(each) for each in gc.get_referents(*functions) if type(each) is dict} - others
    return [each for each in functions if not made.isdisjoint(map(id, gc.get_referents(each)))]


def annotations_in(classes: list[type]) -> list[dict[str, Any]]:
    """The same dicts of these classes."""
    held = (namespace.get(name) for namespace in map(vars, classes) for name in ANNOTATIONS_IN_A_CLASS)
    return [each for each in held if type(each) is dict]


def refused_by(kind: type) -> list[Any]:
    """Weak references to the classes found to be no subclass of an abstract one since the last registration."""
    _, _, refused, token = abc._get_dump(kind)  # type: ignore[attr-defined]
    return [*refused] if token == abc.get_cache_token() else []
