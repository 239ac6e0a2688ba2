"""`orchestrator.compile`, and the module that it returns."""

import functools
from collections.abc import Callable
from typing import Any, Self

from torch import nn

from .. import settings
from ..acquire.request import Config
from ..arguments.call import Dynamic
from ..dispatch.engine import Engine
from ..dispatch.split import Split
from ..outcome import Outcome

_SLOTS = ("_orchestrate_split", "_engine", "_orchestrate_call")


def compile(
    model: nn.Module,
    *,
    cache_dir: settings.PathLike | None = None,
    on_miss: str | None = None,
    fullgraph: bool = False,
    dynamic: Dynamic | bool | None = None,
    target: str = "native",
    options: dict[str, Any] | None = None,
) -> "CompiledModule":
    """A module that computes what `model` does, through cached executables. Nothing is loaded until it is called.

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
    """
    return _wrap(unwrap(model), Config.checked(cache_dir, on_miss, dynamic, target, options, fullgraph))


class Executables:
    """What `compile` and `compile_step` both return has these."""

    __slots__ = ()
    _engine: Engine

    @property
    def outcomes(self) -> list[Outcome]:
        """One for each executable acquired so far."""
        return [*self._engine.holdings.outcomes]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()  # type: ignore[attr-defined]


class CompiledModule(Executables, nn.Module):
    """It shares the model's `__dict__` and derives from its class.

    So the two have the same attributes, weights, hooks and `state_dict()`, and the model's own methods, such as
    `generate`, reach the executable when they call `self`.
    """

    _orchestrate_split: Split
    _orchestrate_call: Callable[..., Any]

    def __init_subclass__(cls) -> None:
        """The model's class may register or check its subclasses, and this is none of its business."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)`, as in a slice of a Sequential, makes a plain model."""
        return cls.__bases__[-1](*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._orchestrate_call(args, kwargs, "call")

    @property
    def forward(self) -> Callable[..., Any]:
        engine, call, plain = self._engine, self._orchestrate_call, self._engine.model.forward

        @functools.wraps(plain)  # `generate` reads its signature.
        def forward(*args: Any, **kwargs: Any) -> Any:
            is_wrapped = engine.model.forward != plain  # Then this is the wrapper's call of the original.
            return plain(*args, **kwargs) if is_wrapped else call(args, kwargs, "forward")

        return forward

    @forward.setter
    def forward(self, replacement: Callable[..., Any]) -> None:
        self._engine.model.forward = replacement

    @property  # Unlike a method, a property wins over an attribute of the model that has its name.
    def close(self) -> Callable[[], None]:
        """Free the executables. The model is untouched, and a later call loads them again."""
        return self._orchestrate_split.close

    @property
    def prepare(self) -> Callable[..., Outcome]:
        """Load or compile the executable for these arguments, without running it or changing any state."""
        return lambda *args, **kwargs: self._orchestrate_split.prepare(args, kwargs)

    @property
    def export(self) -> Callable[..., None]:
        """`export(destination, weights=True)` writes one file that `load` runs without the model's code."""
        from ..export.write import export

        return functools.partial(export, self._orchestrate_split)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _wrap, (self._engine.model, self._engine.config)


def unwrap(model: nn.Module) -> nn.Module:
    return model._engine.model if isinstance(model, CompiledModule) else model


def _wrap(model: nn.Module, config: Config) -> CompiledModule:
    split = Split(model, config)
    module: CompiledModule = object.__new__(_compiled_class(type(model)))  # type: ignore[arg-type]
    object.__setattr__(module, "__dict__", model.__dict__)
    for name, value in zip(_SLOTS, (split, split.root.engine, split.root.call), strict=True):
        object.__setattr__(module, name, value)
    return module


@functools.lru_cache(maxsize=256)
def _compiled_class(kind: Any) -> Any:
    bases: tuple[type, ...] = (CompiledModule,) if kind is nn.Module else (CompiledModule, kind)
    if any(base.__name__ == "GenerationMixin" and base.__module__.startswith("transformers") for base in kind.__mro__):
        from .generation import Generating

        bases = (Generating, kind)
    return type(kind)(kind.__name__, bases, {"__slots__": _SLOTS, "__module__": kind.__module__})
