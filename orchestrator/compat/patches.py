"""Patches of torch that other threads, and so the user's own `torch.compile`, never see."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any


class _Patch:
    """Installed while any thread has a replacement."""

    def __init__(self, owner: Any, name: str) -> None:
        self.replacements: dict[int, Callable[..., Any]] = {}
        self.own = vars(owner).get(name)
        original = getattr(owner, name)

        @functools.wraps(original)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if replacement := self.replacements.get(threading.get_ident()):
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        setattr(owner, name, staticmethod(dispatch) if isinstance(self.own, staticmethod) else dispatch)


_patches: dict[tuple[Any, str], _Patch] = {}
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """On this thread, `owner.name(...)` calls `replacement(original, ...)`. It does not nest."""
    with _lock:
        patch = _patches[owner, name] = _patches.get((owner, name)) or _Patch(owner, name)
        patch.replacements[threading.get_ident()] = replacement
    try:
        yield
    finally:
        with _lock:
            del patch.replacements[threading.get_ident()]
            if not patch.replacements:
                del _patches[owner, name]
                if patch.own is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, patch.own)
