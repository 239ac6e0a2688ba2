"""Operators that torch computes otherwise while it traces than in eager, and how to make it trace what eager runs.

For some operators the Python dispatcher has a formula that takes the place of ATen's kernel and of its gradient before
any tracer sees the call. And `quantile` leaves out its check of `q` for a tensor that has no values.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .releases import essential

with essential():
    from torch._decomp import decomposition_table
    from torch._decomp.decompositions import upsample_compute_output_size
    from torch._prims_common import suggest_memory_format

    _Key = torch._C.DispatchKey
    _has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key

aten = torch.ops.aten
_COMPOSITE = _Key.CompositeImplicitAutograd
_RESIZINGS = [f"{mode}{axes}d" for mode in ("upsample_nearest", "_upsample_nearest_exact") for axes in (1, 2, 3)]
_RESIZINGS += ["upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"]


def _like_image(gradient: Tensor, output_size: Any, input_size: Any, *rest: Any) -> Tensor:
    return torch.empty(input_size, dtype=gradient.dtype, device="meta", memory_format=suggest_memory_format(gradient))


# With the formulas gone these gradients are traced, and torch cannot tell their shapes, at least not on free sizes.
_GRADIENTS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(_RESIZINGS, _like_image),
    **dict.fromkeys(("hardshrink", "softshrink"), lambda gradient, values, bound: gradient * values),
    **dict.fromkeys(
        ("multi_margin_loss", "multilabel_margin_loss"), lambda gradient, scores, *rest: scores.new_empty(scores.shape)
    ),
}


class _Slot:
    """An operator's kernel for one dispatch key, as the attribute `kernel`, so that it can be patched."""

    def __init__(self, operator: Any, key: Any) -> None:
        in_cpp = functools.partial(operator._op_dk, key)
        vars(self).update(operator=operator, key=key, in_cpp=in_cpp, kernel=operator.py_kernels.get(key, in_cpp))

    def __setattr__(self, name: str, kernel: Callable[..., Any]) -> None:
        fields = vars(self)
        fields[name] = fields["operator"].py_kernels[fields["key"]] = kernel
        if kernel is fields["in_cpp"]:
            del fields["operator"].py_kernels[fields["key"]]
        fields["operator"]._dispatch_cache.clear()


@functools.cache
def replacements() -> dict[tuple[Any, str], Callable[..., Any]]:
    """The owner and the name of each function to patch, with its replacement."""
    patches: dict[tuple[Any, str], Callable[..., Any]] = {}

    def replace(operator: Any, key: Any, kernel: Callable[..., Any], *first: Any) -> None:
        patches[_Slot(operator, key), "kernel"] = lambda original, *args, **kwargs: kernel(*first, *args, **kwargs)

    operator: Any
    for operator in filter(_has_formula_for_kernel, [*decomposition_table]):
        replace(operator, _Key.Autograd, operator._op_dk, _Key.Autograd)
        if _COMPOSITE in operator.py_kernels:  # Functionalization looks for the formula there, in two ways.
            replace(operator, _COMPOSITE, operator._op_dk, _Key.Functionalize)
            patches[operator, "decompose"] = lambda original, *args, **kwargs: NotImplemented
    for name in _RESIZINGS:
        for key in (_Key.Autograd, _COMPOSITE):
            replace(getattr(aten, name).vec, key, _resize, getattr(aten, name).default)
    for name, describe in _GRADIENTS.items():
        if _Key.Meta not in (backward := getattr(aten, f"{name}_backward").default).py_kernels:
            replace(backward, _Key.Meta, describe)
    for operator in (aten.quantile.default, aten.nanquantile.default):
        replace(operator, _COMPOSITE, _checked_quantile, operator)
    for key in (_Key.Autograd, _COMPOSITE):
        patches[_Slot(aten.dropout.default, key), "kernel"] = _dropout
    return patches


def _has_formula_for_kernel(operator: Any) -> bool:
    """Batch norm's formula only chooses among ATen's operators, by what each of them writes."""
    if not isinstance(operator, torch._ops.OpOverload) or _Key.Autograd not in operator.py_kernels:
        return False
    return "batch_norm" not in operator.name() and not _has_kernel(operator.name(), _COMPOSITE)


def _resize(operator: Any, image: Tensor, size: Any, *rest: Any) -> Any:
    """What ATen's `vec` overload does, but on free sizes too."""
    *align_corners, scales = rest
    size = upsample_compute_output_size(image.shape, size, scales)
    return operator(image, size, *align_corners, *(scales or ()))


def _dropout(formula: Any, values: Tensor, p: float, train: bool) -> Any:
    """Where eager drops nothing it returns the tensor itself, and where it drops everything it draws no numbers."""
    if not train or p == 0:
        return values
    return values * 0 if p == 1 else formula(values, p, train)


def _checked_quantile(operator: Any, values: Tensor, q: Tensor, *args: Any, **kwargs: Any) -> Any:
    aten._assert_async.msg(((q >= 0) & (q <= 1)).all(), "quantile() q values must be in the range [0, 1]")
    return operator._op_dk(_COMPOSITE, values, q, *args, **kwargs)
