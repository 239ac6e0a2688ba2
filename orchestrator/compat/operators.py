"""Seeing this thread's ATen calls, such as those that draw from the random generator or write to a tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports Dynamo, which takes a second, and slows every call to hide it from Dynamo."""
        return False


class BeforeEachEffect(DispatchMode):
    def __init__(self, before_drawing: Callable[[], None], before_writing: Callable[[torch.Tensor], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._before_drawing, self._before_writing = before_drawing, before_writing

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._before_drawing()
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | (kwargs or {})
        for argument in func._schema.arguments:
            # BatchNorm's schema does not say that it updates its statistics.
            if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_"):
                for tensor in tree_leaves(given.get(argument.name)):
                    if isinstance(tensor, torch.Tensor):
                        self._before_writing(tensor)
        return func(*args, **(kwargs or {}))
