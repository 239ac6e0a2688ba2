"""Telling rounding from a fault, by measuring how far rounding alone moves each result of this graph on this sample.

A run in higher precision shows how much eager itself rounds. It seldom shows what happens when rounding tips a ReLU or
an argmax the other way, so further runs disturb the last bits of each result that a library may round otherwise. They
also fill fresh memory with another value, which shows the results that eager leaves undefined.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...compat import cuda
from ...compiler.cures import trusted
from ...compiler.graph import Caller, Graph, Operation, flatten
from . import compare, precision, runs
from .runs import Place, Results
from .samples import Sample

_MARGIN = 3
"""A library may be this many times as far from eager as rounding has been seen to move eager."""
_NEAR = 0.05
# How many units in the last place each run disturbs a result by, for 16-bit floats and for wider ones.
_DISTURBANCES = ((1, 16), (1, 64), (2, 256))
_ROUNDED_OTHERWISE = (trusted.FLOATING | trusted.PRODUCTS | {"erf", "sum"}) - {"div"}


def unexplained(
    places: list[Place], found: Results, expected: Results, plain: Results, graph: Graph, sample: Sample
) -> list[Place]:
    """Those of `places` where rounding does not explain the difference. `plain` are the graph's undisturbed results."""
    for variant in _variants(graph, sample):
        places = [
            place for place in places if not _explains(variant[place], plain[place], found[place], expected[place])
        ]
        if not places:
            break
    return places


def _explains(variant: Tensor, plain: Tensor, found: Tensor, expected: Tensor) -> bool:
    if not compare.has_same_form(found, expected) or not variant.shape == plain.shape == found.shape:
        return False
    wrong = compare.outliers(found, expected)
    if not compare.is_inexact(expected):
        return int(wrong.sum()) <= _MARGIN * int((variant != plain).sum())
    variant, plain, found, expected = map(compare.with_real_parts, (variant, plain, found, expected))
    floor, typical_size = compare.typical(expected) or 1.0, compare.typical(variant)
    count, absolute, relative = 0, 0.0, 0.0
    for is_wrong, *values in compare.blocks(wrong, variant, plain, found, expected):
        at = is_wrong.nonzero()[:, 0]
        errors, sizes = _errors(typical_size, *(each.index_select(0, at).double() for each in values))
        count += len(errors)
        absolute = math.hypot(absolute, errors.norm())
        relative = math.hypot(relative, errors.div_(sizes.add_(floor)).norm())

    def moves(is_relative: bool) -> Iterator[Tensor]:
        for moved, unmoved, reference in compare.blocks(variant, plain, expected):
            move = _finite_size(moved.double() - unmoved.double())
            yield move / (_finite_size(reference.double()) + floor) if is_relative else move

    # In absolute terms the rounding of huge values, such as a mask's, would hide a fault in the others. In relative
    # terms so would that of sums which cancel. So the errors must pass in both.
    return _is_within(absolute, count, moves(False)) and _is_within(relative, count, moves(True))


def _is_within(error: float, count: int, moves: Iterator[Tensor]) -> bool:
    """The error of `count` values is weighed against as many of the largest moves. All moves would hide a wrong row."""
    largest: list[Tensor] = []
    noise = 0.0
    for more in moves:
        largest.append(more)
        noise = math.hypot(noise, more.norm())
        if sum(map(len, largest)) > count:
            largest = [torch.cat(largest).topk(count, sorted=False).values]
            noise = float(largest[0].norm())
        if error <= _MARGIN * noise:
            return True
    return False


def _errors(typical_size: float, variant: Tensor, plain: Tensor, found: Tensor, expected: Tensor) -> tuple[Tensor, ...]:
    """The error of each of these values, and the size of eager's.

    Where only eager overflows, a library may overflow otherwise or give what the variant does, and nothing else.
    """
    if not (variant - plain).sum().isfinite():
        is_near = torch.isclose(found, variant, _NEAR, _NEAR * typical_size)
        is_undefined = (variant.isfinite() != plain.isfinite()) & (plain.isfinite() | ~found.isfinite() | is_near)
        found, expected = found[~is_undefined], expected[~is_undefined]
    return found - expected, _finite_size(expected)


