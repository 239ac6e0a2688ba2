"""`orchestrator.summary`: call a model once to see its layers' shapes, and leave it as it was."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.jit import ScriptModule

from ..arguments import tree
from ..compat import children
from ..errors import UsageError
from .layers import DEPTH, Layer, Shapes, Summary, Weight, measure
from .module import unwrap


def summary(model: nn.Module, /, *args: Any, depth: int | None = DEPTH, **kwargs: Any) -> Summary:
    """The model's layers in definition order, with their sizes and their shapes in `model(*args, **kwargs)`.

    The call runs on copies of the model's state and of the arguments, and compiles nothing. No other thread may use
    the model meanwhile. With no arguments there is no call, and the shapes are unknown.

    Args:
        depth: How many levels of layers to list, or None for all.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model is a {type(model).__name__}; expected a torch.nn.Module")
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise UsageError(f"depth is {depth!r}; expected a whole number, 0 or more, or None for every layer")
    model = unwrap(model)
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(weight):
            raise UsageError(f"`{name}` is lazy, and has no shape yet; call the model once before its summary")
    listed = {
        name: module for name, module in model.named_modules() if not name or depth is None or name.count(".") < depth
    }
    inputs: dict[str, Shapes] = {}
    outputs: dict[str, Shapes] = {}
    if args or kwargs:
        with _on_copies(model, (args, kwargs)) as (args, kwargs), children.plainly():
            for name, module in listed.items():
                if not isinstance(module, ScriptModule):  # It takes no hooks.
                    _note_shapes(module, name, inputs, outputs)
            model(*args, **kwargs)

    def layer(name: str, module: nn.Module) -> Layer:
        kind = module.original_name if isinstance(module, ScriptModule) else type(module).__name__
        return measure(name, kind, _weights(module), inputs.get(name), outputs.get(name))

    whole, *layers = map(layer, listed, listed.values(), strict=True)
    return Summary(**vars(whole), layers=layers)


def _weights(module: nn.Module) -> Iterator[Weight]:
    for name, parameter in module.named_parameters():
        yield Weight(name, str(parameter.dtype), parameter.shape, "trainable" if parameter.requires_grad else "frozen")
    for name, buffer in module.named_buffers():
        yield Weight(name, str(buffer.dtype), buffer.shape, "buffer")


def _note_shapes(module: nn.Module, name: str, inputs: dict[str, Shapes], outputs: dict[str, Shapes]) -> None:
    """Of the layer's first call."""

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        found = [shapes for shapes in map(_shapes, (*args, kwargs)) if shapes != {}]
        inputs.setdefault(name, found[0] if len(found) == 1 else found or {})

    def after(_: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        outputs.setdefault(name, _shapes(result))

    module.register_forward_pre_hook(before, with_kwargs=True)
    module.register_forward_hook(after)


def _shapes(value: Any) -> Shapes:
    """What holds no tensor is left out."""
    leaves = tree.Leaves()

    def shapes(outline: tree.Outline) -> Shapes:
        match outline:
            case int():
                tensor = leaves.tensors[outline]
                return [None] * tensor.dim() if tensor.is_nested else [*tensor.shape]
            case (tree.TUPLE, _, items) | (tree.BOX, _, (), items, _, _) if items:
                return [part for part in map(shapes, items) if part != {}] or {}
            case (tree.BOX, _, keys, items, names, attributes):
                parts = zip(keys or names, map(shapes, items or attributes), strict=True)
                return {str(key): part for key, part in parts if part != {}}
        return {}

    return shapes(leaves.outline(value))


class _Copyable(tree.Leaves):
    """Puts the plain model for a compiled one."""

    def outline(self, value: Any) -> tree.Outline:
        if isinstance(value, nn.Module):
            value = unwrap(value)
        return super().outline(value)


@contextlib.contextmanager
def _on_copies(model: nn.Module, arguments: Any) -> Iterator[Any]:
    """Give each module a copy of its attributes, weights and hook tables until the block ends. Yields the arguments'.

    Copying the modules themselves would leave a closure or a compiled part calling the originals.
    """
    modules = [*model.modules()]
    states = [*map(_state, modules)]
    leaves = _Copyable()
    try:
        outline = leaves.outline((states, arguments))
    except RecursionError:
        raise UsageError("an argument or an attribute is nested too deeply for a summary to copy it") from None
    # One deepcopy for all keeps views of one tensor together.
    tensors = copy.deepcopy([tensor if tensor.is_leaf else tensor.detach() for tensor in leaves.tensors])
    with contextlib.ExitStack() as stack:
        if any(tensor.is_meta for tensor in tensors):
            tensors = [tensor.to("meta") for tensor in tensors]
            stack.enter_context(torch.device("meta"))
        stack.enter_context(torch.random.fork_rng({tensor.device for tensor in tensors if tensor.is_cuda}))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        copies, arguments = tree.Builder(tensors).build(outline)
        for module, state, copied in zip(modules, states, copies, strict=True):
            stack.callback(_set_state, module, state)
            _set_state(module, copied)
        yield arguments


def _state(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, ScriptModule):  # Its attributes live in C++.
        return dict((*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)))
    return vars(module).copy()


def _set_state(module: nn.Module, state: dict[str, Any]) -> None:
    if isinstance(module, ScriptModule):
        for name, weight in state.items():
            setattr(module, name, weight)
    else:
        vars(module).clear()  # In place, since a compiled module shares this dict with its model.
        vars(module).update(state)
