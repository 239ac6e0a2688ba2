"""What opening and calling a library takes on a GPU. Imported only there."""

from collections.abc import Callable

import torch
from torch import Tensor

Library = Callable[[list[Tensor]], list[Tensor]]


def opened_on(device: torch.device, open_library: Callable[[], Library]) -> Library:
    """Opening a library makes its device current for good, and a call takes the stream of whichever is current."""
    with torch.cuda.device(device.index):
        library = open_library()

    def call(tensors: list[Tensor]) -> list[Tensor]:
        with torch.cuda.device(device.index):
            return library(tensors)

    return call
