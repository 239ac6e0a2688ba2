"""What opening and calling a library takes on a GPU. Imported only there."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..arguments.layouts import address_of, extent_of, view_of

Library = Callable[[list[Tensor]], list[Tensor]]
_ALIGNMENT = 16


def opened_on(device: torch.device, open_library: Callable[[], Library]) -> Library:
    """Opening a library makes its device current for good, and a call takes the stream of whichever is current."""
    with torch.cuda.device(device.index):
        library = open_library()

    def call(tensors: list[Tensor]) -> list[Tensor]:
        with torch.cuda.device(device.index):
            return library(tensors)

    return call


def aligning(library: Library, exposed: Sequence[int], mutated: Sequence[int]) -> Library:
    """A library copies an input that does not start on 16 bytes, and forgets the original.

    That would lose a write, and part a returned view from its input. So the `exposed` inputs are copied here instead.
    """

    def call(tensors: list[Tensor]) -> list[Tensor]:
        if not (unaligned := [at for at in exposed if tensors[at].data_ptr() % _ALIGNMENT and tensors[at].numel()]):
            return library(tensors)
        with torch.no_grad():
            copies = {at: _aligned_copy(tensors[at], is_written=at in mutated) for at in unaligned}
            results = library([copies.get(at, tensor) for at, tensor in enumerate(tensors)])
            for at in copies.keys() & mutated:
                tensors[at].copy_(copies[at])
            originals = {address_of(copy): tensors[at].detach() for at, copy in copies.items()}
            for at, result in enumerate(results):
                if (base := originals.get(address_of(result))) is not None:
                    results[at] = view_of(
                        base, result.shape, result.stride(), int(result.storage_offset()), result.dtype
                    )
            return results

    return call if exposed else library


def _aligned_copy(tensor: Tensor, is_written: bool) -> Tensor:
    """One that is not written may be read past its strides. Those that are may be many parts of one buffer."""
    to_the_end = tensor.untyped_storage().nbytes() // tensor.element_size() - int(tensor.storage_offset())
    memory = tensor.as_strided([extent_of(tensor) if is_written else to_the_end], [1])
    return memory.clone().as_strided(tensor.shape, tensor.stride())
