"""Finding a job's factory, calling it and checking what it returns."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from orchestrator.errors import UsageError
from orchestrator.example import Example
from orchestrator.job import Job


def build(job: Job) -> Example:
    """The job's example. This changes the working directory and `sys.path` for good, so it belongs in a worker."""
    os.chdir(job.directory)
    sys.path.insert(0, job.directory)
    module = _import_file(Path(job.directory, job.source)) if job.source.endswith(".py") else _import(job.source)
    factory = getattr(module, job.function, None)
    if not callable(factory):
        raise UsageError(f"{job.source} has no function {job.function!r}")
    try:
        inspect.signature(factory).bind(**job.params)
    except TypeError as error:
        raise UsageError(f"{job.factory} cannot be called with the job's params: {error}") from None
    return _example(factory(**job.params), job)


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"there is no module {name!r}, installed or in {Path.cwd()}") from None
        raise


def _import_file(path: Path) -> ModuleType:
    """Import `path` under the name that the user's program would, so that it finds its neighbours and they find it."""
    path = Path(os.path.normpath(path))
    root = next((folder for folder in path.parents if not (folder / "__init__.py").exists()), path.parent)
    sys.path[:0] = [str(root)]
    sys.path.append(str(path.parent))
    parts = path.relative_to(root).with_suffix("").parts
    if all(map(str.isidentifier, parts)) and parts[0] not in sys.modules:
        return importlib.import_module(".".join(parts))
    # A name such as model-v2.py cannot be imported, and one such as random.py would find another module.
    loader = SourceFileLoader("__factory__", str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _example(returned: Any, job: Job) -> Example:
    if isinstance(returned, Example):
        example = returned
    elif isinstance(returned, tuple | list) and len(returned) in (2, 3):
        example = Example(*returned)
    else:
        raise UsageError(
            f"{job.factory} returned {_kind(returned)}; "
            "expected (model, args), (model, args, kwargs) or an orchestrator.Example"
        )
    for part, fits, expected in (
        ("model", isinstance(example.model, torch.nn.Module), "a torch.nn.Module"),
        ("args", isinstance(example.args, tuple | list), "a tuple, such as (x,)"),
        ("kwargs", isinstance(example.kwargs, Mapping), "a dict"),
        (
            "optimizer",
            job.mode != "step" or isinstance(example.optimizer, torch.optim.Optimizer),
            'orchestrator.Example(model, args, optimizer=...), since the mode is "step"',
        ),
    ):
        if not fits:
            raise UsageError(f"{job.factory} returned {_kind(getattr(example, part))} for {part}; expected {expected}")
    return replace(example, args=tuple(example.args))


def _kind(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"an object of type {type(value).__name__}"
