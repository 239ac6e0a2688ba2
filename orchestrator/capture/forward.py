"""One call of a model, with all that recording and replay need to know of it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from ..arguments.call import Call
from ..compat import children
from ..notation import name_of

if TYPE_CHECKING:
    from ..api.update import Update


Entry = Literal["call", "hooks", "forward", "past hooks"]
"""Where a call enters a module: at its class's `__call__`, past that but before its hooks, or at `forward` itself,
either because that is what was called or because the hooks run plainly around it."""


class Forward:
    def __init__(
        self, model: nn.Module, call: Call, device: torch.device, update: Update | None = None, entry: Entry = "call"
    ) -> None:
        self.model, self.call = model, call
        self.device = device
        """The accelerator in use, or the CPU. A tensor on the meta device is taken to be there."""
        self.update = update
        """The optimizer's side, if the call is a whole training step."""
        self.entry = entry
        self.mode = "step" if update else "training" if torch.is_grad_enabled() else "inference"

    @property
    def line(self) -> str:
        return line_of(self.model)

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The plain model's result."""
        return way_in(self.model, self.entry)(*args, **kwargs)

    def describe(self, tensor: Tensor) -> str:
        """All but the shape. The device's index is left out, so that every GPU of a kind shares an entry."""
        kind = (
            "cpu"
            if tensor.is_cpu
            else self.device.type
            if tensor.is_meta or tensor.device == self.device
            else "another GPU"
        )
        return f"{name_of(tensor.dtype)} {kind}{' trainable' * (self.mode != 'inference' and tensor.requires_grad)}"


def way_in(model: nn.Module, entry: Entry) -> Callable[..., Any]:
    return model if entry == "call" else children.past_the_router(model) if entry == "hooks" else model.forward


def can_leave_hooks_out(model: nn.Module, entry: Entry) -> bool:
    """Whether the hooks can run plainly around an executable for the forward alone, as those of FSDP must."""
    comes_to_hooks = entry == "hooks" or (entry == "call" and type(model).__call__ is nn.Module.__call__)
    return comes_to_hooks and children.has_only_forward_hooks(model)


def line_of(model: nn.Module) -> str:
    """Where the model's forward begins, past any decorators."""
    code = getattr(inspect.unwrap(model.forward), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(model).__name__


def autocast_dtypes() -> str:
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return ", ".join(f"{name_of(torch.get_autocast_dtype(kind))} on {kind}" for kind in kinds) or "off"
