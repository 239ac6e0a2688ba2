"""Compile a PyTorch model once for a whole fleet, and load it in milliseconds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import CacheError, CacheMiss, CompileError, Error, IndexOutOfRange, RunError, UsageError
from .outcome import Outcome

if TYPE_CHECKING:
    from .coordinator.compile_all import Result, compile_all
    from .example import Example
    from .job import Job
    from .runtime.loaded import load
    from .runtime.module import compile
    from .runtime.step import compile_step
    from .runtime.summary import summary

# Imported on first use, so that the command starts without torch and a hit pays only for what it calls.
_HOMES = {
    "Example": ".example",
    "Job": ".job",
    "Result": ".coordinator.compile_all",
    "compile": ".runtime.module",
    "compile_all": ".coordinator.compile_all",
    "compile_step": ".runtime.step",
    "load": ".runtime.loaded",
    "summary": ".runtime.summary",
}

__all__ = [
    "CacheError",
    "CacheMiss",
    "CompileError",
    "Error",
    "Example",
    "IndexOutOfRange",
    "Job",
    "Outcome",
    "Result",
    "RunError",
    "UsageError",
    "compile",
    "compile_all",
    "compile_step",
    "load",
    "summary",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
