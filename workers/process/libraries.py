"""Importing each installed library once for all workers.

Importing transformers takes seconds, and a cached job milliseconds. So a worker names each module of a library as it
begins to import it, the template imports the same alongside, and later workers inherit it. The user's own code is
never shared: every worker imports it afresh.
"""

import contextlib
import ctypes
import functools
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

JOB_VARIABLES = ("RANK", "WORLD_SIZE", "ORCHESTRATE_JOB")
_LONGEST_IMPORT = 120
_STANDARD = Path(os.__file__).parent
_SITES = ("site-packages", "dist-packages")


class Import(NamedTuple):
    module: str
    environment: dict[str, str]
    """What the job has set so far, such as HF_HUB_OFFLINE, which a library may read as it is imported."""


class Announcer:
    """A finder for `sys.meta_path` that finds nothing, and tells of each library module that is looked for."""

    def __init__(self, tell: Callable[[Import], None], own_package: str) -> None:
        self._tell = tell
        self._own_package = own_package
        self._inherited = os.environ.copy()

    def find_spec(self, name: str, *_: object) -> None:
        callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
        if next(callers).f_code.co_name != "_find_and_load_unlocked" or not self._is_shared(name):
            return  # The first is `importlib.util.find_spec`, which only asks whether a module exists.
        importers = (frame.f_globals.get("__name__", "") for frame in callers if frame.f_code.co_name == "<module>")
        if not any(map(self._is_shared, importers)):  # Otherwise the template comes to this import by itself.
            changed = os.environ.items() - self._inherited.items()
            self._tell(Import(name, {key: value for key, value in changed if key not in JOB_VARIABLES}))

    def _is_shared(self, module: str) -> bool:
        package = module.partition(".")[0]
        return package != self._own_package and _is_library(package)


def share(wanted: Import) -> None:
    """Import a module in the template. One that hangs, asks which job it serves or starts CUDA ends the template."""
    if wanted.module in sys.modules:
        return
    signal.alarm(_LONGEST_IMPORT)
    # A worker meets the same error itself, and reports it if it matters.
    with _environment(wanted.environment), contextlib.suppress(Exception, SystemExit):
        import_module(wanted.module)
    signal.alarm(0)
    if _has_started_cuda():
        os._exit(1)  # No worker that is forked from now on could use a GPU.
    gc.freeze()


def _has_started_cuda() -> bool:
    """The driver itself is asked, since any library may have started it. Until then it answers with an error."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return not driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))


@functools.cache
def _is_library(package: str) -> bool:
    """Whether `package` is ours, Python's or in a site-packages folder. An editable install is the user's own code."""
    spec = PathFinder.find_spec(package)
    places = (spec.submodule_search_locations or [str(spec.origin)]) if spec else []
    homes = [Path(place).parent for place in places]
    return package == "orchestrator" or any(home == _STANDARD or home.name in _SITES for home in homes)


@contextlib.contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    before = os.environ.copy()
    os.environ.update(changes)
    os.environ.__class__ = _Jobless
    try:
        yield
    finally:
        os.environ.__class__ = os._Environ
        for key in changes:
            os.environ.pop(key, None)
        os.environ.update({key: before[key] for key in changes if key in before})


class _Jobless(os._Environ[str]):
    def __getitem__(self, key: str) -> str:
        if key in JOB_VARIABLES:
            os._exit(1)  # An import cannot be undone, and this one would give every worker the same answer.
        return super().__getitem__(key)
