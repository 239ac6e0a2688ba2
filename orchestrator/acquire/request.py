"""What is asked for: the user's settings, one call, and the recipe that finds its candidates."""

import copy
import json
import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from .. import settings
from ..arguments.call import Call, Dynamic, Shape, check_dynamic
from ..arguments.loose import carrier_name
from ..cache import targets
from ..cache.store import Cache, digest
from ..capture.forward import Entry, Forward, autocast_dtypes
from ..capture.replay import CARRIED_PART
from ..compat import cuda, private
from ..errors import Unsupported, UsageError
from ..notation import name_of
from .changes import Changes
from .revision import REVISION

if TYPE_CHECKING:
    from ..api.update import Update


class Config(NamedTuple):
    """The keywords of `compile`, checked."""

    cache: Cache
    on_miss: str
    dynamic: Dynamic
    target: str
    options: dict[str, Any]
    frees_axes: Literal["on change", "always", "never"] = "never"
    """What becomes of numbers, and of the axes that `dynamic` does not name."""
    fullgraph: bool = True

    @classmethod
    def checked(
        cls,
        cache_dir: settings.PathLike | None,
        on_miss: str | None,
        dynamic: Dynamic | bool | None,
        target: str,
        options: dict[str, Any] | None,
        fullgraph: bool = True,
    ) -> Config:
        frees_axes: Any = "always" if dynamic is True else "never" if dynamic is False else "on change"
        dynamic = {} if dynamic is None or isinstance(dynamic, bool) else dynamic
        check_dynamic(dynamic)
        targets.split(target)
        try:
            options = json.loads(json.dumps(dict(options or {})))
        except TypeError, ValueError:
            raise UsageError(f"options is {options!r}; expected Inductor's names with plain values") from None
        except RecursionError:
            raise UsageError("options is nested too deeply; expected Inductor's names with plain values") from None
        axes = {name: dict(labels) for name, labels in dynamic.items()}
        on_miss = settings.on_miss(on_miss)
        if settings.environment("COLLECT"):
            on_miss = "eager"
        return cls(Cache(cache_dir), on_miss, axes, target, options, frees_axes, bool(fullgraph))


class Request(Forward):
    def __init__(
        self, model: nn.Module, config: Config, call: Call, update: Update | None = None, entry: Entry = "call"
    ) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        weights = dict(_weights(modules))
        super().__init__(model, call, _device([*call.inputs, *weights.values()], config.target), update, entry)
        self.config = config
        self.host = host_of(self.device, config.target)
        self.target = targets.resolve(config.target, self.host)
        self.build = {
            "torch build": torch_build(),
            "compiler revision": REVISION,
            "options": json.dumps(config.options, sort_keys=True),
        }
        """What decides the library, beside the graph and the target."""
        if self.device.type == "cuda":
            from ..cuda_toolkit import triton_version

            self.build |= cuda.precision() | {"Triton": str(triton_version())}
        # A number or a string counts only if the model uses it, which is for replay to see.
        inputs = {f"input `{path}`": text for path, text in call.signature(self.describe, values=False).items()}
        orders = zip(call.names, call.orders, strict=True)
        inputs |= {f"input `{name}`'s axes in memory": str(order) for name, order in orders if order}
        self.parts = self.build | self._modes(modules) | inputs | self._weights(weights)
        """The recipe: all that can be read without running anything. It is stored, so that a miss can be explained."""
        self.family = digest(type(model).__name__)
        self.recipe = f"{self.family}/{digest(self.parts)}"
        layouts = [tensor.stride() for tensor in call.inputs if call.exact]
        self.exact_bucket = f"{self.recipe}/{digest([call.shapes, layouts])}"
        self.free_bucket = f"{self.recipe}/{digest('free')}"
        self.has_users_axes = bool(config.dynamic)
        """Only then is it worth a warning that an axis cannot be free."""
        self.changes = Changes(call)
        self.carried: list[str] = []
        """The numbers that a new executable should take as inputs."""
        self._axes: Dynamic = {}
        self.required = self._shapes(config.dynamic)
        """The shapes with only the axes that the user has freed. An entry that is less free is no hit."""
        self.wanted = self.required
        """The shapes to build for, with their free axes."""

    def also_free(self, axes: Dynamic) -> None:
        """Build with these axes free too. The user's own labels win."""
        self._axes = axes
        self.wanted = self._shapes(axes, self.config.dynamic) if axes else self.required

    def _shapes(self, *dynamic: Dynamic) -> list[Shape]:
        return self.call.shapes if self.call.exact else self.call.free_shapes(*dynamic)

    def forms(self, carried: Sequence[str], watches: bool) -> Iterator[Request]:
        """This request with the loose arguments of `Changes.calls`. It keeps its recipe, and so its candidates."""
        for call in self.changes.calls(self.call, carried, watches):
            if call is self.call and not carried:
                yield self
            elif call.carried == sorted(carried):
                form = copy.copy(self)
                form.call, form.parts = call, self.parts | ({CARRIED_PART: "\n".join(carried)} if carried else {})
                form.required = form._shapes(self.config.dynamic)
                ints = [*map(carrier_name, call.carried_ints)]
                form.also_free({**self._axes, **{name: {0: name} for name in ints}})
                yield form

    @property
    def lock(self) -> str:
        """The name of the lock under which a miss traces and builds."""
        return digest([self.recipe, self.wanted, self.target])

    def keys_of(self, graph: Any, target: str) -> tuple[str, str]:
        """The graph key, which names the entry that is built from `graph`, and a second key for this kind of system.

        The second names another build of the same graph, for when this system cannot open the first.
        """
        key = digest([graph, self.build, target])
        return key, digest([key, _system_libraries()])

    def _modes(self, modules: dict[str, nn.Module]) -> dict[str, str]:
        training = [name or "the model" for name, module in modules.items() if module.training]
        parts = {
            "mode": self.mode,
            "modules in train()": "all" if len(training) == len(modules) else ", ".join(training) or "none",
            "autocast": autocast_dtypes(),
            "default dtype": name_of(torch.get_default_dtype()),
            "deterministic algorithms": str(torch.are_deterministic_algorithms_enabled()),
        }
        if private.onednn_rounds_products():
            parts["float32 products"] = "rounded"
        if self.entry == "past hooks":
            parts["its own hooks"] = "left out"
        if self.mode != "inference":  # Placeholders need no gradients, so replay would not meet these.
            hooked = [
                name for name, module in modules.items() if any(map(vars(module).get, private.BACKWARD_HOOK_TABLES))
            ]
            parts["backward hooks"] = str(hooked)
            parts["child of a split model"] = str(self.entry == "hooks")  # Less may be compiled there.
        return parts

    def listing(self) -> dict[str, Any]:
        """How an export recognises this call."""
        call = self.call
        return {
            "signature": call.signature(plain_description),
            "inputs": [(name, name_of(tensor.dtype)) for name, tensor in zip(call.names, call.inputs, strict=True)],
            "strides": [tensor.stride() for tensor in call.inputs] if call.exact else None,
            "has_boxes": bool(call.box_types()),
            "orders": call.orders,
            "loose": call.roles,
            "autocast": self.parts["autocast"],
        }

    def contents(self, shapes: list[Shape]) -> dict[str, Any]:
        """What `orchestrate inspect` shows of an entry or an export."""
        inputs = zip(self.call.names, self.call.inputs, shapes, strict=True)
        return {
            "model": type(self.model).__name__,
            "mode": self.mode,
            "inputs": [(name, name_of(tensor.dtype), shape) for name, tensor, shape in inputs],
            "weights": list_weights(named_weights(self.model)),
        }

    def _weights(self, weights: dict[str, Tensor]) -> dict[str, str]:
        parts: dict[str, str] = {}
        first_names: dict[int, str] = {}
        for name, weight in weights.items():
            if nn.parameter.is_lazy(weight):
                raise Unsupported(f"`{name}` belongs to a lazy module; call the plain model once to initialise it")
            first = first_names.setdefault(id(weight), name)
            parts[f"weight `{name}`"] = (
                f"{self.describe(weight)} {[*weight.shape]}" if first == name else f"tied to `{first}`"
            )
        return parts


