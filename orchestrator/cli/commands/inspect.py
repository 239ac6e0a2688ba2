"""`orchestrate inspect`."""

import functools
import json
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import click
import msgspec

from ...api.layers import DEPTH, Summary, of_stored, shapes_text
from ...cache import survey
from ...cache.store import ENTRY_FILE, Cache, describe_entry
from ...coordinator import pool
from ...coordinator.jobs import expand, summary_task_of
from ...details import Details
from ...errors import CacheError, UsageError
from ...job import Job
from ...timing.tables import seconds
from .. import options
from ..progress import one_line, print_failures, showing
from ..selection import selects_jobs


class _Stored(NamedTuple):
    facts: dict[str, Any]
    lines: list[str]
    """The facts, for people."""
    summary: Summary


def _or_stored(with_jobs: Callable[..., int]) -> Callable[..., int]:
    """Show the arguments that name entries and exports, which select no job and need no worker."""

    @functools.wraps(with_jobs)
    def choose(factories: tuple[str, ...], **rest: Any) -> int:
        stored = [name for name in factories if ":" not in name or Path(name).exists()]
        if not stored:
            return with_jobs(factories=factories, **rest)
        if len(stored) < len(factories) or rest["file"] or rest["demo"]:
            raise UsageError("give either jobs, or entries and exports, and not both")
        found = [_read(name, rest["cache_dir"], rest["depth"]) for name in stored]
        data = [{**item.facts, "summary": asdict(item.summary)} for item in found]
        texts = ["\n".join([*map(one_line, item.lines), "", str(item.summary)]) for item in found]
        click.echo(json.dumps({"stored": data}, indent=2) if rest["as_json"] else "\n\n".join(texts))
        return 0

    return choose


@click.command("inspect")
@_or_stored
@selects_jobs
@click.option("--depth", type=click.IntRange(min=0), default=DEPTH, show_default=True, help="Levels of layers to list.")
@options.common
def command(jobs: list[Job], procs: int | None, depth: int, cache_dir: Path | None, as_json: bool) -> int:
    """Show a model's layers, shapes, parameter counts and size. Nothing is compiled.

    In place of a FACTORY, name an export file or a cache entry: its key, the start of its key, or a path in it.
    """
    work = [piece._replace(task=summary_task_of(piece.job)) for piece in expand(jobs, "", {"depth": depth})]
    with showing(work) as observer:
        replies = pool.run(work, procs=procs, cache_dir=cache_dir, observer=observer)
    print_failures(work, [reply.error for reply in replies])
    data = []
    alike: dict[tuple[str, str], list[int]] = {}
    for piece, reply in zip(work, replies, strict=True):
        ending = {"status": "failed", "error": reply.error} if reply.error else {"summary": reply.value}
        data.append({"name": piece.job.name, "rank": piece.rank, **ending})
        if not reply.error:
            alike.setdefault((piece.job.name, str(msgspec.convert(reply.value, Summary))), []).append(piece.rank)
    if as_json:
        click.echo(json.dumps({"jobs": data}, indent=2))
    elif alike:
        click.echo("\n\n".join(f"{_title(name, ranks)}\n\n{table}" for (name, table), ranks in alike.items()))
    return int(any(reply.error for reply in replies))


def _title(name: str, ranks: list[int]) -> str:
    return one_line(name) + ("" if ranks == [0] else f", rank {', '.join(map(str, ranks))}")


def _read(name: str, cache_dir: Path | None, depth: int) -> _Stored:
    path = Path(name) if Path(name).exists() else _entry_folder(name, Cache(cache_dir))
    folder = path if path.is_dir() else path.parent
    try:
        if (folder / ENTRY_FILE).exists():
            return _entry(folder, depth)
        (file,) = path.iterdir() if path.is_dir() else (path,)  # An export to a directory is the one file in it.
        return _export(file, depth)
    except zipfile.BadZipFile, IsADirectoryError, AttributeError, KeyError, TypeError, ValueError:
        raise CacheError(f"{path} is no whole export or cache entry; a factory is named as file.py:function") from None


def _entry_folder(prefix: str, cache: Cache) -> Path:
    found = [item.path for item in survey.entries(cache) if item.path.name.startswith(prefix)]
    if not found:
        raise UsageError(f"{prefix!r} is no file, no factory (file.py:function), and begins no key in {cache.root}")
    if len(found) > 1:
        raise UsageError(f"{prefix!r} begins {len(found)} keys; give more of it (see `orchestrate cache ls`)")
    return found[0]


def _entry(folder: Path, depth: int) -> _Stored:
    entry = describe_entry(folder)
    details = Details.read(entry.details)
    facts = {"key": entry.key, "path": str(folder), "target": entry.target, "compile_time": entry.compile_time}
    shown = ("mode", "route", "check", "caution", "verdict", "inputs", "conditions")
    facts |= {"private": entry.private} | {name: getattr(details, name) for name in shown}
    notes = {"check": details.check, "caution": details.caution, "runs plainly": details.verdict}
    lines = [
        f"entry {entry.key}{' (private: it holds weights)' if entry.private else ''}",
        f"{details.mode} on {entry.target}, compiled in {seconds(entry.compile_time)} ({details.route})",
        *(f"{label}: {text}" for label, text in notes.items() if text),
        f"inputs: {_inputs_text(details.inputs)}",
        *(f"needs {condition}" for condition in details.conditions),
    ]
    return _Stored(facts, lines, of_stored(details.model, details.weights, details.inputs, depth))


def _export(file: Path, depth: int) -> _Stored:
    with zipfile.ZipFile(file) as archive:
        export = json.loads(archive.read("export.json"))
    if export["format"] not in (1, 2):
        raise CacheError(f"{file} is an export of format {export['format']!r}, and this Orchestrate reads 1 and 2")
    shown = ("key", "target", "inputs", "check", "caution")  # An earlier release wrote only the first three.
    programs = [{name: program.get(name, "") for name in shown} for program in export["programs"]]
    facts = {"path": str(file), "torch": export["torch"], "has_weights": export["has_weights"], "programs": programs}
    lines = [f"export {file}, for torch {export['torch']}, {'with' if export['has_weights'] else 'without'} weights"]
    for program in programs:
        lines.append(f"executable {program['key'][:12]} on {program['target']}: {_inputs_text(program['inputs'])}")
        lines += [f"  {label}: {program[label]}" for label in ("check", "caution") if program[label]]
    inputs = programs[0]["inputs"] if len(programs) == 1 else []
    return _Stored(facts, lines, of_stored(export["model"], export["weights"], inputs, depth))


def _inputs_text(inputs: Sequence[Sequence[Any]]) -> str:
    return ", ".join(f"{name} {dtype} {shapes_text(shape)}" for name, dtype, shape in inputs) or "none"