def _finite_size(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0).abs_()


def _variants(graph: Graph, sample: Sample) -> Iterator[Results]:
    if not runs.draws(graph):  # Another dtype would draw other numbers.
        for widens_weights in (False, True) if precision.has_16_bits(graph) else (True,):
            with contextlib.suppress(runs.Refused):
                yield _in_higher_precision(graph, sample, widens_weights)
    for seed, (narrow_units, wide_units) in enumerate(_DISTURBANCES):
        with contextlib.suppress(runs.Refused):
            yield runs.by_aten(graph, sample, _disturbing(narrow_units, wide_units, seed, sample.device))


def _in_higher_precision(graph: Graph, sample: Sample, widens_weights: bool) -> Results:
    """In float64, or in float32 if the graph computes in 16 bits. A weight is widened only while it is in use.

    Without `widens_weights`, a product with a 16-bit weight stays in 16 bits, which takes a third of the time.
    """
    widen = functools.partial(
        precision.converted, dtypes=precision.TO_32_BITS if precision.has_16_bits(graph) else precision.TO_64_BITS
    )

    def call(operation: Operation, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if operator is torch.ops.aten.view.dtype:
            raise runs.Refused("its bits would mean something else")
        if operator.is_view:  # Whatever uses a view of a weight widens it.
            return runs.plain_call(operation, operator, args, kwargs)
        if operator is torch.ops.aten.embedding.default:
            return widen(operator(*args, **kwargs))
        if not widens_weights and (dtype := precision.narrow_dtype_of_product(operator, args)):
            return widen(operator(*precision.converted(args, {torch.float32: dtype}), **kwargs))
        return widen(
            runs.plain_call(operation, operator, widen(args), {name: widen(item) for name, item in kwargs.items()})
        )

    tensors = [widen(tensor) if index in sample.copied else tensor for index, tensor in enumerate(sample.tensors)]
    return runs.by_aten(graph, sample._replace(tensors=tensors), call)


def _disturbing(narrow_units: int, wide_units: int, seed: int, device: torch.device) -> Caller:
    generator = torch.Generator(device).manual_seed(seed)

    def call(operation: Operation, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = runs.plain_call(operation, operator, args, kwargs)
        if operator.overloadpacket in runs.UNINITIALISED:
            return result.fill_(torch.nan if compare.is_inexact(result) else 1)
        if trusted.name_of(operator) in _ROUNDED_OTHERWISE or "attention" in operation.operator:
            for tensor in flatten(result):
                if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.device == device:
                    rounding = torch.finfo(torch.float16 if _may_use_tf32(operator, tensor) else tensor.dtype)
                    size = rounding.eps * (narrow_units if rounding.bits <= 16 else wide_units)
                    change = torch.empty_like(tensor, dtype=torch.float32).uniform_(-size, size, generator=generator)
                    _disturb(tensor, change)
        return result

    return call


def _may_use_tf32(operator: Any, result: Tensor) -> bool:
    """TF32 has the digits of float16, and whether a kernel uses it depends on the layout that it is given."""
    name = trusted.name_of(operator)
    if not result.is_cuda or result.dtype != torch.float32 or name not in trusted.PRODUCTS:
        return False
    return cuda.precision()[f"TF32 in {'convolutions' if name == 'convolution' else 'products'}"] == "True"


def _disturb(tensor: Tensor, change: Tensor) -> None:
    """A sum errs in proportion to its terms, so a value near 0 moves as much as a typical one. A 0 is exact."""
    sizes = tensor.abs().nan_to_num_(0, 0)
    tensor += change.mul_(sizes.sign()).mul_(sizes.clamp_(min=compare.typical(sizes)))
