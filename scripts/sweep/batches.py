"""Judging cases in batches, each in a forked child, and halving a batch that fails until one case is to blame."""

import collections
import gc
import itertools
import multiprocessing
import signal
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from orchestrator.cache.store import digest
from orchestrator.compiler.graph import Operation
from orchestrator.errors import CompileError, RunError

from .library import Case, Trace, Verdict, judge

_CPU_SECONDS = 200


def verdicts(
    cases: Iterable[Case], size: int, journal: Path | None = None, is_quick: bool = False
) -> Iterator[tuple[Case, Verdict]]:
    """Cases with the same graph, such as an operator's aliases, are built once and share a verdict.

    The file `journal` lists the graphs that have been found right. Those are not built again. A quick sweep passes
    over a graph if smaller ones make all the same kinds of call.
    """
    known = {*journal.read_text().split()} if journal and journal.exists() else set()
    graphs, by_graph = {}, collections.defaultdict(list)
    for case in cases:
        try:
            graph = Trace([case]).graph
        except Exception as error:
            yield case, Verdict("refused", _in_one_line(error))
        else:
            graphs[key := digest(graph)] = graph
            by_graph[key].append(case)
    waiting = []
    covered: set[tuple[str, ...]] = set()
    for key in sorted(graphs, key=lambda key: (key not in known, len(graphs[key].operations))):
        calls = {*map(_kind_of_call, graphs[key].operations)}
        if key in known or (is_quick and calls <= covered):
            yield from ((case, Verdict("right" if key in known else "passed over")) for case in by_graph[key])
        else:
            waiting.append(key)
        covered |= calls
    remaining = iter(waiting)
    while keys := [*itertools.islice(remaining, size)]:
        for key, verdict in zip(keys, judged([by_graph[key][0] for key in keys]), strict=True):
            if journal and verdict.status == "right":
                with journal.open("a") as file:
                    print(key, file=file)
            yield from ((case, verdict) for case in by_graph[key])


def judged(cases: Sequence[Case]) -> list[Verdict]:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(cases, writer))
    child.start()
    writer.close()
    try:
        answer: list[Verdict] | Verdict | None = reader.recv()
    except EOFError:
        answer = None
    child.join()
    if isinstance(answer, list):
        return answer
    if len(cases) == 1:
        return [answer or Verdict("signal", f"exit status {child.exitcode}")]
    return judged(cases[: len(cases) // 2]) + judged(cases[len(cases) // 2 :])


def _serve(cases: Sequence[Case], writer: Connection) -> None:
    gc.disable()  # A collection would visit, and so copy, all of the parent's objects.
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    try:
        writer.send(judge(cases))
    except Exception as error:
        status = "fails" if isinstance(error, RunError) else "unbuilt" if isinstance(error, CompileError) else "refused"
        writer.send(Verdict(status, _in_one_line(error)))


def _kind_of_call(operation: Operation) -> tuple[str, ...]:
    return operation.operator, *(type(value).__name__ for value in operation.args), *operation.kwargs


def _in_one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
