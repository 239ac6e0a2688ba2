"""The releases of torch that we know, and what happens when a private name is gone.

This file imports no torch until it is asked something, so that the C++ toolchain can start first.
"""

import contextlib
import re
from collections.abc import Iterator

from ..errors import CompileError

RELEASES = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")
"""Those that take the lean route, and in whose source we have read the functions that `shapes.py` names."""


class UnsupportedTorch(CompileError):
    """This torch lacks a private name that Orchestrate cannot do without."""


def version() -> str:
    import torch

    return str(torch.__version__)


def is_known() -> bool:
    """A nightly or a build from source is not known: its version does not say which code it holds."""
    match = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", version())
    return bool(match and match[1] in RELEASES)


def known_releases() -> str:
    return f"torch {RELEASES[0]} to {RELEASES[-1]}" if RELEASES else "no release of torch"


@contextlib.contextmanager
def essential() -> Iterator[None]:
    """Turn the failure to import or look up a private name into an error that says what to do."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise UnsupportedTorch(
            f"torch {version()} lacks a private name that Orchestrate needs ({error}); "
            f"Orchestrate knows {known_releases()}, so install one of those, or a newer Orchestrate"
        ) from error
