"""A compiled function or method."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, cast

from torch import nn

from ..acquire.request import Config
from ..dispatch.split import Split
from .module import CompiledForward


class CompiledFunction(CompiledForward):
    """To all that lies below, the function is the forward of a module that has the function's name."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], config: Config) -> None:
        functools.update_wrapper(self, function, updated=())
        module = _module_class(getattr(function, "__name__", type(function).__name__))()
        vars(module)["forward"] = function
        if isinstance(owner := getattr(function, "__self__", None), nn.Module):
            module.owner = owner  # Its weights and its modes then count, and its children can be parts.
        self._orchestrate_split = Split(module, config)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._orchestrate_split.root.call(args, kwargs, "call")

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a decorator in a class, it is given the instance as its first argument, as a function would be."""
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """As a decorator it has taken the function's name, by which pickle would look for the function."""
        name, found = getattr(self, "__qualname__", ""), cast(Any, sys.modules.get(self.__module__))
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:
            return name
        return CompiledFunction, (self.__wrapped__, self._engine.config)


@functools.lru_cache(maxsize=256)
def _module_class(name: str) -> Any:
    """The cache and the log know a model by the name of its class."""
    return type(name, (nn.Module,), {"forward": nn.Module.forward})
