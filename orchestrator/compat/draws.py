"""Seeing this thread draw from torch's random generator."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class BeforeEachDraw(TorchDispatchMode):
    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._action = action

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports Dynamo, which takes a second, only to tell it to stay away."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._action()
        return func(*args, **(kwargs or {}))
