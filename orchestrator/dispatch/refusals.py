"""What follows when an executable refuses its data, such as a label that is out of range. It has changed nothing."""

import functools
from collections.abc import Callable
from typing import Any

from ..errors import IndexOutOfRange, RunError
from .binding import Binding


def after_refusal(refusal: RunError, binding: Binding, run_plainly: Callable[[], Any]) -> Any:
    """Run the plain model, if the forward may catch the error or eager's error would be of another class.

    Otherwise the plain model would only change its buffers before failing, and on a GPU a bad index would end the
    process's use of the device.
    """
    changes_state = binding.executable.mutated or binding.plan.assignments
    if not binding.may_catch_errors() and (changes_state or isinstance(refusal, IndexOutOfRange)):
        raise refusal
    try:
        return run_plainly()
    except Exception as error:
        if isinstance(refusal, type(error)):
            raise refusal from None
        if type(error).__module__.partition(".")[0] not in ("builtins", "torch"):
            raise error from error.__cause__  # The forward has put an error of its own in place of torch's.
        kinds: Any = type(refusal), type(error)
        raise _both(*kinds)(*error.args).with_traceback(error.__traceback__) from None


@functools.cache
def _both(ours: Any, eagers: Any) -> Any:
    """A class that handlers of either will catch. Pickled, an instance becomes eager's."""
    return type(eagers.__name__, (ours, eagers), {"__reduce__": lambda error: (eagers, error.args)})
