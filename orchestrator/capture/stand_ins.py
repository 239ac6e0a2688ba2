"""What a dry run gives the forward in place of its loose arguments.

Each answers `isinstance` as the real thing would. The tracker halts a forward that asks `type` of one, or that catches
the TypeError which a function in C raises for one.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..arguments.call import Call
from ..arguments.disguises import disguised, is_asked_by, itself, seeming
from ..arguments.loose import UNREAD, carrier_name
from ..arguments.sizes import Assumptions
from ..arguments.tree import SYMBOLIC
from ..guards.effects import Halt
from ..notation import evaluate

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "pow": "**"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_OF_EVERY_CLASS = {"__class__", "__new__", "__init__", "__del__", "__init_subclass__", "__subclasshook__"}


class StandIns:
    """The symbols of `assumptions` are the free sizes and then the call's loose numbers."""

    def __init__(self, call: Call, assumptions: Assumptions, size_text: Callable[[Any], str]) -> None:
        self.assumptions, self.size_text = assumptions, size_text
        self._call = call

    def make(self, inputs: list[Tensor], length_of: Callable[[Tensor], Any]) -> list[Any]:
        """One for each loose argument. `inputs` stand for the call's, and `length_of` gives the first size of one."""
        call, made = self._call, []
        parts, carriers = dict(call.parts), dict(zip(call.names, inputs, strict=True))
        first = len(self.assumptions.sizes) - len(call.numbers)
        symbols = {path: f"s{index}" for index, path in enumerate(call.numbers, first)}
        for path, role in call.roles.items():
            kind, carrier = parts[path].kind, carriers.get(carrier_name(path))
            if role == UNREAD:
                value: Any = _unread_class(kind)(functools.partial(self._report_read, path))
            elif kind is float:
                value = FreeFloat(symbols[path], carrier, self)
            elif carrier is None:
                value = self.assumptions.size(symbols[path])
            else:
                value = -length_of(carrier) if parts[path].is_negative else length_of(carrier) - 1
            made.append(disguised(value))
        return made

    def _report_read(self, path: str) -> NoReturn:
        self._call.found_read.add(path)
        raise Halt(None, f"it reads `{path}`")


