"""Free sizes for replay, which behave as torch's symbolic ones do but need no sympy."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..notation import evaluate
from .disguises import disguised

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "mod": "%", "int_floordiv": "//", "lshift": "<<", "rshift": ">>"},
    **{"int_truediv": "/", "float_truediv": "/", "pow_by_natural": "**", "float_pow": "**"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"sym_and": "and", "sym_or": "or", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"},
}
_FUNCTIONS = {
    **{"sym_max": "max", "sym_min": "min", "abs": "abs", "neg": "-", "pos": "+", "sym_not": "not "},
    **{"sym_float": "float", "trunc": "math.trunc", "floor": "math.floor", "ceil": "math.ceil"},
    **{"sym_sqrt": "math.sqrt", "round": "round"},
}
_LARGEST_SYMBOL, _WORD = 2.0**31, 2**63


class Assumptions:
    """Hands out free sizes, and notes each time that Python code acts on the value of one.

    Code that has run with them would take the same path at any sizes that meet `conditions`. That is what lets one
    replay vouch for every length. With `plain` it hands out ints, and notes nothing.
    """

    def __init__(self, sizes: Sequence[int], plain: bool = False) -> None:
        self.sizes = sizes
        self._plain = plain
        self.conditions: dict[str, None] = {}

    def size(self, expression: str | int) -> Any:
        if isinstance(expression, int):
            return expression
        return evaluate(expression, self.sizes) if self._plain else disguised(_wrap(_Node(expression, self)))

    def assume(self, condition: str) -> None:
        self.conditions[condition] = None

    def pin(self) -> None:
        """Vouch for the present sizes only."""
        for index, size in enumerate(self.sizes):
            self.assume(f"s{index} == {size}" if type(size) is int else f"repr(s{index}) == '{size}'")


def expression_of(size: Any) -> str:
    text: str = size.node.text
    return text


def value_of(size: Any) -> Any:
    """The value of a free size, assuming nothing."""
    return size.node.value


class _Node:
    """What `torch.SymInt`, `SymFloat` and `SymBool` hand their work to. torch's own node needs sympy."""

    def __init__(self, text: str, assumptions: Assumptions) -> None:
        self.text = text
        self.value = evaluate(text, assumptions.sizes)
        self.bound: float = _LARGEST_SYMBOL if "s" in text else abs(self.value)
        """About the most that its magnitude can be."""
        self._assumptions = assumptions

    def __getattr__(self, name: str) -> Callable[..., _Node]:
        if name in _OPERATORS:
            return lambda other: self._combine(_OPERATORS[name], other)
        if name in _FUNCTIONS:
            return lambda *rest: self._apply(_FUNCTIONS[name], rest)
        raise AttributeError(name)

    def _apply(self, function: str, rest: Sequence[Any]) -> _Node:
        nodes = (self, *rest)
        result = self._make(f"{function}({', '.join(getattr(node, 'text', repr(node)) for node in nodes)})")
        result.bound = max(getattr(node, "bound", 0) for node in nodes)
        return result

    def _combine(self, sign: str, other: _Node) -> _Node:
        if sign in ("/", "//", "%") and "s" in other.text:  # Python raises at 0, where a library would not.
            self._assumptions.assume(f"({other.text}) {'!=' if other.value else '=='} 0")
        result = self._make(f"({self.text}) {sign} ({other.text})")
        result.bound = (
            math.inf if sign in ("**", "<<") else self.bound * other.bound if sign == "*" else self.bound + other.bound
        )
        if result.is_int() and result.bound >= _WORD:  # A library computes in 64 bits, and Python in any number.
            if abs(result.value) >= _WORD:
                raise OverflowError("a free number has grown past 64 bits")
            self._assumptions.assume(f"abs({result.text}) < 2**63")
        return result

    def _make(self, text: str) -> _Node:
        return _Node(text, self._assumptions)

    def wrap_int(self, value: float) -> _Node:
        return self._make(repr(value) if math.isfinite(value) else f"float('{value}')")

    def int_(self, *_: Any) -> Any:
        self._assumptions.assume(f"({self.text}) == {self.wrap_int(self.value).text}")
        return self.value

    wrap_float = wrap_bool = wrap_int
    bool_ = guard_int = guard_float = guard_bool = expect_true = int_

    def is_int(self) -> bool:
        return type(self.value) is int

    def is_float(self) -> bool:
        return type(self.value) is float

    def is_bool(self) -> bool:
        return type(self.value) is bool

    def is_constant(self) -> bool:
        return False

    is_nested_int = is_constant

    def _graph_repr(self) -> str:
        return str(self.int_())


def _wrap(node: _Node) -> Any:
    kind: Any = torch.SymInt if node.is_int() else torch.SymFloat if node.is_float() else torch.SymBool
    return kind(node)
