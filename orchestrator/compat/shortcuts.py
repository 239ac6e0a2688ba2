"""Work of Inductor's that takes a third of a build with free sizes and changes nothing in the library."""

import contextlib
import functools
import traceback
from collections.abc import Callable
from typing import Any

import sympy

from .patches import patched, patched_where_present


def _no_stack(summarise: Any, captured: Any) -> traceback.StackSummary:
    """Each traced node would note the Python stack, which is only ever our interpreter's."""
    return traceback.StackSummary()


def _expanding(find_stride: Any, *args: Any) -> Any:
    """An index is a polynomial in its loops' variables, and expanding it cancels all that `simplify` would."""
    with patched(sympy, "simplify", lambda simplify, expression: sympy.expand(expression)):
        return find_stride(*args)


def _once(done: list[Any], set_up: Any, handler: Any) -> None:
    """The one handler of dtypes would make its table of rules anew for every operation in every kernel."""
    if not any(handler is each for each in done):
        set_up(handler)
        done.append(handler)


_DTYPE_RULES = ("torch._inductor.dtype_propagation:DtypePropagationOpsHandler", "__init__")
_SHORTCUTS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch.utils._traceback:CapturedTraceback", "summary"): _no_stack,
    ("torch._inductor.sizevars", "stride_at"): _expanding,
    ("torch._inductor.sizevars", "simplify_index_in_vec_range"): _expanding,
}


def taken() -> contextlib.AbstractContextManager[None]:
    """A function that a release has moved costs only its shortcut."""
    return patched_where_present(_SHORTCUTS | {_DTYPE_RULES: functools.partial(_once, [])})
