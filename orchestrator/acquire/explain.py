"""Why a lookup missed: the nearest entry, and what differs from it."""

import contextlib
from collections.abc import Iterator

from ..capture.replay import CARRIED_PART, Recording
from ..errors import Damaged
from .lookup import Lookup, shape_difference
from .request import Request, differences
from .revision import FIRST

_NEARNESS = ("shapes", "code", "target", "evicted", "damaged", "system", "wrong")
_RECIPES_COMPARED = 64
_DIFFERENCES_SHOWN = 3


def explain(lookup: Lookup) -> tuple[str, str]:
    """A word for the cause, which statistics count, and the reason."""
    if lookup.refusals:
        nearest = max(lookup.refusals, key=lambda refusal: (_NEARNESS.index(refusal.cause), refusal.progress))
        return nearest.cause, f"entry {nearest.key[:6]}: {nearest.reason}"
    request = lookup.request
    for key, recording in _samples(request, [request.recipe]):
        return "shapes", f"entry {key[:6]}: {shape_difference(recording, request)}"
    recipes = request.config.cache.sub_buckets(request.family)[:_RECIPES_COMPARED]
    compared = [
        (differences(recording.parts | {CARRIED_PART: ""}, request.parts | {CARRIED_PART: ""}), key)
        for key, recording in _samples(request, recipes)
    ]
    if not compared:
        return "empty", f"the cache has no entry for a {type(request.model).__name__}"
    found, key = min(compared, key=lambda item: len(item[0]))
    if older := next((text for text in found if text.startswith("compiler revision")), None):
        release = "an earlier release" if older.startswith(f"compiler revision: cached {FIRST},") else "another release"
        return "release", f"entry {key[:6]}: {release} of Orchestrate built it"
    more = len(found) - _DIFFERENCES_SHOWN
    shown = "; ".join(found[:_DIFFERENCES_SHOWN]) + (f"; and {more} more" if more > 0 else "")
    first = found[0].split()[0]
    cause = {"input": "inputs", "weight": "weights", "torch": "torch", "options:": "options"}
    return cause.get(first, "modes"), f"entry {key[:6]}: {shown}"


def _samples(request: Request, recipes: list[str]) -> Iterator[tuple[str, Recording]]:
    """The newest recording of each recipe."""
    cache = request.config.cache
    for recipe in recipes:
        for pointer in (pointer for bucket in cache.sub_buckets(recipe) for pointer in cache.pointers(bucket)):
            with contextlib.suppress(Damaged, TypeError):  # A later release's recording may have other fields.
                if not (recording := Recording(*pointer.read())).verdict:
                    yield pointer.key, recording
                    break
