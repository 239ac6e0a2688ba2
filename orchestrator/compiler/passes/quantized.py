"""Products with an int8 weight that the graph has just converted to floats, as torchao's linear layers do.

The conversion writes four times the weight's size to memory on every call. The loops of `tiles` convert in registers
instead, after which nothing reads the converted copy, and Inductor drops it.
"""

from typing import Any

import torch
from torch import Tensor

from . import products
from .setting import Setting, are_fixed

aten = torch.ops.aten


class Int8Products:
    """Is shown each operation in turn, and remembers only the last, so that no write can have come in between."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._last: tuple[Tensor, Tensor] | None = None

    def product(self, operator: Any, args: list[Any]) -> Tensor | None:
        if operator is not aten.mm.default or not self._last or args[1] is not self._last[1]:
            return None
        x, codes = args[0], self._last[0]
        if x.dtype == torch.float64 or not are_fixed(*codes.shape, *codes.stride()):
            return None
        product = products.in_tiles(self._setting, x, codes)
        return None if product is None else product.to(x.dtype)

    def note(self, operator: Any, args: list[Any], result: Any) -> None:
        converts = operator is aten._to_copy.default and args[0].dtype == torch.int8 and result.is_floating_point()
        self._last = (args[0], result) if converts else None
