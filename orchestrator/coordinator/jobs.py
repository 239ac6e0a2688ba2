"""Checking jobs, and expanding them into work. What can be refused without running a factory is refused here."""

import difflib
import itertools
import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec.structs import replace

from .. import ipu_options
from ..cache import targets
from ..errors import UsageError
from ..job import Job, Work

MOST_JOBS = 10_000
# A job is pickled, printed and hashed by recursive code, which a much deeper one would take past Python's limit.
_DEEPEST = 100
TOO_DEEP = f"tables and lists are nested more than {_DEEPEST} deep; build such a value in the factory"


def parse(fields: Any, place: str, base: Path) -> Job:
    """The job that the table `fields` describes, with its directory resolved against `base`. Errors name `place`."""
    try:
        _check_depth(fields)
        if isinstance(fields, dict):
            refuse_unknown_keys(fields, Job.__struct_fields__)
            kinds = {field.name: field.type for field in msgspec.structs.fields(Job)}
            fields = {key: _choice(value, kinds[key], key) for key, value in fields.items()}
        job = msgspec.convert(fields, Job, str_keys=True, strict=False)  # Not strict, so that "2" is a number.
        job = replace(
            job,
            name=job.name or job.function,
            factory=f"{_file_name(job.source)}:{job.function}" if job.source.endswith(".py") else job.factory,
            directory=str((base / _file_name(job.directory)).absolute()),
            target=job.target.strip().lower(),
        )
        _check(job)
        if job.backend == "poptorch":
            job = replace(job, options=_checked_table(job.options, ipu_options.KEYS, "options"))
    except (msgspec.ValidationError, UsageError, OSError) as error:
        problem = re.sub(r"(.*) - at (?:`key` in )?`\$\.(.*)`", r"\2: \1", str(error))
        raise UsageError(f"{place}: {problem}") from None
    return job


def given(jobs: Iterable[Job | str]) -> list[Job]:
    """Jobs and factories from a caller, checked as a manifest's are. Their paths start at the working directory."""
    parsed = []
    for job in jobs:
        if not isinstance(job, Job | str):
            raise UsageError(f"{job!r} is no job; expected an orchestrator.Job or a string such as 'models.py:encoder'")
        job = Job(job) if isinstance(job, str) else job
        place = f"job {job.name or job.factory!r}"
        try:
            fields = msgspec.to_builtins(job)
        except RecursionError:
            raise UsageError(f"{place}: {TOO_DEEP}") from None
        except TypeError as error:
            raise UsageError(f"{place}: a job holds plain data only, as a manifest does ({error})") from None
        parsed.append(parse(fields, place, Path()))
    return parsed


def refuse_unknown_keys(table: dict[str, Any], known: Sequence[str]) -> None:
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"
            raise UsageError(f"unknown key {key!r}; {hint}")


def task_of(job: Job) -> str:
    """The task that compiles `job`."""
    return f"orchestrator.workers.{'ipu.tasks' if job.backend == 'poptorch' else 'tasks.acquire'}:acquire"


def summary_task_of(job: Job) -> str:
    return f"orchestrator.workers.{'ipu.tasks' if job.backend == 'poptorch' else 'tasks.summarise'}:summarise"


def expand(jobs: Sequence[Job], task: str, arguments: dict[str, Any] | None = None) -> list[Work]:
    """`task` for each combination and rank of `jobs`, in the order of their results. See `Backlog` for starts."""
    if sum(map(_size, jobs)) > MOST_JOBS:
        largest = max(jobs, key=_size)
        raise UsageError(
            f"more than {MOST_JOBS:,} jobs, counting matrices and ranks, of which {largest.name!r} makes the most; "
            "split them over several runs"
        )
    return [
        Work(task, variant, rank, arguments or {})
        for job in jobs
        for variant in _variants(job)
        for rank in range(job.ranks)
    ]


def _size(job: Job) -> int:
    return job.ranks * math.prod(map(len, job.matrix.values()))


