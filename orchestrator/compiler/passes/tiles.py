"""Linear layers as sums, which Inductor turns into one loop that keeps a tile of results in registers.

MKL first copies a weight and then computes. These loops compute as the weight streams past, and read several distant
slices of it at once, which draws half as much again from memory as one stream does.

Inductor takes a second to lower such a loop. So a graph holds only a call of `product`, and each of the `WAYS` that
its calls name is lowered once for the whole library, with its sizes free. Every way takes x as (rows, inner) in float32
and the weight as (slices, width, inner), both contiguous, and returns (rows, slices * width) in float32. `routines.h`
cuts a product into blocks for the ways that are generated.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...compat import inductor
from ...notation import name_of
from ..graph import Input
from . import onednn


def by_dots(x: Tensor, weight: Tensor, lanes: int) -> Tensor:
    """A vector runs along a row of x, and along one row from each slice of the weight."""
    # With the rows in order, Inductor would transpose the sums in squares of 16, which for one row takes far longer.
    sums = [(each * x.flip(0)).sum(2) for each in weight.unsqueeze(2).float().unbind()]
    return transposed(torch.cat(sums).flip(1))


def by_panels(x: Tensor, weight: Tensor, lanes: int) -> Tensor:
    """x is one panel. A vector holds several of its rows, and is multiplied by one number from each slice."""
    parts = inductor.stored(transposed(x)).t().split(lanes)
    slices = weight.unsqueeze(2).float().unbind()
    tiles = torch.cat([(part * each).sum(2) for part in parts for each in slices])
    return transposed(tiles.view(len(parts), -1, lanes)).flatten(0, 1)


def by_onednn(x: Tensor, weight: Tensor, lanes: int) -> Tensor:
    """One product of oneDNN's."""
    return onednn.product(x, weight.flatten(0, 1).t(), padded=onednn.ROWS)


def by_slices(x: Tensor, weight: Tensor, lanes: int) -> Tensor:
    """A batch of MKL's products, one for each slice."""
    return side_by_side(torch.bmm(x.expand(len(weight), *x.shape), weight.transpose(1, 2)))


def whole(x: Tensor, weight: Tensor, lanes: int) -> Tensor:
    """One product of ATen's, in the weight's dtype."""
    return torch.mm(x.to(weight.dtype), weight.flatten(0, 1).t()).float()


def side_by_side(parts: Tensor) -> Tensor:
    """(slices, rows, width) as (rows, slices * width). `reshape` would ask whether there is only one row."""
    count, rows, width = parts.shape
    return parts.transpose(0, 1).clone(memory_format=torch.contiguous_format).view(rows, count * width)


def transposed(matrices: Tensor) -> Tensor:
    return matrices.transpose(-2, -1).clone(memory_format=torch.contiguous_format)


WAYS = {way.__name__: way for way in (by_dots, by_panels, by_onednn, by_slices, whole)}
GENERATED = ("by_dots", "by_panels")
"""The others call a library, which needs no routine unless the number of rows is free."""


class Way(NamedTuple):
    name: str
    most: int = sys.maxsize
    """It is chosen for up to this many rows."""
    panel: int = 0
    """How many rows one reading of the weight serves, or 0 for all."""


class Routine(NamedTuple):
    """One of the `WAYS`, for panels and weights of one kind."""

    way: str
    panel: int
    slices: int
    dtype: str

    @property
    def is_generated(self) -> bool:
        return self.way in GENERATED

    def inputs(self) -> list[Input]:
        x = Input("x", [self.panel or "s0", "s2"], None, "float32", "cpu")
        return [x, Input("weight", [self.slices, "s1", "s2"], None, self.dtype, "cpu")]

    def compute(self, lanes: int, x: Tensor, weight: Tensor) -> Tensor:
        return WAYS[self.way](x, weight, lanes)


def product(x: Tensor, weight: Tensor, ways: Sequence[Way]) -> Tensor:
    """The first way that takes so many rows is used. Those that are left over from its panels choose again."""
    choices = " ".join(f"{way.name},{way.panel},{len(weight)},{name_of(weight.dtype)},{way.most}" for way in ways)
    result: Tensor = OPERATOR(inductor.contiguous(x.float()), weight, choices)
    return result


def needed_for(rows: int, ways: Sequence[Way]) -> list[Way]:
    """Those of the ways that `product` uses for so many rows."""
    way = next((way for way in ways if 0 < rows <= way.most), None)
    if way is None:
        return []
    left_over = rows % way.panel if 0 < way.panel < rows else 0
    return sorted({*needed_for(left_over, ways), way}, key=ways.index)


def choices_in(text: str) -> list[tuple[Routine, int]]:
    """What `product` has written into its call: each routine, with the most rows that it is chosen for."""
    fields = [choice.split(",") for choice in text.split()]
    return [(Routine(way, int(panel), int(slices), dtype), int(most)) for way, panel, slices, dtype, most in fields]


_library = torch.library.Library("orchestrate", "FRAGMENT")
_library.define("tiled_product(Tensor x, Tensor weight, str choices) -> Tensor", tags=torch.Tag.needs_exact_strides)
_library.impl("tiled_product", lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[0] * weight.shape[1]), "Meta")
OPERATOR = torch.ops.orchestrate.tiled_product.default
"""It has no kernel: `build.routines` turns each call of it into one of `routines.h`."""
