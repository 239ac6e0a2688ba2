"""`orchestrate cache`: look at the cache, keep it small, and move it."""

import dataclasses
import json
import math
import time
from pathlib import Path
from typing import Any

import click

from ... import settings
from ...cache import bundle, survey, upkeep
from ...cache.store import Cache, Entry, describe_entry
from ...errors import Damaged
from ...timing.read import read_events
from ...timing.summary import tally
from ...timing.tables import Table, counted, headline, seconds
from ..options import common

_DAY = 24 * 3600


@click.group("cache")
def command() -> None:
    """Look at the cache, keep it small, and move it."""


@command.command("dir")
@common
def directory(cache_dir: Path | None, as_json: bool) -> None:
    """Print where the cache is."""
    root = str(settings.cache_dir(cache_dir))
    _print(as_json, {"dir": root}, root)


@command.command()
@common
def ls(cache_dir: Path | None, as_json: bool) -> None:
    """List the entries, most recently used first."""
    entries = [_listed(item) for item in sorted(survey.entries(Cache(cache_dir)), key=lambda item: -item.used)]
    table = Table("", ("key", "target", "size", "compile time", "last used", ""), [_row(entry) for entry in entries])
    _print(as_json, {"entries": entries}, table.text() if entries else "no entries")


@command.command()
@common
def stats(cache_dir: Path | None, as_json: bool) -> None:
    """Print the cache's size, its hits, its misses by cause, and the compile time saved."""
    cache = Cache(cache_dir)
    found, cap, outcomes = survey.survey(cache), settings.max_size(), tally(read_events(cache.logs))
    sizes = {part: survey.size_of(items) for part, items in found._asdict().items()}
    parts = ", ".join(f"{part} {_bytes(size)}" for part, size in sizes.items() if size)
    _print(
        as_json,
        {"entries": len(found.entries), "size": found.size, "max_size": cap, "sizes": sizes, **outcomes},
        f"{_entries(len(found.entries))}, {_bytes(found.size)} of {_bytes(cap)}{parts and f' ({parts})'}\n"
        + headline(outcomes),
    )


@command.command()
@click.option("--repair", is_flag=True, help="Remove what is damaged, so that it is built again.")
@common
def check(repair: bool, cache_dir: Path | None, as_json: bool) -> int:
    """Check every checksum. Exits 1 if damage remains."""
    count, faults = upkeep.check(Cache(cache_dir), repair)
    verdict = (
        f"{len(faults)} damaged{' and removed' if repair else '; --repair removes them'}" if faults else "all whole"
    )
    _print(
        as_json,
        {"entries": count, "damaged": [fault._asdict() for fault in faults], "repaired": repair},
        "\n".join([*(fault.problem for fault in faults), f"checked {_entries(count)}: {verdict}"]),
    )
    return int(bool(faults) and not repair)


@command.command()
@click.option("--max-size", metavar="SIZE", help="Such as 500MB. Default: ORCHESTRATE_MAX_SIZE, or 10GB.")
@click.option("--unused-for", type=click.FloatRange(min=0), metavar="DAYS", help="Also remove what is this stale.")
@common
def prune(max_size: str | None, unused_for: float | None, cache_dir: Path | None, as_json: bool) -> None:
    """Remove debris, then the least recently used until the cache fits its cap."""
    limit = math.inf if unused_for is None else unused_for * _DAY
    _print_pruned(as_json, upkeep.prune(Cache(cache_dir), settings.max_size(max_size), unused_for=limit))


@command.command()
@common
def clear(cache_dir: Path | None, as_json: bool) -> None:
    """Remove everything that is not in use, the timing log included."""
    _print_pruned(as_json, upkeep.clear(Cache(cache_dir)))


@command.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("keys", nargs=-1)
@common
def pack(file: Path, keys: tuple[str, ...], cache_dir: Path | None, as_json: bool) -> None:
    """Write entries to one FILE: those whose keys begin with KEYS, or all that hold no weights."""
    entries = bundle.pack(Cache(cache_dir), file, keys)
    _print_moved(as_json, file, entries, f"packed {_entries(len(entries))} into {file} ({_bytes(file.stat().st_size)})")


@command.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@common
def unpack(file: Path, cache_dir: Path | None, as_json: bool) -> None:
    """Add the entries in FILE to the cache. They are native code: trust FILE as you would a program."""
    cache = Cache(cache_dir)
    entries = bundle.unpack(cache, file)
    upkeep.prune(cache, settings.max_size())
    _print_moved(as_json, file, entries, f"unpacked {_entries(len(entries))} into {cache.root}")


def _listed(item: survey.Item) -> dict[str, Any]:
    listed = {"key": item.path.name, "path": item.path, "size": item.size, "last_used": item.used}
    try:
        entry = describe_entry(item.path)
    except Damaged as damage:
        return {**listed, "error": str(damage)}
    return {**listed, "target": entry.target, "compile_time": entry.compile_time, "private": entry.private}


def _row(entry: dict[str, Any]) -> tuple[str, ...]:
    key, size = entry["key"][:12], _bytes(entry["size"])
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["last_used"]))
    if "error" in entry:
        return key, "-", size, "-", used, "damaged"
    return key, entry["target"], size, seconds(entry["compile_time"]), used, "private" if entry["private"] else ""


def _print_pruned(as_json: bool, pruned: upkeep.Pruned) -> None:
    text = f"removed {_entries(pruned.entries)} and freed {_bytes(pruned.freed)}; {_bytes(pruned.size)} left"
    _print(as_json, dataclasses.asdict(pruned), text)


def _print_moved(as_json: bool, file: Path, entries: list[Entry], text: str) -> None:
    _print(as_json, {"file": file, "keys": [entry.key for entry in entries]}, text)


def _print(as_json: bool, data: dict[str, Any], text: str) -> None:
    click.echo(json.dumps(data, indent=2, default=str) if as_json else text)


def _entries(count: int) -> str:
    return counted(count, "entry", "entries")


def _bytes(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
