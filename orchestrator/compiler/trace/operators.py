"""The operators that need more than to be written down, for the library to do what eager does."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...compat import inductor, tracing
from ..cures.trusted import named_arguments
from . import bounds, scalars

if TYPE_CHECKING:
    from .tracer import Tracer

aten = torch.ops.aten
_MOST_UNROLLED_TERMS = 8
_BATCH_NORMS = (
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_no_training,
)


def emit_faithfully(tracer: Tracer, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    faults, family = tracer.faults, operator.overloadpacket
    if family is aten._assert_async:
        return faults.require(args[0], args[1] if args[1:] else "an assertion failed", is_read=False)
    if family is aten._linalg_check_errors:  # It returns nothing, so Inductor would drop it as dead code.
        return faults.require(tracer.emit(aten.eq.Scalar, args[0], 0), f"{args[1]} failed on this matrix")
    if family is aten._is_all_true:  # Code calls this only to raise if it is false, as distributions do.
        faults.require(args[0], "an argument is not valid, such as a distribution's")
        with tracer.paused():
            true = torch.ones((), dtype=torch.bool, device=args[0].device)
        return tracer.spell_out(true)
    if family is aten._efficientzerotensor:  # The gradient of `sgn`. It has no memory for a kernel to read.
        return tracer.emit(aten.zeros.default, *args, **kwargs)
    if operator is aten.hardtanh_backward.default and any(
        type(limit) is float and math.isinf(limit) for limit in args[2:]
    ):
        return _hardtanh_gradient(tracer, *args)
    targets = written(operator, args, kwargs)
    tracer.picks.refuse_writes(targets)
    if torch.Tag.inplace_view not in operator.tags and (view := tracer.windows.view_among(targets, args)) is not None:
        copy = tracer.emit(aten.clone.default, view)
        emit_faithfully(tracer, operator, [copy, *args[1:]], kwargs)
        tracer.windows.put(view, copy)
        return view
    bounds.note(tracer.symbols, operator, args, kwargs)
    if operator.namespace == "aten":
        faults.make_safe(operator, args, kwargs)
        if (scaled := scalars.scaled_in_float32(tracer, operator, args, kwargs)) is not None:
            return scaled
        scalars.round_those_that_are_added(tracer, operator, args)
        scalars.fix_those_that_overflow(operator, args, kwargs)
    result = tracer.emit(operator, *args, **kwargs)
    tracer.windows.note(operator, args, result)
    if operator is aten.cat.default and sum(not statically_known_true(part.numel() == 0) for part in args[0]) == 1:
        # Inductor drops such a cat, and with it the layout that later views rely on.
        return tracer.emit(aten.clone.default, result, memory_format=tracing.suggest_memory_format(result))
    if family in _BATCH_NORMS and args[0].is_cpu:
        return _laid_out_like_a_batch_norm(tracer, result[0], args[0]), *result[1:]
    if _is_short_sum(operator, args, result):
        return tracer.emit(aten.add.Tensor, result, 0.0)
    return result


def written(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    schema = tracing.schema_of(operator)
    values = named_arguments(operator, args, kwargs)
    names = [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    if "batch_norm" in schema.name and "backward" not in schema.name and values.get("training"):
        names += ["running_mean", "running_var"]  # Its schema does not say so.
    return [
        tensor for tensor in tracing.tree_leaves([values.get(name) for name in names]) if isinstance(tensor, Tensor)
    ]


def _hardtanh_gradient(tracer: Tracer, gradient: Tensor, values: Tensor, *limits: float) -> Any:
    """ATen cannot be passed an infinite limit, and generated code lets the gradient through each NaN.

    ATen's kernel does that only in some places, so it is called as well, on values that are either 0 or NaN.
    """
    within = tracer.emit(aten.hardtanh_backward.default, gradient, values, *limits)
    return tracer.emit(aten.hardtanh_backward.default, within, tracer.emit(aten.clamp.default, values, 0, 0), -1, 1)


def _laid_out_like_a_batch_norm(tracer: Tracer, result: Tensor, given: Tensor) -> Any:
    """ATen's result is contiguous or channels-last, so it can be viewed. A fake one keeps any order of the axes."""
    memory_format = tracing.suggest_memory_format(given)
    if inductor.is_known_contiguous(result, memory_format):
        return result
    return tracer.emit(aten.clone.default, result, memory_format=memory_format)


def _is_short_sum(operator: Any, args: list[Any], result: Any) -> bool:
    """Inductor adds a few terms to each other and not to 0, so negative zeros would give -0.0 for eager's 0.0."""
    if operator.overloadpacket not in (aten.sum, aten.mean) or not result.is_floating_point():
        return False
    is_short = statically_known_true(args[0].numel() <= _MOST_UNROLLED_TERMS * result.numel())
    return is_short and not tracing.schema_of(operator).is_mutable
