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
_LONGEST = 300


def explain(lookup: Lookup) -> tuple[str, str]:
    """A word for the cause, which statistics count, and the reason, which takes three lines of a screen at most."""
    cause, reason = _in_full(lookup)
    half = _LONGEST // 2  # Its start has the entry and the line, and its end what the call has now.
    return cause, reason if len(reason) <= _LONGEST else f"{reason[: half - 5]} ... {reason[-half:]}"


def _in_full(lookup: Lookup) -> tuple[str, str]:
    if lookup.refusals:
        nearest = max(lookup.refusals, key=lambda refusal: (_NEARNESS.index(refusal.cause), refusal.progress))
        return nearest.cause, f"entry {nearest.key[:6]}: {nearest.reason}"
    request = lookup.request
    for key, recording in _samples(request, [request.recipe]):
        return "shapes", f"entry {key[:6]}: {shape_difference(recording, request)}"
    model = type(request.model).__name__
    samples = [*_samples(request, request.config.cache.sub_buckets(request.family)[:_RECIPES_COMPARED])]
    compared = [
        (
            differences({name: text for name, text in recording.parts.items() if name != CARRIED_PART}, request.parts),
            key,
        )
        for key, recording in samples
        if _is_same_model(recording.parts, request.parts)
    ]
    if not compared:
        return "empty", f"the cache has no entry for {f'this {model}, only for others' if samples else f'a {model}'}"
    found, key = min(compared, key=lambda item: (sum(text.startswith("weight") for text in item[0]), len(item[0])))
    if older := next((text for text in found if text.startswith("compiler revision")), None):
        release = "an earlier release" if older.startswith(f"compiler revision: cached {FIRST},") else "another release"
        return "release", f"entry {key[:6]}: {release} of Orchestrate built it"
    count = next(n for n in range(_DIFFERENCES_SHOWN, 0, -1) if n == 1 or len("; ".join(found[:n])) < _LONGEST - 40)
    shown = "; ".join(found[:count]) + (f"; and {len(found) - count} more" if len(found) > count else "")
    first = found[0].split()[0]
    cause = {"input": "inputs", "weight": "weights", "torch": "torch", "options:": "options"}
    return cause.get(first, "modes"), f"entry {key[:6]}: {shown}"


def _is_same_model(cached: dict[str, str], wanted: dict[str, str]) -> bool:
    """Many models have one class, such as `Sequential`. Two count as one if half of either's weights agree by name."""
    first, second = ({name for name in parts if name.startswith("weight")} for parts in (cached, wanted))
    return 2 * len(first & second) >= min(len(first), len(second))


def _samples(request: Request, recipes: list[str]) -> Iterator[tuple[str, Recording]]:
    """The newest recording of each recipe."""
    cache = request.config.cache
    for recipe in recipes:
        for pointer in (pointer for bucket in cache.sub_buckets(recipe) for pointer in cache.pointers(bucket)):
            with contextlib.suppress(Damaged, TypeError):  # A later release's recording may have other fields.
                if not (recording := Recording(*pointer.read())).verdict:
                    yield pointer.key, recording
                    break
