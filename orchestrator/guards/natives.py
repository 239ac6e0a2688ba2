"""Which objects that are not written in Python a forward may use and still be skipped.

Python code can be followed, and Python objects can be guarded. A function or an object in C can be neither: it may
read a clock, write a file or count its calls unseen. So every list here names what is allowed, and all else is opaque.
"""

import collections
import contextvars
import functools
import logging
import operator
import re
import types
import weakref
from types import BuiltinFunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..compat import frames, purity

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...), range, *purity.VALUE_TYPES})
"""Values that cannot change, and hold nothing that can."""
CONTAINERS = (dict, list, set, collections.deque, bytearray)
CHANGEABLE = (*CONTAINERS, np.ndarray, np.flatiter)
LOOKUPS = frozenset({"getattr", "vars", "__dict__", "__getattribute__", "__reduce_ex__"})
"""Code that names one of these can reach an attribute that it does not name."""
UNGUARDED = frozenset(
    {
        "__subclasses__",
        "__globals__",
        "__closure__",
        "setLevel",
        "addHandler",
        "removeHandler",
        "addFilter",
        "removeFilter",
    }
)
"""These attributes of classes, functions and loggers lead to what no guard watches, or change it."""
PROBES = LOOKUPS | {"hasattr", "dir", "AttributeError"}
"""Code that names one of these can tell that an attribute is missing."""
FORMATTERS = frozenset({"format", "format_map"})
IMPLICIT_NAMES = (
    "__call__",
    "__getattr__",
    "__getattribute__",
    "__getitem__",
    "__iter__",
    "__len__",
    "__enter__",
    "__torch_function__",
    "forward",
    "_value_",
)
"""Python, or we, call these without their names appearing in any code."""
SETTERS = frozenset({"setattr", "delattr", "__setattr__", "__delattr__"})

_READING_METHODS = """
    copy count get index items keys values fromkeys default_factory maxlen
    difference intersection isdisjoint issubset issuperset symmetric_difference union
"""
CHANGING_METHODS = frozenset(
    {name for kind in (collections.OrderedDict, list, set, collections.deque) for name in dir(kind) if name[0] != "_"}
    - {*_READING_METHODS.split()}
    | {"__setitem__", "__delitem__", "fill", "put", "resize", "partition", "take_bytes"}
    | {f"__i{name}__" for name in ("add", "sub", "mul", "and", "or", "xor")}
)
"""Those of containers and of NumPy's arrays."""
WRITERS = CHANGING_METHODS | SETTERS

