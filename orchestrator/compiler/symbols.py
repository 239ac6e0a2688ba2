"""Fake tensors with free sizes, and the conditions that torch comes to assume about them.

By default torch assumes that a free size is at least 2, and is silently wrong at 1. Here a size starts at 1 and is
"oblivious": where the general code serves 1 as well, torch takes it, and where it does not, a condition is noted.
Some of torch still asks whether a size is 1 only to choose a layout. Any stride suits an axis of size 1, so there the
general answer is given and nothing is noted. A question that is not known to be of that kind costs a compile at worst.
"""

import contextlib
import itertools
import sys
import traceback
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

from ..notation import evaluate
from . import graph

# Python functions of torch, and public ones whose C++ does so, that ask about sizes only to choose a layout.
_LAYOUT_FUNCTIONS = {
    "_compute_stride",
    "_dynamic_reshape_indexer",
    "argsort_sym",
    "should_fold",
    "suggest_memory_format",
}
_LAYOUT_FUNCTIONS |= {"are_strides_like_channels_last", "compute_elementwise_output_logical_to_physical_perm"}
_LAYOUT_CALLS = {"linear", "matmul", "__matmul__", "einsum", "reshape", "reshape_as", "flatten", "contiguous", "grad"}
_LAYOUT_CALLS |= {"multi_head_attention_forward", "scaled_dot_product_attention", "group_norm", "layer_norm", "lstm"}
_KERNEL_CHOOSERS = {"conv", "meta_conv", "meta_convolution_backward"}
_PLUMBING = ("symbolic_shapes.py", "sym_node.py", "recording.py", "torch/__init__.py")


class _Environment(ShapeEnv):
    call: str | None = ""
    """The torch function in progress. None while the model's own Python runs."""
    hints: dict[sympy.Symbol, sympy.Integer]
    path: list[Any]
    """What that Python has branched on."""

    def evaluate_expr(self, orig_expr: Any, hint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(orig_expr, (sympy.Rel, sympy.And, sympy.Or, sympy.Not)):
            frames = [frame.f_code for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(1)), 12)]
            names = {code.co_name for code in frames}
            asker = next((code for code in frames if not code.co_filename.endswith(_PLUMBING)), frames[-1])
            answer = orig_expr.xreplace(self.hints)
            is_assertion = bool(answer) and not names.isdisjoint(("guard_or_defer_runtime_assert", "_check_with"))
            if not is_assertion:
                if self.call is None:
                    self.path.append(orig_expr if answer else sympy.Not(orig_expr))
                    return answer
                is_from_cpp = "/torch/_" not in asker.co_filename and asker.co_name != "_note_squeezed_sizes"
                is_layout = names & _LAYOUT_FUNCTIONS or (is_from_cpp and self.call in _LAYOUT_CALLS)
                if asker.co_name in _KERNEL_CHOOSERS or (is_layout and _above_one(orig_expr) is answer):
                    return answer
        return super().evaluate_expr(orig_expr, hint, *args, **kwargs)


def _above_one(question: Any) -> Any:
    """The answer, if it is the same for all sizes from 2."""
    return question.xreplace({symbol: sympy.Dummy(integer=True, positive=True) + 1 for symbol in question.free_symbols})


class Symbols:
    """The free sizes `s0`, `s1`, ..., which take the path that their `hints` lead to."""

    def __init__(self, hints: Sequence[int], device: torch.device) -> None:
        self.device = device
        self._environment = _Environment(
            specialize_zero_one=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self._environment.path, self._environment.hints = [], {}
        self.fake_mode = FakeTensorMode(shape_env=self._environment, allow_fallback_kernels=False)
        self.values: list[Any] = []
        self._names: dict[sympy.Symbol, sympy.Symbol] = {}
        self._texts: dict[Any, str] = {}
        for index, hint in enumerate(hints):
            name = f"s{index}"
            with self.oblivious():
                symbol = self._environment.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
            self._environment.constrain_symbol_range(
                symbol, compiler_min=1, compiler_max=torch.iinfo(torch.int64).max - 1
            )
            self.values.append(self._environment.create_symintnode(symbol, hint=hint))
            self._environment.hints[symbol] = sympy.Integer(hint)
            self._names[symbol] = sympy.Symbol(name, integer=True)

    @contextlib.contextmanager
    def oblivious(self) -> Iterator[None]:
        with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            yield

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
            return torch.empty_strided(shape, description.strides, **options)

    def size(self, size: Any) -> Any:
        """A plain number as it is, and a free one as its expression."""
        return size if isinstance(size, (int, float)) else self.text(size.node.expr)

    def text(self, expression: sympy.Basic) -> str:
        if expression not in self._texts:
            if not expression.free_symbols <= self._names.keys():
                raise ValueError("torch cannot tell the size of a result from the free sizes")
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
        return [
            *dict.fromkeys([*(f"{name} >= 1" for name in self._names.values()), *map(self.text, assumed), *replaced])
        ]
