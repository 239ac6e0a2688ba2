"""The caller's side of a run on Ray: submit the work, serve the cache, and submit again what a node has lost."""

import contextlib
import itertools
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from msgspec.structs import replace
from ray.exceptions import RayError

from ... import settings
from ...cache import targets
from ...cache.remote.served import Served
from ...cache.store import Cache, describe_entry
from ...errors import Damaged, Error
from ...job import STEPPED_ASIDE, Reply, Work
from ...timing.log import logger
from .. import pool
from ..backlog import Backlog
from . import shipping, slot
from .demand import Demand
from .joining import LOST, check_connection, joined
from .mailbox import Letter, Mailbox, Question, Stage
from .nodes import Nodes, among

_TRIES = 3
_WATCH = 0.5
"""Seconds between looks at the list of nodes."""
_FAREWELL = 3.0
"""Seconds that the slots get to clean up. One on a dead node never does."""
_MOST_WANTED = 16
"""CPUs or GPUs that the autoscaler is asked for, for each target, unless `procs` says otherwise."""
_ANSWERERS = 8
_FORWARDED = ("ORCHESTRATE_RUN", "ORCHESTRATE_LOG", "ORCHESTRATE_LOCK_TIMEOUT")
_PRIVATE = "a PopTorch executable holds weights, so it is not sent between machines; compile this job without --ray"

# Retries are ours: Ray never retries the task of a frozen node, and would retry another on the nodes chosen at first.
_attempt = ray.remote(num_cpus=1, max_retries=0)(slot.attempt)
_mailbox: Any = ray.remote(Mailbox)


def run(
    work: Sequence[Work],
    address: str,
    *,
    procs: int | None = None,
    cache_dir: settings.PathLike | None = None,
    preload: bool = False,
    observer: pool.Observer | None = None,
) -> list[Reply]:
    """As `pool.run`, on the cluster at `address`. By default as many jobs run at a time as it has CPUs."""
    procs = None if procs is None else pool.checked_procs(procs)
    settings.node_timeout()  # A wrong setting is refused before anything starts.
    environment = {name: value for name, value in pool.environment(cache_dir).items() if name in _FORWARDED}
    cache = Cache(cache_dir)
    served = Served(cache)
    shipment = shipping.pack((piece.job for piece in work), cache.root)
    with joined(address), ThreadPoolExecutor(_ANSWERERS) as answerers:
        mailbox = _mailbox.options(
            num_cpus=0,
            # The caller's own node, or under `ray://` the head. Neither can die without ending the run anyway.
            label_selector=among(ray.get_runtime_context().get_node_id()),
            max_concurrency=1_000_000,  # Each slot keeps a call of `stay` open, and the default is 1,000.
        ).remote()
        shared = slot.Run(mailbox, ray.put(shipment), environment, preload)
        driver = _Driver(work, shared, cache, served, answerers, observer or pool.Observer())
        with contextlib.closing(driver):
            return driver.drive(procs)


@dataclass
class _Attempt:
    index: int
    task: Any
    is_first_try: bool
    candidates: list[str]
    """The nodes on which Ray may run it."""
    node: str | None = None
    """Known once it has started."""


