"""The sections on how fast an executable runs. No figure here includes a compile, so they share one set of caches."""

from collections.abc import Iterator
from typing import Any

from .bench import Machine, Result, Row, Settings, medians

_ENGINES = ["ONNX Runtime", "OpenVINO"]
_PEERS = ["eager", "torch.compile", "frozen", *_ENGINES]
_CONVOLUTIONAL = ("ResNet", "MobileNet")
_HELD_OUT = ("RoBERTa", "Whisper")
"""Nothing is tuned on these, so they have no target."""


def calls(settings: Settings) -> Iterator[Row]:
    machine = warm_machine(settings)
    machine.trial("fetch", works=settings.works)
    for sides in dict.fromkeys(map(_sides, settings.works)):  # Starting a process takes longer than timing a model.
        works = [work for work in settings.works if _sides(work) == sides]
        trials = [{"works": works, "sides": sides, "rounds": settings.rounds}] * settings.repeats
        found = medians([machine.trial_offline("calls", **trial) for trial in trials])
        for work in works:
            times = {side: found[f"{work}/{side}"] * 1e3 for side in sides}
            for peer in (side for side in sides if side in _PEERS):
                yield Row("A call", work, "ms", times["ours"], peer, times[peer], _limit(work, peer, times[peer]))
            if "free axes" in times:
                ours = times["ours"]
                yield Row("A call with free axes", work, "ms", times["free axes"], "fixed shapes", ours, ours * 1.05)
                yield Row("A call of an export", work, "ms", times["export"], "the compiled model", ours)


def generation(settings: Settings) -> Iterator[Row]:
    bandwidth = warm_machine(settings).trial("limits")["GB/s"]
    for model, dtype in (("distilgpt2", "float32"), ("smollm2", "float32"), ("smollm2", "bfloat16")):
        found = _repeated(settings, "tokens", model=model, dtype=dtype, rounds=max(settings.rounds // 2, 1))
        ours, eager, most = found["ours"], found["eager"], bandwidth / found["gigabytes"]
        yield Row("Generating", f"{model}, {dtype}", "tokens/s", ours, "eager", eager, min(2 * eager, 0.8 * most))
        yield Row("Generating", f"{model}, {dtype}", "tokens/s", ours, "reading the weights", most)


def training(settings: Settings) -> Iterator[Row]:
    sides = ["eager", "ours", "compile_step", "torch.compile"]
    found = _repeated(settings, "steps", model="minilm_classifier", sides=sides, rounds=2 * settings.rounds)
    eager, ours, step, peer = (found[side] * 1e3 for side in sides)
    yield Row("A step in an unchanged loop", "minilm", "ms", ours, "eager", eager)
    yield Row("A step in an unchanged loop", "minilm", "ms", ours, "torch.compile", peer, peer / 1.25)
    yield Row("`compile_step`", "minilm", "ms", step, "eager", eager)
    yield Row("`compile_step`", "minilm", "ms", step, "torch.compile", peer)
    found = _repeated(settings, "steps", model="tiny_classifier", sides=sides[::2], rounds=settings.rounds)
    eager = found["eager"] * 1e6
    yield Row("`compile_step`", "tiny", "us", found["compile_step"] * 1e6, "eager", eager, eager / 3)


def guards(settings: Settings) -> Iterator[Row]:
    for model in ("minilm", "resnet50", "distilgpt2", "smollm2"):
        found = warm_machine(settings).trial("guards", model=model)
        guarded, bare = found["guarded"] * 1e3, found["bare"] * 1e3
        yield Row("A call with all guards", model, "ms", guarded, "the bare library", bare, bare * 1.03)


def _sides(work: str) -> tuple[str, ...]:
    if work.startswith("Split"):
        return "ours", "eager", "torch.compile"
    return ("ours", "free axes", "export", *_PEERS) if work.startswith("MiniLM") else ("ours", *_PEERS)


def warm_machine(settings: Settings) -> Machine:
    return Machine(settings.folder, "speed")


def _repeated(settings: Settings, function: str, **arguments: Any) -> Result:
    return medians([warm_machine(settings).trial(function, **arguments) for _ in range(settings.repeats)])


def _limit(work: str, peer: str, theirs: float) -> float | None:
    if work.startswith(_HELD_OUT):
        return None
    if work.startswith(_CONVOLUTIONAL):
        return {"eager": theirs / 1.25, "frozen": theirs}.get(peer)
    if peer in _ENGINES or work.startswith("Split"):
        return theirs
    return theirs / 2 if work.endswith("1 x 16") and peer != "frozen" else None
