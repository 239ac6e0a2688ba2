"""What is compared with what. Within a section the sides take turns, so that a drift of the machine hits all alike."""

import shutil
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.cache.store import Cache, digest

from . import libraries, models, scheduling, speed
from .bench import Machine, Result, Row, Settings, TrialFailed, medians

_OURS, _COMPILE, _AOTI = "orchestrate", "torch.compile", "aoti"
_COLD_GAIN = {"minilm": 3}
_LENGTHS = [16, 32, 48, 64, 96, 128]


def starts(settings: Settings) -> Iterator[Row]:
    for model in settings.models:
        yield from _one_model(settings, model)


def next_model(settings: Settings) -> Iterator[Row]:
    """Each side has compiled other models, and has its headers and probes."""
    results: dict[tuple[str, str], list[Result]] = {}
    for _ in range(settings.cold_repeats):
        machines = {way: Machine(settings.folder) for way in (_OURS, _AOTI)}
        for way, machine in machines.items():
            for length in range(5, 11 if way == _OURS else 6):  # Our sixth build precompiles the headers.
                machine.trial("infer", model="tiny", way=way, length=length)
        for model in settings.models:
            for way, machine in machines.items():
                results.setdefault((model, way), []).append(machine.trial("infer", model=model, way=way))
    for model in settings.models:
        ours, stock = (medians(results[model, way])["ready"] for way in (_OURS, _AOTI))
        yield Row("Next compile, toolchain warm", model, "s", ours, "AOTInductor", stock, stock / 2)


def six(settings: Settings) -> Iterator[Row]:
    def shapes() -> Result:
        ours, statuses = Machine(settings.folder).compile("minilm", {"length": _LENGTHS}, "--procs", "6")
        assert statuses == ["compiled"] * 6
        trials = [{"model": "minilm", "way": _AOTI, "length": length} for length in _LENGTHS]
        return {"ours": ours, "theirs": Machine(settings.folder).wall("infer", trials)}

    def processes() -> Result:
        results = {
            way: Machine(settings.folder).together([{"model": "minilm", "way": way}] * 6) for way in (_OURS, _COMPILE)
        }
        return {way: max(result["first"] for result in results[way]) for way in results}

    found = medians([shapes() for _ in range(settings.cold_repeats)])
    yield Row(
        "Six shapes, `--procs 6`",
        "minilm",
        "s",
        found["ours"],
        "six AOTInductor processes",
        found["theirs"],
        found["theirs"] / 2,
    )
    found = medians([processes() for _ in range(settings.cold_repeats)])
    yield Row(
        "Six processes, one model",
        "minilm",
        "s",
        found[_OURS],
        "six `torch.compile`",
        found[_COMPILE],
        found[_COMPILE] / 3,
    )


def scale(settings: Settings) -> Iterator[Row]:
    machine = Machine(settings.folder)
    machine.trial("lookup")
    crowds = {"10 entries": (9, False), "10,000 entries": (9999, False), "200 shapes of the model": (199, True)}
    machines = {name: _crowded(settings, machine, *crowd) for name, crowd in crowds.items()}
    found = _in_turns(settings.repeats, machines, lambda name: machines[name].trial("lookup"))
    few = found.pop("10 entries")["lookup"] * 1e3
    for name, result in found.items():
        yield Row(f"Lookup among {name}", "tiny", "ms", result["lookup"] * 1e3, "among 10", few, few * 1.5)

    matrix = {"length": [1, 2, 3, 4], "seed": [*range(50)]}
    machine.compile("tiny", matrix)
    runs = [machine.compile("tiny", matrix) for _ in range(settings.repeats)]
    assert all(statuses == ["loaded"] * 200 for _, statuses in runs)
    building = [{"lengths": matrix["length"], "seeds": matrix["seed"]}]
    floor = statistics.median(machine.wall("build_all", building) for _ in range(settings.repeats))
    ours = statistics.median(seconds for seconds, _ in runs)
    yield Row("200 cached jobs", "tiny", "s", ours, "one process that builds them", floor, floor + 3)


def split(settings: Settings) -> Iterator[Row]:
    yield from _restart(settings, "Restart to the first result", "first_call", "pruning")


def restarts(settings: Settings) -> Iterator[Row]:
    yield from _restart(settings, "Restart to the first step", "train", "minilm_classifier")
    for model in models.DECODERS:
        yield from _restart(settings, "Restart to the first token", "generate", model)


def depth(settings: Settings) -> Iterator[Row]:
    def cold(count: int) -> float:
        trials = [{"model": "layers", "way": _OURS, "length": count}] * settings.cold_repeats
        return statistics.median(Machine(settings.folder).trial("infer", **trial)["ready"] for trial in trials)

    shallow = cold(4)
    yield Row("Cold compile of 48 layers", "layers", "s", cold(48), "4 layers", shallow, shallow * 2.5)


def schedulers(settings: Settings) -> Iterator[Row]:
    found = {(row["scheduler"], row["jobs"]): row["per_job"] * 1e3 for row in scheduling.measure()}
    for name in ("local", "ray"):
        few = found[name, 100]
        yield Row(
            f"Overhead of each of 1,000 jobs, {name}", "tiny", "ms", found[name, 1000], "each of 100", few, few * 1.25
        )


