"""Deciding, on one thread, what a call of any module does. Other threads, and so the user's own model, stay plain.

`nn.Module.__call__` asks the attribute `_compiled_call_impl` for something to call in place of the forward and its
hooks. `Module.compile` sets it on an instance. The first split model gives the class one that asks the present thread.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .releases import essential

with essential():
    _dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
    _hooks_on_saved_tensors = torch._C._autograd._top_saved_tensors_default_hooks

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


def past_the_router(module: nn.Module) -> Callable[..., Any]:
    """What a router gives in order to run the module's own hooks and forward after all."""
    return module._call_impl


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
