"""torch's compiler settings at their defaults, on one thread alone.

A user's settings are in no key, so a library that was built with them would be served to processes that never chose
them. Patching them back would not do: torch reads its environment variables once, at import, into the defaults
themselves; some variables win over any patch; and before torch 2.13 a patch is seen by every thread. So each module of
settings is run a second time, with no environment, and this thread reads and writes that copy's state.
"""

import contextlib
import functools
import importlib.util
import os
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from .patches import patched
from .releases import essential

with essential():
    from torch.utils import _config_module

FOR_TRACING = ("torch.fx.experimental._config", "torch._functorch.config")
"""The settings of fake tensors and free sizes. The model's own Python keeps the others while it is traced."""
FOR_BUILDING = (
    *FOR_TRACING,
    "torch._inductor.config",
    "torch._dynamo.config",
    "torch._export.config",
    "torch.compiler.config",
)

# Inductor reads a few of these as it builds, and not through its settings.
_VARIABLES = ("TORCHINDUCTOR_", "AOT_INDUCTOR_", "AOTINDUCTOR_", "AOTI_")
# This one only says where temporary files go, and Inductor overwrites it if it seems to be unset.
_SCRATCH_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


class _Thread(threading.local):
    isolated: frozenset[str] = frozenset()
    """The modules whose defaults this thread sees."""


_thread = _Thread()


@contextlib.contextmanager
def at_defaults(modules: tuple[str, ...]) -> Iterator[None]:
    """On this thread, the named modules of settings are as torch ships them. It can be nested."""
    for name in modules:
        _install_defaults(name)
    outer = _thread.isolated
    _thread.isolated = outer.union(modules)
    try:
        yield
    finally:
        _thread.isolated = outer


@contextlib.contextmanager
def shut_out() -> Iterator[None]:
    """On this thread, Inductor sees none of the user's settings or variables."""

    def is_hidden(name: str) -> bool:
        return name.startswith(_VARIABLES) and name != _SCRATCH_VARIABLE

    def get(original: Any, environment: Any, name: str, default: Any = None) -> Any:
        return default if isinstance(name, str) and is_hidden(name) else original(environment, name, default)

    with at_defaults(FOR_BUILDING), patched(os._Environ, "get", get):
        yield


@functools.cache
def _install_defaults(name: str) -> None:
    """Give each attribute that holds the module's state a second value, for the threads inside `at_defaults`."""

    def state(module: ModuleType) -> dict[str, Any]:
        return vars(defaults if name in _thread.isolated else module)

    def attribute(key: str) -> property:
        return property(lambda module: state(module)[key], lambda module, value: state(module).update({key: value}))

    with essential():
        users: Any = importlib.import_module(name)
        defaults = _run_again(users)
        # The table of settings, and the caches of its digest. torch makes a class for each module of settings.
        for key in {"_config", *users._bypass_keys} - {"__annotations__"}:
            setattr(type(users), key, attribute(key))


def _run_again(module: Any) -> ModuleType:
    def unset(original: Any, environment: Any, name: str) -> str:
        raise KeyError(name)

    copy = importlib.util.module_from_spec(module.__spec__)
    with (
        patched(os._Environ, "__getitem__", unset),
        # The module hands over whatever `sys.modules` has under its name, which is the user's.
        patched(_config_module, "install_config_module", lambda install, users: install(copy)),
        # Otherwise torch spends a tenth of a second on reading the module's comments again.
        patched(
            _config_module, "get_assignments_with_compile_ignored_comments", lambda *_: module._compile_ignored_keys
        ),
    ):
        module.__spec__.loader.exec_module(copy)
    return copy
