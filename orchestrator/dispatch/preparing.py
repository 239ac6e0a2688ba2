"""`prepare` for a split model. Only a real call shows what its children are given, so one is rehearsed."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..arguments import tree
from ..arguments.call import build_arguments, outline_arguments
from ..capture.forward import Entry, can_leave_hooks_out, way_in
from ..compat import children
from ..errors import CompileError, Unsupported
from ..guards.rehearsal import rehearsing
from ..outcome import Outcome
from .part import Fallback, Part

if TYPE_CHECKING:
    from .split import Split


class _ChildCall(NamedTuple):
    """One call during the rehearsal: of a child, or of a forward inside its hooks."""

    part: Part
    entry: Entry
    outline: tree.Outline
    tensors: list[Tensor]
    has_gradients: bool
    autocast: dict[str, torch.dtype]
    """The dtype on each kind of device where it is on."""
    inner: list[_ChildCall]
    seconds: float


def prepare_parts(split: Split, fallback: Fallback, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outcome:
    """Raises `CompileError` if the plain model fails, or no part of it can be compiled."""
    try:
        calls = _rehearse(split, args, kwargs)
    except Unsupported as error:  # The arguments cannot be copied, so the plain model has not been tried.
        raise CompileError(f"{fallback.reason}. Its children cannot be prepared, since {error}") from None
    except Exception as error:
        raise CompileError(f"{fallback.reason}. The plain model fails too: {type(error).__name__}: {error}") from error
    outcomes = {outcome.key: outcome for outcome in _prepare(calls)}
    if not outcomes:
        raise CompileError(f"{fallback.reason}. None of its children can be compiled either")
    return Outcome.of_parts([*outcomes.values()])


def _rehearse(split: Split, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[_ChildCall]:
    open_calls: list[list[_ChildCall]] = [[]]

    def noting(part: Part, entry: Entry) -> Callable[..., Any]:
        def note(*args: Any, **kwargs: Any) -> Any:
            outline, leaves = outline_arguments(args, kwargs)
            kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
            modes = torch.is_grad_enabled(), {kind: torch.get_autocast_dtype(kind) for kind in kinds}
            open_calls.append([])
            start = time.perf_counter()
            try:
                return plain(part, entry)(*args, **kwargs)
            finally:
                inner, seconds = open_calls.pop(), time.perf_counter() - start
                open_calls[-1].append(_ChildCall(part, entry, outline, leaves.tensors, *modes, inner, seconds))

        return note

    def plain(part: Part, entry: Entry) -> Callable[..., Any]:
        module = part.engine.model
        if can_leave_hooks_out(module, entry):
            return children.hooks_around(module, noting(part, "past hooks"))
        return way_in(module, entry)

    def route(module: nn.Module) -> Callable[..., Any] | None:
        part = split.part_for(module)
        return noting(part, "hooks") if part and not children.will_be_recomputed() else None

    outline, leaves = outline_arguments(args, kwargs)
    copies = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in leaves.tensors]
    model, start = split.root.engine.model, time.perf_counter()
    with children.plainly(), rehearsing(model):
        children.call_routed(route, plain(split.root, "call"), *build_arguments(outline, copies)[:2])
    split.seconds += time.perf_counter() - start
    return open_calls[0]


def _prepare(calls: list[_ChildCall]) -> list[Outcome]:
    outcomes = []
    for call in calls:
        part = call.part
        args, kwargs, _ = build_arguments(call.outline, call.tensors)
        with torch.set_grad_enabled(call.has_gradients), contextlib.ExitStack() as stack:
            for kind in {"cpu", *call.autocast}:
                stack.enter_context(torch.autocast(kind, call.autocast.get(kind), enabled=kind in call.autocast))
            found = part.prepare(call.tensors, args, kwargs, call.entry)
        if isinstance(found, Outcome):
            outcomes.append(found)
            part.seconds += call.seconds
        elif found and found.tries_children:
            outcomes += _prepare(call.inner)
    return outcomes