_EVERYTHING = None
_PURE_FUNCTIONS = {
    **dict.fromkeys(("math", "math.integer", "cmath"), _EVERYTHING),
    **dict.fromkeys(("itertools", "_functools", "_abc", "_warnings", "_json"), _EVERYTHING),
    "builtins": """
        abs all any ascii bin callable chr delattr dir divmod format getattr hasattr hash hex id isinstance issubclass
        iter len locals max min next oct ord pow repr round setattr sorted sum vars __build_class__
    """,
    "_operator": """
        abs add and_ concat contains countOf eq floordiv ge getitem gt index indexOf inv invert le
        length_hint lshift lt matmul mod mul ne neg not_ or_ pos pow rshift sub truediv truth xor
    """,
    "_bisect": "bisect_left bisect_right",
    "_collections": "_count_elements",
    "_struct": "calcsize pack unpack unpack_from",
    "_weakref": "ref",
    "sys": "exc_info exception intern",
}
_NUMPY_NAMES = """
    all allclose amax amin any append arange argmax argmin argsort around array array_equal asarray ascontiguousarray
    broadcast_to clip concatenate cumprod cumsum diag diff dot dtype empty expand_dims eye finfo flip full full_like
    hanning hstack iinfo interp isclose isscalar linspace logspace max mean median meshgrid min ndim ones ones_like
    outer pad prod repeat reshape roll round shape size sort squeeze stack std sum take tile transpose tril triu unique
    var vstack where zeros zeros_like
"""
_PURE_IN_NUMPY = frozenset(_NUMPY_NAMES.split())
_PURE_IN_INSPECT = ("is", "signature", "getfullargspec", "getmodule", "getmro", "unwrap")
_PURE_CLASS_MODULES = ("builtins", "collections", "functools", "itertools", "types", "typing", "_typing", "numpy", "re")
_HARMLESS_BASES = {
    *(object, type, tuple, frozenset, slice, property, staticmethod, classmethod, BaseException, type(NotImplemented)),
    *(*ATOMS, *CONTAINERS, collections.OrderedDict, collections.defaultdict, functools.partial, operator.itemgetter),
    *(re.Pattern, types.SimpleNamespace, types.MappingProxyType, types.GenericAlias, types.UnionType),
    *(*frames.FROZEN_DICT, *frames.SENTINEL),
    *(types.MethodType, types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
    type(vars(collections.namedtuple("Pair", "first"))["first"]),
}
_PYTHON_CLASS, _IMMUTABLE_CLASS = 1 << 9, 1 << 8
_MACHINERY = ("orchestrator.", "dataclasses.", "inspect.", "typing.", *purity.MACHINERY)


def is_python_class(kind: type) -> bool:
    """A class from an extension may look like one of Python's, but it brings a native `__new__`."""
    is_mutable = kind.__flags__ & (_PYTHON_CLASS | _IMMUTABLE_CLASS) == _PYTHON_CLASS
    return is_mutable and type(vars(kind).get("__new__")) is not BuiltinFunctionType


@functools.lru_cache(maxsize=4096)
def has_only_visible_state(kind: Any) -> bool:
    """Whether all that an instance holds can be seen from Python, or cannot change."""
    if issubclass(kind, (BaseException, np.generic, np.dtype, np.ufunc)):
        return not issubclass(kind, np.void)  # That is a view of a record in an array.
    return all(
        is_python_class(base)
        or base in _HARMLESS_BASES
        or base.__module__ in ("typing", "_json")
        or (base.__module__, base.__name__) == ("decimal", "Decimal")
        or purity.is_harmless_base(base)
        or (issubclass(base, tuple) and base.__flags__ & _IMMUTABLE_CLASS)
        for base in kind.__mro__
    )


@functools.lru_cache(maxsize=4096)
def is_machinery(kind: Any) -> bool:
    """Loggers, operators and the like change all the time and steer nothing, so nobody looks inside."""
    if issubclass(kind, (nn.Module, Tensor)):
        return False
    return issubclass(kind, logging.Logger) or (is_python_class(kind) and f"{kind.__module__}.".startswith(_MACHINERY))


def is_pure_class(kind: Any) -> bool:
    """Whether making an instance does nothing else."""
    if kind in (weakref.ref, contextvars.ContextVar) or issubclass(kind, Tensor) or has_only_visible_state(kind):
        return True
    return kind.__module__ in _PURE_CLASS_MODULES and not is_python_class(kind) and kind.__name__ != "memmap"


def works_on_any_object(function: Any) -> bool:
    """Whether it is `getattr`, `list.append` or the like. These are noticed only where code calls them by name."""
    if type(function) is BuiltinFunctionType:
        return function.__module__ == "builtins" and function.__name__ in LOOKUPS | SETTERS
    is_method = type(function) in (types.MethodDescriptorType, types.WrapperDescriptorType)
    return is_method and function.__name__ in WRITERS and issubclass(function.__objclass__, (*CONTAINERS, np.ndarray))


def owner_of(function: Any) -> Any:
    """The object of a built-in method. None for a function, though Python gives one its module, and pybind a record."""
    owner = function.__self__
    return (
        None if isinstance(owner, ModuleType) or type(owner).__name__.startswith(("PyCapsule", "pybind11")) else owner
    )


def is_pure_function(function: Any) -> bool:
    """Whether a built-in function, or a built-in method with its object, only computes from what it is given."""
    owner, name = owner_of(function), function.__name__
    if owner is not None:
        kind: Any = type(owner)
        is_visible = is_pure_class(owner) if isinstance(owner, type) else has_only_visible_state(kind)
        return (is_visible and name not in WRITERS) or purity.is_pure_native(function)
    if (names := _PURE_FUNCTIONS.get(function.__module__, "")) is _EVERYTHING or name in names.split():
        return True
    return is_pure_in_numpy(function) or (
        str(function.__module__).startswith("torch") and purity.is_pure_native(function)
    )


def is_pure_in_numpy(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name in _PURE_IN_NUMPY and vars(np).get(name) is function


def is_hashed_by_id(value: Any) -> bool:
    kind: Any = type(value)
    return kind is not object and not callable(value) and kind.__hash__ in (object.__hash__, Tensor.__hash__)


def is_changed_by(owner: Any, method: str) -> bool:
    kind = type(owner)
    if method in SETTERS:  # A module's own is heard of with its value.
        return not issubclass(kind, (nn.Module, type))
    return issubclass(kind, CHANGEABLE)


def is_pure_unfollowed(function: Any) -> bool:
    """Whether a function in Python that no dry run follows is known to be pure."""
    if function.__module__ == "inspect":  # The others read frames, or attributes that no code names.
        return bool(function.__name__.startswith(_PURE_IN_INSPECT))
    if str(function.__module__).startswith("numpy"):
        return is_pure_in_numpy(function)
    return not purity.depends_on_the_process(function)


def is_torchs_class(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "torch"
