"""Model to graph, graph to library. Imported only on a miss.

This file imports no torch, so that the C++ toolchain can warm up while the rest is being imported.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from importlib import import_module

from .. import collector
from .build.toolchain import warm_up

__all__ = ["exclusive", "preload", "warm_up"]

_locks = [threading.RLock()]
os.register_at_fork(after_in_child=lambda: _locks.append(threading.RLock()))


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """One thread traces or builds at a time, as Inductor is not thread-safe.

    The garbage collector rests meanwhile: importing and lowering make millions of objects that stay alive, and passes
    over them take a fifth of the time.
    """
    from ..compat import dynamo, templates

    with _locks[-1], dynamo.validation_kept(), templates.read_as_utf8(), collector.paused():
        yield


def preload() -> None:
    """Import all that a compile needs, so that forked workers share the cost. It starts no thread."""
    with exclusive():
        for module in ("trace.tracer", "build.entry"):
            import_module(f".{module}", __name__)
        import_module("..compat.inductor", __name__).preload()
