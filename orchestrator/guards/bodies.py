"""The insides of torch's own Python functions. A dry run answers a call of one without following it."""

import functools
from types import FunctionType

import torch
from torch import Tensor

from . import origins
from .snapshot import Notes

TENSOR_METHODS = vars(Tensor)


def note_body(function: FunctionType, notes: Notes, noted: set[int]) -> str | None:
    """Note what `function` calls, unless its id is in `noted`. Gives the name of anything there that was replaced."""
    if id(function) in noted:
        return None
    noted.add(id(function))
    names, namespace = {*function.__code__.co_names}, function.__globals__
    for owner in (namespace, TENSOR_METHODS, *([vars(torch)] if "torch" in names else [])):
        for name in sorted(owner.keys() & names):
            value = owner[name]
            notes.note_slot(owner, name)
            if isinstance(value, (FunctionType, functools.partial)) and not origins.is_torchs(value):
                return name
            is_helper = type(value) is FunctionType and value.__globals__ is namespace
            if is_helper and (found := note_body(value, notes, noted)):
                return found
    return None
