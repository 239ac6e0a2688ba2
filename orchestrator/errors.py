"""The errors that callers can catch. Each message names the thing, the cause and what changes it."""

from typing import Any


class Error(Exception):
    """The base of every error that Orchestrate raises."""


class UsageError(Error, ValueError):
    """An argument, a setting or a manifest is wrong."""


class Unsupported(UsageError):
    """No executable can take these tensors. By default the forward then runs plainly, and this is not raised."""


class UnsupportedMode(Unsupported):
    """No executable can run under the mode or transform that is active, and so nor can a child's."""


class CompileError(Error):
    """The model cannot be traced or built."""


class Obstacle(CompileError):
    """Something in a forward that no executable can stand for. By default the forward then runs plainly."""

    def __init__(self, place: str, cause: str, is_about_shapes: bool = False) -> None:
        super().__init__(place, cause, is_about_shapes)
        self.place, self.cause = place, cause
        self.is_about_shapes = is_about_shapes
        """Whether a call with other shapes may well not meet it."""
        self.evidence: Any = None
        """The steps that led to it, if they are yet to be stored. See `acquire.verdicts`."""

    @property
    def reason(self) -> str:
        return f"{self.place} cannot be traced: {self.cause}"

    def __str__(self) -> str:
        return f"{self.reason}. Change that line; or, with `compile` and no `fullgraph`, its children are compiled"


class CompilerMissing(CompileError):
    """There is no C++ compiler."""


class ToolkitMissing(CompilerMissing):
    """This machine cannot build for CUDA. Few that only run models can, so by default the model then runs plainly."""


class CacheMiss(Error):
    """No cached executable fits the call, and `on_miss="error"` forbids compiling one."""

    @property
    def reason(self) -> str:
        """What differs from the nearest entry."""
        return str(self)


class CacheError(Error):
    """A cache, bundle or export cannot be used."""


class Damaged(CacheError):
    """Stored bytes are not the ones that were written. To a lookup this is a miss."""


class Unopenable(CacheError):
    """A library is whole, but needs what this system lacks, such as a newer glibc. To a lookup this is a miss."""


class RunError(Error, RuntimeError):
    """An executable refused its data, as the plain model would have. The next good call works."""


class IndexOutOfRange(RunError, IndexError):
    """A token id, label or other index is out of range."""
