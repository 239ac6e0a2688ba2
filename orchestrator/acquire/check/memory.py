"""What a library does with memory, which the values of one call's results do not show."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...arguments.layouts import address_of
from ...compiler.graph import Graph
from . import compare

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_M_PERTURB = -6
_ALL_BITS_SET = 0x100
"""glibc fills each new block with the complement of this number's low byte."""


class Misused(Exception):
    """The message goes on from "the library"."""


@contextlib.contextmanager
def only_read(tensors: Sequence[tuple[str, Tensor]]) -> Iterator[None]:
    """Raise if one of these named tensors changes in here. The results would show that only from the next call on."""
    before = [_checksum(tensor) for _, tensor in tensors]
    yield
    for (name, tensor), checksum in zip(tensors, before, strict=True):
        if _checksum(tensor) != checksum:
            raise Misused(f"overwrites {name}")


def require_own_memory(graph: Graph, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Raise if an output shares memory where eager's does not, so that a write to it would change something else."""
    owners: dict[int, set[str]] = {}
    for description, tensor in zip(graph.inputs, inputs, strict=True):
        owners.setdefault(address_of(tensor), set()).add(description.name)
    for owner, tensor in zip(graph.storages, outputs, strict=True):
        if tensor.numel() and owner not in owners.setdefault(address_of(tensor), {owner}):
            raise Misused("returns memory that an input or another result has too, and eager does not")


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    """In here, memory that is allocated and not written holds NaN. This holds for all threads, so it is for a child.

    Otherwise it may hold zeros, or the very values that the reference has just computed and freed.
    """
    set_option = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: 0)
    set_option(_M_PERTURB, _ALL_BITS_SET)
    try:
        yield
    finally:
        set_option(_M_PERTURB, 0)


def _checksum(tensor: Tensor) -> int:
    """The sum of its bits, which wraps around and so needs no wider copy."""
    tensor = compare.with_real_parts(tensor).resolve_neg()
    dtype = _INTEGERS[tensor.element_size()]
    return int(tensor.view(dtype).sum(dtype=dtype))
