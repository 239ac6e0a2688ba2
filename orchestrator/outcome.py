"""How an executable was acquired."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple


class Outcome(NamedTuple):
    """Times are in seconds, and zero for a phase that did not happen."""

    status: Literal["compiled", "loaded", "pending"]
    """Only `prepare` with `on_miss="eager"` says "pending": a worker has yet to build it, and it has no path."""
    key: str
    """The graph key, which names the entry."""
    path: str
    """The executable's file."""
    reason: str | None = None
    """Why the lookup missed. None on a hit."""
    lock_wait: float = 0.0
    lock_held: float = 0.0
    compile_time: float = 0.0
    """Tracing, building and publishing."""
    load_time: float = 0.0
    """Finding the entry, checking it and opening it."""

    @classmethod
    def of_parts(cls, outcomes: Sequence[Outcome]) -> Outcome:
        """One for a split model: that of the first part which was not simply loaded, with the times of all."""
        first = min(outcomes, key=lambda outcome: ("pending", "compiled", "loaded").index(outcome.status))
        times = ("lock_wait", "lock_held", "compile_time", "load_time")
        totals: Any = {name: sum(getattr(outcome, name) for outcome in outcomes) for name in times}
        return first._replace(**totals)

    @classmethod
    def timed(cls, totals: Mapping[str, float], facts: Mapping[str, Any], key: str, path: str) -> Outcome:
        """From a `Timer`'s totals, and the details of its `outcome` event."""
        compiled = facts["status"] == "compiled"
        return cls(
            status=facts["status"],
            key=key,
            path=path,
            reason=facts["reason"],
            lock_wait=totals["lock_wait"],
            lock_held=totals["lock_held"],
            compile_time=totals["trace"] + totals["compile"] + totals["publish"] if compiled else 0.0,
            load_time=totals["load"] if compiled else totals["outcome"] - totals["lock_wait"],
        )