class FreeFloat:
    """A float as an expression over the symbols and, if it is carried, as a tensor that is computed alongside.

    Whatever this class does not provide for is done with the plain value, and ties the dry run to that value.
    """

    def __init__(self, text: str, tensor: Tensor | None, owner: StandIns) -> None:
        self.text, self.tensor, self._owner = text, tensor, owner
        self._value = evaluate(text, owner.assumptions.sizes)

    __class__ = seeming(float)
    __copy__ = __deepcopy__ = itself

    @classmethod
    def __torch_function__(cls, *call: Any, **keywords: Any) -> Any:
        """Having this makes torch accept one for any parameter. The interceptor is asked first, and takes it out."""
        return NotImplemented

    # A dict or a cache that took one as a key would keep it past the dry run.
    __hash__ = None  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        getattr(self._value, name)  # Asking for what no float has says nothing about the value.
        return getattr(self.fixed(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.fixed(), dtype)

    def __bool__(self) -> bool:
        return self.holds("{} != 0")

    def __neg__(self) -> Any:
        return self._compute(-1.0, "mul", is_reflected=False)

    def __abs__(self) -> FreeFloat:
        return FreeFloat(f"abs({self.text})", None if self.tensor is None else self.tensor.abs(), self._owner)

    def holds(self, condition: str) -> bool:
        """Whether `condition` is true with this number in place of `{}`. The dry run is tied to the answer."""
        condition = condition.replace("{}", f"({self.text})")
        answer = bool(evaluate(condition, self._owner.assumptions.sizes))
        self._owner.assumptions.assume(condition if answer else f"not ({condition})")
        return answer

    def fixed(self) -> Any:
        self.holds(f"repr({{}}) == {repr(self._value)!r}")  # As text, since 0.0 == -0.0.
        return self._value

    def _text_of(self, other: Any) -> str | None:
        if type(other) is FreeFloat:
            return other.text
        if isinstance(other, (torch.SymInt, torch.SymFloat)):
            return self._owner.size_text(other)
        if type(other) is float:
            return f"float('{other}')"
        return repr(other) if type(other) in (int, bool) else None

    def _compute(self, other: Any, name: str, is_reflected: bool) -> Any:
        if (text := self._text_of(other)) is None:
            return self._with_plain_value(other, name=name, is_reflected=is_reflected)
        order = -1 if is_reflected else 1
        text = "({}) {sign} ({})".format(*(self.text, text)[::order], sign=_ARITHMETIC[name])
        operands = [each.tensor if type(each) is FreeFloat else each for each in (self, other)[::order]]
        # With a number on its left, the operator would multiply by the reciprocal, which rounds twice.
        compute: Any = torch.div if name == "truediv" else getattr(operator, name)
        tensor = None if any(each is None for each in operands) else compute(*operands)
        try:
            result = FreeFloat(text, tensor, self._owner)
        except ArithmeticError:
            return self._with_plain_value(other, name=name, is_reflected=is_reflected)
        # For other values Python may raise or give a complex number, and a condition that raises is not met.
        return result if name not in ("truediv", "pow") or result.holds("type({}) is float") else result.fixed()

    def _compare(self, other: Any, name: str) -> Any:
        if (text := self._text_of(other)) is None:
            return self._with_plain_value(other, name=name)
        return self.holds(f"{{}} {_COMPARISONS[name]} ({text})")

    def _with_plain_value(self, *others: Any, name: str, is_reflected: bool = False) -> Any:
        if any(isinstance(other, Tensor) for other in others):
            return NotImplemented  # Python then asks the tensor, which makes it a torch call.
        others = tuple(float(other) if type(other) in (FreeFloat, *SYMBOLIC) else other for other in others)
        return getattr(self.fixed(), f"__{'r' * is_reflected}{name}__")(*others)


def _add_the_operators() -> None:
    def add(special: str, method: Callable[..., Any], **settings: Any) -> None:
        setattr(FreeFloat, f"__{special}__", lambda *operands: method(*operands, **settings))

    for name in _COMPARISONS:
        add(name, FreeFloat._compare, name=name)
    for name in (*_ARITHMETIC, "floordiv", "mod", "divmod"):
        method: Any = FreeFloat._compute if name in _ARITHMETIC else FreeFloat._with_plain_value
        add(name, method, name=name, is_reflected=False)
        add(f"r{name}", method, name=name, is_reflected=True)
    for name in ("float", "int", "round", "floor", "ceil", "trunc", "pos", "repr", "str", "format"):
        add(name, FreeFloat._with_plain_value, name=name)


_add_the_operators()


class Unread:
    """Any use of it ends the dry run."""

    __slots__ = ("_report",)

    def __init__(self, report: Callable[[], NoReturn]) -> None:
        object.__setattr__(self, "_report", report)


@functools.lru_cache(maxsize=256)
def _unread_class(kind: type) -> type[Unread]:
    """It has the special methods that `kind` has, since Python looks those up in the class."""

    def refuse(self: Unread, *args: Any, **kwargs: Any) -> NoReturn:
        object.__getattribute__(self, "_report")()
        raise AssertionError

    def look_up(self: Unread, name: str) -> Any:
        if is_asked_by("orchestrator"):
            return object.__getattribute__(self, name)
        return kind if name == "__class__" else refuse(self)

    special = {
        name for base in kind.__mro__ for name, value in vars(base).items() if name[:2] == "__" and callable(value)
    }
    methods = dict.fromkeys(special - _OF_EVERY_CLASS - {"__getattr__"}, refuse)
    made = type(kind.__name__, (Unread,), methods | {"__slots__": (), "__getattribute__": look_up})
    for pattern in (Sequence, Mapping):  # `match` asks the class itself whether it is one of these.
        if issubclass(kind, pattern):
            pattern.register(made)
    return made
