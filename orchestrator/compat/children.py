"""Deciding, on one thread, what a call of any module does. Other threads, and so the user's own model, stay plain.

`nn.Module.__call__` asks the attribute `_compiled_call_impl` for something to call in place of the forward and its
hooks. `Module.compile` sets it on an instance. The first split model gives the class one that asks the present thread.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .releases import essential

with essential():
    _dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
    _hooks_on_saved_tensors = torch._C._autograd._top_saved_tensors_default_hooks
    _GLOBAL_HOOKS = [
        getattr(nn.modules.module, f"_global_{kind}_hooks")
        for kind in ("forward", "forward_pre", "backward", "backward_pre")
    ]

REPLICATE = "_replicate_for_data_parallel"
"""The method that makes `nn.DataParallel`'s copy of a module, by calling `__new__` alone."""

Router = Callable[[nn.Module], Callable[..., Any] | None]
"""Gives what to call for a module, or None to call it as usual."""


class _Thread(threading.local):
    router: Router | None = None
    is_plain = False


_thread = _Thread()


class _AskTheThread:
    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Callable[..., Any] | None:
        if torch.compiler.is_dynamo_compiling():
            return None
        router = _thread.router
        # Inside the user's own torch.compile, Dynamo would try to compile the router.
        return None if router is None or module is None or _dynamo_callback() else router(module)


def call_routed(router: Router | None, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `function`, and have `router` decide about each module that it calls."""
    if router and vars(nn.Module)["_compiled_call_impl"] is None:
        nn.Module._compiled_call_impl = _AskTheThread()  # type: ignore[assignment]
    outer, _thread.router = _thread.router, router
    try:
        return function(*args, **kwargs)
    finally:
        _thread.router = outer


def present_router() -> Router | None:
    return _thread.router


def past_the_router(module: nn.Module) -> Callable[..., Any]:
    """What a router gives in order to run the module's own hooks and forward after all."""
    return module._call_impl


def has_only_forward_hooks(module: nn.Module) -> bool:
    """Whether it has hooks of its own around its forward, and no others."""
    has_others = module._backward_hooks or module._backward_pre_hooks or any(_GLOBAL_HOOKS)
    return bool(module._forward_hooks or module._forward_pre_hooks) and not has_others


def hooks_around(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """What runs the hooks of a module that `has_only_forward_hooks`, around `forward` in place of its own."""
    return functools.partial(nn.Module._call_impl, _WithForward(module, forward))  # type: ignore[arg-type]


class _WithForward:
    """To torch's code that runs hooks, this is the module. The hooks themselves are given the real one."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._module, self.forward = module, forward

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        if name in ("_forward_hooks", "_forward_pre_hooks"):
            return {key: functools.partial(self._call_hook, hook) for key, hook in found.items()}
        return found

    def _call_hook(self, hook: Callable[..., Any], stand_in: Any, *rest: Any) -> Any:
        return hook(self._module, *rest)


def will_be_recomputed() -> bool:
    """Whether this is inside an activation checkpoint. Its second run is not routed, and must save the same tensors."""
    hooks = torch.is_grad_enabled() and _hooks_on_saved_tensors(False)
    return bool(hooks) and "checkpoint" in str(getattr(hooks[0], "__module__", ""))  # type: ignore[index]


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """In here every module runs its own Python, even a compiled one."""
    outer = _thread.router, _thread.is_plain
    _thread.router, _thread.is_plain = None, True
    try:
        yield
    finally:
        _thread.router, _thread.is_plain = outer


def must_be_plain() -> bool:
    return _thread.is_plain
