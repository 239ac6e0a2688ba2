"""A free size as an operand of a narrow tensor. A library casts it to that dtype first, and eager does not always."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...compat import tracing

if TYPE_CHECKING:
    from .tracer import Tracer

aten = torch.ops.aten
_FREE = (torch.SymInt, torch.SymFloat)
_SCALING = {
    aten.mul: aten.mul.Tensor,
    aten.mul_: aten.mul.Tensor,
    aten.div: aten.div.Tensor,
    aten.div_: aten.div.Tensor,
}


def scaled_in_float32(tracer: "Tracer", operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """As eager does `x / n` in 16 bits, where n itself may be too large for them. None for any other operation."""
    family = operator.overloadpacket
    if family not in _SCALING or kwargs or not isinstance(args[1], _FREE) or not isinstance(args[0], Tensor):
        return None
    tensor, factor = args
    if tensor.dtype not in (torch.float16, torch.bfloat16):
        return None
    wide = tracer.emit(_SCALING[family], tracer.emit(aten._to_copy.default, tensor, dtype=torch.float32), factor)
    if family in (aten.mul_, aten.div_):
        return tracer.emit(aten.copy_.default, tensor, wide)
    return tracer.emit(aten._to_copy.default, wide, dtype=tensor.dtype)


def fix_those_that_overflow(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Make it a condition that each fits the dtype. One that does not is replaced by its value, for ATen to judge."""
    tensors = (each.dtype for each in args if isinstance(each, Tensor) and each.dtype is not torch.bool)
    dtype = kwargs.get("dtype") or next(tensors, None)
    if dtype not in (torch.float16, torch.int8, torch.uint8, torch.int16, torch.int32):
        return
    limits: Any = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    for position, (value, parameter) in enumerate(zip(args, tracing.schema_of(operator).arguments, strict=False)):
        is_operand = isinstance(value, _FREE) and str(parameter.type) in ("Tensor", "number", "Optional[number]")
        if is_operand and not int(limits.min) <= value <= int(limits.max):
            args[position] = int(value) if isinstance(value, torch.SymInt) else float(value)