def _variants(job: Job) -> Iterable[Job]:
    for values in itertools.product(*job.matrix.values()):
        chosen = dict(zip(job.matrix, values, strict=True))
        suffix = f"[{','.join(f'{key}={value}' for key, value in chosen.items())}]" if chosen else ""
        yield replace(job, name=job.name + suffix, params=job.params | chosen, matrix={})


def _check(job: Job) -> None:
    is_file = job.source.endswith(".py")
    if not job.function.isidentifier() or not (is_file or all(map(str.isidentifier, job.source.split(".")))):
        raise UsageError(f"factory is {job.factory!r}; expected file.py:function or package.module:function")
    if not Path(job.directory).is_dir():
        raise UsageError(f"there is no directory {job.directory!r}")
    if is_file and not (path := Path(job.directory, job.source)).is_file():
        raise UsageError(f"there is no file {str(path)!r}")
    for key, values in job.matrix.items():
        if not values:
            raise UsageError(f"matrix key {key!r} has no values, which leaves no job")
        if key in job.params:
            raise UsageError(f"{key!r} is in both params and matrix")
    if job.backend == "poptorch":
        _check_poptorch(job)
    elif job.python:
        raise UsageError(
            'python needs backend = "poptorch"; other jobs run under the interpreter that runs Orchestrate'
        )
    if job.mode != "step" and (job.accumulate, job.iterations) != (1, 1):
        raise UsageError(f'accumulate and iterations need mode = "step", and the mode is "{job.mode}"')
    targets.split(job.target)


def _check_poptorch(job: Job) -> None:
    if not job.python:
        raise UsageError('backend = "poptorch" needs python, the path of the Poplar SDK\'s interpreter')
    for key, instead in (
        ("dynamic", "an IPU program has fixed shapes, so use a matrix"),
        ("target", "use options.useOfflineIpuTarget"),
        ("accumulate", "use options.Training.gradientAccumulation"),
        ("iterations", "use options.deviceIterations"),
    ):
        if getattr(job, key) != getattr(Job(job.factory), key):
            raise UsageError(f'{key} does not apply to backend = "poptorch"; {instead}')


def _checked_table(table: Any, keys: dict[str, Any], path: str) -> dict[str, Any]:
    """`table` with each value in its one spelling. `keys` has each key's type, or for a table its own keys."""
    if not isinstance(table, dict):
        raise UsageError(f"{path} is {table!r}; expected a table")
    try:
        refuse_unknown_keys(table, [*keys])
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    checked = {}
    for key, value in table.items():
        if isinstance(keys[key], dict):
            checked[key] = _checked_table(value, keys[key], f"{path}.{key}")
            continue
        value = _choice(value, keys[key], f"{path}.{key}")
        try:
            checked[key] = msgspec.to_builtins(msgspec.convert(value, keys[key], strict=False))
        except msgspec.ValidationError as error:
            problem, _, inside = str(error).partition(" - at `$")
            raise UsageError(f"{path}.{key}{inside.rstrip('`')}: {problem}") from None
    return checked


def _choice(value: Any, kind: Any, name: str) -> Any:
    """If `kind` is a choice of words, the one that `value` spells in any case. Otherwise `value` itself."""
    if get_origin(kind) is not Literal:
        return value
    for choice in get_args(kind):
        if isinstance(value, str) and value.strip().lower() == choice.lower():
            return choice
    *others, last = get_args(kind)  # msgspec would refuse it too, but without listing the choices.
    raise UsageError(f"{name} is {value!r}; expected {', '.join(others)} or {last}")


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(_DEEPEST):
        level = [
            inner
            for outer in level
            if isinstance(outer, dict | list | tuple)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
    if level:
        raise UsageError(TOO_DEEP)


def _file_name(text: str) -> str:
    """A manifest is UTF-8. Where the locale cannot spell one of its paths, the file is taken to be named so too."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode(errors="replace"))
    return text
