"""An entry's libraries, opened, and how to call them on flat lists of tensors."""

import base64
import ctypes
import functools
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..arguments.call import Shape, free_sizes
from ..arguments.layouts import made_dense, view_of
from ..cache import targets
from ..cache.store import Entry
from ..compat import cuda, private
from ..details import Details
from ..errors import Damaged, IndexOutOfRange, RunError, Unopenable
from ..notation import evaluate

Recompute = Callable[[dict[int, Tensor]], dict[int, Tensor] | None]
"""Runs the plain model with tensors swapped by their ids, and gives the outputs by position, or None if it cannot."""

_OMP_PAUSE_HARD = 2
_LARGEST_REUSED_BLOCK = 31 << 20


class Executable:
    """It checks nothing about its inputs: that is a `Binding`'s job. Any number of threads may call it."""

    is_promise = False
    """True of a `background.Promise`, which cannot be called."""
    is_kept = False
    """True of a promise whose entry is in the cache by now."""

    def __init__(self, entry: Entry, device: torch.device, host: targets.Host) -> None:
        self.entry, self.key, self.target, self.device = entry, entry.key, entry.target, device
        self.details = details = Details.read(entry.details)
        self.recordings: list[tuple[str, Any]] = []
        """The recordings that have led here, each with its bucket."""
        self.mutated = details.mutated
        self.constants = [
            _decode(*constant[:3]).to(device if constant[3] == "cuda" else "cpu") for constant in details.constants
        ]
        self._faults, self._output_count, returns = details.faults, details.output_count, [*details.returns]
        self._assertion = ", or ".join(details.faults) if details.asserts_faults else ""
        self._returns = (
            None if returns == [*range(self._output_count - bool(self._faults))][: len(returns)] else returns
        )
        self._libraries: dict[str, Callable[[list[Tensor]], list[Tensor]]] = {}
        if details.recurs:
            importlib.import_module("orchestrator.compat.recurrence")
        self.is_runnable = targets.rank(entry.target, host) is not None
        for role, name in details.libraries.items() if self.is_runnable else ():
            self._libraries[role] = _open(entry.folder / name, device)
        self._with_backward: Callable[..., list[Tensor]] | None = None
        if "backward" in self._libraries:
            from .autograd import differentiable_outputs

            self._with_backward = differentiable_outputs
        if device.type == "cuda" and self._libraries:
            from .gpu import aligning

            self._libraries["forward"] = aligning(self._libraries["forward"], details.exposed, details.mutated)

    def __call__(self, tensors: list[Tensor], recompute: Recompute | None = None) -> list[Tensor]:
        """From the graph's inputs to the tensors that the model returns."""
        outputs = self._with_backward(self, tensors, recompute) if self._with_backward else self.forward(tensors)
        for view in self.details.views:
            outputs[view[0]] = self._view_of(tensors, *view[1:])
        if self._returns is not None:
            outputs = [*map((outputs + tensors).__getitem__, self._returns)]
        for at, order in self.details.axis_orders:  # The check has seen eager lay these out otherwise than the trace.
            outputs[at] = made_dense(outputs[at], order)
        return outputs

    def forward(self, tensors: list[Tensor], waits: bool = False) -> list[Tensor]:
        """With `waits`, bad data raises here even on a GPU, which can then still be used."""
        results = self.run("forward", tensors) if self._libraries else []
        if self._assertion and not waits:
            cuda.assert_later(results[self._output_count - 1] == 0, self._assertion)
        elif self._faults and (code := results[self._output_count - 1].item()):
            message = self._faults[int(code) - 1]
            raise (IndexOutOfRange if message.startswith("index") else RunError)(message)
        if self.mutated:
            torch.autograd.graph.increment_version([tensors[index] for index in self.mutated])
        return results

    def _view_of(self, tensors: list[Tensor], index: int, shape: Shape, strides: Shape, offset: int | str) -> Tensor:
        free, base = free_sizes([shape for _, _, shape in self.details.inputs], tensors), tensors[index]
        sizes, steps = ([evaluate(size, free) for size in each] for each in (shape, strides))
        if torch.is_grad_enabled():  # A forward that returns a view which needs a gradient is not compiled.
            base = base.detach()
        return view_of(base, sizes, steps, evaluate(offset, free), base.dtype)

    def run(self, role: str, tensors: list[Tensor]) -> list[Tensor]:
        try:
            if not private.autocast_is_on():
                return self._libraries[role](tensors)
            with private.without_autocast():  # The casts are in the library already.
                return self._libraries[role](tensors)
        except RuntimeError as error:
            message = str(error).partition("\nException raised from")[0]  # The rest is a backtrace of C++.
            raise RunError(f"an operator in entry {self.key[:6]} failed: {message}") from None


def _decode(content: str, shape: list[int], dtype: str) -> Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(content)), dtype=getattr(torch, dtype)).view(shape).clone()


def _open(path: Path, device: torch.device) -> Callable[[list[Tensor]], list[Tensor]]:
    _make_fork_safe()
    _keep_freed_memory()
    try:
        if device.type == "cpu":
            return private.open_library(path, device)
        from . import gpu

        return gpu.opened_on(device, functools.partial(private.open_library, path, device))
    except RuntimeError as error:
        if not path.exists():
            raise Damaged(f"{path} is gone") from error
        raise Unopenable(f"this system cannot open its library: {error}") from error


@functools.cache
def _keep_freed_memory() -> None:
    """Free one large block, which is never touched, so that a call finds the last call's memory still mapped.

    glibc keeps twice as much free memory as the largest block of up to 32 MB that it has seen freed. With less, each
    call faults its activations in anew, and MobileNetV2 at batch 8 takes 64 ms in place of 35.
    """
    bytes(_LARGEST_REUSED_BLOCK)


@functools.cache
def _make_fork_safe() -> None:
    """A forked child hangs in its first parallel loop if the parent's OpenMP threads were alive, so end them first."""

    def end_threads() -> None:
        ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")).omp_pause_resource_all(
            _OMP_PAUSE_HARD
        )

    os.register_at_fork(before=end_threads)
