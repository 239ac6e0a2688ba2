"""Whose code is whose, and so how closely a dry run follows it."""

import functools
import itertools
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, Literal

import numpy as np
import torch

from ..compat import frames, purity

Origin = Literal["users", "torch", "standard", "trusted", "skipped"]
"""The first three are followed line by line where need be. Of "trusted" code, only what it can read is noted."""

_STANDARD_LIBRARY = f"{Path(os.__file__).parent}/"
_PACKAGE = f"{Path(__file__).parents[1]}/"
# The demo and the workers' tasks define models, so their code is followed as a user's is.
_OUR_MODELS = (f"{_PACKAGE}demo.py", f"{_PACKAGE}workers/")
_TORCH = f"{Path(torch.__file__).parent}/"
_NUMPY = f"{Path(np.__file__).parent}/"
_ALGEBRA = ("/sympy/", "/mpmath/")
_FAKE_TENSORS_AND_SIZES = tuple(f"{_TORCH}{name}/" for name in ("_dynamo", "_subclasses", "fx"))
_LOGGING = tuple(f"{_STANDARD_LIBRARY}{name}" for name in ("logging/", "warnings.py", "_py_warnings.py"))
_IMPORTING = ("<frozen importlib", f"{_STANDARD_LIBRARY}importlib/__init__.py")
# These modules of Python's keep caches of their own, which change no answer.
_PURE_MODULES = (
    "abc",
    "enum",
    "inspect",
    "typing",
    "annotationlib",
    "re",
    "copy",
    "copyreg",
    "importlib",
)
_SET_UP_NAMES = {name for names in purity.SET_UP_FUNCTIONS.values() for name in names}
_EXCEPTIONS: dict[int, Origin] = {id(code): "trusted" for code in purity.TRUSTED_CODE}
_EXCEPTIONS |= {id(code): "torch" for code in purity.FOLLOWED_CODE}


def origin_of(code: CodeType) -> Origin:
    return _EXCEPTIONS.get(id(code)) or _origin_by_place(code)


def is_users(code: CodeType) -> bool:
    return _origin_by_place(code) == "users"


def is_installed(code: CodeType) -> bool:
    """Whether it is a package's code, and not that of the user's own program. Only messages care."""
    return not is_users(code) or "-packages/" in code.co_filename


def is_torchs(function: Any) -> bool:
    """Or Python's own, which torch imports by name."""
    code = getattr(function, "__code__", None)
    return code is not None and not is_users(code)


def _origin_by_place(code: CodeType) -> Origin:
    return "skipped" if code.co_names == frames.NAMED_TUPLE_NAMES else _origin_of_file(code.co_filename)


@functools.lru_cache(maxsize=4096)
def _origin_of_file(filename: str) -> Origin:
    if filename.startswith(_TORCH):
        inside = filename.removeprefix(_TORCH)
        if inside.startswith(purity.SKIPPED_FILES):
            return "skipped"
        return "trusted" if inside in purity.TRUSTED_FILES else "torch"
    if filename.startswith(_PACKAGE):
        return "users" if filename.startswith(_OUR_MODELS) else "skipped"
    if filename.startswith(_NUMPY) or filename.startswith(_LOGGING) or any(name in filename for name in _ALGEBRA):
        return "skipped"
    if filename.startswith(("<frozen ", _STANDARD_LIBRARY)) and "-packages" not in filename:
        module = filename.removeprefix("<frozen ").removeprefix(_STANDARD_LIBRARY)
        return (
            "skipped" if module.replace("/", ".").replace(">", ".").partition(".")[0] in _PURE_MODULES else "standard"
        )
    return "trusted" if filename.endswith(purity.TRUSTED_IN_TRANSFORMERS) else "users"


def is_called_by_the_model(frame: FrameType) -> bool:
    """Whether a frame of Python's standard library runs for the forward's own code, and not for torch's or ours."""
    caller: FrameType | None = frame
    while caller and origin_of(caller.f_code) == "standard":
        caller = caller.f_back
    return caller is not None and origin_of(caller.f_code) in ("users", "torch")


def works_on_stand_ins(code: CodeType) -> bool:
    """Whether `code` answers a torch call or computes a free size, and so reads none of the model's Python objects."""
    return (
        code.co_name in ("_answer_call", "__torch_dispatch__")
        or code.co_filename.startswith(_FAKE_TENSORS_AND_SIZES)
        or any(name in code.co_filename for name in _ALGEBRA)
    )


def may_call_numpy(frame: FrameType) -> bool:
    """Whether it runs for the user's code. Torch's Python and ours compute nothing from the model's arrays."""
    for each, _ in traceback.walk_stack(frame):
        if is_users(each.f_code) or each.f_code.co_filename.startswith((_TORCH, _PACKAGE)):
            return is_users(each.f_code)
    return True


def is_aside(frame: FrameType) -> bool:
    """Whether a frame begins what is no part of a model, though it runs inside one: an import, a log or a signal."""
    code = frame.f_code
    if code.co_name == "<module>" or code.co_filename.startswith(_LOGGING) or code.co_filename.startswith(_IMPORTING):
        return True
    if code.co_name in _SET_UP_NAMES and any(
        code.co_name in names and code.co_filename.endswith(end) for end, names in purity.SET_UP_FUNCTIONS.items()
    ):
        return True
    if origin_of(code) != "users":
        return False
    arguments = [*frame.f_locals.values()]
    arguments += [item for argument in arguments if type(argument) is tuple for item in argument[:3]]
    return any(argument is frame.f_back for argument in arguments)  # A handler is given the frame that it interrupts.


def enters_torch_compile(code: CodeType) -> bool:
    return (code.co_filename.removeprefix(_TORCH), code.co_name) == purity.DYNAMO_ENTRY


def is_library(module: ModuleType) -> bool:
    return _package_of(module) in ("torch", "numpy") or is_standard(module)


def is_standard(value: Any) -> bool:
    """Whether it is a module of Python's own library."""
    return issubclass(type(value), ModuleType) and _package_of(value) in sys.stdlib_module_names


def _package_of(module: ModuleType) -> str:
    return str(vars(module).get("__name__")).partition(".")[0]


def has_users_caller(frame: FrameType) -> bool:
    return any(is_users(each.f_code) for each, _ in _within_the_dry_run(traceback.walk_stack(frame)))


def _within_the_dry_run(frames: Iterable[tuple[FrameType, int]]) -> Iterable[tuple[FrameType, int]]:
    def is_inside(place: tuple[FrameType, int]) -> bool:
        code = place[0].f_code
        return code.co_name != "_run_once" or not code.co_filename.startswith(_PACKAGE)

    return itertools.takewhile(is_inside, frames)


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """`file:line` of the first of `frames` that is the user's, or else torch's. It stops at the dry run."""
    places = [(frame.f_code, line) for frame, line in _within_the_dry_run(frames)]
    users = [place for place in places if is_users(place[0])]
    layers = [place for place in places if origin_of(place[0]) == "torch"]
    return next((f"{code.co_filename}:{line}" for code, line in users + layers), None)
