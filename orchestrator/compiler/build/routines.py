"""The calls of routines in a generated wrapper, and the C++ of `routines.h` that takes their place."""

import re
from collections.abc import Iterable, Mapping

from ..passes import attention, tiles
from . import prefetch

Routine = tiles.Routine | attention.Routine
"""A function that depends on no model, and is lowered once for all the calls of it."""

_PRODUCT = re.compile(r'aoti_torch_cpu_tiled_product\((?P<operands>.*), "(?P<choices>[^"]*)"')
_ATTENTION = re.compile(r"aoti_torch_cpu_tiled_attention\((?P<operands>.*), (?P<depth>\d+)L*(?=, &)")


def called_in(wrapper: str) -> list[Routine]:
    products = [routine for call in _PRODUCT.finditer(wrapper) for routine, _ in tiles.choices_in(call["choices"])]
    return [*products, *(attention.Routine(int(call["depth"])) for call in _ATTENTION.finditer(wrapper))]


def in_order_of_cost(routines: Iterable[Routine]) -> list[Routine]:
    """Each once. Attention takes the longest to lower."""
    return sorted(dict.fromkeys(routines), key=lambda routine: isinstance(routine, attention.Routine))


def tuned(routine: Routine, kernels: str) -> str:
    """A generated routine's kernels, with what Inductor has no option for."""
    if isinstance(routine, tiles.Routine):
        return prefetch.with_hints(kernels)
    # Torch's own attention uses this `exp` too: it is inlined, and right to six digits.
    return kernels.replace(".exp()", ".exp_u20()")


def with_calls(wrapper: str, numbers: Mapping[Routine, int]) -> str:
    """`numbers` says which piece of the library each routine is."""

    def way(routine: tiles.Routine, most: int) -> str:
        if routine.is_generated:
            return f"{{{most}, {routine.panel}, &Routine::run_piece<{numbers[routine]}>}}"
        return f"{{{most}, 0, nullptr, library_product<{numbers[routine]}>}}"

    def product(call: re.Match[str]) -> str:
        ways = ", ".join(way(*choice) for choice in tiles.choices_in(call["choices"]))
        return f"tiled_product({{{ways}}}, {call['operands']}"

    def attend(call: re.Match[str]) -> str:
        number = numbers[attention.Routine(int(call["depth"]))]
        return f"tiled_attention(&Routine::run_piece<{number}>, {attention.BLOCK}, {call['operands']}"

    return _ATTENTION.sub(attend, _PRODUCT.sub(product, wrapper))
