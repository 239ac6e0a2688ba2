"""Compile a PyTorch model once for a whole fleet, and load it in milliseconds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import collector
from .errors import CacheError, CacheMiss, CompileError, Error, IndexOutOfRange, RunError, UsageError
from .outcome import Outcome

if TYPE_CHECKING:
    from .api.compile import compile
    from .api.explanation import explain
    from .api.step import compile_step
    from .api.summary import summary
    from .coordinator.compile_all import Result, compile_all
    from .example import Example
    from .export.load import load
    from .job import Job

# Imported on first use, so that the command starts without torch and a hit pays only for what it calls.
_HOMES = {
    "Example": ".example",
    "Job": ".job",
    "Result": ".coordinator.compile_all",
    "compile": ".api.compile",
    "compile_all": ".coordinator.compile_all",
    "compile_step": ".api.step",
    "explain": ".api.explanation",
    "load": ".export.load",
    "summary": ".api.summary",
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
    "explain",
    "load",
    "summary",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with collector.paused():
        return getattr(import_module(_HOMES[name], __name__), name)
