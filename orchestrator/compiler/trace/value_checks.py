"""Checks that turn a bad index into an error that can be caught.

In Inductor's kernels an index out of range throws inside an OpenMP region, which aborts the process, and on CUDA it
poisons the context. So the graph clamps each index and returns the number of a failed check, and the caller raises.
On a GPU, reading that number means waiting. So where eager would not wait either, the caller has the GPU assert it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# These take a tensor, an axis and indices.
_ALONG_AN_AXIS = {"gather", "scatter", "scatter_add", "scatter_reduce"}
_ALONG_AN_AXIS |= {"index_select", "index_add", "index_copy", "index_reduce", "index_fill"}
# The positions of the scores, the labels and the label to ignore.
_LOSSES = {"nll_loss_forward": (0, 1, 4), "nll_loss2d_forward": (0, 1, 4)}
_LOSSES |= {"nll_loss_backward": (1, 2, 5), "nll_loss2d_backward": (1, 2, 5)}
_DIVISIONS = ("floor_divide", "remainder", "fmod")


class ValueChecks:
    """`emit` adds an operation to the graph and returns its result."""

    def __init__(self, emit: Callable[..., Any]) -> None:
        self.messages: list[str] = []
        self.code: Tensor | None = None
        self._emit = emit
        self._raised_at_once: set[str] = set()

    def can_wait(self) -> bool:
        """Whether there are checks, and eager would leave each to an assertion on the GPU."""
        return bool(self.messages) and self._raised_at_once.isdisjoint(self.messages)

    def state(self) -> tuple[Tensor | None, int]:
        return self.code, len(self.messages)

    def forget_since(self, state: tuple[Tensor | None, int]) -> None:
        """Drop the checks made since then, which are known to pass."""
        self.code = state[0]
        del self.messages[state[1] :]

    def make_safe(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Replace the arguments that could be out of range."""
        name = operator.overloadpacket.__name__.removesuffix("_")
        if name in _ALONG_AN_AXIS:
            size = args[0].shape[args[1]] if args[0].dim() else 1
            args[2] = self.index(name, args[2], size, wraps=name == "index_fill")
        elif name == "embedding":
            args[1] = self.index(name, args[1], args[0].shape[0])
        elif name == "embedding_dense_backward":
            args[1] = self.index(name, args[1], args[2])
        elif name in ("take", "put"):
            args[1] = self.index(name, args[1], args[0].numel(), wraps=True)
        elif name in ("max_unpool2d", "max_unpool3d"):
            args[1] = self.index(name, args[1], torch.Size(args[2]).numel())
        elif name == "multi_margin_loss":
            args[1] = self.index(name, args[1], args[0].shape[-1])
        elif name in _LOSSES:
            scores, labels, ignored = _LOSSES[name]
            classes = args[scores].shape[min(1, args[scores].dim() - 1)]
            args[labels] = self.index("the loss", args[labels], classes, allowed=args[ignored])
        elif name in ("index", "index_put", "_index_put_impl"):
            args[1] = self._advanced_indices(args[0], args[1])
        elif (name in _DIVISIONS or kwargs.get("rounding_mode")) and _divides_integers(*args[:2]):
            zero = self._emit(aten.eq.Scalar, args[1], 0)
            args[1] = self._replace(args[1], zero, 1, f"ZeroDivisionError in {name}")

    def index(self, user: str, indices: Tensor, size: Any, wraps: bool = False, allowed: int | None = None) -> Tensor:
        emit = self._emit
        low, high = emit(aten.lt.Scalar, indices, -size if wraps else 0), emit(aten.ge.Scalar, indices, size)
        bad = emit(aten.logical_or.default, low, high)
        if allowed is not None:
            bad = emit(aten.logical_and.default, bad, emit(aten.ne.Scalar, indices, allowed))
        limit = f" for size {size}" if isinstance(size, int) else ""
        return self._replace(indices, bad, 0, f"index out of range in {user}{limit}")

    def require(self, holds: Tensor, message: str, is_read: bool = True) -> None:
        """`is_read` says that eager reads `holds` on the host, wherever it is."""
        self._note(self._emit(aten.logical_not.default, holds), message, is_read)

    def _advanced_indices(self, tensor: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
        safe, axis = [], 0
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            safe.append(index if index is None or is_mask else self.index("indexing", index, tensor.shape[axis], True))
            axis += index.dim() if index is not None and is_mask else 1
        return safe

    def _replace(self, values: Tensor, bad: Tensor, harmless: int, message: str) -> Tensor:
        self._note(bad, message)
        result: Tensor = self._emit(aten.masked_fill.Scalar, values, bad, harmless)
        return result

    def _note(self, bad: Tensor, message: str, is_read: bool = False) -> None:
        if is_read or not bad.is_cuda:
            self._raised_at_once.add(message)
        if message not in self.messages:
            self.messages.append(message)
        failed = self._emit(aten.any.default, bad)
        code = self._emit(aten.mul.Tensor, failed, self.messages.index(message) + 1)
        if self.code is not None:  # The first failure stands, as in the plain model.
            code = self._emit(aten.where.self, self._emit(aten.eq.Scalar, self.code, 0), code, self.code)
        self.code = code


def _divides_integers(dividend: Any, divisor: Any) -> bool:
    """On a GPU, eager raises nothing for a zero."""
    if not isinstance(divisor, Tensor) or any(getattr(each, "is_cuda", False) for each in (dividend, divisor)):
        return False
    return not torch.result_type(dividend, divisor).is_floating_point
