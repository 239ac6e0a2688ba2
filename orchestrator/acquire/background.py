"""Building drafts elsewhere, while the plain model answers. Run as a program, this file builds one.

With `on_miss="eager"`, one worker process at a time builds them. Under `orchestrate compile -- COMMAND` they are only
written to the folder `ORCHESTRATE_COLLECT`, and the command builds them all afterwards.
"""

import contextlib
import json
import os
import sys
import threading
from pathlib import Path

import torch

from .. import settings
from ..cache import once
from ..cache.remote import connect
from ..cache.store import Cache, Entry, digest
from ..capture.replay import Recording
from ..compiler.build import toolchain
from ..compiler.graph import Graph
from ..details import Details
from ..errors import CacheError, Damaged, Error
from ..files import replacing
from ..outcome import Outcome
from ..timing.log import Timer, logger
from .acquire import outcome_of
from .build import build, point
from .draft import Draft
from .executable import Executable

_turns = [threading.Lock()]
os.register_at_fork(after_in_child=lambda: _turns.append(threading.Lock()))


class Promise(Executable):
    """Stands in for an executable that is being built, so that guards can tell which calls it will serve."""

    is_promise = is_runnable = True

    def __init__(self, draft: Draft, reason: str) -> None:
        self.key, self.target, self.reason = draft.key, draft.target, reason
        self.details = Details(conditions=draft.graph.conditions, exposed=draft.graph.exposed)
        self.recordings, self.mutated, self.device = [], [], torch.device(draft.device)


def promise(draft: Draft, cache: Cache, reason: str) -> Promise:
    made = Promise(draft, reason)
    # Another process would not know the caller's custom operators.
    is_portable = not any(operation.declaration for operation in draft.graph.operations)
    # Nor would it know the caller's choice of TF32, which the products that options can ask of Triton would keep.
    is_portable &= not (draft.options and draft.device.startswith("cuda"))
    if not (folder := settings.environment("COLLECT")):
        threading.Thread(target=_keep, args=(made, draft, cache, is_portable), daemon=True).start()
    elif is_portable:
        _write(Path(folder, f"{draft.contents['model']}.{digest(draft)}.draft"), json.dumps([draft, reason]))
    else:
        _keep(made, draft, cache, is_portable)
    return made


def report_failure(model: str, problem: str) -> None:
    logger.warning("%s cannot be compiled, so the plain model goes on answering: %s", model, problem)
    if folder := settings.environment("COLLECT"):
        _write(Path(folder, f"{model}.{digest(problem)}.failure"), problem)


def fulfil_file(path: Path, cache: Cache) -> Outcome:
    fields, reason = json.loads(path.read_text())
    draft = Draft(*fields)
    return fulfil(
        draft._replace(graph=Graph.from_json(draft.graph), recording=Recording(*draft.recording)), cache, reason
    )


def fulfil(draft: Draft, cache: Cache, reason: str) -> Outcome:
    """The second half of `acquire`, for a graph that was traced already."""
    timer = Timer(cache, draft.contents["model"])
    timer.key, remote = draft.key, connect(cache)

    def find_or_build() -> Entry:
        entry = None
        with contextlib.suppress(Damaged):
            entry = cache.entry(draft.key)
        entry = entry or (remote and remote.pull_entry(draft.key)) or build(draft, cache, timer)
        if not cache.holds(entry):
            raise CacheError(f"the cache {cache.root} cannot be written")
        point(draft, cache, entry, remote)
        return entry

    with timer.outcome(reason) as facts:
        # Even an entry that another process has just built needs this draft's pointer, so no news ends the turn.
        entry = once.in_turn(cache, remote, draft.lock, timer, lambda: False, find_or_build)
        assert entry
        timer.settle(facts, entry.compile_time)
    return outcome_of(timer, facts, entry)


def _keep(made: Promise, draft: Draft, cache: Cache, is_portable: bool) -> None:
    try:
        with _turns[-1]:
            if is_portable:
                with cache.scratch() as folder:  # If this process is killed, the next prune removes it.
                    _write(file := folder / "draft", json.dumps([draft, made.reason]))
                    toolchain.run([sys.executable, "-P", "-m", __name__, file, cache.root], doing="the worker")
            else:
                fulfil(draft, cache, made.reason)
    except (Error, OSError) as error:
        report_failure(draft.contents["model"], str(error))
    else:
        made.is_kept = True


def _write(path: Path, text: str) -> None:
    """Ranks write the same file, and any of them may be killed."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")


if __name__ == "__main__":
    os.nice(10)  # The caller is answering requests.
    try:
        fulfil_file(Path(sys.argv[1]), Cache(sys.argv[2]))
    except Error as failure:
        sys.exit(str(failure))
    # The caller learns of the entry when this process ends. An orderly exit takes a second of CPU, which at this
    # priority is long enough for a busy cache to evict the entry again.
    os._exit(0)
