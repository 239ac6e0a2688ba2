"""The cures: each known fault of Inductor's, with what we change to avoid it. Then the cautions, for unknown ones."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ...compat import inductor_hooks as hooks
from ...compat import python_kernels
from ..build.inductor import Site
from . import aten_calls, layouts, sums, trusted, writes

aten = torch.ops.aten
_CLAMPS = {aten.clamp_min.default: aten.maximum.default, aten.clamp_max.default: aten.minimum.default}


class Cure(NamedTuple):
    name: str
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


def _limit_first(original: Any, graph: Any, operator: Any, args: Any, kwargs: Any) -> Any:
    """Of two equal values, a generated `maximum` gives the second."""
    if operator in _CLAMPS and isinstance(args[1], (int, float)) and args[1] == 0:
        return original(graph, _CLAMPS[operator], args[::-1], kwargs)
    return original(graph, operator, args, kwargs)


def _fold_no_cast(original: Any, formula: Any, dtype: torch.dtype, *rest: Any, **keywords: Any) -> Any:
    return original(formula, dtype, *rest, **keywords) if dtype == formula.dtype else NotImplemented


def _fold_no_floats(original: Any, folder: Any, name: str, args: Any, kwargs: Any) -> Any:
    is_inexact = name != "to_dtype" and hooks.has_float_formula(args)
    return folder.fallback(name, args, kwargs) if is_inexact else original(folder, name, args, kwargs)


def _step_in_64_bits(original: Any, kernel: Any, start: Any, step: Any) -> Any:
    return original(kernel, start, f"{step}LL" if step.is_Integer else step)


def _one_type_of_mask(original: Any, condition: Any, body: Any, other: Any) -> Any:
    return original(condition, lambda: hooks.as_usual_mask(body()), other)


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
        "trusted operators",
        "Generated code differs from ATen's on some values, as in `x // 0.1`, `expm1(1e-9)` and a pool's gradient.",
        patches=_aten_unless(trusted.is_trusted),
    ),
    Cure(
        "no formulas",
        "A trace puts a formula in place of ATen's kernel, as for `interpolate` and the margin losses.",
        patches=python_kernels.replacements(),  # The tracer applies them too.
    ),
    Cure(
        "calls in full",
        "Calls of ATen lose an empty list or a number left at its default, and get a float in place of an integer.",
        patches={
            hooks.LIST_ARGUMENTS: aten_calls.list_arguments,
            hooks.WRITE_ATEN_CALL: aten_calls.keep_integers_exact,
        },
    ),
    Cure(
        "errors heeded",
        "An error of ATen's is ignored, so `x[mask] = values` does nothing if there are too few or too many values.",
        patches=dict.fromkeys(
            (hooks.WRITE_INDEX_PUT, hooks.WRITE_SCATTER, hooks.WRITE_CALL_BY_NAME), aten_calls.heed_errors
        ),
    ),
    Cure(
        "no patterns",
        "Patterns match too much: a softmax over any axis, between products of any layout, is taken for attention.",
        settings={"pattern_matcher": False},
        patches={hooks.LOAD_PATTERNS: _nothing},
    ),
    Cure(
        "no constant folding",
        "Folding constants turns `x * 0` into 0, even where x is NaN or infinite.",
        settings={"joint_graph_constant_folding": False},
    ),
    Cure(
        "copies kept",
        "A copy is dropped although its source is then overwritten, as when two buffers are swapped.",
        patches={hooks.DROP_COPIES: writes.drop_copies_unless_strided},
        passes=[writes.read_before_writing],
    ),
    Cure(
        "sound writes in place",
        "A write is made in place while the old values are still needed, as in `x[1:] = x[:-1].clone()`.",
        patches={hooks.WRITE_IN_PLACE: writes.write_in_place_where_sound},
    ),
    Cure(
        "sources computed first",
        "A write computes its values from those that it has just overwritten, as in `x.copy_((x * 2).t())`.",
        patches={hooks.LOWER_WRITE: writes.compute_before_writing},
    ),
    Cure(
        "views kept",
        "A view with gaps or overlaps is saved as a dense copy, and the backward reads that by the view's strides.",
        passes=[layouts.keep_views_among_results],
    ),
    Cure(
        "reductions over one axis",
        "A reduction that is tiled over two axes stores past its result, and in 16 bits is wrong even in full tiles.",
        patches={hooks.CHOOSE_VECTOR_AXES: _one_axis_in_reductions},
    ),
    Cure(
        "even splits",
        "A loop that is split in two loses its remainder, as in `x.repeat_interleave(9)[:50] * y`.",
        patches={hooks.SPLIT_LOOP: _split_only_evenly},
    ),
    Cure(
        "cascades",
        "A sum over a free axis adds its terms one by one however many they are, and loses digits.",
        patches={hooks.SUMS_IN_CASCADES: sums.cascade_if_free, hooks.WRITE_KERNEL: sums.with_our_cascade},
    ),
    Cure(
        "signed zeros in clamps",
        "A clamp at 0 turns -0.0 into 0.0, and so does a ReLU6.",
        patches={hooks.LOWER: _limit_first},
    ),
    Cure(
        "casts kept",
        "A cast of what is computed from `arange` is dropped, as in `arange(n).bool().long()`.",
        patches={hooks.CAST_FORMULA: _fold_no_cast},
    ),
    Cure(
        "casts rounded",
        "Before torch 2.13, what reads a value that was cast to 16 bits in the same loop gets it unrounded.",
        patches={hooks.LOWER_CAST: hooks.round_each_cast, hooks.NOTE_UNROUNDED: hooks.forget_unrounded},
    ),
    Cure(
        "floats not folded",
        "Constants are added and multiplied in float64, whatever their dtype.",
        patches={hooks.COMBINE_FORMULAS: _fold_no_floats},
    ),
    Cure(
        "lanes in 64 bits",
        "The steps between the lanes of a vector overflow 32 bits, as in `arange(n) * 1_500_000_000`.",
        patches={hooks.COUNT_IN_LANES: _step_in_64_bits},
    ),
    Cure(
        "positive dividends",
        "An index is simplified into the remainder of a negative number, and reads before the start of its tensor.",
        patches={hooks.SIMPLIFY_REMAINDER: _keep_dividend_positive},
    ),
    Cure(
        "ordered sizes",
        "A build fails where it must compare two free sizes, as for the gradient of `x.flatten()[::2]`.",
        patches={hooks.SMALLER_SIZE: _assume_the_order},
    ),
    Cure(
        "ordered strides",
        "Sorting dense strides puts a needless condition on their free sizes, and before torch 2.13 fails the build.",
        patches={hooks.ORDER_STRIDES: layouts.order_without_comparing},
    ),
    Cure(
        "one type of mask",
        "The code for padding a comparison of integers does not compile.",
        patches={hooks.COMPUTE_IF: _one_type_of_mask},
    ),
    Cure(
        "running mean",
        "The mean of a constant row is rounded, and a norm magnifies what that leaves of the row.",
        patches={hooks.VARIANCE_IN_TWO_PASSES: _nothing},
    ),
    Cure(
        "no warnings",
        "Inductor warns of complex numbers and of calls by name, and the user can change neither.",
        patches={hooks.WARN_OF_COMPLEX: _nothing, hooks.WARN_OF_CALL_BY_NAME: _nothing},
    ),
)


CAUTIONS = (
    Cure("none", ""),
    Cure(
        "no rewrites",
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
    Cure(
        "ATen's kernels",
        "The code for a trusted operator is at fault.",
        patches={
            **_aten_unless(lambda operator, args, kwargs: trusted.is_structure(operator, args)),
            hooks.CHOOSE_VECTOR_AXES: lambda original, *args: [],
        },
    ),
)
"""What a build gives up, on top of the cautions before it, after a library has failed its check."""


@contextlib.contextmanager
def applied(site: Site, level: int) -> Iterator[Site]:
    """Builds in here, at the site that this gives, have every cure and the cautions up to `CAUTIONS[level]`."""
    cures = [*CURES, *CAUTIONS[: level + 1]]
    with hooks.replaced({hook: new for cure in cures for hook, new in cure.patches.items()}):
        yield site._replace(
            settings={**site.settings, **{name: value for cure in cures for name, value in cure.settings.items()}},
            post_passes=[*site.post_passes, *(rewrite for cure in cures for rewrite in cure.passes)],
        )
