"""The device that the tests of CUDA run on, and how the CPU or a null GPU can stand in for it."""

import contextlib
import ctypes
import os
from unittest import mock

import torch

from orchestrator.acquire.check import child
from orchestrator.compiler.build import lean

DEVICE = os.environ.get("CUDA_TESTS_DEVICE", "cuda")
NULL_GPU = ctypes.CDLL(None) if hasattr(ctypes.CDLL(None), "null_waits") else None
"""The library of scripts/cuda/null_gpu.c, if this process runs on it."""


def stock_route():
    """Builds in here take the route that CUDA takes."""
    return mock.patch.object(lean, "can_build", lambda cpu, device: False)


@contextlib.contextmanager
def as_on_a_gpu():
    """In here, a library for the CPU is built and checked in the way that one for a GPU is."""
    with stock_route(), mock.patch.object(child, "run", side_effect=child.Unusable):
        yield


def assert_never_waits(work):
    """Call `work` three times. The first may wait, since CUDA loads each kernel at its first use.

    During the others a real GPU is kept busy for about two seconds, and they must end before it is done.
    """
    work()
    if DEVICE == "cpu":
        work(), work()
    elif NULL_GPU:
        before = (waits := ctypes.c_long.in_dll(NULL_GPU, "null_waits")).value
        work(), work()
        assert waits.value == before, "a call has waited for the GPU"
    else:
        torch.cuda.synchronize()
        torch.cuda._sleep(4_000_000_000)
        busy = torch.cuda.current_stream().record_event()
        work(), work()
        assert not busy.query(), "a call has waited for the GPU"


def generate(model, ids, tokens):
    """On a null GPU every flag reads alike, so the one that ends the loop is set from here."""
    flag = ctypes.c_long.in_dll(NULL_GPU, "null_flag") if NULL_GPU else ctypes.c_long()

    def count(so_far, scores):
        flag.value = so_far.shape[1] + 1 >= ids.shape[1] + tokens
        return scores

    flag.value = False
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, logits_processor=[count])
