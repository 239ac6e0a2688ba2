"""Patches of torch that other threads, and so the user's own `torch.compile`, never see."""

import contextlib
import functools
import os
import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

from .releases import essential


class _Patch:
    """A dispatcher that stands in for one function while any thread has a replacement for it."""

    def __init__(self, owner: Any, name: str) -> None:
        self.replacements: dict[object, tuple[int, Callable[..., Any]]] = {}
        """The thread and the replacement of each open `patched` block, outermost first."""
        self.own = vars(owner).get(name)
        """What `owner` itself held. None if it inherits the function."""
        with essential():
            original = getattr(owner, name)

        @functools.wraps(original)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            function = original
            for thread, replacement in [*self.replacements.values()]:
                if thread == threading.get_ident():
                    function = functools.partial(replacement, function)
            return function(*args, **kwargs)

        self.dispatch = staticmethod(dispatch) if isinstance(self.own, staticmethod) else dispatch
        vars(self.dispatch)["patch"] = self


_patches: dict[tuple[Any, str], _Patch] = {}
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """On this thread, `owner.name(...)` calls `replacement(original, ...)`.

    Blocks nest: the innermost replacement is called, and its `original` is the one around it.
    """
    block = object()
    try:
        with _lock:
            patch = _patches[owner, name] = _patches.get((owner, name)) or _Patch(owner, name)
            patch.replacements[block] = threading.get_ident(), replacement
            setattr(owner, name, patch.dispatch)
        yield
    finally:
        try:
            _undo(owner, name, block)
        except KeyboardInterrupt:
            _undo(owner, name, block)
            raise


@contextlib.contextmanager
def patched_where_present(replacements: Mapping[tuple[str, str], Callable[..., Any]]) -> Iterator[None]:
    """`patched` for each owner's path and name. A function that a release has moved is passed over."""
    with contextlib.ExitStack() as stack:
        for (owner_name, name), replacement in replacements.items():
            with contextlib.suppress(ImportError, AttributeError):
                if hasattr(owner := pkgutil.resolve_name(owner_name), name):
                    stack.enter_context(patched(owner, name, replacement))
        yield


@contextlib.contextmanager
def all_patched(replacements: Mapping[tuple[Any, str], Callable[..., Any]]) -> Iterator[None]:
    """`patched`, for each owner and name."""
    with contextlib.ExitStack() as stack:
        for (owner, name), replacement in replacements.items():
            stack.enter_context(patched(owner, name, replacement))
        yield


def unpatched(held: Any) -> Any:
    """What an owner holds itself, where it now holds or once held `held`. None if it inherits the function."""
    patch = vars(held).get("patch") if type(held) in (FunctionType, staticmethod) else None
    return patch.own if type(patch) is _Patch and patch.dispatch is held else held


def _undo(owner: Any, name: str, block: object) -> None:
    """This can be repeated, and can follow any part of the patching, so that Ctrl-C leaves no replacement behind."""
    with _lock:
        if patch := _patches.get((owner, name)):
            patch.replacements.pop(block, None)
            if not patch.replacements:
                if patch.own is not None:
                    setattr(owner, name, patch.own)
                elif name in vars(owner):
                    delattr(owner, name)
                del _patches[owner, name]
