"""Comparing two tensors that should be equal up to rounding."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...arguments.layouts import is_dense
from ...notation import name_of

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_SAMPLED = 2**14
_BLOCK = 2**17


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
    found, expected = with_real_parts(found), with_real_parts(expected)
    size = typical(expected)
    parts = [_outliers(ours, eagers, size, tolerance) for ours, eagers in blocks(found, expected)]
    return torch.cat(parts).view(expected.shape)


def blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The elements of equally large tensors, a piece at a time.

    On the CPU, fresh memory for a whole copy of a decoder's logits takes several times as long as the arithmetic.
    """
    size = _BLOCK if tensors[0].is_cpu else max(tensors[0].numel(), 1)
    return zip(*(tensor.flatten().split(size) for tensor in tensors), strict=True)


def _outliers(found: Tensor, expected: Tensor, typical_size: float, tolerance: float) -> Tensor:
    found, expected = as_real(found), as_real(expected)
    allowed = expected.abs().add_(typical_size).mul_(tolerance)
    excess = (found - expected).abs_().sub_(allowed)
    if not excess.numel() or not excess.max().isnan():
        return excess > 0
    # Only now is it worth the passes that tell which infinities and NaNs are the same on both sides.
    return ~((excess <= 0) | (found == expected) | (found.isnan() & expected.isnan()))


def typical(values: Tensor) -> float:
    """The median size of some of these real values, without zeros and without the largest, which may be a mask's."""
    some = as_real(values.flatten()[:: values.numel() // _SAMPLED | 1]).abs()
    some = some[some.isfinite() & (some > 0)]
    if not some.numel():
        return 0.0
    smaller = some[some < some.max() / 2]
    return float((smaller if smaller.numel() else some).median())


def other_order(found: Tensor, expected: Tensor) -> list[int] | None:
    """The axes from the outermost in memory to the innermost, if `expected` is dense in that order and `found` not."""
    order = sorted(range(expected.dim()), key=lambda axis: -expected.stride()[axis])
    return order if is_dense(expected, order) and not is_dense(found, order) else None


def has_nan(tensor: Tensor) -> bool:
    if not is_inexact(tensor) or not tensor.numel():
        return False
    tensor = with_real_parts(tensor)
    return bool((tensor if tensor.element_size() > 1 else tensor.float()).max().isnan())  # It allocates nothing.


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def with_real_parts(tensor: Tensor) -> Tensor:
    """A complex tensor gets a last axis for its two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_real(tensor: Tensor) -> Tensor:
    """As real numbers of at least 32 bits."""
    tensor = with_real_parts(tensor)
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
