"""Torch calls that are given a carried number, made with a tensor in its place.

Torch treats a Python number and a tensor with no axes alike in only some of its functions, and then only once that
tensor has the right dtype. In any other call a float is taken at its present value, which ties the executable to it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..notation import fits, limits_of
from .calls import Function, replace
from .stand_ins import FreeFloat

Make = Callable[..., Any]
"""`make(function, *args, **kwargs)` makes one torch call of the dry run."""

_SCALING = {
    "multiply",
    "divide",
    "true_divide",
    *(way + name for way in ("", "r", "i") for name in ("mul", "div", "truediv")),
}
_POWERS = {"pow", "rpow", "ipow"}
_BINARY = (
    {"add", "radd", "iadd", "sub", "rsub", "isub", "subtract", "lt", "le", "gt", "ge", "eq", "ne"} | _SCALING | _POWERS
)
# The numbers among their arguments take the dtype of the first tensor that is no mask.
_WITH_VALUES = {"clamp", "clip", "clamp_min", "clamp_max", "masked_fill", "fill", "setitem", "where", "lerp"}
# For each function that makes a tensor of numbers, the position of those among its arguments.
_MAKERS = {"tensor": 0, "as_tensor": 0, "scalar_tensor": 0, "new_tensor": 1, "full": 1, "full_like": 1, "new_full": 2}
_FREE = (FreeFloat, torch.SymInt, torch.SymFloat)


def call_with_tensors(make: Make, known: Function, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The call's result, or `NotImplemented` if it must be made with the plain values."""
    name = known.short_name.strip("_") if known.is_torchs and not known.name.startswith("aten") else ""
    if name in _MAKERS:
        return _made(make, _MAKERS[name], function, args, kwargs)
    given = [*args, *kwargs.values()]
    floats = [value for value in given if type(value) is FreeFloat]
    tensors = [value for value in given if isinstance(value, Tensor)]
    if not floats or not tensors or any(number.tensor is None for number in floats):
        return NotImplemented
    if name in _BINARY and len(args) == 2 and not kwargs:
        (number,), (tensor,) = floats, tensors
        if name in _POWERS and number.holds("abs({}) == 0.5"):  # Torch takes a root then, which differs at -inf.
            return NotImplemented
        dtype = torch.result_type(tensor, 1.0)
        if name in _SCALING and dtype.itemsize == 2 and tensor.dim():
            dtype = torch.float32  # Eager does not round the factor to 16 bits first.
    elif name in _WITH_VALUES and (name != "setitem" or type(args[2]) is FreeFloat):
        dtype = next((tensor.dtype for tensor in tensors if tensor.dtype is not torch.bool), torch.bool)
        if not dtype.is_floating_point or any(not tensor.dim() for tensor in tensors):
            return NotImplemented
    else:
        return NotImplemented
    if not all(_fits(number, dtype) for number in floats):
        return NotImplemented

    def as_tensor(value: Any) -> Any:
        if type(value) in (int, float) and name in ("clamp", "clip"):  # Both bounds are tensors, or neither.
            return make(torch.full, (), value, dtype=dtype, device="cpu")
        return _scalar(make, value, dtype) if type(value) is FreeFloat else value

    return make(function, *map(as_tensor, args), **{key: as_tensor(value) for key, value in kwargs.items()})


def fixed(arguments: Any) -> Any:
    """With the present value of each free float, which ties the dry run to it."""
    return replace(arguments, FreeFloat, FreeFloat.fixed)


def _made(make: Make, position: int, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make the tensor with 1 for each free number, which settles its shape and dtype, and then put those in."""
    if len(args) <= position or kwargs.get("requires_grad") or "out" in kwargs:
        return NotImplemented
    numbers = {id(each): each for each in _flatten(args[position]) if isinstance(each, _FREE)}.values()
    if not numbers or any(type(number) is FreeFloat and number.tensor is None for number in numbers):
        return NotImplemented

    def filled(choose: Callable[[Any], Any]) -> Tensor:
        tensor: Tensor = make(function, *args[:position], _map(args[position], choose), *args[position + 1 :], **kwargs)
        return tensor

    def one(value: Any) -> Any:
        return value if not isinstance(value, _FREE) else 1 if isinstance(value, torch.SymInt) else 1.0

    result = filled(one)
    if not all(_fits(number, result.dtype) for number in numbers):
        return NotImplemented
    for number in numbers:
        is_here = make(torch.ne, filled(lambda value: int(value is number)), 0)  # noqa: B023
        result = make(torch.where, is_here, _scalar(make, number, result.dtype), result)
    return result


def _fits(number: Any, dtype: torch.dtype) -> bool:
    """Where it does not, eager raises, or takes the number otherwise than a cast does."""
    if dtype is torch.bool:
        return False
    if type(number) is FreeFloat:
        lowest, highest = limits_of(dtype)
        return number.holds(f"{lowest} <= {{}} <= {highest}")
    return fits(number, dtype)


def _scalar(make: Make, number: Any, dtype: torch.dtype) -> Tensor:
    if type(number) is FreeFloat:
        tensor = number.tensor
    else:
        widest = torch.int64 if isinstance(number, torch.SymInt) else torch.float64
        tensor = make(torch.full, (), number, dtype=widest, device="cpu")
    cast: Tensor = make(Tensor.to, tensor, dtype)
    return cast


def _flatten(data: Any) -> list[Any]:
    return [item for part in data for item in _flatten(part)] if isinstance(data, (list, tuple)) else [data]


def _map(data: Any, change: Callable[[Any], Any]) -> Any:
    return [_map(part, change) for part in data] if isinstance(data, (list, tuple)) else change(data)
