"""The errors that callers can catch. Each message names the thing, the cause and what changes it."""


class Error(Exception):
    """The base of every error that Orchestrate raises."""


class UsageError(Error, ValueError):
    """An argument, a setting or a manifest is wrong."""


class CompileError(Error):
    """The model cannot be traced or built."""


class CompilerMissing(CompileError):
    """There is no C++ compiler."""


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
