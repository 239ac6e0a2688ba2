"""The operators that need more than to be written down, for the library to do what eager does."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...compat import tracing
from ..cures.trusted import named_arguments
from ..graph import flatten
from . import free_scalars

if TYPE_CHECKING:
    from .tracer import Tracer

aten = torch.ops.aten


def emit_faithfully(tracer: "Tracer", operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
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
    if family in (aten.squeeze, aten.squeeze_):
        _note_squeezed_sizes(*args)
    if family is aten._scaled_dot_product_cudnn_attention:
        _note_lengths_for_cudnn(tracer, named_arguments(operator, args, kwargs))
    if family in (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter):
        _note_strided_bounds(named_arguments(operator, args, kwargs), args[0])
    if family in (aten.index_put, aten.index_put_, aten._index_put_impl_):
        _note_mask_sizes(*args[:2])
    if family is aten.select:
        _note_index_bounds(*args)
    if family is aten.slice:
        _note_slice_bounds(*args, **kwargs)
    tracer.picks.refuse_writes(written(operator, args, kwargs))
    if operator.namespace == "aten":
        faults.make_safe(operator, args, kwargs)
        if (scaled := free_scalars.scaled_in_float32(tracer, operator, args, kwargs)) is not None:
            return scaled
        free_scalars.fix_those_that_overflow(operator, args, kwargs)
    result = tracer.emit(operator, *args, **kwargs)
    if operator is aten.cat.default and sum(not statically_known_true(part.numel() == 0) for part in args[0]) == 1:
        # Inductor drops such a cat, and with it the layout that later views rely on.
        return tracer.emit(aten.clone.default, result, memory_format=tracing.suggest_memory_format(result))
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


def _note_squeezed_sizes(tensor: Tensor, axes: int | list[int] | None = None) -> None:
    """Squeezing differs at size 1, yet torch records no condition for it. Evaluating the comparison makes it do so."""
    if tensor.dim():
        for axis in range(tensor.dim()) if axes is None else flatten(axes):
            if not statically_known_true(tensor.shape[axis] != 1):
                bool(tensor.shape[axis] == 1)


def _note_lengths_for_cudnn(tracer: "Tracer", arguments: dict[str, Any]) -> None:
    """torch has chosen this kernel since there are several keys, and with dropout several queries.

    Inside attention, its question passed for one about layout, which leaves no condition. So it is asked again.
    """
    with tracer.symbols.inside("cuDNN"):
        for name in ("key", "query") if arguments.get("dropout_p") else ("key",):
            bool(arguments[name].shape[2] == 1)


def _note_index_bounds(tensor: Tensor, axis: int, index: Any) -> None:
    """Torch takes it on trust that a free index lies within its axis, and a library would read past the tensor."""
    size = tensor.shape[axis] if tensor.dim() else 0
    if not (index < size if index >= 0 else -index <= size):
        raise IndexError(f"index {index} is out of bounds for dimension {axis} with size {size}")


def _note_strided_bounds(arguments: dict[str, Any], tensor: Tensor) -> None:
    """At a smaller free size the view could reach past the tensor's memory. One that does already fixes the size."""
    length: Any = tensor.untyped_storage().nbytes() // tensor.element_size()
    offset = arguments.get("storage_offset")
    steps = zip(arguments["size"], arguments["stride"], strict=True)
    last = (tensor.storage_offset() if offset is None else offset) + sum((size - 1) * stride for size, stride in steps)
    if not last < length:
        int(length)


def _note_mask_sizes(tensor: Tensor, indices: Sequence[Tensor | None]) -> None:
    """Torch compares a mask with the axes that it covers only when both are real."""
    axis = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        covered = index.shape if index is not None and is_mask else tensor.shape[axis : axis + 1]
        if any(mine != its for mine, its in zip(covered, tensor.shape[axis:], strict=False)):
            raise IndexError("the shape of a mask does not match that of the tensor which it indexes")
        axis += len(covered)


def _note_slice_bounds(tensor: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> None:
    """Inductor cannot write to a slice unless it knows on which side of the axis's ends each bound lies."""
    size, bounds = tensor.shape[dim], []
    for bound, default in ((start, 0), (end, size)):
        if bound is None or statically_known_true(bound == sys.maxsize):
            bounds.append(default)
        else:
            bounds.append(min(bound, size) if bound >= 0 else max(bound + size, 0))
    bool(bounds[1] >= bounds[0])