class _Driver:
    def __init__(
        self,
        work: Sequence[Work],
        shared: slot.Run,
        cache: Cache,
        served: Served,
        answerers: Executor,
        observer: pool.Observer,
    ) -> None:
        self._work = [_for_this_machine(piece) for piece in work]
        self._shared, self._cache, self._served = shared, cache, served
        self._answerers, self._observer = answerers, observer
        self._nodes = Nodes()
        self._backlogs: dict[str, Backlog] = {}
        """By target, as are the demands."""
        self._demands: dict[str, Demand] = {}
        self._attempts: dict[int, _Attempt] = {}
        self._numbers = itertools.count()
        self._losses = Counter[int]()
        self._replies: dict[int, Reply] = {}
        self._mail = shared.mailbox.collect.remote()

    def drive(self, procs: int | None) -> list[Reply]:
        by_target: dict[str, dict[int, Work]] = {}
        for index, piece in enumerate(self._work):
            if piece.job.backend == "poptorch":
                self._finish(index, Reply(error=_PRIVATE))
            else:
                by_target.setdefault(piece.job.target, {})[index] = piece
        self._backlogs = {target: Backlog(work) for target, work in by_target.items()}
        watched = -_WATCH
        while len(self._replies) < len(self._work):
            check_connection()
            if time.monotonic() - watched >= _WATCH:
                watched = time.monotonic()
                self._watch()
            if not self._nodes.is_settling():
                self._submit(procs)
            self._listen()
        return [self._replies[index] for index in range(len(self._work))]

    def close(self) -> None:
        """End the tasks and the slots, which would otherwise last as long as a caller that stays connected."""
        mailbox = self._shared.mailbox
        with contextlib.suppress(RayError, *LOST):
            check_connection()
            for demand in self._demands.values():
                demand.withdraw()
            for attempt in self._attempts.values():
                ray.cancel(attempt.task)
            ending = mailbox.end.remote()
            for mail in (self._mail, mailbox.collect.remote()):  # A task's last words can arrive after its result.
                self._read(ray.get(mail, timeout=_FAREWELL))
            ray.wait([ending], timeout=_FAREWELL)
        with contextlib.suppress(*LOST):
            check_connection()
            ray.kill(mailbox)

    def _watch(self) -> None:
        if dead := self._nodes.refresh():
            for number, attempt in list(self._attempts.items()):
                # One that has not started may be queued on a dead node, or waiting for one.
                if attempt.node is None or attempt.node in dead:
                    ray.cancel(attempt.task)
                    self._try_again(number, attempt.node and "its node died or froze")

    def _submit(self, procs: int | None) -> None:
        ready: dict[str, list[str]] = {}
        for target, backlog in self._backlogs.items():
            if backlog and (fit := self._nodes.fit_for(target)):
                ready[target] = fit
                if demand := self._demands.pop(target, None):
                    demand.withdraw()
            elif backlog:
                self._wait_for_a_node(target, backlog, procs or _MOST_WANTED)
        # Twice the CPUs keeps each busy. The rest wait here, so that they can use nodes that join later.
        while ready and len(self._attempts) < (procs or 2 * self._nodes.cpus()):
            target = min(ready, key=lambda target: self._backlogs[target].place_in_line())
            has_queue = any(each.is_first_try and each.node is None for each in self._attempts.values())
            if has_queue and not self._backlogs[target].has_untried():
                return  # Ray promises no order in its queue, so this work could take back the slot that it gave up.
            is_first_try = self._backlogs[target].has_untried()
            slots = min(procs or sys.maxsize, self._nodes.cpus(ready[target]))
            elsewhere = sum(len(other) for name, other in self._backlogs.items() if name != target and name in ready)
            index, piece = self._backlogs[target].take(slots - len(self._attempts) - elsewhere)
            number = next(self._numbers)
            options = _attempt.options(label_selector=among(*ready[target]), num_gpus=_gpus_for(target))
            self._attempts[number] = _Attempt(
                index, options.remote(number, piece, self._shared), is_first_try, ready[target]
            )
            if not self._backlogs[target]:
                del ready[target]

    def _wait_for_a_node(self, target: str, backlog: Backlog, most: int) -> None:
        """Ask the autoscaler for a node that fits `target`, and fail its jobs once they have waited long enough."""
        if self._nodes.is_answer_due():
            return
        timeout = settings.node_timeout()
        if target not in self._demands:
            self._demands[target] = Demand(_gpus_for(target))
            if timeout:
                logger.warning("%s; waiting up to %g s for another to join", self._nodes.refusal(target), timeout)
        demand = self._demands[target]
        if demand.waited() < timeout:
            demand.ask(min(len(backlog), most), self._nodes.unfit_for(target))
            return
        self._demands.pop(target).withdraw()
        problem = f"{self._nodes.refusal(target)}; no other joined in {timeout:g} s (see ORCHESTRATE_NODE_TIMEOUT)"
        while backlog:
            self._finish(backlog.take(0)[0], Reply(error=problem))

    def _listen(self) -> None:
        """Wait for one thing to happen, and deal with it."""
        numbers = {attempt.task: number for number, attempt in self._attempts.items()}
        for ready in ray.wait([self._mail, *self._nodes.probes(), *numbers], timeout=_WATCH)[0]:
            if ready == self._mail:
                self._mail = self._shared.mailbox.collect.remote()
                self._read(ray.get(ready))
            elif ready not in numbers:
                self._nodes.learn(ready)
                self._recall_the_queued()
            else:
                try:
                    report = ray.get(ready)
                except RayError as error:
                    self._try_again(numbers[ready], f"{type(error).__name__}\n{error}")
                else:
                    self._take_report(self._attempts.pop(numbers[ready]).index, report)

    def _recall_the_queued(self) -> None:
        """Work that waits for the nodes that were known earlier would otherwise leave a new one idle."""
        for number, attempt in reversed([*self._attempts.items()]):
            fit = self._nodes.fit_for(self._work[attempt.index].job.target)
            if attempt.node is None and fit != attempt.candidates:
                ray.cancel(attempt.task)
                self._try_again(number, None)

    def _take_report(self, index: int, report: slot.Report) -> None:
        reply = _brought_home(report, self._cache)
        if reply == STEPPED_ASIDE:
            self._backlogs[self._work[index].job.target].postpone(index)
            self._observer.postponed(index)
        else:
            self._finish(index, reply)

    def _read(self, letters: list[Letter]) -> None:
        for letter in letters:
            match letter:
                case Question():
                    self._answerers.submit(self._answer, letter)
                case Stage(number, node, stage) if attempt := self._attempts.get(number):
                    attempt.node = node
                    self._observer.stage(attempt.index, stage)
                case str():
                    self._observer.printed(letter)

    def _answer(self, question: Question) -> None:
        try:
            answer = getattr(self._served, question.method)(*question.arguments)
        except (OSError, Error) as error:
            answer = OSError(str(error))
        self._shared.mailbox.answer.remote(question.ticket, (answer,))

    def _try_again(self, number: int, loss: str | None) -> None:
        """`loss` says what went wrong. Without one, the attempt does not count."""
        attempt = self._attempts.pop(number)
        index = attempt.index
        self._losses[index] += bool(loss)
        if self._losses[index] == _TRIES:
            self._finish(
                index, Reply(error=f"Ray lost the job {_TRIES} times, the last time thus: {loss}", killed=True)
            )
            return
        backlog = self._backlogs[self._work[index].job.target]
        if attempt.is_first_try:
            backlog.put_back(index)
        else:
            backlog.postpone(index)
        if loss:
            self._observer.stage(index, "lost; will try again")

    def _finish(self, index: int, reply: Reply) -> None:
        self._replies[index] = reply
        self._observer.finished(index, reply)


def _gpus_for(target: str) -> int:
    return int(targets.split(target)[1] is not None)


def _for_this_machine(work: Work) -> Work:
    """On a node, "native" would mean that node."""
    return work._replace(job=replace(work.job, target=targets.resolve(work.job.target, targets.this_host())))


def _brought_home(report: slot.Report, cache: Cache) -> Reply:
    """Keep the timing log, and give the reply with the path that the executable has here."""
    for name, content in report.logs.items():
        with contextlib.suppress(OSError):
            cache.write(cache.logs / name, content)
    if report.reply.error:
        return report.reply
    outcome = report.reply.value
    try:
        entry = describe_entry(cache.entries / outcome["key"])
    except Damaged:
        return Reply(error=f"entry {outcome['key'][:6]} did not reach the cache {cache.root}; see the warnings above")
    name = Path(outcome["path"]).name
    return Reply(outcome | {"path": str(entry.folder / name if name in entry.files else entry.folder)})
