"""Ctrl-C during a dry run waits for a moment at which the run can be unwound.

A dry run enters and leaves torch's modes thousands of times. A KeyboardInterrupt in the middle of that would leave one
on, and every later torch call on the thread would fail.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_waiting: list[Callable[[], Any]] = []


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Hold the first Ctrl-C until `deliver` or the end of the block. A second one ends even a forward that hangs."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def hold(*arguments: Any) -> None:
        deliver()
        _waiting.append(lambda: handler(*arguments))

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        deliver()


def deliver() -> None:
    if _waiting and threading.current_thread() is threading.main_thread():
        _waiting.pop()()
