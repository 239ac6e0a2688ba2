"""Awkward values, on which generated code tends to part from ATen's."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

_NAN, _INF = float("nan"), float("inf")
_FLOATS = {
    "zeros": [0.0, -0.0],
    "ties": [-1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.0, 2.5, 3.0, -3.0, 6.0],
    "tiny": [sign * 10.0**-power for power in range(3, 10) for sign in (1, -1)],
    "huge": [sign * size for size in (30.0, 100.0, 1e4, 3e9, 1e15) for sign in (1, -1)],
    "tenths": [tenths / 10 for tenths in range(-20, 21)],
}
_RARE = {"NaN": [_NAN], "infinity": [_INF, -_INF]}


def awkward(
    tensors: Sequence[Tensor], positions: Collection[int], kinds: Collection[str] = ()
) -> dict[str, list[Tensor]]:
    """The arguments as they are, and for each kind with such values in those at `positions`."""
    generator = torch.Generator().manual_seed(0)
    calls = {"plain": [*tensors]}
    for kind in kinds or [*_FLOATS, *_RARE]:
        calls[kind] = [_like(t, kind, generator) if at in positions else t for at, t in enumerate(tensors)]
    return calls


def _like(tensor: Tensor, kind: str, generator: torch.Generator) -> Tensor:
    choices = torch.tensor(_choices(tensor.dtype, kind), dtype=tensor.dtype)
    values = choices[torch.randint(len(choices), tensor.shape, generator=generator)]
    if kind in _RARE:
        values = values.where(torch.rand(tensor.shape, generator=generator) < 0.08, tensor.detach())
    return values.requires_grad_(tensor.requires_grad)


def _choices(dtype: torch.dtype, kind: str) -> Sequence[float]:
    if dtype.is_floating_point or dtype.is_complex:
        return (_FLOATS | _RARE)[kind]
    if dtype == torch.bool:
        return {"zeros": [False], "huge": [True]}.get(kind, [False, True])
    limits = torch.iinfo(dtype)
    large = [limits.min + 1, limits.max, limits.max - 1, limits.max // 2 + 2, limits.max // 3]
    return {"zeros": [0], "huge": large, "infinity": large}.get(kind, range(max(limits.min, -3), 4))
