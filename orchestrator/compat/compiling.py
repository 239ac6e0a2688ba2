"""Telling a forward that it is being compiled, on one thread alone."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator

import torch


class _Observers(list[int]):
    """The threads that are inside `as_compiling`."""

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.Lock()

    def has_this_thread(self) -> bool:
        return threading.get_ident() in self


def _ask(in_dry_run: Callable[[], bool], flag: str) -> bool:
    """The body that torch's two functions borrow, and so run with their own globals."""
    return in_dry_run() or bool(globals()[flag])


_observers = _Observers()
os.register_at_fork(after_in_child=_observers.__init__)  # type: ignore[misc]
in_dry_run = _observers.has_this_thread


def _is_exporting() -> bool:
    """TorchScript asks too, from C++, and on a yes fails to call its modules."""
    return in_dry_run() and "is_exporting" in sys._getframe(2).f_code.co_names


_QUESTIONS = [
    (torch.compiler.is_compiling, torch.compiler.is_compiling.__code__, (in_dry_run, "_is_compiling_flag")),
    (torch.compiler.is_exporting, torch.compiler.is_exporting.__code__, (_is_exporting, "_is_exporting_flag")),
]


@contextlib.contextmanager
def as_compiling() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` and `is_exporting()` true, on this thread alone.

    Libraries such as transformers ask, and then avoid branching on data. torch's own flags are process-wide, and
    replacing the functions would miss code that has imported them by name, so their bodies are swapped.
    """
    with _observers.lock:
        _observers.append(threading.get_ident())
        for function, _, arguments in _QUESTIONS:
            function.__defaults__, function.__code__ = arguments, _ask.__code__
    try:
        yield
    finally:
        with _observers.lock:
            _observers.remove(threading.get_ident())
            for function, code, _ in () if _observers else _QUESTIONS:
                function.__code__, function.__defaults__ = code, None
