"""Trials whose sides take turns within one process, where they meet the same state of the machine."""

import contextlib
import copy
import statistics
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from . import engines, models

Result = dict[str, float]
Sides = Mapping[str, Callable[[], Any]]
_TURN = 0.1
_REST = 0.05
"""Long enough for the last side's threads to stop spinning, in seconds."""


def calls(works: list[str], sides: list[str], rounds: int) -> Result:
    """Seconds for a call, under "work/side"."""
    torch.set_grad_enabled(False)
    result = {}
    for work in works:
        factory, batch, length = models.CALLS[work]
        module, _, inputs = factory(length, batch)
        runs = {
            side: _caller(side, module, inputs, Path(f"{factory.__name__}-{batch}-{length}.onnx")) for side in sides
        }
        expected = module(**inputs)
        for run in runs.values():
            models.check(run(), expected)
        result |= {f"{work}/{side}": seconds for side, seconds in in_turns(runs, rounds).items()}
        torch.compiler.reset()
    return result


def tokens(model: str, dtype: str, rounds: int) -> Result:
    """Tokens a second of `generate()`, and the gigabytes of weights that each token reads."""
    module = models.pretrained("AutoModelForCausalLM", models.DECODERS[model]).to(getattr(torch, dtype))
    size = sum(weight.nbytes for weight in module.parameters())
    return generation_speeds(module, rounds) | {"gigabytes": size / 1e9}


def generation_speeds(module: Any, rounds: int, count: int = 48) -> Result:
    import orchestrator

    fast = orchestrator.compile(module)
    prompt = models.tokens(1, 16) | {"do_sample": False, "pad_token_id": 0}
    # In 16 bits a near tie can send two right runs different ways, so there only the first two steps are compared.
    steps = count if module.dtype == torch.float32 else 2
    found, expected = (side.generate(**prompt, min_new_tokens=steps, max_new_tokens=steps) for side in (fast, module))
    assert found.tolist() == expected.tolist()
    prompt |= {"min_new_tokens": count, "max_new_tokens": count}
    times = in_turns({"ours": lambda: fast.generate(**prompt), "eager": lambda: module.generate(**prompt)}, rounds)
    return {side: count / seconds for side, seconds in times.items()}


def steps(model: str, sides: list[str], rounds: int) -> Result:
    """Seconds for a step of fine-tuning."""
    module, args, kwargs = getattr(models, model)()
    runs = {side: _stepper(side, copy.deepcopy(module), args, kwargs) for side in sides}
    for _ in range(2):  # The second loss shows the first update.
        expected, *others = (run() for run in runs.values())
        for found in others:
            models.check(found, expected)
    return in_turns(runs, rounds)


def limits() -> Result:
    """The best of several large products, MKL's and oneDNN's, and of several reads of more than the caches hold."""
    square, memory = torch.randn(2048, 2048), torch.ones(2**27)
    products = lambda: square @ square, lambda: torch.ops.mkldnn._linear_pointwise(square, square, None, "none", [], "")
    flops = 2 * len(square) ** 3 / min(timed(product) for product in products * 10)
    return {"GFLOP/s": flops / 1e9, "GB/s": memory.nbytes / min(timed(memory.sum) for _ in range(10)) / 1e9}


def in_turns(sides: Sides, rounds: int) -> Result:
    """The median, over the rounds, of the median call in a side's turn."""
    turns: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, call in sides.items():
            time.sleep(_REST)
            times = [timed(call)]
            while sum(times) < _TURN:
                times.append(timed(call))
            turns[side].append(statistics.median(times))
    return {side: statistics.median(times) for side, times in turns.items() if times}


def timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _caller(side: str, module: torch.nn.Module, inputs: dict[str, Any], path: Path) -> Callable[[], Any]:
    if side in ("ONNX Runtime", "OpenVINO"):
        engines.export(module, inputs, path)
        return (engines.openvino if side == "OpenVINO" else engines.onnx_runtime)(path, inputs)
    run = _exported(module, inputs, path.with_suffix(".export")) if side == "export" else compiled(side, module)
    return lambda: run(**inputs)


def _exported(module: torch.nn.Module, inputs: dict[str, Any], path: Path) -> Callable[..., Any]:
    import orchestrator

    fast = orchestrator.compile(module)
    fast.prepare(**inputs)
    fast.export(path)
    return orchestrator.load(path)


def _stepper(side: str, module: torch.nn.Module, args: Any, kwargs: Any) -> Callable[[], Any]:
    import orchestrator

    optimizer = torch.optim.AdamW(module.parameters(), 1e-5)
    if side == "compile_step":
        step: Any = orchestrator.compile_step(module, optimizer)
    else:
        step = models.training_step(compiled(side, module), optimizer)
    return lambda: step(*args, **kwargs)


def compiled(side: str, module: torch.nn.Module) -> Callable[..., Any]:
    if side == "eager":
        return module
    if side in ("ours", "free axes"):
        import orchestrator

        axes = {0: "batch", 1: "length"}
        free = {"input_ids": axes, "attention_mask": axes}
        return orchestrator.compile(module, dynamic=free if side == "free axes" else False)
    if side == "torch.compile":
        return torch.compile(module, dynamic=False)
    # Dynamo must see this setting as well as Inductor, or it leaves the weights as inputs and nothing is frozen.
    freezing = import_module("torch._inductor.config").patch(freezing=True)
    frozen, is_compiled = torch.compile(copy.deepcopy(module), dynamic=False, options={"freezing": True}), False

    def run(**inputs: Any) -> Any:
        nonlocal is_compiled
        with contextlib.nullcontext() if is_compiled else freezing:
            is_compiled = True
            return frozen(**inputs)

    return run
