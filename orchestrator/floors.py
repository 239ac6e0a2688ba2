"""Raising a setting of the whole process for a while, from any number of threads at once."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator


class Floor:
    """The setting is as high as any open block asks. The user's own value, even one set meanwhile, then comes back."""

    def __init__(self, read: Callable[[], int], write: Callable[[int], object]) -> None:
        self._read, self._write = read, write
        self._blocks: dict[object, tuple[int, int]] = {}  # The thread of each, and what it asks for.
        self._users_value = 0
        self._known: tuple[int, ...] = ()  # Any other value was set by the user.
        self._lock = lock = threading.RLock()
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=self._after_a_fork)

    @contextlib.contextmanager
    def at_least(self, value: int) -> Iterator[Callable[[int], None]]:
        """Gives a function with which the block can ask for another value."""
        block = object()

        def ask(value: int) -> None:
            self._blocks[block] = threading.get_ident(), value
            self._settle()

        try:
            ask(value)
            yield ask
        finally:
            try:
                self._end(block)
            except KeyboardInterrupt:
                self._end(block)
                raise

    def _end(self, block: object) -> None:
        self._blocks.pop(block, None)
        self._settle()

    def _settle(self) -> None:
        """This can follow any part of itself, so that Ctrl-C never loses the user's value."""
        with self._lock:
            if (present := self._read()) not in self._known:
                self._users_value = present
            wanted = max([self._users_value, *(value for _, value in self._blocks.copy().values())])
            if wanted != present:
                self._known = present, wanted
                self._write(wanted)
            self._known = (wanted,)

    def _after_a_fork(self) -> None:
        """The other threads do not exist in the child, so their blocks would never end."""
        self._lock.release()
        self._blocks = {block: held for block, held in self._blocks.items() if held[0] == threading.get_ident()}
        self._settle()
