"""A compiled module."""

import copy
import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any, Self

from torch import nn

from ..acquire.request import Config
from ..compat import children
from ..dispatch.engine import Engine
from ..dispatch.split import Split
from ..outcome import Outcome

_SLOTS = ("_orchestrate_split", "_orchestrate_call")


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


class CompiledForward(Executables):
    """What a compiled module and a compiled function both have. Each is a property, and so wins over the model's."""

    __slots__ = ()
    _orchestrate_split: Split

    @property
    def _engine(self) -> Engine:  # type: ignore[override]
        return self._orchestrate_split.root.engine

    @property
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


class _Forward(property):
    """On the class this gives the model's own function, whose signature transformers' `Trainer` reads."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return _plain_class(owner).forward if instance is None else super().__get__(instance, owner)


class _OursFromOutside:
    """A name that the model may have too. The methods of the model's class get the model's, and all others ours."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._ours = name, getattr(CompiledForward, name)

    def __get__(self, module: Any, owner: type) -> Any:
        classes = tuple(f"{base.__qualname__}." for base in _plain_class(owner).__mro__)
        if module is not None and sys._getframe(1).f_code.co_qualname.startswith(classes):
            return getattr(module._orchestrate_split.root.engine.model, self._name)
        return self._ours.__get__(module, owner)

    def __set__(self, module: Any, value: Any) -> None:
        setattr(module._orchestrate_split.root.engine.model, self._name, value)


class CompiledModule(CompiledForward, nn.Module):
    """It shares the model's `__dict__` and derives from its class.

    So the two have the same attributes, weights, hooks and `state_dict()`, and the model's own methods, such as
    `generate`, reach the executable when they call `self`. Any child that they call past `self` is compiled as a part.
    """

    _orchestrate_call: Callable[..., Any]
    if not TYPE_CHECKING:
        close, export, outcomes, prepare, _engine = (_OursFromOutside() for _ in range(5))

    def __init_subclass__(cls) -> None:
        """The model's class may register or check its subclasses, and this is none of its business."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)`, as in a slice of a Sequential, makes a plain model."""
        return _plain_class(cls)(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._orchestrate_call(args, kwargs, "call")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__dict__":  # The two must go on sharing it.
            self._engine.model.__dict__ = value
        super().__setattr__(name, value)

    @_Forward
    def forward(self) -> Callable[..., Any]:
        engine, call, plain = self._engine, self._orchestrate_call, self._engine.model.forward

        @functools.wraps(plain)  # `generate` reads its signature.
        def forward(*args: Any, **kwargs: Any) -> Any:
            is_wrapped = engine.model.forward != plain  # Then this is the wrapper's call of the original.
            return plain(*args, **kwargs) if is_wrapped else call(args, kwargs, "forward")

        return forward

    @forward.setter  # type: ignore[no-redef]
    def forward(self, replacement: Callable[..., Any]) -> None:
        self._engine.model.forward = replacement

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return wrap, (self._engine.model, self._engine.config)

    def __copy__(self) -> CompiledModule:
        return wrap(copy.copy(self._engine.model), self._engine.config)

    def __eq__(self, other: Any) -> Any:
        """A hook is given the model itself, and may look that up in a dict that was filled from `modules()`."""
        return self._engine.model == unwrap(other)

    def __hash__(self) -> int:
        return hash(self._engine.model)


def _plain_class(kind: type) -> Any:
    """The model's class, even if a library such as FSDP has derived one of its own from the compiled module's."""
    return _own_class(kind).__bases__[-1]


def _own_class(kind: type) -> type:
    return next((base for base in kind.__mro__ if vars(base).get("__slots__") is _SLOTS), kind)


def unwrap(model: nn.Module) -> nn.Module:
    return model._engine.model if isinstance(model, CompiledModule) else model


def wrap(model: nn.Module, config: Config) -> CompiledModule:
    split = Split(model, config)
    module: CompiledModule = object.__new__(_compiled_class(type(model)))  # type: ignore[arg-type]
    object.__setattr__(module, "__dict__", model.__dict__)
    for name, value in zip(_SLOTS, (split, split.root.call), strict=True):
        object.__setattr__(module, name, value)
    return module


@functools.lru_cache(maxsize=256)
def _compiled_class(kind: Any) -> Any:
    bases: tuple[type, ...] = (CompiledModule,) if kind is nn.Module else (CompiledModule, kind)
    if any(base.__name__ == "GenerationMixin" and base.__module__.startswith("transformers") for base in kind.__mro__):
        from .generation import Generating

        bases = (Generating, kind)
    methods = {name: _with_parts(kind, name) for name in _own_methods(kind)}
    methods |= {name: getattr(kind, name) for name in ("__enter__", "__exit__") if hasattr(kind, name)}
    methods[children.REPLICATE] = lambda self: getattr(unwrap(self), children.REPLICATE)()
    return type(kind)(kind.__name__, bases, {"__slots__": _SLOTS, "__module__": kind.__module__, **methods})


def _own_methods(kind: type) -> set[str]:
    """The public methods that a model has beyond those of every module."""
    found = {
        name: type(value) is FunctionType and not base.__module__.startswith("torch.")
        for base in reversed(kind.__mro__)
        for name, value in vars(base).items()
        if name[0] != "_"
    }
    return {name for name, is_own in found.items() if is_own and not hasattr(CompiledModule, name)}


def _with_parts(kind: type, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(kind, name))
    def routed(self: Any, *args: Any, **kwargs: Any) -> Any:
        method = getattr(
            super(_own_class(type(self)), self), name
        )  # It is looked up anew, since the class may be patched.
        return self._orchestrate_split.call_with_parts(method, args, kwargs)

    return routed
