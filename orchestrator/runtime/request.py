"""What is asked for: the user's settings, one call, and the recipe that finds its candidates."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import settings
from ..cache import targets
from ..cache.store import Cache, digest
from ..errors import UsageError
from . import private, tree
from .call import Call, Dynamic, check_dynamic, dtype_name, fingerprint

if TYPE_CHECKING:
    from .update import Update

REVISION = 1
"""Raise it with any change to what a recording or a graph means, or to the library that is built from one."""


class Config(NamedTuple):
    """The keywords of `compile`, checked."""

    cache: Cache
    on_miss: str
    dynamic: Dynamic
    target: str
    options: dict[str, Any]

    @classmethod
    def checked(
        cls,
        cache_dir: settings.PathLike | None,
        on_miss: str | None,
        dynamic: Dynamic | None,
        target: str,
        options: dict[str, Any] | None,
    ) -> "Config":
        check_dynamic(dynamic or {})
        targets.split(target)
        try:
            options = json.loads(json.dumps(dict(options or {})))
        except (TypeError, ValueError):
            raise UsageError(f"options is {options!r}; expected Inductor's names with plain values") from None
        axes = {name: dict(labels) for name, labels in (dynamic or {}).items()}
        return cls(Cache(cache_dir), settings.on_miss(on_miss), axes, target, options)


class Request:
    def __init__(
        self, model: nn.Module, config: Config, call: Call, update: "Update | None" = None, hooks: bool = True
    ) -> None:
        self.model, self.config, self.call, self.update = model, config, call, update
        self.hooks = hooks
        """False for a direct call of `forward`, which skips the model's own hooks."""
        self.mode = "step" if update else "training" if torch.is_grad_enabled() else "inference"
        modules = dict(model.named_modules(remove_duplicate=False))
        weights = dict(_weights(modules))
        self.device = _device([*call.inputs, *weights.values()], config.target)
        """The accelerator in use, or the CPU. A tensor on the meta device is taken to be there."""
        self.host = targets.this_host()._replace(gpu=_gpu(self.device, config.target))
        self.target = targets.resolve(config.target, self.host)
        self.build = {
            "torch build": f"{torch.__version__} {torch.version.git_version[:10]}",
            "compiler revision": str(REVISION),
            "options": json.dumps(config.options, sort_keys=True),
            "deterministic algorithms": str(torch.are_deterministic_algorithms_enabled()),
        }
        """What decides the library, beside the graph and the target."""
        self.parts = self.build | self._modes(modules) | self._inputs() | self._weights(weights)
        """The recipe: all that can be read without running anything. It is stored, so that a miss can be explained."""
        self.family = digest(type(model).__name__)
        self.recipe = f"{self.family}/{digest(self.parts)}"
        layouts = [tensor.stride() for tensor in call.inputs if call.exact]
        self.exact_bucket = f"{self.recipe}/{digest([call.shapes, layouts])}"
        self.free_bucket = f"{self.recipe}/{digest('free')}"
        self.wanted = call.free_shapes(config.dynamic) if config.dynamic and not call.exact else call.shapes
        """The shapes, with the axes that `dynamic` frees."""

    def describe(self, tensor: Tensor) -> str:
        """All but the shape. The device's index is left out, so that every GPU of a kind shares an entry."""
        kind = "cpu" if tensor.is_cpu else self.device.type
        return f"{dtype_name(tensor.dtype)} {kind}{' trainable' * (self.mode != 'inference' and tensor.requires_grad)}"

    def _modes(self, modules: dict[str, nn.Module]) -> dict[str, str]:
        training = [name or "the model" for name, module in modules.items() if module.training]
        parts = {
            "mode": self.mode,
            "modules in train()": "all" if len(training) == len(modules) else ", ".join(training) or "none",
            "autocast": autocast_dtypes(),
            "default dtype": dtype_name(torch.get_default_dtype()),
        }
        if self.mode != "inference":  # Placeholders need no gradients, so replay would not meet these.
            hooked = [
                name for name, module in modules.items() if any(map(vars(module).get, private.BACKWARD_HOOK_TABLES))
            ]
            parts["backward hooks"] = str(hooked)
        return parts

    def _inputs(self) -> dict[str, str]:
        parts = {}
        inputs = dict(zip(self.call.order, zip(self.call.names, self.call.inputs, strict=True), strict=True))
        for path, part in self.call.parts:
            if type(part) is int:
                name, tensor = inputs[part]
                text = (
                    f"{self.describe(tensor)}, {tensor.dim()} axes" if name == path else f"the same tensor as `{name}`"
                )
            elif part[0] == tree.VALUE:
                text = fingerprint(part[2]) if part[1] in (str, bytes) else str(part[2])
            else:
                text = part[1].__name__ if part[0] in (tree.TUPLE, tree.BOX) else part[0]
            parts[f"input `{path}`"] = text
        return parts

    def _weights(self, weights: dict[str, Tensor]) -> dict[str, str]:
        parts: dict[str, str] = {}
        first_names: dict[int, str] = {}
        for name, weight in weights.items():
            if nn.parameter.is_lazy(weight):
                raise UsageError(f"`{name}` belongs to a lazy module; call the plain model once to initialise it")
            first = first_names.setdefault(id(weight), name)
            parts[f"weight `{name}`"] = (
                f"{self.describe(weight)} {[*weight.shape]}" if first == name else f"tied to `{first}`"
            )
        return parts


def autocast_dtypes() -> str:
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return ", ".join(f"{dtype_name(torch.get_autocast_dtype(kind))} on {kind}" for kind in kinds) or "off"


def _weights(modules: dict[str, nn.Module]) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in modules.items():
        for table in private.WEIGHT_TABLES:
            for name, weight in vars(module)[table].items():
                if weight is not None:
                    yield f"{prefix}.{name}" if prefix else name, weight


def _device(tensors: list[Tensor], target: str) -> torch.device:
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    if len(gpus) > 1:
        raise UsageError("the model and its inputs span several GPUs; compile the part on each by itself")
    if targets.split(target)[1] and not gpus:
        if not any(tensor.is_meta for tensor in tensors) or not torch.cuda.is_available():
            raise UsageError(f"target {target!r} needs a GPU, and a model that is on it or on the meta device")
        return torch.device("cuda", torch.cuda.current_device())
    return gpus.pop() if gpus else torch.device("cpu")


def _gpu(device: torch.device, target: str) -> str | None:
    if device.type != "cuda":
        return None
    found = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    if targets.split(target)[1] not in (None, found):  # Inductor tunes its kernels by running them.
        raise UsageError(f"target {target!r} must be built on such a GPU, and this one is {found}")
    return found