_SPEED = (speed.calls, speed.generation, speed.training, speed.guards)
SECTIONS = {
    section.__name__: section
    for section in (
        *_SPEED,
        libraries.libraries,
        starts,
        split,
        restarts,
        libraries.unchanged_program,
        next_model,
        depth,
        six,
        scale,
        schedulers,
    )
}


def _one_model(settings: Settings, model: str) -> Iterator[Row]:
    machines: dict[str, Machine] = {}

    def compile_cold(way: str) -> Result:
        machines[way] = Machine(settings.folder)
        return machines[way].trial("infer", model=model, way=way)

    def start_warm(way: str) -> Result:
        if way == "mega-cache":  # It is for a machine that has never seen the model.
            return Machine(settings.folder).trial("infer", machines[_COMPILE].folder, model=model, way=way)
        return machines.get(way, machines[_OURS]).trial("infer", model=model, way=way)

    cold = _in_turns(settings.cold_repeats, [_OURS, _COMPILE, _AOTI], compile_cold)
    ways = ["eager", _OURS, "export", _COMPILE, _AOTI]
    if settings.has_precompile:
        try:
            compile_cold("precompile")
            ways.append("precompile")
        except TrialFailed:
            print(f"torch.compiler.precompile cannot compile {model}", file=sys.stderr)
    warm = _in_turns(settings.repeats, ways, start_warm) | _in_turns(settings.cold_repeats, ["mega-cache"], start_warm)
    ours, eager = warm[_OURS], warm["eager"]

    def row(work: str, unit: str, name: str, peer: str, result: Result, limit: Callable[[float], float] | None) -> Row:
        scale = 1e3 if unit == "ms" else 1
        mine = cold[_OURS] if work.startswith("Cold") else warm["export"] if "export" in work else ours
        return Row(
            work, model, unit, mine[name] * scale, peer, result[name] * scale, limit and limit(result[name]) * scale
        )

    yield row("Warm start to ready", "ms", "ready", "`aoti_load_package`", warm[_AOTI], lambda time: time / 10)
    yield row("Warm start to ready", "ms", "ready", "warm `torch.compile`", warm[_COMPILE], lambda time: time / 50)
    yield row("Warm start to ready", "ms", "ready", "Mega-Cache", warm["mega-cache"], None)
    if "precompile" in warm:
        yield row("Warm start to ready", "ms", "ready", "`precompile`", warm["precompile"], None)
    yield row("Warm start to first result", "ms", "first", "eager", eager, lambda time: time + 0.02)
    yield row(
        "Loading an export",
        "ms",
        "ready",
        "`aoti_load_package`",
        warm[_AOTI],
        (lambda time: time / 5) if model == "minilm" else None,
    )
    yield row("Cold compile", "s", "ready", "AOTInductor", cold[_AOTI], lambda time: time / 2)
    yield row(
        "Cold compile", "s", "first", "`torch.compile`", cold[_COMPILE], lambda time: time / _COLD_GAIN.get(model, 1)
    )
    yield row("Memory after the first result", "MB", "memory", "eager", eager, lambda size: size + 30)
    yield row("Peak memory, warm", "MB", "peak", "warm `torch.compile`", warm[_COMPILE], None)
    yield row("Cold compile's peak memory, without g++", "MB", "peak", "AOTInductor", cold[_AOTI], None)
    for machine in machines.values():
        shutil.rmtree(machine.folder)


def _in_turns(repeats: int, ways: Any, trial: Callable[[str], Result]) -> dict[str, Result]:
    turns = [{way: trial(way) for way in ways} for _ in range(repeats)]
    return {way: medians([turn[way] for turn in turns]) for way in ways}


def _restart(settings: Settings, work: str, function: str, model: str) -> Iterator[Row]:
    """Trials of processes that follow one which filled the caches."""
    machine, ways = speed.warm_machine(settings), [_OURS, _COMPILE, "eager"]
    for way in (_OURS, _COMPILE):
        machine.trial(function, model=model, way=way)
    found = _in_turns(settings.repeats, ways, lambda way: machine.trial(function, model=model, way=way))
    ours, peer, eager = (found[way]["first"] for way in ways)
    yield Row(work, model, "s", ours, "warm `torch.compile`", peer, peer / 10)
    yield Row(work, model, "s", ours, "eager", eager)


def _crowded(settings: Settings, original: Machine, count: int, same_recipe: bool) -> Machine:
    """A copy of a cache of one entry, with more: links to its files under other names, as compiling takes hours."""
    machine = Machine(settings.folder)
    shutil.copytree(original.cache, machine.cache, ignore=shutil.ignore_patterns("toolchain"))
    cache = Cache(machine.cache)
    (pointer,), (entry,) = cache.buckets.glob("*/*/*/*"), cache.entries.iterdir()
    for number in range(count):
        name, bucket = digest(number), pointer.parent
        bucket = bucket.with_name(name) if same_recipe else bucket.parent.with_name(name) / bucket.name
        for folder, files in ((bucket, [pointer]), (cache.entries / name, [*entry.iterdir()])):
            folder.mkdir(parents=True)
            for file in files:
                (folder / file.name).hardlink_to(file)
    return machine
