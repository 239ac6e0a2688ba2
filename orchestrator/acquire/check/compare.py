"""Comparing two tensors that should be equal up to rounding."""

import torch
from torch import Tensor

from ...arguments.layouts import is_dense
from ...notation import name_of

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_SAMPLED = 2**14


def is_close(found: Tensor, expected: Tensor) -> bool:
    if not has_same_form(found, expected):
        return False
    is_equal = found.dtype != torch.complex32 and torch.equal(found, expected)  # Torch has no kernel for that dtype.
    return is_equal or not outliers(found, expected).any()


def has_same_form(found: Tensor, expected: Tensor) -> bool:
    return (found.shape, found.dtype, found.device) == (expected.shape, expected.dtype, expected.device)


def outliers(found: Tensor, expected: Tensor) -> Tensor:
    """Which elements differ by more than a small share of their own size, or of a typical element's."""
    if not is_inexact(expected):
        return found != expected
    tolerance = _TOLERANCES.get(expected.dtype.to_real(), 0.25)
    found, expected = as_real(found), as_real(expected)
    allowed = expected.abs()
    allowed.add_(typical(allowed)).mul_(tolerance)
    excess = (found - expected).abs_().sub_(allowed)
    if not excess.numel() or not excess.max().isnan():
        return excess > 0
    # Only now is it worth the passes that tell which infinities and NaNs are the same on both sides.
    return ~((excess <= 0) | (found == expected) | (found.isnan() & expected.isnan()))


def typical(sizes: Tensor) -> float:
    """The median of some of these absolute values, without zeros and without the largest, which may be a mask's."""
    some = sizes.flatten()[:: sizes.numel() // _SAMPLED | 1]
    some = some[some.isfinite() & (some > 0)]
    if not some.numel():
        return 0.0
    smaller = some[some < some.max() / 2]
    return float((smaller if smaller.numel() else some).median())


def other_order(found: Tensor, expected: Tensor) -> list[int] | None:
    """The axes from the outermost in memory to the innermost, if `expected` is dense in that order and `found` not."""
    order = sorted(range(expected.dim()), key=lambda axis: -expected.stride()[axis])
    return order if is_dense(expected, order) and not is_dense(found, order) else None


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def as_real(tensor: Tensor) -> Tensor:
    """As real numbers of at least 32 bits."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def describe(found: Tensor, expected: Tensor) -> str:
    if not has_same_form(found, expected):
        return (
            f"is {name_of(found.dtype)} {[*found.shape]} where eager's is {name_of(expected.dtype)} {[*expected.shape]}"
        )
    wrong = outliers(found, expected)
    if is_inexact(expected):
        found, expected = as_real(found), as_real(expected)
    example = f"{found[wrong][0].item():.6g} for {expected[wrong][0].item():.6g}"
    return f"differs from eager's in {int(wrong.sum())} of {wrong.numel()} values, such as {example}"
