"""What the parts of one compiled model have in common, so that equal blocks share their executables."""

import os
import threading
import weakref
from typing import Any

import torch

from ..acquire.executable import Executable
from ..acquire.request import Request
from ..arguments.call import Dynamic, Shape
from ..outcome import Outcome

MAX_EXECUTABLES = 256
"""A process that keeps meeting new shapes closes the oldest executable past this count."""
_SHAPES_REMEMBERED = 16


class Holdings:
    def __init__(self) -> None:
        self.loaded: dict[tuple[str, torch.device], Executable] = {}
        """By key and device, since every GPU of a kind shares an entry, but must open it for itself."""
        self.outcomes: list[Outcome] = []
        self.lock = threading.RLock()
        """Held while an executable is acquired. A call that has one takes no lock."""
        self._shapes: dict[str, list[list[Shape]]] = {}  # For each recipe, the shapes that have been asked for.
        _all_holdings.add(self)

    def add(self, executable: Executable, outcome: Outcome | None) -> None:
        self.loaded.pop((executable.key, executable.device), None)
        self.loaded[executable.key, executable.device] = executable
        self.outcomes += [outcome] if outcome else []
        for key in [*self.loaded][:-MAX_EXECUTABLES]:
            del self.loaded[key]

    def on(self, device: torch.device) -> dict[str, Executable]:
        return {key: executable for (key, place), executable in self.loaded.items() if place == device}

    def outcome_of(self, executable: Any) -> Outcome:
        if executable.is_promise:
            return Outcome("pending", executable.key, "", executable.reason)
        return next(outcome for outcome in reversed(self.outcomes) if outcome.key == executable.key)

    def drop_kept_promises(self) -> set[Executable]:
        """Their entries can be loaded now. Gives what stays."""
        for key in [key for key, executable in self.loaded.items() if executable.is_kept]:
            del self.loaded[key]
        return {*self.loaded.values()}

    def axes_to_free(self, request: Request) -> Dynamic:
        """The axes whose sizes have changed, or all of them if the user says so.

        An axis is labelled by the sizes that it has had, so two that have always agreed are one free size.
        """
        call, policy = request.call, request.config.frees_axes
        if policy == "never" or call.exact or any(0 in shape for shape in call.shapes):
            return {}
        seen = self._shapes.setdefault(request.recipe, [])
        if call.shapes not in seen:
            seen[_SHAPES_REMEMBERED - 1 :] = [call.shapes]
        axes: dict[str, dict[int, str]] = {}
        for index, name in enumerate(call.names):
            for axis, sizes in enumerate(zip(*(shapes[index] for shapes in seen), strict=True)):
                if len({*sizes}) > 1:
                    axes.setdefault(name, {})[axis] = str(sizes)
                elif policy == "always" and sizes[0] != 1:
                    axes.setdefault(name, {})[axis] = f"axis {axis}, {sizes}"
        return axes


def _after_a_fork() -> None:
    """The threads that held a lock or were keeping a promise do not exist in a forked child."""
    for holdings in _all_holdings:
        holdings.lock = threading.RLock()
        for executable in holdings.loaded.values():
            executable.is_kept = executable.is_promise  # The child then looks the entry up, or asks for it anew.


_all_holdings: weakref.WeakSet[Holdings] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_a_fork)
