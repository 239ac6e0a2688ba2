"""Symbolic numbers that answer `isinstance` as plain ones do, so that a forward goes the way that it goes in eager."""

import sys
from typing import Any

import torch

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")
_METHODS = (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "neg", "pos", "abs", "floor", "ceil", "trunc", "round")


def is_asked_by(*packages: str) -> bool:
    """Whether the caller of the method that calls this is code of one of these packages."""
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0] in packages


def seeming(kind: type) -> Any:
    """A `__class__` that is `kind` to all but torch and Orchestrate, which must know what they have."""
    return property(lambda self: type(self) if is_asked_by("torch", "orchestrator") else kind)


def disguised(number: Any) -> Any:
    kind = _DISGUISES.get(type(number))
    return kind(number.node) if kind else number


def undisguised(number: Any) -> Any:
    return type(number).__bases__[0](number.node)


def _disguise(symbolic: type, plain: type) -> type:
    """What is computed from such a number is disguised too."""

    def keeping(name: str) -> Any:
        return lambda *operands: disguised(getattr(symbolic, name)(*operands))

    methods = {name: keeping(name) for name in map("__{}__".format, _METHODS) if hasattr(symbolic, name)}
    return type(symbolic.__name__, (symbolic,), {"__class__": seeming(plain), **methods})


_DISGUISES = {torch.SymInt: _disguise(torch.SymInt, int), torch.SymFloat: _disguise(torch.SymFloat, float)}
DISGUISED = (*_DISGUISES.values(),)
