"""A real call of a model, after which whatever it changed in Python's objects and in buffers is put back.

What it does through anything opaque, such as a file or a queue, cannot be undone.
"""

import contextlib
import random
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..compat import private, purity
from ..compat.draws import BeforeEachDraw
from . import natives
from .effects import Write
from .places import own_attributes
from .reach import Reach
from .snapshot import ABSENT
from .tracker import Tracker


@contextlib.contextmanager
def rehearsing(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        reach = Reach(model, ())
        for tensor in [each for each in reach.seen.values() if type(each) is Tensor and each.layout == torch.strided]:
            undo.callback(_restore_tensor, tensor, purity.version_of(tensor), tensor.detach().clone())
        rehearsal = _Rehearsal(reach, undo)
        with BeforeEachDraw(rehearsal.before_drawing), rehearsal.following():
            yield


class _Rehearsal(Tracker):
    """Notes how to restore each thing just before this thread first changes it."""

    def __init__(self, reach: Reach, undo: contextlib.ExitStack) -> None:
        super().__init__(reach)
        self._undo = undo
        self._saved: set[Any] = set()

    def before_drawing(self) -> None:
        if self._is_first("torch"):
            self._undo.callback(torch.set_rng_state, torch.get_rng_state())

    def before_opaque(self, frame: FrameType, name: str, found: Any) -> None:
        owner = getattr(found, "__self__", found)
        if isinstance(owner, random.Random) and self._is_first(id(owner)):
            self._undo.callback(owner.setstate, owner.getstate())
        elif type(owner).__module__.startswith("numpy.random") and self._is_first("numpy"):
            self._undo.callback(np.random.set_state, np.random.get_state())

    def before_assigning(self, frame: FrameType, namespace: dict[Any, Any], key: Any, name: str) -> None:
        if self._is_first((id(namespace), key)):
            self._undo.callback(Write(namespace, key, name, ABSENT, namespace.get(key, ABSENT)).apply)

    def before_setting(self, frame: FrameType, module: nn.Module, name: str, value: Any) -> None:
        for table in (vars(module), *map(vars(module).get, (*private.WEIGHT_TABLES, private.CHILD_TABLE))):
            if type(table) is dict:
                self.before_assigning(frame, table, name, name)

    def before_rebinding(self, frame: FrameType, cell: Any, name: str) -> None:
        if self._is_first(id(cell)):
            self._undo.callback(setattr, cell, "cell_contents", cell.cell_contents)

    def before_changing(self, frame: FrameType, target: Any, name: str) -> None:
        if not self._is_first(id(target)):
            return
        if isinstance(target, np.ndarray):
            self._undo.callback(np.copyto, target, target.copy())
        elif isinstance(target, type) and name in vars(target):
            self._undo.callback(setattr, target, name, vars(target)[name])
        else:
            container = target if isinstance(target, natives.CONTAINERS) else own_attributes(target)
            self._undo.callback(_refill, container, {**container} if isinstance(container, dict) else [*container])

    def _is_first(self, place: Any) -> bool:
        is_first = place not in self._saved
        self._saved.add(place)
        return is_first


def _restore_tensor(tensor: Tensor, version: int, before: Tensor) -> None:
    """BatchNorm updates its statistics without raising their version, so the values are compared too."""
    if not tensor.is_meta and (purity.version_of(tensor) != version or not torch.equal(tensor, before)):
        tensor.data.copy_(before)


def _refill(container: Any, old: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in old.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(old)
