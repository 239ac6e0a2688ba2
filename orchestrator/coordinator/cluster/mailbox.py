"""The actor through which tasks reach the driver, which Ray gives them no way to call. It keeps nothing of value."""

import asyncio
import itertools
from typing import Any, NamedTuple


class Stage(NamedTuple):
    attempt: int
    node: str
    stage: str


class Question(NamedTuple):
    """A call of a method of `Blobs`."""

    ticket: int
    method: str
    arguments: tuple[Any, ...]


Letter = Stage | Question | str
"""A string is what a worker printed."""


class Mailbox:
    def __init__(self) -> None:
        self._letters: list[Letter] = []
        self._tickets = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._slots = 0
        self._has_mail, self._ended, self._deserted = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def tell(self, letter: Letter) -> None:
        self._letters.append(letter)
        self._has_mail.set()

    async def ask(self, method: str, arguments: tuple[Any, ...]) -> Any:
        ticket = next(self._tickets)
        answer = self._answers[ticket] = asyncio.Future()
        await self.tell(Question(ticket, method, arguments))
        return await answer

    async def collect(self) -> list[Letter]:
        """Wait for letters, unless the run has ended."""
        await self._has_mail.wait()
        if not self._ended.is_set():
            self._has_mail.clear()
        letters, self._letters = self._letters, []
        return letters

    async def answer(self, ticket: int, answer: tuple[Any]) -> None:
        """The answer comes in a tuple, and stays in it, since Ray treats a bare exception as a failure."""
        self._answers.pop(ticket).set_result(answer)

    async def stay(self) -> None:
        """For a slot: wait for the end of the run. It then cleans up, and calls `leave`."""
        self._slots += 1
        await self._ended.wait()

    async def leave(self) -> None:
        self._slots -= 1
        if not self._slots:
            self._deserted.set()

    async def end(self) -> None:
        """End the run, and wait until every slot has left."""
        self._ended.set()
        self._has_mail.set()
        if self._slots:
            await self._deserted.wait()
