"""Jobs, and the pieces of work that the coordinator makes of them for the workers."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec

_Count = Annotated[int, msgspec.Meta(ge=1)]


class Job(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A model to compile. The fields are the keys of a manifest's `[[job]]`, and hold plain data only."""

    factory: str
    """`file.py:function` or `package.module:function`."""
    name: str = ""
    """By default, the function's."""
    params: dict[str, Any] = {}
    """Keyword arguments of the factory."""
    matrix: dict[str, list[Any]] = {}
    """More keyword arguments: one job for each combination."""
    mode: Literal["inference", "training", "step"] = "inference"
    ranks: _Count = 1
    """Built once for each `RANK` of this `WORLD_SIZE`."""
    dynamic: dict[str, dict[int, str]] = {}
    target: str = "native"
    options: dict[str, Any] = {}
    backend: Literal["inductor", "poptorch"] = "inductor"
    python: str = ""
    """For PopTorch, the Poplar SDK's interpreter."""
    accumulate: _Count = 1
    iterations: _Count = 1
    timeout: Annotated[float, msgspec.Meta(gt=0)] = 3600.0
    """Seconds that one rank may take, waiting for the lock included."""
    directory: str = "."
    """Where the factory is looked for, and runs."""

    @property
    def source(self) -> str:
        """The factory's file or module."""
        return self.factory.rpartition(":")[0]

    @property
    def function(self) -> str:
        return self.factory.rpartition(":")[2]


class Work(NamedTuple):
    """What one worker process does: a task, for one rank of a job that has no matrix left."""

    task: str
    """`module:function`. The function takes this work, and returns data that JSON can hold."""
    job: Job
    rank: int
    arguments: dict[str, Any]
    """For the task."""
    may_step_aside: bool = False
    """Other work needs the slot, so the worker replies `STEPPED_ASIDE` where it would wait for another's compile."""

    @property
    def label(self) -> str:
        return f"{self.job.name} rank {self.rank}" if self.job.ranks > 1 else self.job.name


class Reply(NamedTuple):
    """How a piece of work ended."""

    value: Any = None
    """What the task returned."""
    error: str | None = None
    """A line that says what failed, then the traceback if there is one."""
    killed: bool = False
    """Something outside ended the worker, so another try may succeed."""


STEPPED_ASIDE = Reply(error="another worker is compiling the same model")
