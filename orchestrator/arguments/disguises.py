"""Symbolic numbers that answer `isinstance` as plain ones do, so that a forward goes the way that it goes in eager."""

import sys
from typing import Any

import torch

_INSIDERS = ("torch", "orchestrator")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")
_METHODS = (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "neg", "pos", "abs", "floor", "ceil", "trunc", "round")


def is_asked_by(*packages: str) -> bool:
    """Whether the caller of the method that calls this is code of one of these packages."""
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0] in packages


def seeming(kind: type) -> Any:
    """A `__class__` that is `kind` to all but torch and Orchestrate, which must know what they have."""
    return property(lambda self: type(self) if is_asked_by(*_INSIDERS) else kind)


def itself(number: Any, memo: Any = None) -> Any:
    """A copy of a free number would note its conditions in a copy of their list."""
    return number


def disguised(number: Any) -> Any:
    kind = _DISGUISES.get(type(number))
    return kind(number.node) if kind else number


def undisguised(number: Any) -> Any:
    return type(number).__bases__[0](number.node)


def _disguise(symbolic: type, plain: type) -> type:
    def computing(name: str) -> Any:
        """What is computed from such a number is disguised too."""
        return lambda *operands: disguised(getattr(symbolic, name)(*operands))

    def comparing(name: str) -> Any:
        """A symbolic answer would not be `True` to `is`."""

        def compare(*operands: Any) -> Any:
            answer = getattr(symbolic, name)(*operands)
            return bool(answer) if type(answer) is torch.SymBool and not is_asked_by(*_INSIDERS) else answer

        return compare

    def look_up(self: Any, name: str) -> Any:
        getattr(plain, name)  # Asking for what no number has says nothing about the value.
        return getattr(plain(self), name)

    methods = {name: computing(name) for name in map("__{}__".format, _METHODS) if hasattr(symbolic, name)}
    methods |= {name: comparing(name) for name in map("__{}__".format, ("lt", "le", "gt", "ge", "eq", "ne"))}
    methods |= {"__class__": seeming(plain), "__getattr__": look_up, "__hash__": symbolic.__hash__}
    return type(symbolic.__name__, (symbolic,), methods | dict.fromkeys(("__copy__", "__deepcopy__"), itself))


_DISGUISES = {torch.SymInt: _disguise(torch.SymInt, int), torch.SymFloat: _disguise(torch.SymFloat, float)}
DISGUISED = (*_DISGUISES.values(),)
