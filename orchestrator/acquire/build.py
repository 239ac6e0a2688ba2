"""Building a draft until its library agrees with eager, and publishing it. Imported only on a miss."""

import errno
import functools
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import compiler, cuda_toolkit
from ..cache import once
from ..cache.store import Cache, Entry, remove
from ..compat.releases import UnsupportedTorch
from ..details import Details
from ..errors import CompileError, CompilerMissing, ToolkitMissing, Unopenable
from ..timing.log import Timer, logger
from .check import GRAPH_FILE, Finding, check
from .check.samples import RealCall
from .draft import Draft
from .executable import Executable
from .request import host_of, torch_build
from .revision import REVISION

# A compiler that fails removes what it has written, so a disk that was too full for it has some room again.
_ROOM_FOR_A_BUILD = 64 << 20

_failed_when_free: dict[tuple[Path, str], str] = {}
"""Why each draft with free sizes could not be built, by its cache and key. Each new size would try it again."""


def build(
    draft: Draft,
    cache: Cache,
    timer: Timer,
    call: RealCall | None = None,
    use: Callable[[Entry], Any] = lambda entry: None,
) -> Entry:
    """Build, check on `call` if there is one, and publish.

    `use` is given the entry first, so that no prune or full disk can take it from the caller.
    """

    def build_in(place: Cache) -> Entry:
        write = functools.partial(_write, draft, call, place, None if place is cache else cache)
        return once.publish(place, draft.key, draft.target, timer, lambda folder: write(folder)._asdict(), use)

    if problem := _failed_when_free.get((cache.root, draft.key)):
        raise CompileError(problem)
    try:
        return build_in(cache)
    except OSError as error:
        logger.warning("cannot write to the cache %s (%s); building for this process alone", cache.root, error)
    with tempfile.TemporaryDirectory(prefix="orchestrate-") as folder:
        try:
            return build_in(Cache(folder))
        except OSError as error:
            raise CompileError(f"cannot build in {cache.root} or in {folder}: {error}") from error


def point(draft: Draft, cache: Cache, entry: Entry, remote: Any) -> None:
    """Let replay find the entry from now on."""
    once.point(cache, remote, draft.bucket, entry, draft.covering(Details.read(entry.details)))


def _write(draft: Draft, call: RealCall | None, cache: Cache, headers_from: Cache | None, folder: Path) -> Details:
    """Build into `folder` with more and more caution, until the libraries pass their check."""
    if torch.device(draft.device).type == "cuda" and (lack := cuda_toolkit.lack()):
        raise ToolkitMissing(f"this machine cannot build for CUDA, since it has {lack}")
    with compiler.exclusive():
        from ..compiler.build import entry
        from ..compiler.build.inductor import Site
        from ..compiler.cures.table import CAUTIONS

    maker = f"{REVISION} {torch_build()}"
    site = Site(cache, draft.target, torch.device(draft.device), draft.options, headers_from=headers_from, maker=maker)
    first_problem, first_error = "", None
    for level, caution in enumerate(CAUTIONS):
        start = time.monotonic()
        try:
            with compiler.exclusive():
                details = entry.build(draft.graph, draft.recording.hints, site, folder, level)
        except CompileError as error:
            if isinstance(error, (CompilerMissing, UnsupportedTorch)):
                raise
            _ask_for_room(folder)
            first_error = first_error if level else error
            logger.info("the build of entry %s failed: %s", draft.key[:6], error)
            finding = Finding("", problem=_in_one_line(str(error)))
        else:
            details = details._replace(**draft.contents)
            built = Entry(draft.key, folder, draft.target, 0.0, {}, details._asdict())
            try:
                executable = Executable(built, site.device, host_of(site.device))
            except Unopenable as error:
                if site.device.type == "cuda":  # As when the toolkit is of another release than torch's own runtime.
                    raise ToolkitMissing(f"a library for CUDA has been built, but {error}") from None
                raise
            finding = check(executable, draft.graph, site.device, call, time.monotonic() - start)
            if not finding.problem:
                if not finding.is_final:
                    (folder / GRAPH_FILE).write_text(json.dumps(draft.graph))
                needed = f"{caution.name}, since {first_problem}" if level else caution.name
                return details._replace(caution=needed, **finding.as_details())
        logger.info("entry %s is not published with caution %r: %s", draft.key[:6], caution.name, finding.problem)
        first_problem = first_problem or finding.problem
        if finding.is_in_graph:
            break
        for path in folder.iterdir():
            remove(path)
    if draft.recording.hints or draft.recording.carried:
        _failed_when_free[(headers_from or cache).root, draft.key] = first_problem
    raise CompileError(first_problem) from first_error


def _ask_for_room(folder: Path) -> None:
    """Raise the system's own error if the disk or a quota is about full. A compiler says so only in words."""
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            os.posix_fallocate(file.fileno(), 0, _ROOM_FOR_A_BUILD)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise


def _in_one_line(message: str) -> str:
    """The first line, and the first error if the rest is a compiler's output."""
    first, *rest = message.splitlines()
    return " ".join([first, *[line for line in rest if "error" in line][:1]])[:500]
