"""Judging cases in batches, each in a forked child, and halving a batch that fails until one case is to blame."""

import itertools
import multiprocessing
import signal
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Connection

from orchestrator.errors import CompileError, RunError

from .library import Case, Verdict, judge

_CPU_SECONDS = 200


def verdicts(cases: Iterable[Case], size: int) -> Iterator[tuple[Case, Verdict]]:
    remaining = iter(cases)
    while batch := [*itertools.islice(remaining, size)]:
        yield from zip(batch, judged(batch), strict=True)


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
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    try:
        writer.send(judge(cases))
    except Exception as error:
        status = "fails" if isinstance(error, RunError) else "unbuilt" if isinstance(error, CompileError) else "refused"
        writer.send(Verdict(status, " ".join(f"{type(error).__name__}: {error}".split())[:300]))
