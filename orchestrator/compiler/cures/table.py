"""The cures: each known fault of Inductor's, with what we change to avoid it. Then the cautions, for unknown ones."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ...compat import inductor_hooks as hooks
from ...compat import python_kernels
from ..build.inductor import Site
from . import aten_calls, layouts, trusted, writes

_LONGEST_PLAIN_SUM = 4096
"""Inductor's own limit where sizes are fixed."""


class Cure(NamedTuple):
    fault: str
    settings: Mapping[str, Any] = {}
    """Inductor options."""
    patches: Mapping[hooks.Hook, Callable[..., Any]] = {}
    passes: Sequence[Callable[[fx.Graph], None]] = ()


def _nothing(original: Any, *args: Any, **kwargs: Any) -> None:
    pass


def _one_axis_in_reductions(original: Any, selector: Any, bodies: Any, sizes: Any, *rest: Any) -> Any:
    axes = original(selector, bodies, sizes, *rest)
    return axes[-1:] if any(reduced for _, reduced in sizes) else axes


def _split_only_evenly(original: Any, scheduling: Any, nodes: Any) -> Any:
    return original(scheduling, nodes) if hooks.divides_loops_evenly(nodes) else nodes


def _cascade_if_it_may_be_long(original: Any, kernel: Any, kind: str, dtype: torch.dtype, *rest: Any) -> Any:
    """A cascade allocates memory for each result, so a free number of short sums, as in a softmax, does without."""
    if kind == "sum" and dtype == torch.float32:
        results, terms = hooks.sizes_of_reduction(kernel)
        if terms.free_symbols and (not results.free_symbols or hooks.as_traced(terms) > _LONGEST_PLAIN_SUM):
            return True
    return original(kernel, kind, dtype, *rest)


def _fold_no_cast(original: Any, formula: Any, dtype: torch.dtype, *rest: Any, **keywords: Any) -> Any:
    return original(formula, dtype, *rest, **keywords) if dtype == formula.dtype else NotImplemented


def _fold_no_floats(original: Any, folder: Any, name: str, args: Any, kwargs: Any) -> Any:
    is_inexact = name != "to_dtype" and hooks.has_float_formula(args)
    return folder.fallback(name, args, kwargs) if is_inexact else original(folder, name, args, kwargs)


def _step_in_64_bits(original: Any, kernel: Any, start: Any, step: Any) -> Any:
    return original(kernel, start, f"{step}LL" if step.is_Integer else step)


def _keep_dividend_positive(original: Any, dividend: Any, *rest: Any) -> Any:
    simpler = original(dividend, *rest)
    return None if dividend.is_Add and hooks.may_have_negative_dividend(simpler) else simpler


def _assume_the_order(original: Any, sizes: Any, first: Any, second: Any) -> Any:
    try:
        return original(sizes, first, second)
    except TypeError:
        return first if sizes.evaluate_expr(first <= second) else second  # The answer becomes a condition.


def _plain_constant(original: Any, loop: Any, value: Any, dtype: torch.dtype) -> Any:
    """A variance gives its count as a formula, which only the propagation of constants would turn into a number."""
    return original(loop, int(value) if getattr(value, "is_Integer", False) else value, dtype)


def _aten_unless(trusts: aten_calls.Trust) -> dict[hooks.Hook, Callable[..., Any]]:
    return {hooks.DECOMPOSE: aten_calls.decompose_if(trusts), hooks.NEEDS_ATEN: aten_calls.call_aten_unless(trusts)}


