"""The cost of each cure. It is exactly 0 where the C++ is the same without the cure, so only the rest is built."""

import contextlib
import functools
import json
import re
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from orchestrator import compiler
from orchestrator.acquire import build
from orchestrator.acquire.check import samples
from orchestrator.acquire.draft import Draft
from orchestrator.acquire.executable import Executable
from orchestrator.cache import targets
from orchestrator.cache.store import Cache, Entry
from orchestrator.compat import python_kernels
from orchestrator.compiler.build import entry, lean, routines
from orchestrator.compiler.build.inductor import Site
from orchestrator.compiler.cures import table
from orchestrator.compiler.trace import gradients, operators, scalars

from .works import Work, in_a_child

CPU = torch.device("cpu")
_SAME, _BUILT = "0, with the same source", "built"
_COMMENT = re.compile(r"//.*")

# These change the graph. Each has the functions that stand in for it when it is off.
_IN_THE_TRACE: dict[str, list[tuple[Any, str, Any]]] = {
    "no formulas": [(python_kernels, "replacements", dict)],
    "eager's gradients": [
        (gradients, "divide_products", lambda outputs: None),
        (operators, "_hardtanh_gradient", lambda to, *args: to.emit(torch.ops.aten.hardtanh_backward.default, *args)),
    ],
    "numbers in 16 bits": [
        (scalars, "scaled_in_float32", lambda *args: None),
        (scalars, "round_those_that_are_added", lambda *args: None),
    ],
    "sums from zero": [(operators, "_is_short_sum", lambda *args: False)],
    "layout of batch norms": [(operators, "_laid_out_like_a_batch_norm", lambda tracer, result, given: result)],
}
_IN_THE_WRAPPER = {
    "strides of ATen's results": [
        (lean, "_NEEDLESS", re.compile(rf"{lean._NEEDLESS.pattern}|^.*assert_size_stride.*$", re.M))
    ]
}
_IN_THE_BUILD = [*(cure.name for cure in table.CURES), *_IN_THE_WRAPPER]
NAMES = [*dict.fromkeys([*_IN_THE_BUILD, *_IN_THE_TRACE])]
_OFTEN_MATTER = (
    "trusted operators",
    "no patterns",
    "no constant folding",
    "cascades",
    "running mean",
    "floats not folded",
    "lanes in 64 bits",
    *_IN_THE_WRAPPER,
)
"""The others are first switched off all together, and then by halves if that changes the source."""


class _Traced(BaseException):
    """Carries a draft and its call out of `orchestrator.compile`, before anything is built."""


