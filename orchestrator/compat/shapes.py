"""torch's symbolic sizes, and which of its questions about them need no condition.

Some of torch asks whether a size is 1 only to choose a layout. Any stride suits an axis of size 1, so there the general
answer is given and nothing is noted. Such a question is told by the name of the function that asks it, and only on a
release whose source we have read. On any other, every question becomes a condition, which costs a compile at worst.
"""

import contextlib
import itertools
import sys
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any

import sympy
import torch

from . import configs, releases

with releases.essential():
    from torch._dynamo.source import ConstantSource
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental import _config as shape_config
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
    from torch.utils._sympy.printers import PythonPrinter

LAYOUT_FUNCTIONS = {
    "_compute_stride",
    "_dynamic_reshape_indexer",
    "argsort_sym",
    "compute_elementwise_output_logical_to_physical_perm",
    "is_preferred_layout_as_bmm_input",
    "should_fold",
    "suggest_memory_format",
}
"""torch's Python functions that ask about sizes only to choose a layout."""
KERNEL_CHOOSERS = {"conv", "meta_conv", "meta_convolution_backward"}
"""These ask which kernel a convolution will get. The library chooses again when it runs, and checks the result."""
_LIBRARIES_CHECK_LAYOUTS = torch.__version__ >= "2.13"
# Public functions whose C++ asks about sizes only to choose a layout.
_LAYOUT_CALLS = {"linear", "matmul", "__matmul__", "einsum", "reshape", "reshape_as", "flatten", "contiguous", "grad"}
_LAYOUT_CALLS |= {"multi_head_attention_forward", "scaled_dot_product_attention", "group_norm", "layer_norm", "lstm"}
_ASSERTIONS = {"guard_or_defer_runtime_assert", "_check_with"}
# The files that only pass a question on.
_PLUMBING = ("symbolic_shapes.py", "sym_node.py", "recording.py", "torch/__init__.py")
_FRAMES_TO_SEARCH = 12
_CALLS_AN_OPERATOR = torch._ops.OpOverload.__call__.__code__


class Environment(ShapeEnv):
    """Holds the free sizes, and what torch and the model have assumed about them."""

    def __init__(self) -> None:
        with configs.at_defaults(configs.FOR_TRACING):
            super().__init__(
                specialize_zero_one=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
            )
            self.fake_mode = FakeTensorMode(shape_env=self, allow_fallback_kernels=False)
        self.call: str | None = ""
        """The torch function in progress. None while the model's own Python runs."""
        self.path: list[Any] = []
        """What that Python has branched on."""
        self._hints: dict[sympy.Symbol, sympy.Integer] = {}
        self._trusts_names = releases.is_known()

    def free_size(self, name: str, hint: int) -> tuple[sympy.Symbol, Any]:
        """A new size of at least 1, as a symbol and as a `SymInt`."""
        with oblivious():
            symbol = self.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
        self.constrain_symbol_range(symbol, compiler_min=1, compiler_max=torch.iinfo(torch.int64).max - 1)
        self._hints[symbol] = sympy.Integer(hint)
        return symbol, self.create_symintnode(symbol, hint=hint)

    def assumptions(self) -> list[Any]:
        asserted = [check.expr for checks in self.deferred_runtime_asserts.values() for check in checks]
        return [*(guard.expr for guard in self.guards), *asserted]

    def evaluate_expr(self, orig_expr: Any, hint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """torch's own method notes its answer as a condition, so whatever is answered here makes none."""
        if isinstance(orig_expr, (sympy.Rel, sympy.And, sympy.Or, sympy.Not)):
            stack = traceback.walk_stack(sys._getframe(1))
            callers = [frame.f_code for frame, _ in itertools.islice(stack, _FRAMES_TO_SEARCH)]
            answer = orig_expr.xreplace(self._hints)
            is_assertion = bool(answer) and any(code.co_name in _ASSERTIONS for code in callers)
            if not is_assertion:
                if self.call is None:
                    self.path.append(orig_expr if answer else sympy.Not(orig_expr))
                    return answer
                if self._trusts_names and self._needs_no_condition(orig_expr, answer, callers):
                    return answer
        return super().evaluate_expr(orig_expr, hint, *args, **kwargs)

    def _needs_no_condition(self, question: Any, answer: Any, callers: list[CodeType]) -> bool:
        asker = next((code for code in callers if not code.co_filename.endswith(_PLUMBING)), callers[-1])
        if asker.co_name in KERNEL_CHOOSERS and _LIBRARIES_CHECK_LAYOUTS:
            return True
        # C++ has no frame, so its question seems to come from the Python that called it.
        is_from_cpp = "/torch/_" not in asker.co_filename
        is_about_layout = (
            any(code.co_name in LAYOUT_FUNCTIONS for code in callers)
            or (is_from_cpp and self.call in _LAYOUT_CALLS)
            or (asker is _CALLS_AN_OPERATOR and _running_operator() is torch.ops.aten.reshape.default)
        )
        return is_about_layout and _answer_above_one(question) is answer


@contextlib.contextmanager
def oblivious() -> Iterator[None]:
    """Where torch's general code serves a size of 1 as well, it takes that code and assumes nothing."""
    with configs.at_defaults(configs.FOR_TRACING), shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


def as_python(expression: sympy.Basic) -> str:
    text: str = PythonPrinter().doprint(expression)
    return text


def _running_operator() -> Any:
    """From torch 2.16 a build's `reshape` asks its questions in C++, where no function's name tells what they are."""
    stack = traceback.walk_stack(sys._getframe())
    return next(frame.f_locals["self"] for frame, _ in stack if frame.f_code is _CALLS_AN_OPERATOR)


def _answer_above_one(question: Any) -> Any:
    """The answer, if it is the same for all sizes from 2."""
    above_one = {symbol: sympy.Dummy(integer=True, positive=True) + 1 for symbol in question.free_symbols}
    answer = question.xreplace(above_one)
    # Sympy sees that `a + 1 < (a + 1) * (b + 1)` only once the terms have cancelled.
    return answer.func(sympy.expand(answer.lhs - answer.rhs), 0) if isinstance(answer, sympy.Rel) else answer