CURES = (
    Cure(
        "Generated code differs from ATen's on some values, as in `x // 0.1`, `expm1(1e-9)` and a pool's gradient.",
        patches=_aten_unless(trusted.is_trusted),
    ),
    Cure(
        "A trace puts a formula in place of ATen's kernel, as for `interpolate` and the margin losses.",
        patches=python_kernels.replacements(),  # The tracer applies them too.
    ),
    Cure(
        "Calls of ATen lose an empty list or a number left at its default, and get a float in place of an integer.",
        patches={
            hooks.LIST_ARGUMENTS: aten_calls.list_arguments,
            hooks.WRITE_ATEN_CALL: aten_calls.keep_integers_exact,
        },
    ),
    Cure(
        "Patterns match too much: a softmax over any axis, between products of any layout, is taken for attention.",
        settings={"pattern_matcher": False},
        patches={hooks.LOAD_PATTERNS: _nothing},
    ),
    Cure(
        "Folding constants turns `x * 0` into 0, even where x is NaN or infinite.",
        settings={"joint_graph_constant_folding": False},
    ),
    Cure(
        "A copy is dropped although its source is then overwritten, as when two buffers are swapped.",
        patches={hooks.DROP_COPIES: writes.drop_copies_unless_strided},
        passes=[writes.read_before_writing],
    ),
    Cure(
        "A write is made in place while the old values are still needed, as in `x[1:] = x[:-1].clone()`.",
        patches={hooks.WRITE_IN_PLACE: writes.write_in_place_where_sound},
    ),
    Cure(
        "A view with gaps or overlaps is saved as a dense copy, and the backward reads that by the view's strides.",
        passes=[layouts.keep_views_among_results],
    ),
    Cure(
        "A reduction that is tiled over two axes stores past the end of its result, which can abort the process.",
        patches={hooks.CHOOSE_VECTOR_AXES: _one_axis_in_reductions},
    ),
    Cure(
        "A loop that is split in two loses its remainder, as in `x.repeat_interleave(9)[:50] * y`.",
        patches={hooks.SPLIT_LOOP: _split_only_evenly},
    ),
    Cure(
        "A sum over a free axis adds its terms one by one however many they are, and loses digits.",
        patches={hooks.SUMS_IN_CASCADES: _cascade_if_it_may_be_long},
    ),
    Cure(
        "A cast of what is computed from `arange` is dropped, as in `arange(n).bool().long()`.",
        patches={hooks.CAST_FORMULA: _fold_no_cast},
    ),
    Cure(
        "Constants are added and multiplied in float64, whatever their dtype.",
        patches={hooks.COMBINE_FORMULAS: _fold_no_floats},
    ),
    Cure(
        "The steps between the lanes of a vector overflow 32 bits, as in `arange(n) * 1_500_000_000`.",
        patches={hooks.COUNT_IN_LANES: _step_in_64_bits},
    ),
    Cure(
        "An index is simplified into the remainder of a negative number, and reads before the start of its tensor.",
        patches={hooks.SIMPLIFY_REMAINDER: _keep_dividend_positive},
    ),
    Cure(
        "A build fails where it must compare two free sizes, as for the gradient of `x.flatten()[::2]`.",
        patches={hooks.SMALLER_SIZE: _assume_the_order},
    ),
    Cure(
        "The mean of a constant row is rounded, and a norm magnifies what that leaves of the row.",
        patches={hooks.VARIANCE_IN_TWO_PASSES: _nothing},
    ),
    Cure(
        "Inductor warns of complex numbers and of calls by name, and the user can change neither.",
        patches={hooks.WARN_OF_COMPLEX: _nothing, hooks.WARN_OF_CALL_BY_NAME: _nothing},
    ),
)


class Caution(NamedTuple):
    """What a build gives up, on top of the cautions before it, after a library has failed its check."""

    name: str
    cure: Cure


CAUTIONS = (
    Caution("none", Cure("")),
    Caution(
        "no rewrites",
        Cure(
            "A rewrite of the graph or of its loops is at fault.",
            settings={
                "layout_optimization": False,
                "constant_and_index_propagation": False,
                "inplace_buffers": False,
                "max_fusion_size": 1,
                "max_autotune": False,
            },
            patches={
                hooks.MAKE_CONSTANT: _plain_constant,
                hooks.DROP_COPIES: _nothing,
                hooks.WRITE_IN_PLACE: _nothing,
                hooks.CHOOSE_VECTOR_AXES: lambda original, *args: original(*args)[-1:],
            },
        ),
    ),
    Caution(
        "ATen's kernels",
        Cure(
            "The code for a trusted operator is at fault.",
            patches={
                **_aten_unless(lambda operator, args, kwargs: trusted.is_structure(operator, args)),
                hooks.CHOOSE_VECTOR_AXES: lambda original, *args: [],
            },
        ),
    ),
)


@contextlib.contextmanager
def applied(site: Site, level: int) -> Iterator[Site]:
    """Builds in here, at the site that this gives, have every cure and the cautions up to `CAUTIONS[level]`."""
    cures = [*CURES, *(caution.cure for caution in CAUTIONS[: level + 1])]
    with hooks.replaced({hook: new for cure in cures for hook, new in cure.patches.items()}):
        yield site._replace(
            settings={**site.settings, **{name: value for cure in cures for name, value in cure.settings.items()}},
            post_passes=[*site.post_passes, *(rewrite for cure in cures for rewrite in cure.passes)],
        )
