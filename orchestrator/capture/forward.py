"""One call of a model, with all that recording and replay need to know of it."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..arguments.call import Call
from ..notation import name_of

if TYPE_CHECKING:
    from ..api.update import Update


class Forward:
    def __init__(
        self, model: nn.Module, call: Call, device: torch.device, update: "Update | None" = None, hooks: bool = True
    ) -> None:
        self.model, self.call = model, call
        self.device = device
        """The accelerator in use, or the CPU. A tensor on the meta device is taken to be there."""
        self.update = update
        """The optimizer's side, if the call is a whole training step."""
        self.hooks = hooks
        """False for a direct call of `forward`, which skips the model's own hooks."""
        self.mode = "step" if update else "training" if torch.is_grad_enabled() else "inference"

    def describe(self, tensor: Tensor) -> str:
        """All but the shape. The device's index is left out, so that every GPU of a kind shares an entry."""
        kind = "cpu" if tensor.is_cpu else self.device.type
        return f"{name_of(tensor.dtype)} {kind}{' trainable' * (self.mode != 'inference' and tensor.requires_grad)}"


def autocast_dtypes() -> str:
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return ", ".join(f"{name_of(torch.get_autocast_dtype(kind))} on {kind}" for kind in kinds) or "off"
