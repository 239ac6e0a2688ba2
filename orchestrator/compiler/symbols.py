"""Fake tensors with free sizes, and the conditions that torch comes to assume about them.

By default torch assumes that a free size is at least 2, and is silently wrong at 1. Here a size starts at 1 and is
"oblivious": where the general code serves 1 as well, torch takes it, and where it does not, a condition is noted.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from ..compat import shapes
from ..notation import evaluate
from . import graph


class Symbols:
    """The free sizes `s0`, `s1`, ..., which take the path that their `hints` lead to."""

    def __init__(self, hints: Sequence[int], device: torch.device) -> None:
        self.device = device
        self._environment = shapes.Environment()
        self.fake_mode = self._environment.fake_mode
        self.values: list[Any] = []
        self._names: dict[sympy.Symbol, sympy.Symbol] = {}
        self._texts: dict[Any, str] = {}
        for index, hint in enumerate(hints):
            symbol, value = self._environment.free_size(f"s{index}", hint)
            self.values.append(value)
            self._names[symbol] = sympy.Symbol(f"s{index}", integer=True)

    def oblivious(self) -> contextlib.AbstractContextManager[None]:
        """Whatever computes with the free sizes must run in here."""
        return shapes.oblivious()

    @contextlib.contextmanager
    def inside(self, call: str | None) -> Iterator[None]:
        """Say which torch function asks from now on, or with None that the model's own Python does."""
        outer, self._environment.call = self._environment.call, call
        try:
            yield
        finally:
            self._environment.call = outer

    def path(self) -> list[str]:
        """The conditions under which the model's Python takes the branches that it took. The graph needs none."""
        return [*dict.fromkeys(map(self.text, self._environment.path))]

    def tensor(self, description: graph.Input) -> Tensor:
        shape = [evaluate(size, self.values) for size in description.shape]
        device = self.device if description.device == self.device.type else description.device
        options = {"dtype": getattr(torch, description.dtype), "device": device}
        with self.fake_mode:
            if description.strides is None:
                return torch.empty(shape, **options)
            strides = [evaluate(stride, self.values) for stride in description.strides]
            return torch.empty_strided(shape, strides, **options)

    def size(self, size: Any) -> Any:
        """A plain number as it is, and a free one as its expression."""
        return size if isinstance(size, (int, float)) else self.text(size.node.expr)

    def text(self, expression: sympy.Basic) -> str:
        if expression not in self._texts:
            if not expression.free_symbols <= self._names.keys():
                raise ValueError("torch cannot tell the size of a result from the free sizes")
            with sympy.evaluate(False):
                renamed = expression.xreplace(self._names)
            self._texts[expression] = shapes.as_python(renamed)
        return self._texts[expression]

    def conditions(self) -> list[str]:
        """All that has been assumed so far. The first conditions are the plainest."""
        positive = [f"{name} >= 1" for name in self._names.values()]
        assumed = [*map(self.text, self._environment.assumptions())]
        replaced = [f"{self.text(old)} == {self.text(new)}" for old, new in self._environment.replacements.items()]
        return [*dict.fromkeys(positive + assumed + replaced)]
