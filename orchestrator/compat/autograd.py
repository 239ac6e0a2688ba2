"""What the backward pass that is running was asked for."""

import sys
import traceback
from typing import Any

import torch

from .releases import essential

with essential():
    keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph

_ASKERS = (torch.autograd.grad.__code__, torch.autograd.backward.__code__)


def gradient_targets() -> list[Any]:
    """The `inputs` of `torch.autograd.grad` or `backward`. The engine has no way to tell a node about them.

    All threads are searched, since on a GPU the backward runs on a thread of its own.
    """
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    asked = (frame.f_locals["inputs"] for frame in frames if any(frame.f_code is code for code in _ASKERS))
    return [target for inputs in asked for target in torch.utils._pytree.tree_leaves(inputs)]


def is_batched(gradient: torch.Tensor | None) -> bool:
    """Whether it stands for many, as under `is_grads_batched` or `vmap`."""
    functorch = torch._C._functorch
    return gradient is not None and (
        functorch.is_legacy_batchedtensor(gradient) or functorch.is_batchedtensor(gradient)
    )
