"""A real call of a model, after which whatever it changed in Python's objects and in tensors is put back.

What it does through anything opaque, such as a file or a queue, cannot be undone.
"""

import contextlib
import random
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..arguments.layouts import address_of
from ..compat import private
from ..compat.operators import BeforeEachEffect
from . import natives
from .effects import Write
from .places import CANNOT_TELL, own_attributes
from .reach import Reach
from .snapshot import ABSENT
from .tracker import Tracker


@contextlib.contextmanager
def rehearsing(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        rehearsal = _Rehearsal(Reach(model, ()), undo)
        with BeforeEachEffect(rehearsal.before_drawing, rehearsal.before_writing), rehearsal.following():
            yield


class _Rehearsal(Tracker):
    """Notes how to restore each thing just before this thread first changes it."""

    def __init__(self, reach: Reach, undo: contextlib.ExitStack) -> None:
        super().__init__(reach)
        self._undo = undo
        self._saved: set[Any] = set()
        self._held: dict[int, Tensor] = {}  # By address, the tensors that were there before.
        self._seen_count = 0

    def before_drawing(self) -> None:
        if self._is_first("torch"):
            self._undo.callback(torch.set_rng_state, torch.get_rng_state())

    def before_writing(self, tensor: Tensor) -> None:
        if self._seen_count != len(self.reach.seen):
            self._seen_count = len(self.reach.seen)
            tensors = [each for each in self.reach.seen.values() if type(each) in (Tensor, nn.Parameter)]
            self._held = {_address(each): each for each in tensors}
        if (address := _address(tensor)) and address in self._held and self._is_first(("memory", address)):
            memory = self._held[address].untyped_storage()
            self._undo.callback(memory.copy_, memory.clone())

    def before_opaque(self, frame: FrameType, name: str, found: Any) -> None:
        owner = getattr(found, "__self__", found)
        if isinstance(found, defaultdict):
            for container in (found, *found.values()):
                self.before_changing(frame, container, name)
        elif isinstance(owner, random.Random) and self._is_first(id(owner)):
            self._undo.callback(owner.setstate, owner.getstate())
        elif type(owner).__module__.startswith("numpy.random") and self._is_first("numpy"):
            self._undo.callback(np.random.set_state, np.random.get_state())

    def before_importing(self, frame: FrameType, name: str, lazy: Any) -> None:
        if (imported := self.reach.notes.make_import(lazy)) is not ABSENT:
            self.reach.hold_result(imported)
            self.before_opaque(frame, name, imported)
            self._look_back(frame)

    def before_assigning(self, frame: FrameType, namespace: dict[Any, Any], key: Any, name: str) -> None:
        if self._is_first((id(namespace), key)):
            self._undo.callback(Write(namespace, key, name, ABSENT, namespace.get(key, ABSENT)).apply)

    def before_setting(self, frame: FrameType, module: nn.Module, name: str, value: Any) -> None:
        for table in (vars(module), *map(vars(module).get, private.OWNED_TABLES)):
            if type(table) is dict:
                self.before_assigning(frame, table, name, name)

    def before_rebinding(self, frame: FrameType, cell: Any, name: str) -> None:
        if self._is_first(id(cell)):
            self._undo.callback(setattr, cell, "cell_contents", cell.cell_contents)

    def before_changing(self, frame: FrameType, target: Any, name: str) -> None:
        if not self._is_first(id(target)):
            return
        if target is CANNOT_TELL:
            for container, before in self.reach.notes.containers:  # Another thread's write may be undone here.
                self._undo.callback(_refill_if_changed, container, before)
        elif isinstance(target, Tensor):
            self._undo.callback(setattr, target, "data", target.data)
        elif isinstance(target, np.ndarray):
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


def _address(tensor: Tensor) -> int:
    return address_of(tensor) if tensor.layout == torch.strided else 0


def _refill_if_changed(container: Any, old: Any) -> None:
    if len(container) != len(old):
        _refill(container, old)


def _refill(container: Any, old: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in old.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(old)
