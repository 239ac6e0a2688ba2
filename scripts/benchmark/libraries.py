"""Orchestrate as a drop-in: inside sentence-transformers, over torchao's weights, and under `orchestrate run`.

The first two need those packages. The functions that take settings are sections, and the others their trials.
"""

import random
from collections.abc import Iterator
from typing import Any

import torch

from . import models
from .bench import Result, Row, Settings, medians
from .speed import warm_machine
from .turns import generation_speeds, in_turns


def libraries(settings: Settings) -> Iterator[Row]:
    machine = warm_machine(settings)
    for count in (1, 96):
        found = medians([machine.trial("encode", count=count, rounds=settings.rounds) for _ in range(settings.repeats)])
        ours, eager = found["ours"] * 1e3, found["eager"] * 1e3
        yield Row(f"`encode`, {count} at a time", "minilm", "ms", ours, "eager", eager, eager)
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


def encode(count: int, rounds: int) -> Result:
    """Seconds for 96 sentences of 3 to 60 words, given `count` at a time."""
    from sentence_transformers import SentenceTransformer

    import orchestrator

    draw, words = random.Random(0), ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]
    sentences = [" ".join(draw.choices(words, k=min(3 + int(draw.expovariate(1 / 12)), 60))) for _ in range(96)]
    model = SentenceTransformer(models.MINILM, device="cpu")

    def embed(side: Any) -> torch.Tensor:
        return torch.cat(
            [side.encode(sentences[at : at + count], convert_to_tensor=True) for at in range(0, 96, count)]
        )

    fast = orchestrator.compile(model)
    torch.testing.assert_close(embed(fast), embed(model), atol=1e-3, rtol=1e-3)
    return in_turns({"ours": lambda: embed(fast), "eager": lambda: embed(model)}, rounds)


def int8_tokens(rounds: int) -> Result:
    from torchao import quantization

    module = models.pretrained("AutoModelForCausalLM", models.DECODERS["smollm2"])
    quantization.quantize_(module, quantization.Int8WeightOnlyConfig())
    return generation_speeds(module, max(rounds // 2, 1))
