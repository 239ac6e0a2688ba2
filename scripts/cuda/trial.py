"""One start of one model in one way, in a process of its own. Its last line of output is what it has measured."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import orchestrator

from . import models

_ROUNDS, _CALLS_A_ROUND = 5, 10


def measure(name: str, way: str, start: str, device: str, size: str) -> dict[str, float]:
    """`way` is "ours" or "torch", `start` is "cold" or "warm", and `size` is "tiny" or "full"."""
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    with torch.device(device):
        model, arguments = getattr(models, name)(size == "tiny")
    model.eval()
    if (device, way, start) == ("cpu", "ours", "cold"):
        from orchestrator.compiler.build import lean

        lean.can_build = lambda cpu, device: False  # CUDA takes the stock route.
    wait = torch.get_device_module(device).synchronize

    def seconds(work: Callable[[], Any], count: int = 1) -> float:
        wait()
        began = time.perf_counter()
        for _ in range(count):
            work()
        wait()
        return (time.perf_counter() - began) / count

    def call(module: Any) -> float:
        return statistics.median(seconds(lambda: module(**arguments), _CALLS_A_ROUND) for _ in range(_ROUNDS))

    def first_result() -> None:
        nonlocal fast, found
        on_miss = "error" if start == "warm" else "compile"
        fast = orchestrator.compile(model, fullgraph=True, on_miss=on_miss) if way == "ours" else torch.compile(model)
        found = fast(**arguments)[0].float()

    # The plain call comes first, so that neither way pays for starting cuBLAS and cuDNN.
    fast, found = model, (expected := model(**arguments)[0].float())
    figures = {"first": seconds(first_result), "error": float((found - expected).norm() / expected.norm())}
    return figures | ({"call": call(fast), "eager": call(model)} if start == "warm" else {})


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
