"""Orchestrate as a drop-in: inside the libraries of docs/recipes.md, and under `orchestrate run`.

It needs the packages that `scripts.recipes` needs. The functions that take settings are sections, and the others their
trials.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import models
from .bench import Result, Row, Settings, medians
from .speed import warm_machine
from .turns import generation_speeds, in_turns
from .uses import USES, trainer

_UNDER_RUN = "`Trainer`, `torch_compile=True` under `orchestrate run`"


def libraries(settings: Settings) -> Iterator[Row]:
    machine = warm_machine(settings)
    # One process has to do for these, whatever the repeats, since it takes two minutes.
    found = machine.trial("wrapped", works=[*USES], rounds=settings.rounds)
    found |= machine.trial_under_run("trainer_that_compiles", rounds=settings.rounds)
    for work, (model, _) in (USES | {_UNDER_RUN: ("minilm", None)}).items():
        ours, eager = found[f"{work}/ours"] * 1e3, found[f"{work}/eager"] * 1e3
        yield Row(work, model, "ms", ours, "eager", eager, eager)
    found = medians([machine.trial("int8_tokens", rounds=settings.rounds) for _ in range(settings.repeats)])
    yield Row("Generating", "smollm2, int8 weights", "tokens/s", found["ours"], "eager", found["eager"], found["eager"])


def unchanged_program(settings: Settings) -> Iterator[Row]:
    """The program calls `torch.compile`. Its first run on each side fills the caches."""
    machine, arguments = warm_machine(settings), {"model": "minilm", "way": "torch.compile"}
    sides = {"ours": machine.trial_under_run, "theirs": machine.trial}
    runs = [
        {side: trial("first_call", **arguments)["first"] for side, trial in sides.items()}
        for _ in range(1 + settings.repeats)
    ]
    ours, theirs = medians(runs[1:]).values()
    yield Row("Restart under `orchestrate run`", "minilm", "s", ours, "warm `torch.compile`", theirs, theirs / 20)


def wrapped(works: list[str], rounds: int) -> Result:
    """Seconds for each use, under "work/side"."""
    import orchestrator

    result: Result = {}
    for work in works:
        torch.manual_seed(0)
        model, use = USES[work][1]()
        fast, plain = orchestrator.compile(copy.deepcopy(model)), copy.deepcopy(model)
        result |= _compared(work, functools.partial(use, fast), functools.partial(use, plain), rounds)
    return result


def trainer_that_compiles(rounds: int) -> Result:
    """Each run of the trainer calls `torch.compile` anew, so its time includes finding the executable."""
    (model, train), (twin, train_plainly) = trainer(torch_compile=True), trainer()
    return _compared(_UNDER_RUN, lambda: train(model), lambda: train_plainly(twin), rounds)


def _compared(work: str, ours: Callable[[], Any], eager: Callable[[], Any], rounds: int) -> Result:
    torch.testing.assert_close(ours(), eager(), atol=1e-3, rtol=1e-3)
    return {f"{work}/{side}": seconds for side, seconds in in_turns({"ours": ours, "eager": eager}, rounds).items()}


def int8_tokens(rounds: int) -> Result:
    from torchao import quantization

    module = models.pretrained("AutoModelForCausalLM", models.DECODERS["smollm2"])
    quantization.quantize_(module, quantization.Int8WeightOnlyConfig())
    return generation_speeds(module, max(rounds // 2, 1))
