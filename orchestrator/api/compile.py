"""`orchestrator.compile`."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

from torch import nn

from .. import settings
from ..acquire.request import Config
from ..arguments.call import Dynamic
from ..errors import UsageError
from .module import CompiledModule, unwrap, wrap

if TYPE_CHECKING:
    from .function import CompiledFunction

_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@overload
def compile(model: nn.Module, **keywords: Any) -> CompiledModule: ...
@overload
def compile(model: Callable[..., Any], **keywords: Any) -> CompiledFunction: ...
@overload
def compile(**keywords: Any) -> Callable[[Any], Any]: ...
def compile(  # type: ignore[misc]
    model: Callable[..., Any] | None = None,
    *,
    cache_dir: settings.PathLike | None = None,
    on_miss: str | None = None,
    fullgraph: bool = False,
    dynamic: Dynamic | bool | None = None,
    target: str = "native",
    options: dict[str, Any] | None = None,
    mode: str | None = None,
    disable: bool = False,
) -> Any:
    """What does as `model` does, through cached executables. Nothing is loaded until it is called.

    `model` is a module, a function or a method. Without one, this gives a decorator.

    Args:
        cache_dir: Default: `ORCHESTRATE_CACHE_DIR`, or else `orchestrate` in the XDG cache directory.
        on_miss: "compile", "error" (raise `CacheMiss`) or "eager" (answer from `model` while a worker compiles).
            Default: `ORCHESTRATE_ON_MISS`, or else "compile".
        fullgraph: Raise `CompileError` where the forward cannot be one executable. By default it then runs plainly,
            and its children are compiled.
        dynamic: The arguments' free axes, as in `{"ids": {0: "batch", 1: "seq"}}`. Any other axis becomes free once
            its size has changed. True frees all from the first call, and False none.
        target: The hardware to build for. With "native", any entry that this machine can run is a hit.
        options: Settings of `torch._inductor.config`, by name.
        mode: One of `torch.compile`'s. All give the same executable, since nothing here is chosen by timing it.
        disable: Give `model` itself back.
    """
    if mode not in _MODES:
        raise UsageError(f"mode is {mode!r}; expected one of {', '.join(filter(None, _MODES))}")
    if disable:
        return (lambda model: model) if model is None else model
    config = Config.checked(cache_dir, on_miss, dynamic, target, options, fullgraph)
    return functools.partial(_compiled, config=config) if model is None else _compiled(model, config)


def _compiled(model: Any, config: Config) -> CompiledModule | CompiledFunction:
    if isinstance(model, nn.Module):
        return wrap(unwrap(model), config)
    if not callable(model) or isinstance(model, type):
        raise UsageError(f"the model is a {type(model).__name__}; expected a torch.nn.Module or a function")
    from .function import CompiledFunction

    return CompiledFunction(model.__wrapped__ if isinstance(model, CompiledFunction) else model, config)
