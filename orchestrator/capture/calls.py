"""One torch call: which function it is, the tensors in it, and the settings and the GPU that it runs under."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import cuda, private, purity
from ..guards import origins
from ..guards.snapshot import Notes
from .forward import autocast_dtypes

_IN_PLACE = r"__(setitem|i[a-z]+)__|.*[^_]_"
_MOVES = ("Tensor.to", "Tensor.cuda", "Tensor.type")


class Function(NamedTuple):
    name: str
    short_name: str
    is_torchs: bool
    """Whether its body is fixed by the torch build. Replay cannot see inside a call."""
    is_custom_operator: bool = False


@functools.lru_cache(maxsize=4096)
def identify(func: Any) -> Function:
    if isinstance(func, private.Operator):
        namespace, short_name = str(func).split(".")[:2]
        is_torchs = namespace in ("aten", "prims", "profiler")
        name = str(func) if is_torchs else purity.declaration_of(func)
        return Function(name, short_name, is_torchs, is_custom_operator=not is_torchs)
    name = func.__name__
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "fget", func.__self__).__name__
        return Function(f"Tensor.{attribute}.{name}", attribute if name == "__get__" else f"set {attribute}", True)
    if func.__qualname__.startswith(("Tensor.", "TensorBase.")):
        return Function(f"Tensor.{name}", name, True)
    module = getattr(func, "__module__", None) or "torch"
    return Function(f"{module}.{name}", name, module.partition(".")[0] == "torch")


@functools.lru_cache(maxsize=256)
def computes_in_python(kind: Any) -> bool:
    """Whether it is a class of tensors that answers torch calls by making others, as a quantized weight does."""
    code = getattr(kind.__torch_function__, "__code__", None)
    return issubclass(kind, Tensor) and code is not None and origins.is_users(code)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in the arguments or the result of a torch call."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif type(value) is slice:
        yield from tensors_in((value.start, value.stop, value.step))


def written_by(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors that a call changes, to judge by its name."""
    return tensors_in([kwargs.get("out"), args[:1] if re.fullmatch(_IN_PLACE, function.short_name) else ()])


def replace(value: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    """The arguments or the result of a torch call, with each instance of `kinds` changed."""
    if isinstance(value, kinds):
        return change(value)
    if isinstance(value, (tuple, list)):
        items = [replace(item, kinds, change) for item in value]
        return type(value)._make(items) if hasattr(value, "_make") else type(value)(items)
    if type(value) is slice:
        return slice(*replace([value.start, value.stop, value.step], kinds, change))
    return {key: replace(item, kinds, change) for key, item in value.items()} if type(value) is dict else value


def modes_text(name: str) -> str:
    """The settings that change a call's result, which a forward can switch as it goes."""
    text = " with gradients" if torch.is_grad_enabled() else ""
    if not private.forward_grad_is_on():
        text += " inside a Function"
    if private.autocast_is_on():
        text += f" autocast {autocast_dtypes()}"
    if (default := torch.get_default_dtype()) is not torch.float32:
        text += f" default {default}"
    if private.function_mode_count() and (device := torch.get_default_device().type) != "cpu":
        text += f" default {device}"
    if "attention" in name:
        text += f" kernels {''.join(str(int(enabled())) for enabled in purity.ATTENTION_SWITCHES)}"
    return text


def names_another_gpu(own: torch.device, name: str, args: Sequence[Any], kwargs: dict[str, Any], notes: Notes) -> bool:
    """Whether the torch call `name` does. If the answer depends on which GPU is current, `notes` come to guard that.

    Every GPU of a kind shares an entry, so neither a step nor a graph holds a device's index. No trace accepts a tensor
    on another GPU than the forward's `own`, so such a forward runs plainly.
    """
    device = kwargs.get("device")
    if device is None and name in _MOVES:
        device = args[1] if args[1:] else kwargs.get("dtype")
        device = "cuda" if device is None and name == "Tensor.cuda" else device
    elif device is None and private.function_mode_count():
        device = torch.get_default_device()
    if device is None or isinstance(device, torch.Tensor) or not (type(device) is int or "cuda" in str(device)):
        return False
    if own.type != "cuda":
        return True
    if (index := str(device).rpartition(":")[2]).isdigit():
        return int(index) != own.index
    notes.note_setting(cuda.current_index)
    return cuda.current_index() != own.index
