"""Making a library call ATen's own kernel for an operator, in place of code that Inductor generates."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...compat import inductor_hooks, tracing
from . import trusted

aten = torch.ops.aten
Trust = Callable[[Any, Sequence[Any], dict[str, Any]], bool]
"""Says whether code may be generated for an operator with these arguments."""

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NUMBERS = (bool, int, float, complex, *_SYMBOLIC)
_ENUMS = ("dtype", "layout", "memory_format")
"""Their defaults read as integers, but are not passed as such."""


def decompose_if(trusts: Trust) -> Callable[..., Any]:
    """A decomposition is another implementation too, so an operator that is not trusted is kept whole."""

    def decompose(original: Any, mode: Any, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator is aten.scalar_tensor.default and isinstance(args[0], complex):
            with mode:
                return _as_tensor(args[0], kwargs["dtype"], kwargs.get("device"))
        if not _is_aten(operator) or trusts(operator, args, kwargs):
            return original(mode, operator, args, kwargs)
        if callable_form := _with_tensor_for_number(operator, args, kwargs):
            with mode:
                return callable_form()
        return original(mode, operator, args, kwargs) if _cannot_be_passed(operator, args, kwargs) else NotImplemented

    return decompose


def call_aten_unless(trusts: Trust) -> Callable[..., bool]:
    def needs_aten(original: Any, node: fx.Node, *rest: Any, **keywords: Any) -> bool:
        if original(node, *rest, **keywords):
            return True
        operator = node.target
        if not _is_aten(operator) or inductor_hooks.always_calls_aten(operator):
            return False
        fakes: Any = fx.node.map_arg((node.args, node.kwargs), lambda given: given.meta.get("val"))
        args, kwargs = fakes
        if trusts(operator, args, kwargs) or _cannot_be_passed(operator, args, kwargs):
            return False
        if trusted.is_right_as_used(node) and inductor_hooks.has_lowering(operator):
            return not trusts(aten.exp.default, args[:1], {})  # Not for integers, and not at the last caution.
        if trusted.name_of(operator) in trusted.PRODUCTS:
            return not args[0].dtype.is_floating_point
        return not (trusted.name_of(operator) in trusted.DRAWS and inductor_hooks.has_lowering(operator))

    return needs_aten


def list_arguments(original: Any, writer: Any, operator: Any, args: Sequence[Any], kwargs: Any = None) -> Any:
    """The runner is passed each integer, but expects only those listed. And it takes an empty list for None."""
    if not _is_aten(operator):
        return inductor_hooks.as_the_runner_reads(original(writer, operator, args, kwargs))
    defaults = {item.name: item.default_value for item in tracing.schema_of(operator).arguments if item.kwarg_only}
    listed = {name: value for name, value in defaults.items() if value is not None and name not in _ENUMS}
    listed |= trusted.named_arguments(operator, args, kwargs or {})
    empty = {item.name for item in tracing.schema_of(operator).arguments if item.default_value == []}
    listed = {name: value for name, value in listed.items() if not (name in empty and _is_empty_list(value))}
    return inductor_hooks.as_the_runner_reads(original(writer, operator, (), listed))


def keep_integers_exact(original: Any, call: Any, wrapper: Any) -> Any:
    """The C interface passes every Scalar as a double, which would turn an integer result into a floating one."""
    if _is_aten(call.op_overload) and _takes_scalar(call.op_overload):
        inductor_hooks.call_by_name(call)
    return original(call, wrapper)


def heed_errors(original: Any, wrapper: Any, *args: Any, **keywords: Any) -> Any:
    """ATen's C functions report an error by their result, which Inductor's code drops for some of them.

    Before torch 2.13 it does so for every call by name.
    """

    def write_checked(write: Any, line: Any) -> None:
        is_bare_call = isinstance(line, str) and line.startswith("aoti_torch_")
        write(f"AOTI_TORCH_ERROR_CODE_CHECK({line.removesuffix(';')});" if is_bare_call else line)

    with inductor_hooks.replaced({(wrapper, "writeline"): write_checked}):
        return original(wrapper, *args, **keywords)


def _is_aten(operator: Any) -> bool:
    return getattr(operator, "namespace", None) == "aten"


def _takes_scalar(operator: Any) -> bool:
    return any("number" in str(argument.type) for argument in tracing.schema_of(operator).arguments)


def _cannot_be_passed(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """A library cannot hand ATen a Scalar or a float that depends on a free size.

    A call by name is described in JSON, which has no infinity or NaN, and where an empty list reads as None.
    For a Scalar that is a bool, Inductor would write Python's `True` into the C++ of such a call.
    """
    values = trusted.named_arguments(operator, args, kwargs)
    is_by_name = _takes_scalar(operator) or not inductor_hooks.has_c_function(operator)
    for argument in tracing.schema_of(operator).arguments:
        value, kind = values.get(argument.name), str(argument.type)
        if isinstance(value, _SYMBOLIC) and "int" not in kind:
            return True
        if is_by_name and (_is_not_finite(value) or (isinstance(value, bool) and "number" in kind)):
            return True
        if is_by_name and _is_empty_list(value) and argument.default_value != [] and "Optional" not in kind:
            return True
    return False


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _is_empty_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and not value


def _with_tensor_for_number(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """The same call with a tensor for its number, as in `x // 0.1`, if it needs one. Only Python can wrap a number."""
    if len(args) < 2 or isinstance(args[0], Tensor) == isinstance(args[1], Tensor):
        return None
    position = int(isinstance(args[0], Tensor))
    tensor, number = args[1 - position], args[position]
    if not isinstance(number, _NUMBERS):
        return None
    overload = tracing.schema_of(operator).overload_name
    needs_tensor = isinstance(number, (complex, *_SYMBOLIC)) or _is_not_finite(number)
    if position and needs_tensor and overload in ("Scalar", "Tensor_Scalar"):
        operator = getattr(operator.overloadpacket, overload.replace("Scalar", "Tensor"), operator)
    if str(tracing.schema_of(operator).arguments[position].type) != "Tensor":
        return None
    example: Any = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(number), number)
    dtype = torch.result_type(tensor, example)
    if tensor.dim() and dtype == tensor.dtype and dtype.is_floating_point:
        dtype = torch.float64  # With no axes it promotes nothing, and 16-bit kernels read it in full, as in eager.

    def call() -> Any:
        operands = [*args]
        operands[position] = _as_tensor(number, dtype, tensor.device)
        return operator(*operands, **kwargs)

    return call


def _as_tensor(number: Any, dtype: torch.dtype, device: torch.device | None) -> Any:
    if not dtype.is_complex:
        return aten.scalar_tensor.default(number, dtype=dtype, device=device)
    parts = (number.real, number.imag) if isinstance(number, complex) else (number, 0)
    return aten.complex.default(*(_as_tensor(part, dtype.to_real(), device) for part in parts))