def costs(make: Callable[[], Work], names: Sequence[str], folder: Path, seconds: float) -> Iterator[tuple[str, str]]:
    """What each of these cures adds to a call of the work, in words."""
    compiler.preload()
    work, cured = make(), folder / "with every cure"
    draft, call = _traced(work)

    def build_without(off: Sequence[str]) -> Path:
        built = folder / " to ".join(dict.fromkeys((off[0], off[-1]))) if off else cured
        if not built.exists():
            shutil.rmtree(unfinished := folder / "unfinished", ignore_errors=True)
            unfinished.mkdir(parents=True)
            # In a child, since torch and sympy remember some of what they have worked out under a cure.
            (unfinished / "verdict").write_text(in_a_child(_build_without, off, work, draft, unfinished, cured))
            unfinished.rename(built)
        return built

    def study(off: Sequence[str]) -> Iterator[tuple[str, str]]:
        built = build_without(off)
        verdict = (built / "verdict").read_text()
        if verdict != _SAME and len(off) > 1:
            yield from study(off[: len(off) // 2])
            yield from study(off[len(off) // 2 :])
        else:
            cost = in_a_child(_timed_in_turns, draft, call, [cured, built], seconds) if verdict == _BUILT else verdict
            yield from ((name, cost) for name in off)

    if (verdict := (build_without([]) / "verdict").read_text()) != _BUILT:
        raise RuntimeError(f"with every cure, the build {verdict}")
    together = [name for name in names if name not in (*_OFTEN_MATTER, *_IN_THE_TRACE)]
    for off in filter(None, [*([name] for name in names if name not in together), together]):
        yield from study(off)


def _traced(work: Work) -> tuple[Draft, samples.RealCall]:
    def stop(draft: Draft, cache: Cache, timer: Any, call: samples.RealCall, use: Any) -> None:
        raise _Traced(draft, call)

    try:
        with mock.patch.object(build, "build", stop):
            work.prepare()
    except _Traced as traced:
        return traced.args
    raise RuntimeError("the cache holds this model already; name another in ORCHESTRATE_CACHE_DIR")


def _build_without(off: Sequence[str], work: Work, draft: Draft, folder: Path, cured: Path) -> str:
    """Only for one cure, or for none, is the source compiled."""
    builds, sources = [], []

    def note_build(cache: Cache, cpu: str, pieces: Any, generate: Any, plan: Any, scratch: Path, path: Path) -> None:
        builds.append((functools.partial(link, cache, cpu, pieces, generate, plan), path))
        called = dict.fromkeys(routine for piece in pieces for routine in routines.called_in(piece.wrapper))
        sources.extend([*pieces, *map(generate, called)])

    link = lean.build
    site = Site(Cache(), draft.target, CPU, {})
    with contextlib.ExitStack() as stack:
        cures = [cure for cure in table.CURES if cure.name not in off]
        stand_ins = [patch for name in off for patch in (_IN_THE_TRACE | _IN_THE_WRAPPER).get(name, [])]
        for patch in [(table, "CURES", cures), *stand_ins]:
            stack.enter_context(mock.patch.object(*patch))
        graph = _traced(work)[0].graph if _IN_THE_TRACE.keys() & off else draft.graph
        if off and graph == draft.graph and not {*off} & {*_IN_THE_BUILD}:
            return _SAME
        stack.enter_context(compiler.exclusive())
        with mock.patch.object(lean, "build", note_build):
            details = entry.build(graph, draft.recording.hints, site, folder)._replace(**draft.contents)
        text = _COMMENT.sub("", "\n".join(part or "" for source in sources for part in source))
        (folder / "source").write_text(text)
        if off and text == (cured / "source").read_text() and not _IN_THE_WRAPPER.keys() & off:
            return _SAME
        if len(off) > 1:
            return "differs"
        for compile_and_link, path in builds:
            with site.cache.scratch() as scratch:
                compile_and_link(scratch, path)
    (folder / "details").write_text(json.dumps(details._asdict()))
    return _BUILT


def _timed_in_turns(draft: Draft, call: samples.RealCall, folders: Sequence[Path], seconds: float) -> str:
    """The median of the ratios of neighbouring calls, in CPU time. A call includes the backward, if there is one."""
    entries = [Entry(f.name, f, draft.target, 0, {}, json.loads((f / "details").read_text())) for f in folders]
    sides = [Executable(each, CPU, targets.this_host()) for each in entries]
    sample = samples.real(sides[0], draft.graph, CPU, call)._replace(copied=[])
    times: list[list[float]] = [[], []]
    end = time.process_time() + seconds
    while time.process_time() < end or len(times[0]) < 2:
        for side in (0, 1) if len(times[0]) % 2 else (1, 0):
            start = time.thread_time()
            _call(sides[side], draft, sample)
            times[side].append(time.thread_time() - start)
    ratio = statistics.median(one / other for one, other in zip(*times, strict=True))
    cured, uncured = (statistics.median(each) * 1e3 for each in times)
    return f"{ratio - 1:+.1%} ({cured:.3g} ms against {uncured:.3g}, {len(times[0])} turns)"


def _call(executable: Executable, draft: Draft, sample: samples.Sample) -> None:
    inputs, tangents = sample.tensors[: len(draft.graph.inputs)], sample.tensors[len(draft.graph.inputs) :]
    results = executable.forward(inputs, waits=True)
    if "backward" in executable.details.libraries:
        executable.run("backward", results[len(draft.graph.outputs) :] + tangents)
