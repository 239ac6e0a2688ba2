"""Linear layers as sums, which Inductor turns into one loop that keeps a tile of results in registers.

MKL first copies a weight and then computes. These loops compute as the weight streams past, and read several distant
slices of it at once, which draws half as much again from memory as one stream does.

Inductor takes a second to lower such a loop. So a graph holds only a call of `product`, and each of the `WAYS` that
its calls name is lowered once for the whole library, with all sizes free. Every way takes x as (rows, inner) in float32
and the weight as (slices, width, inner), both contiguous, and returns (rows, slices * width) in float32.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...compat import inductor
from ...notation import name_of
from . import onednn

PANEL = 16
"""How many rows of x one reading of the weight serves."""
WIDE_PANEL = 64
"""The same, where a tile is four of AVX-512's vectors by four slices."""


def by_dots(x: Tensor, weight: Tensor, lanes: int) -> Tensor:
    """A vector runs along a row of x, and along one row from each slice of the weight."""
    sums = [(each * x).sum(2) for each in weight.unsqueeze(2).float().unbind()]
    return torch.cat(sums).t().clone(memory_format=torch.contiguous_format)


def by_panels(x: Tensor, weight: Tensor, lanes: int, panel: int = PANEL) -> Tensor:
    """A vector holds several rows of x, and is multiplied by one number from each slice of the weight."""
    (rows, inner), columns = x.shape, weight.shape[0] * weight.shape[1]
    panels = (rows + panel - 1) // panel
    padded = inductor.stored(torch.constant_pad_nd(x, [0, 0, 0, panels * panel - rows])).view(panels, panel, inner)
    packed = inductor.stored(_transposed(padded))
    # Other ways to make these views would ask whether there is only one panel.
    geometry = (panels, 1, lanes, inner), (panel * inner, 0, 1, panel)
    parts = [packed.as_strided(*geometry, start) for start in range(0, panel, lanes)]
    slices = weight.unsqueeze(2).float().unbind()
    sums = [(part * each).sum(3) for part in parts for each in slices]
    tiles = torch.cat(sums, 1).view(panels * len(parts), columns, lanes)
    return inductor.stored(_transposed(tiles)).as_strided((rows, columns), (columns, 1))


def by_wide_panels(x: Tensor, weight: Tensor, lanes: int) -> Tensor:
    """With half as many slices, and four times the rows. It takes one load for every two products, not for each."""
    count, width, inner = weight.shape
    return by_panels(x, weight.view(count // 2, 2 * width, inner), lanes, WIDE_PANEL)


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


def _transposed(matrices: Tensor) -> Tensor:
    return matrices.transpose(1, 2).clone(memory_format=torch.contiguous_format)


WAYS = {way.__name__: way for way in (by_dots, by_panels, by_wide_panels, by_onednn, by_slices, whole)}
GENERATED = ("by_dots", "by_panels", "by_wide_panels")
"""The others call a library, which needs no routine unless the number of rows is free."""


class Routine(NamedTuple):
    """One of the `WAYS`, for weights of one kind."""

    way: str
    slices: int
    dtype: str


def product(x: Tensor, weight: Tensor, ways: Sequence[tuple[str, int]]) -> Tensor:
    """Each way comes with the most rows that it takes. The first that fits is used, or else the last."""
    choices = " ".join(f"{way},{len(weight)},{name_of(weight.dtype)},{most}" for way, most in ways)
    result: Tensor = OPERATOR(inductor.contiguous(x.float()), weight, choices)
    return result


def choices_in(text: str) -> list[tuple[Routine, int]]:
    """What `product` has written into its call."""
    fields = [choice.split(",") for choice in text.split()]
    return [(Routine(way, int(slices), dtype), int(most)) for way, slices, dtype, most in fields]


_library = torch.library.Library("orchestrate", "FRAGMENT")
_library.define("tiled_product(Tensor x, Tensor weight, str choices) -> Tensor", tags=torch.Tag.needs_exact_strides)
_library.impl("tiled_product", lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[0] * weight.shape[1]), "Meta")
OPERATOR = torch.ops.orchestrate.tiled_product.default
"""It has no kernel: `build.lean` turns each call of it into one of a routine."""
