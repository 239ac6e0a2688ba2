"""Building a draft, and publishing it. Imported only on a miss."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import compiler
from ..cache import once
from ..cache.store import Cache, Entry
from ..details import Details
from ..errors import CompileError
from ..timing.log import Timer, logger
from .draft import Draft


def build(draft: Draft, cache: Cache, timer: Timer, use: Callable[[Entry], Any] = lambda entry: None) -> Entry:
    """Build and publish. `use` is given the entry first, so that no prune or full disk can take it from the caller."""
    try:
        return _build_in(cache, draft, timer, use)
    except (OSError, CompileError) as error:
        if isinstance(error, CompileError) and "No space left" not in str(error):
            raise
        logger.warning("cannot write to the cache %s (%s); building for this process alone", cache.root, error)
    with tempfile.TemporaryDirectory(prefix="orchestrate-") as folder:
        try:
            return _build_in(Cache(folder), draft, timer, use, headers_from=cache)
        except OSError as error:
            raise CompileError(f"cannot build in {cache.root} or in {folder}: {error}") from error


def point(draft: Draft, cache: Cache, entry: Entry, remote: Any) -> None:
    """Let replay find the entry from now on."""
    once.point(cache, remote, draft.bucket, entry, draft.covering(Details.read(entry.details)))


def _build_in(
    cache: Cache, draft: Draft, timer: Timer, use: Callable[[Entry], Any], headers_from: Cache | None = None
) -> Entry:
    def write(folder: Path) -> dict[str, Any]:
        with compiler.exclusive():
            from ..compiler.build.entry import build
            from ..compiler.build.inductor import Site

            site = Site(cache, draft.target, torch.device(draft.device), draft.options, headers_from=headers_from)
            return build(draft.graph, draft.recording.hints, site, folder)._replace(**draft.contents)._asdict()

    return once.publish(cache, draft.key, draft.target, timer, write, use)
