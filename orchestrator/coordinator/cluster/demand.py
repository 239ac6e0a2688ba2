"""Asking Ray's autoscaler for a node, on behalf of jobs that no present node fits.

The autoscaler sees only pending tasks. A job itself cannot be left pending, since it might start on a new node that
does not fit either. So a task that does nothing waits in its place, for the same resources on any node but those known.
"""

import time
from typing import Any

import ray

from .nodes import outside


@ray.remote(num_cpus=1, max_retries=0)
def node_wanted() -> None:
    """Its name is what `ray list tasks` and the dashboard show."""


class Demand:
    """For the jobs of one target, from the moment that they find no node."""

    def __init__(self, gpus: int) -> None:
        self._gpus = gpus
        self._since = time.monotonic()
        self._tasks: list[Any] = []
        self._unfit: list[str] | None = None

    def waited(self) -> float:
        return time.monotonic() - self._since

    def ask(self, jobs: int, unfit: list[str]) -> None:
        """Call it again when the nodes have changed: one that is no better may have run the waiting tasks."""
        if unfit != self._unfit:
            self.withdraw()
            self._unfit = unfit
            placeholder: Any = node_wanted.options(num_gpus=self._gpus, label_selector=outside(*unfit))
            self._tasks = [placeholder.remote() for _ in range(jobs)]

    def withdraw(self) -> None:
        while self._tasks:
            ray.cancel(self._tasks.pop())
