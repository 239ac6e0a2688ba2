"""A single number as an operand of a narrow tensor: a Python number, a free size or a tensor with no axes.

Eager rounds such a number to the tensor's dtype in some operators and not in others, and a library differs in which.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...compat import tracing
from ...notation import fits

if TYPE_CHECKING:
    from .tracer import Tracer

aten = torch.ops.aten
_FREE = (torch.SymInt, torch.SymFloat)
_16_BITS = (torch.float16, torch.bfloat16)
_SCALING = {
    aten.mul: aten.mul.Tensor,
    aten.mul_: aten.mul.Tensor,
    aten.div: aten.div.Tensor,
    aten.div_: aten.div.Tensor,
}
_ADDING = (aten.add, aten.add_, aten.sub, aten.sub_, aten.rsub)


def scaled_in_float32(tracer: Tracer, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """As eager does `x / n` in 16 bits, where n itself may be too large for them. None for any other operation."""
    family = operator.overloadpacket
    if family not in _SCALING or kwargs or not isinstance(args[0], Tensor) or args[0].dtype not in _16_BITS:
        return None
    tensor, factor = args
    if isinstance(factor, Tensor):
        is_wider_number = not factor.dim() and factor.is_cpu and factor.dtype != tensor.dtype
        if not is_wider_number or torch.result_type(tensor, factor) != tensor.dtype:
            return None
    elif not isinstance(factor, _FREE):
        return None
    wide = tracer.emit(_SCALING[family], tracer.emit(aten._to_copy.default, tensor, dtype=torch.float32), factor)
    if family in (aten.mul_, aten.div_):
        return tracer.emit(aten.copy_.default, tensor, wide)
    return tracer.emit(aten._to_copy.default, wide, dtype=tensor.dtype)


def round_those_that_are_added(tracer: Tracer, operator: Any, args: list[Any]) -> None:
    """On the CPU, eager rounds the number in `x - 1.7` to x's 16 bits first, so that the difference can be just 0."""
    if operator.overloadpacket not in _ADDING or not isinstance(args[0], Tensor) or type(args[1]) not in (int, float):
        return
    if args[0].dtype in _16_BITS and args[0].is_cpu:
        with tracer.paused():
            args[1] = torch.tensor(args[1], dtype=torch.float64, device="cpu").to(args[0].dtype).item()


def fix_those_that_overflow(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Make it a condition that each free size fits the dtype. One that does not is fixed, for ATen to judge."""
    tensors = (each.dtype for each in args if isinstance(each, Tensor) and each.dtype is not torch.bool)
    dtype = kwargs.get("dtype") or next(tensors, torch.bool)
    for position, (value, parameter) in enumerate(zip(args, tracing.schema_of(operator).arguments, strict=False)):
        is_operand = isinstance(value, _FREE) and str(parameter.type) in ("Tensor", "number", "Optional[number]")
        if is_operand and dtype is not torch.bool and not fits(value, dtype):
            args[position] = int(value) if isinstance(value, torch.SymInt) else float(value)
