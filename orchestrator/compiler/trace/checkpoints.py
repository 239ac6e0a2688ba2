"""Activation checkpoints, traced as plain calls whose operations are marked to be recomputed.

torch's own would recompute dropout from a saved random state, which no graph can hold, and so draw other masks.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from ...compat import tracing

if TYPE_CHECKING:
    from .tracer import Tracer


@contextlib.contextmanager
def inlined(tracer: Tracer) -> Iterator[None]:
    @contextlib.contextmanager
    def region() -> Iterator[None]:
        if torch.is_grad_enabled():
            tracer.doubt = "it checkpoints activations"
        tracer.checkpoint_count += 1
        outer, tracer.checkpoint = tracer.checkpoint, tracer.checkpoint or tracer.checkpoint_count
        try:
            yield
        finally:
            tracer.checkpoint = outer

    def reentrant(function: Callable[..., Any], *args: Any) -> Any:
        # This kind gives no gradient at all unless an argument needs one.
        needed = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
        with region(), torch.set_grad_enabled(needed and torch.is_grad_enabled()):
            return function(*args)

    with tracing.checkpoints_replaced(region, reentrant):
        yield
