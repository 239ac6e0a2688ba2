"""The private names of torch that tracing relies on: fake tensors, dispatch modes, schemas and checkpoints."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from . import python_kernels
from .patches import all_patched, patched
from .releases import essential

with essential():
    from torch._dispatch.python import enable_python_dispatcher
    from torch._prims_common import suggest_memory_format
    from torch._subclasses import fake_tensor
    from torch.utils._python_dispatch import _disable_current_modes
    from torch.utils._pytree import tree_leaves, tree_map_only

    FakeTensor = fake_tensor.FakeTensor
    DATA_DEPENDENT = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
    without_dispatch_modes: Callable[[], contextlib.AbstractContextManager[Any]] = _disable_current_modes
    _ignore_saved_tensor_hooks = torch._C._autograd._saved_tensors_hooks_set_tracing

__all__ = ["suggest_memory_format", "tree_leaves", "tree_map_only"]


@contextlib.contextmanager
def faking(mode: fake_tensor.FakeTensorMode) -> Iterator[None]:
    """ATen calls in here make fake tensors, whose sizes may be free."""
    # Fake tensors log the errors that they raise, and we report those ourselves.
    with enable_python_dispatcher(), mode, patched(fake_tensor.log, "exception", lambda *args, **kwargs: None):
        # The caller's hooks on saved tensors are for the executable's, not for fake ones.
        were_ignored = _ignore_saved_tensor_hooks(True)
        try:
            with all_patched(python_kernels.replacements()):
                yield
        finally:
            _ignore_saved_tensor_hooks(were_ignored)


@contextlib.contextmanager
def checkpoints_replaced(
    region: Callable[[], contextlib.AbstractContextManager[None]], reentrant: Callable[..., Any]
) -> Iterator[None]:
    """A non-reentrant checkpoint only runs in `region()`, and a reentrant one calls `reentrant(function, *args)`."""

    def generator(original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        with region():
            yield

    def apply(original: Any, function: Callable[..., Any], preserve_random_state: bool, *args: Any) -> Any:
        return reentrant(function, *args)

    name = "_checkpoint_without_reentrant_generator" + ("_impl" if torch.__version__ >= "2.14" else "")
    with (
        patched(torch.utils.checkpoint, name, generator),
        patched(torch.utils.checkpoint.CheckpointFunction, "apply", apply),
    ):
        yield


def saved_by_product(node: Any) -> tuple[Tensor, Tensor, int | None] | None:
    """For the node of a `prod` in autograd's graph, its factors, its result and its axis. None for any other node."""
    if node.name() not in ("ProdBackward0", "ProdBackward1"):
        return None
    # An axis is saved without its sign, as 2**64 - 1 for -1.
    axis = ctypes.c_int64(node._saved_dim).value if hasattr(node, "_saved_dim") else None
    return node._saved_self, node._saved_result, axis


def schema_of(operator: Any) -> Any:
    return operator._schema


def storage_of(fake: Tensor) -> int:
    """A number that two live tensors have in common exactly if they share memory."""
    identity: int = fake.untyped_storage()._cdata
    return identity
