"""The device that the tests of CUDA run on, and how the CPU can stand in for it."""

import contextlib
import os
from unittest import mock

import torch

from orchestrator.acquire.check import child
from orchestrator.compiler.build import lean

DEVICE = os.environ.get("CUDA_TESTS_DEVICE", "cuda")


def stock_route():
    """Builds in here take the route that CUDA takes."""
    return mock.patch.object(lean, "can_build", lambda cpu, device: False)


@contextlib.contextmanager
def as_on_a_gpu():
    """In here, a library for the CPU is built and checked in the way that one for a GPU is."""
    with stock_route(), mock.patch.object(child, "run", side_effect=child.Unusable):
        yield


@contextlib.contextmanager
def without_waiting():
    """The GPU is kept busy for about a second, and the block must end before it is done."""
    if DEVICE == "cpu":
        yield
        return
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    busy = torch.cuda.current_stream().record_event()
    yield
    assert not busy.query(), "the block has waited for the GPU"
