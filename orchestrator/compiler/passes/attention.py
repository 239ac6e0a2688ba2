"""Attention in generated tiles. Torch's own kernel multiplies with MKL, which uses AVX-512 only on Intel's CPUs.

As in `tiles`, a graph holds only a call, and the routine is lowered once for the whole library. `routines.h` calls it
for a few groups of one head's queries at a time, so that their scores stay in the CPU's cache.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat import inductor
from ..graph import Input
from . import tiles
from .setting import LANES, Setting, are_fixed

GROUP = 4
"""A tile is this many queries by two vectors. Twice as many would take most of a second longer to lower."""
BLOCK = 8
"""The most groups in one call of the routine."""
_LANES = LANES["x86-64-v4"]
_TILE_WIDTH = 2 * _LANES
_FEWEST_QUERIES = 32


def attention(
    setting: Setting,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor] | None:
    """Torch's kernel keeps what it can skip half of, which is causal attention, and what has few queries."""
    if not setting.has_wide_vectors or setting.reads_attention_sums or query.dtype != torch.float32:
        return None
    (_, heads, queries, depth), keys = query.shape, key.shape[2]
    if not are_fixed(heads, key.shape[1], depth) or not depth or depth % _TILE_WIDTH:
        return None
    if dropout_p or is_causal or (are_fixed(queries) and queries < _FEWEST_QUERIES):
        return None
    plain = torch.empty_like(query)
    is_by_head = inductor.is_known_contiguous(plain)
    if not is_by_head and not inductor.is_known_contiguous(plain.transpose(1, 2)):
        return None
    scaled = query * (1 / math.sqrt(depth) if scale is None else scale)
    mask = query.new_zeros(1, 1, 1, keys) if attn_mask is None else attn_mask
    attended = OPERATOR(
        _in_groups(scaled, GROUP),
        inductor.stored(tiles.transposed(_in_groups(_with_last_repeated(key), _LANES))),
        inductor.stored_contiguous(_filled(value, 2, _TILE_WIDTH)),
        _in_groups(_filled(_for_each_query(mask, keys), 3, _TILE_WIDTH, -math.inf), GROUP),
        queries,
        depth,
    ).transpose(1, 2)
    return inductor.contiguous(attended) if is_by_head else attended, query.new_empty(0)


def _for_each_query(mask: Tensor, keys: int) -> Tensor:
    """The mask as (sequences, heads, queries, keys).

    Where it repeats, it keeps only one sequence, one head, or one block of queries.
    """
    mask = mask[(None,) * (4 - mask.dim())]
    for axis in range(3):
        if are_fixed(mask.stride(axis)) and not mask.stride(axis):
            mask = mask.narrow(axis, 0, 1)
    is_shared = are_fixed(mask.shape[2]) and mask.shape[2] == 1
    return mask.expand(-1, -1, BLOCK * GROUP if is_shared else -1, keys)


def _with_last_repeated(key: Tensor) -> Tensor:
    """Whole tiles of keys. The added ones are masked, but a key of zeros would give an infinite query a NaN."""
    count = key.shape[2]
    if are_fixed(count) and count % _TILE_WIDTH == 0:
        return key
    places = torch.arange(_rounded_up(count, _TILE_WIDTH), device=key.device).clamp(max=count - 1)
    return inductor.picked(key, 2, places)


def _filled(tensor: Tensor, axis: int, multiple: int, value: float = 0) -> Tensor:
    added = _rounded_up(tensor.shape[axis], multiple) - tensor.shape[axis]
    return torch.constant_pad_nd(tensor, [0, 0] * (3 - axis) + [0, added], value)


def _rounded_up(length: int, multiple: int) -> int:
    return (length + multiple - 1) // multiple * multiple


def _in_groups(tensor: Tensor, size: int) -> Tensor:
    """The third axis as (groups, size), filled up with zeros."""
    batch, heads, rows, columns = tensor.shape
    filled = inductor.stored_contiguous(_filled(tensor, 2, size))
    return filled.view(batch, heads, (rows + size - 1) // size, size, columns)


class Routine(NamedTuple):
    """The attention of some groups of queries to all the keys of their head.

    The keys lie transposed, a vector's worth at a time, so that a tile reads them in order.
    """

    depth: int

    @property
    def is_generated(self) -> bool:
        return True

    def inputs(self) -> list[Input]:
        shapes: dict[str, list[Any]] = {
            "keys": [2, "s1", self.depth, _LANES],
            "queries": ["s0", GROUP, self.depth],
            "values": [f"{_TILE_WIDTH} * s1", self.depth],
            "mask": ["s0", GROUP, f"{_TILE_WIDTH} * s1"],
        }
        return [Input(name, shape, None, "float32", "cpu") for name, shape in shapes.items()]

    def compute(self, lanes: int, keys: Tensor, queries: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        scores = _in_tiles(queries, keys.transpose(2, 3).unbind()).view(mask.shape) + mask
        largest = scores.amax(2, keepdim=True)
        # A query whose keys are all masked gets zeros, as from torch's kernel.
        shift = largest.masked_fill(largest == -math.inf, 0)
        weights = inductor.stored((scores - shift).exp())
        total = weights.sum(2, keepdim=True) + 0 * shift  # The routine's `exp` loses NaN, which the shift still has.
        halves = [each.view(-1, lanes, values.shape[0]) for each in values.t().chunk(2)]
        return _in_tiles(weights, halves).view(queries.shape) / total.masked_fill(total == 0, 1)


def _in_tiles(rows: Tensor, halves: Sequence[Tensor]) -> Tensor:
    """The product of (groups, `GROUP`, inner) with columns that lie in two halves, each (vectors, lanes, inner)."""
    return torch.cat([(row * half).sum(3) for row in rows[:, :, None, None].unbind(1) for half in halves], 1)


def _attended(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, length: int, depth: int) -> Tensor:
    """An empty result of `OPERATOR`."""
    return queries.new_empty(queries.shape[0], length, queries.shape[1], depth)


_library = torch.library.Library("orchestrate", "FRAGMENT")
_library.define(
    "tiled_attention(Tensor queries, Tensor keys, Tensor values, Tensor mask, SymInt length, int depth) -> Tensor",
    tags=torch.Tag.needs_exact_strides,
)
_library.impl("tiled_attention", _attended, "Meta")
OPERATOR = torch.ops.orchestrate.tiled_attention.default
"""It has no kernel: `build.routines` turns each call of it into one of `routines.h`."""
