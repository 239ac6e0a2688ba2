"""Pausing Python's collector of cycles."""

import contextlib
import gc

from .floors import Floor

# A threshold that is never reached pauses it, and leaves `gc.enable` and `gc.disable` to the user.
_threshold = Floor(lambda: gc.get_threshold()[0], gc.set_threshold)
_OUT_OF_REACH = 100_000_007


def paused() -> contextlib.AbstractContextManager[object]:
    """Where thousands of objects are made and kept, as in an import, it would visit each several times for nothing."""
    return _threshold.at_least(_OUT_OF_REACH)
