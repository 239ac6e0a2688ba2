"""An executable serves any shape of an input that its forward gives to no torch call. Imported only on a miss.

Such an input is given new free sizes in a copy of the executable's recording. Replay then judges that copy as it would
any other, so a forward that does act on the shape is noticed.
"""

import contextlib
import itertools
from collections.abc import Iterator

from ..arguments.call import Call, Shape, sizes_in
from ..cache import once
from ..cache.store import Entry, Pointer
from ..capture.replay import Recording
from ..details import Details
from ..errors import Damaged
from .lookup import Lookup, Match

_BUCKETS_TRIED = 16


def find_for_other_shapes(lookup: Lookup) -> Match | None:
    """An executable that misses only by the shapes of unread inputs. A pointer to it is added for restarts."""
    request = lookup.request
    for pointer, recording in () if request.call.exact else _candidates(lookup):
        widened = _widened(recording, request.call)
        if match := widened and lookup.try_recording(request.free_bucket, pointer.target, pointer.key, widened):
            entry = match.source if isinstance(match.source, Entry) else match.source.entry
            if not Details.read(entry.details).awaits_check:  # The check needs the shapes that the graph has.
                once.point(request.config.cache, lookup.remote, match.bucket, entry, widened)
                return match
    return None


def _candidates(lookup: Lookup) -> Iterator[tuple[Pointer, Recording]]:
    cache = lookup.request.config.cache
    for bucket in cache.sub_buckets(lookup.request.recipe)[:_BUCKETS_TRIED]:
        for pointer in cache.pointers(bucket):
            with contextlib.suppress(Damaged):
                yield pointer, Recording(*pointer.read())


def _widened(recording: Recording, call: Call) -> Recording | None:
    """With a free size for each fixed one that `call` has otherwise in an unread input. None if that will not do."""
    if recording.doubt:
        return None
    steps = "\n".join(text for text, _, _ in itertools.chain(*recording.passes))
    shapes: list[Shape] = [[*shape] for shape in recording.shapes]
    hints = [*recording.hints]
    for name, shape, given in zip(call.names, shapes, call.shapes, strict=False):  # Carriers come last.
        for axis, size in enumerate(shape) if f"`{name}`" not in steps else ():
            if type(size) is int and size != given[axis]:
                shape[axis] = f"s{len(hints)}"
                hints.append(size)
    fits = hints != recording.hints and sizes_in(shapes[: len(call.inputs)], call.inputs) is not None
    return recording._replace(shapes=shapes, hints=hints) if fits else None
