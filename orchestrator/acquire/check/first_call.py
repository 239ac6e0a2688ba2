"""Checking an entry that its builder had no real call for, and recording the result so that nobody else has to."""

import contextlib
import json

from ...cache.store import ENTRY_FILE, Cache, Entry
from ...compiler.graph import Graph
from ...errors import Damaged
from ..executable import Executable
from ..lookup import Lookup, Match
from . import GRAPH_FILE, check
from .samples import RealCall


def check_and_record(executable: Executable, lookup: Lookup, match: Match) -> None:
    """Afterwards `executable.details` say whether it is wrong."""
    request = match.request
    try:
        graph = Graph.from_json(json.loads((executable.entry.folder / GRAPH_FILE).read_text()))
    except OSError:  # The entry has been pruned since it was opened.
        graph = lookup.trace(request, match.recording.shapes, match.recording.hints).graph
    finding = check(executable, graph, request.device, RealCall(request, match.run))
    if finding.is_final:
        changes = finding.as_details()
        executable.details = executable.details._replace(**changes)
        with contextlib.suppress(OSError, Damaged):  # In a read-only cache, each process checks for itself.
            _replace(request.config.cache, executable.entry, executable.entry.details | changes)


def _replace(cache: Cache, entry: Entry, details: dict[str, object]) -> None:
    with cache.using(entry.key):
        if cache.peek(entry.key) == entry:  # Otherwise it has been pruned, or built again with other files.
            cache.write(entry.folder / ENTRY_FILE, entry._replace(details=details).sealed())
