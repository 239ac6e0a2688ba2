"""Warning a user, once, whose calls keep costing a compile or a replay."""

import traceback

from ..acquire.request import Request
from ..guards import origins
from ..outcome import Outcome
from ..timing.log import logger

_EXECUTABLES_BEFORE_ADVICE = 8
_REPLAYS_BEFORE_ADVICE = 32


class Advice:
    """For the calls of one module."""

    def __init__(self) -> None:
        self._shapes: dict[str, dict[str, dict[str, list[int | str]]]] = {}  # By recipe, executable and input.
        self._replays = 0

    def note(self, request: Request, outcome: Outcome | None) -> None:
        """Call this whenever a call has found no binding. With no `outcome`, it has cost only a replay."""
        model, call = type(request.model).__name__, request.call
        if not outcome:
            self._replays += 1
            if self._replays == _REPLAYS_BEFORE_ADVICE:
                what = _listed(request.changes.names(call)) or "an attribute or a global"
                _warn(f"{what} of {model} keeps changing, which costs a replay each time")
            return
        seen = self._shapes.setdefault(request.recipe, {})
        if len(seen) == _EXECUTABLES_BEFORE_ADVICE:
            return
        seen[outcome.key] = shapes = dict(zip(call.names, call.shapes, strict=True))
        if len(seen) < _EXECUTABLES_BEFORE_ADVICE:
            return
        if values := _listed(request.changes.names(call)):
            advice = f"it needs the very value of {values}, so pass that as a tensor"
        elif not (inputs := [name for name in shapes if any(each[name] != shapes[name] for each in seen.values())]):
            advice = "an attribute or a global that it uses keeps changing, so keep that in a tensor"
        elif request.config.frees_axes == "never":
            advice = f"the shape of {_listed(inputs)} keeps changing, and dynamic=False keeps its axes from being free"
        else:
            advice = f"it needs the very shape of {_listed(inputs)}, so pad that to a few sizes"
        _warn(f"{model} has needed {len(seen)} executables; {advice}")


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:3])


def _warn(message: str) -> None:
    """Name the user's own call, which may lie outside a library's frames."""
    stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(None) if origins.is_users(frame.f_code)]
    own = [(code, line) for code, line in stack if not origins.is_installed(code)]
    place = next((f"{code.co_filename}:{line}: " for code, line in own + stack), "")
    logger.warning("%s%s", place, message)
