"""The order in which work starts, locally and on Ray: what is likely to be distinct goes first.

Workers that build the same model wait for one lock, and would fill every slot while other models wait for none. So
each job's rank 0 starts before any rank 1. Jobs that turn out to be equal all the same are found out as they run: a
worker that would have to wait steps aside, and its work starts again after the rest.
"""

from collections import deque
from collections.abc import Mapping

from ..job import Work


class Backlog:
    """The work that is waiting for a slot, by its index."""

    def __init__(self, work: Mapping[int, Work]) -> None:
        self._work = work
        self._untried = deque(sorted(work, key=lambda index: work[index].rank))
        self._postponed: deque[int] = deque()

    def __len__(self) -> int:
        return len(self._untried) + len(self._postponed)

    def take(self, free_slots: int) -> tuple[int, Work]:
        """The next work to start. It may step aside only once, and only if untried work is left without a slot."""
        is_crowded = len(self._untried) > free_slots
        if not self._untried:
            index = self._postponed.popleft()
            return index, self._work[index]
        index = self._untried.popleft()
        return index, self._work[index]._replace(may_step_aside=True) if is_crowded else self._work[index]

    def has_untried(self) -> bool:
        return bool(self._untried)

    def place_in_line(self) -> tuple[bool, int]:
        """Of several backlogs that share slots, the one for which this is least goes next."""
        return not self._untried, self._work[self._untried[0]].rank if self._untried else 0

    def put_back(self, index: int) -> None:
        """Start this work again before any other, since others may be waiting for its compile."""
        self._untried.appendleft(index)

    def postpone(self, index: int) -> None:
        """Start this work again, after all that is waiting now."""
        self._postponed.append(index)