def plain_description(tensor: Tensor) -> str:
    return f"{name_of(tensor.dtype)} {'cuda' if tensor.is_cuda else 'cpu'}"


def _system_libraries() -> list[str]:
    """The versions of the C and C++ libraries that this process has open."""
    mapped = re.findall(rb"libstdc\+\+\.so[.\d]*", Path("/proc/self/maps").read_bytes())
    return [*platform.libc_ver(), *sorted({name.decode() for name in mapped})]


def torch_build() -> str:
    return f"{torch.__version__} {torch.version.git_version[:10]}"


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, tied ones under each of their names."""
    return dict(_weights(dict(model.named_modules(remove_duplicate=False))))


def list_weights(weights: dict[str, Tensor]) -> list[tuple[str, str, list[int], str]]:
    """The name, dtype, shape and kind of each, tied ones once."""
    listed: dict[int, tuple[str, str, list[int], str]] = {}
    for name, weight in weights.items():
        kind = "buffer" if not isinstance(weight, nn.Parameter) else "trainable" if weight.requires_grad else "frozen"
        listed.setdefault(id(weight), (name, name_of(weight.dtype), [*weight.shape], kind))
    return [*listed.values()]


def differences(cached: dict[str, str], wanted: dict[str, str]) -> list[str]:
    return [
        f"{name}: cached {cached.get(name, 'nothing')}, got {wanted.get(name, 'nothing')}"
        for name in wanted | cached
        if cached.get(name) != wanted.get(name)
    ]


def _weights(modules: dict[str, nn.Module]) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in modules.items():
        for table in private.WEIGHT_TABLES:
            for name, weight in vars(module)[table].items():
                if weight is not None:
                    yield f"{prefix}.{name}" if prefix else name, weight


def _device(tensors: list[Tensor], target: str) -> torch.device:
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    if len(gpus) > 1:
        raise Unsupported("the model and its inputs span several GPUs; compile the part on each by itself")
    if targets.split(target)[1] and not gpus:
        if not any(tensor.is_meta for tensor in tensors) or not torch.cuda.is_available():
            raise UsageError(f"target {target!r} needs a GPU, and a model that is on it or on the meta device")
        return torch.device("cuda", torch.cuda.current_device())
    return gpus.pop() if gpus else torch.device("cpu")


def host_of(device: torch.device, target: str = "native") -> targets.Host:
    if device.type != "cuda":
        return targets.this_host()
    found = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    if targets.split(target)[1] not in (None, found):  # Inductor tunes its kernels by running them.
        raise UsageError(f"target {target!r} must be built on such a GPU, and this one is {found}")
    return targets.this_host()._replace(gpu=found)
