"""Whose code is whose: the user's, torch's, or neither."""

import functools
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FrameType, ModuleType

import torch
from torch import nn

_STANDARD_LIBRARY = f"{Path(os.__file__).parent}{os.sep}"
_PACKAGE = Path(__file__).parents[1]
_OURS = f"{_PACKAGE}{os.sep}"
# The demo and the workers' tasks define models, so their code is followed as a user's is.
_OUR_MODELS = (str(_PACKAGE / "demo.py"), f"{_PACKAGE / 'workers'}{os.sep}")
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
# Fake tensors and free sizes run much Python of their own.
_TRACING = tuple(f"{_TORCH}{prefix}" for prefix in ("_", "fx/", "utils/_"))
_ALGEBRA = ("/sympy/", "/mpmath/")
_LOGGING = tuple(f"{_STANDARD_LIBRARY}{name}" for name in ("logging/", "warnings.py", "_py_warnings.py"))
_PLAIN_HOLDERS = ("SimpleNamespace", "Namespace", "UserDict", "UserList")


def is_neutral_file(filename: str) -> bool:
    """Whether code is Python's own, torch's tracing or ours. Such code holds no state that steers a model."""
    if filename.startswith(_STANDARD_LIBRARY):
        return "-packages" not in filename
    if filename.startswith(_OURS):
        return not filename.startswith(_OUR_MODELS)
    return filename.startswith(("<frozen", *_TRACING)) or any(name in filename for name in _ALGEBRA)


def is_users_file(filename: str) -> bool:
    return not is_neutral_file(filename) and not filename.startswith(_TORCH)


def is_aside(frame: FrameType) -> bool:
    """Whether a frame begins what is no part of a model, though it runs inside one: an import, a log or a signal."""
    code = frame.f_code
    if code.co_name == "<module>" or code.co_filename.startswith(_LOGGING):
        return True
    arguments = [*frame.f_locals.values()]
    arguments += [item for argument in arguments if type(argument) is tuple for item in argument[:3]]
    return any(argument is frame.f_back for argument in arguments)  # A handler is given the frame that it interrupts.


def is_library(module: ModuleType) -> bool:
    package = str(vars(module).get("__name__")).partition(".")[0]
    return package in ("torch", "numpy") or package in sys.stdlib_module_names


@functools.lru_cache(maxsize=1024)
def is_machinery(kind: type) -> bool:
    """Loggers, locks, operators and the like change all the time, and steer nothing."""
    module = str(kind.__module__)
    if module.partition(".")[0] in sys.stdlib_module_names:
        return kind.__name__ not in _PLAIN_HOLDERS
    private = module.startswith(("orchestrator.", "torch._", "torch.backends", "torch.utils._"))
    return private and not issubclass(kind, nn.Module)


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """`file:line` of the first of `frames` that is the user's, or else torch.nn's. It stops at the model's caller."""
    places = []
    for frame, line in frames:
        if frame.f_code.co_name == "_run_forward" and frame.f_code.co_filename.startswith(_OURS):
            break
        places.append((frame.f_code.co_filename, line))
    users = [place for place in places if is_users_file(place[0])]
    layers = [place for place in places if place[0].startswith(f"{_TORCH}nn")]
    return next((f"{filename}:{line}" for filename, line in users + layers), "the model's forward")
