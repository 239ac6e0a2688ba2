"""A call made once more by the plain model, for a backward that is to be differentiated itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..acquire.executable import Recompute
from ..arguments import tree
from ..arguments.call import build_arguments
from ..capture.calls import replace
from ..compat import children, private, purity
from .binding import Binding


def recompute_for(
    binding: Binding, plain: Callable[..., Any], outline: tree.Outline, tensors: list[Tensor]
) -> Recompute | None:
    """None where a second call would not give what the first gave."""
    if binding.executable.mutated or binding.plan.assignments or binding.plan.updates or private.autocast_is_on():
        return None
    versions = [*map(purity.version_of, tensors)]

    def recompute(swaps: dict[int, Tensor]) -> dict[int, Tensor] | None:
        if not binding.is_current() or [*map(purity.version_of, tensors)] != versions:
            return None
        args, kwargs, _ = build_arguments(outline, tensors)
        random_state = torch.get_rng_state()
        with children.plainly(), _Swapping(swaps):
            result = plain(args, kwargs)
        if not torch.equal(random_state, torch.get_rng_state()) or any(tensor.is_cuda for tensor in swaps.values()):
            return None  # Dropout has drawn other masks. On a GPU that is not looked into.
        leaves = tree.Leaves()
        pairs = tree.paired(binding.plan.result, leaves.outline(result))
        return {binding.executable.details.returns[at]: leaves.tensors[index] for at, index in pairs}

    return recompute


class _Swapping(torch.overrides.TorchFunctionMode):
    """Gives each torch call other tensors for the model's own, which stay where they are for other threads."""

    def __init__(self, swaps: dict[int, Tensor]) -> None:
        self._swaps = swaps

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = replace((args, kwargs or {}), Tensor, lambda tensor: self._swaps.get(id(tensor), tensor))
        return func(*args, **kwargs)
