"""How dtypes and free sizes are written as text, and read back. Both the compiler and the loading side use this.

The free axes of a call are the symbols `s0`, `s1`, ... Sizes and conditions that depend on them are stored as Python
expressions. Those come from the cache, whose writers can run code in this process anyway.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

# The built-in `max` and `min` would compare two symbolic sizes, and so tie a graph to the outcome.
_NAMESPACE = {"math": math, "torch": torch, "max": torch.sym_max, "min": torch.sym_min}


def name_of(value: torch.dtype | torch.layout | torch.memory_format) -> str:
    """The name under which `torch` holds the value, as in "float32"."""
    return str(value).removeprefix("torch.")


def limits_of(dtype: torch.dtype) -> tuple[Any, Any]:
    limits: Any = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    return limits.min, limits.max


def fits(size: Any, dtype: torch.dtype) -> bool:
    """Whether `dtype` has room for a free size. For a narrow dtype, the answer becomes a condition on that size."""
    lowest, highest = limits_of(dtype)
    return bool(highest >= torch.iinfo(torch.int64).max or int(lowest) <= size <= int(highest))


def evaluate(expression: int | str, sizes: Sequence[Any]) -> Any:
    """The value of `expression` where `s0`, `s1`, ... are `sizes`, which may be plain or symbolic."""
    return expression if isinstance(expression, int) else _as_function(expression, len(sizes))(*sizes)


def conjunction(conditions: Iterable[str]) -> str:
    return " and ".join(f"({condition})" for condition in conditions) or "True"


def first_broken(conditions: Iterable[str], sizes: Sequence[int]) -> str | None:
    return next((condition for condition in conditions if not is_met(condition, sizes)), None)


def is_met(condition: str, sizes: Sequence[Any]) -> bool:
    """One that divides by zero or overflows is not."""
    try:
        return bool(evaluate(condition, sizes))
    except ArithmeticError:
        return False


@functools.lru_cache(maxsize=4096)
def _as_function(expression: str, count: int) -> Callable[..., Any]:
    symbols = ", ".join(f"s{index}" for index in range(count))
    # With this file's name, a dry run does not take the function for the model's code.
    function: Callable[..., Any] = eval(compile(f"lambda {symbols}: {expression}", __file__, "eval"), _NAMESPACE)
    return function
