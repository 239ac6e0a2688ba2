"""What we ask of torch about CUDA, apart from building for it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ..errors import RunError

_LONGEST_ASSERTION = 250


def precision() -> dict[str, str]:
    """The switches that let a product round more coarsely. A kernel of Triton's keeps those of its build."""
    matmul = torch.backends.cuda.matmul
    convolution = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    narrow_sums = (
        matmul.allow_fp16_accumulation,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
    )
    return {
        "TF32 in products": str(matmul.fp32_precision == "tf32"),
        "TF32 in convolutions": str(convolution.fp32_precision == "tf32"),
        "16-bit sums in products": str(narrow_sums),
    }


def current_index() -> int:
    """As `torch.cuda.current_device`, whose Python a dry run would take for the model's."""
    return torch._C._cuda_getDevice()


def generators(device: torch.device) -> list[torch.Generator]:
    """Those that a forward on `device` draws from: the CPU's, and its GPU's unless CUDA has yet to start."""
    on_gpu = torch.cuda.default_generators[device.index : device.index + 1] if device.type == "cuda" else ()
    return [torch.default_generator, *on_gpu]


def assert_later(holds: Tensor, message: str) -> None:
    """As eager checks an index on a GPU: without waiting. A failure shows at a later call, and ends the context."""
    torch._assert_async(holds, message[:_LONGEST_ASSERTION])


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor on `device`. A plain copy to a GPU would wait for all that its stream has yet to do."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def wait(device: torch.device) -> None:
    """A kernel that has failed raises here, and not in whatever comes next."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@contextlib.contextmanager
def blaming_the_library(device: torch.device) -> Iterator[None]:
    """A kernel that fails in here raises `RunError`, and a lack of memory does not, though a library says neither."""

    def shortages() -> int:
        return int(torch.cuda.memory_stats(device).get("num_ooms", 0)) if device.type == "cuda" else 0

    before = shortages()
    try:
        yield
    except RunError as error:
        if shortages() > before:
            raise torch.OutOfMemoryError(str(error)) from None
        raise
    try:
        wait(device)
    except RuntimeError as error:
        raise RunError(str(error)) from None
