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
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from . import graph


class Symbols:
    """The free sizes `s0`, `s1`, ..., which take the path that their `hints` lead to."""

    def __init__(self, hints: Sequence[int], device: torch.device) -> None:
        self.device = device
        self._environment = ShapeEnv(
            specialize_zero_one=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self.fake_mode = FakeTensorMode(shape_env=self._environment, allow_fallback_kernels=False)
        self.values: dict[str, Any] = {}
        self._names: dict[sympy.Symbol, sympy.Symbol] = {}
        self._texts: dict[Any, str] = {}
        for index, hint in enumerate(hints):
            name = f"s{index}"
            with self.oblivious():
                symbol = self._environment.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
            self._environment.constrain_symbol_range(
                symbol, compiler_min=1, compiler_max=torch.iinfo(torch.int64).max - 1
            )
            self.values[name] = self._environment.create_symintnode(symbol, hint=hint)
            self._names[symbol] = sympy.Symbol(name, integer=True)

    @contextlib.contextmanager
    def oblivious(self) -> Iterator[None]:
        with shape_config.patch(backed_size_oblivious=True):
            yield

    def tensor(self, description: graph.Input) -> Tensor:
        shape = [graph.evaluate(size, self.values) for size in description.shape]
        device = self.device if description.device == self.device.type else description.device
        options = {"dtype": getattr(torch, description.dtype), "device": device}
        with self.fake_mode:
            if description.strides is None:
                return torch.empty(shape, **options)
            return torch.empty_strided(shape, description.strides, **options)

    def size(self, size: Any) -> Any:
        """A plain number as it is, and a free one as its expression."""
        return size if isinstance(size, (int, float)) else self.text(size.node.expr)

    def text(self, expression: sympy.Basic) -> str:
        if expression not in self._texts:
            with sympy.evaluate(False):
                renamed = expression.xreplace(self._names)
            self._texts[expression] = PythonPrinter().doprint(renamed)
        return self._texts[expression]

    def conditions(self) -> list[str]:
        """All that has been assumed so far. The first conditions are the plainest."""
        environment = self._environment
        asserted = [check.expr for checks in environment.deferred_runtime_asserts.values() for check in checks]
        assumed = [*(guard.expr for guard in environment.guards), *asserted]
        replaced = [f"{self.text(old)} == {self.text(new)}" for old, new in environment.replacements.items()]
        return [*dict.fromkeys([*(f"{name} >= 1" for name in self.values), *map(self.text, assumed), *replaced])]
