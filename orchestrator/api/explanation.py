"""`orchestrator.explain`: which parts of a compiled model are executables, and why the others run plainly."""

from dataclasses import dataclass
from typing import Literal

from ..dispatch.part import Part
from ..errors import UsageError
from .module import CompiledForward


@dataclass(frozen=True)
class PartReport:
    name: str
    """The module's name in the model. It is empty for the model itself."""
    type: str
    status: Literal["compiled", "pending", "plain", "not called"]
    """A module that is compiled for some calls and plain for others is "plain", and has keys too."""
    keys: list[str]
    """Of its executables."""
    reasons: list[str]
    """The line at which its forward cannot be compiled, and why."""
    notes: list[str]
    """How its executables were checked, and why it must be traced in every process, if it must."""


@dataclass(frozen=True, repr=False)
class Explanation:
    """It prints as a line for each part."""

    parts: list[PartReport]
    share: float
    """Of the time of the calls so far, the share that was spent in executables."""

    def lines(self) -> list[str]:
        lines = []
        for part in self.parts:
            entries = f" ({', '.join(key[:6] for key in part.keys)})" if part.keys else ""
            facts = "; ".join([f"{part.status}{entries}", *part.reasons, *part.notes])
            lines.append(f"{part.name or 'the model'} ({part.type}): {facts}")
        return [*lines, f"{self.share:.0%} of the work is compiled"]

    def __repr__(self) -> str:
        return "\n".join(self.lines())


def explain(fast: CompiledForward) -> Explanation:
    """What has become of each part of `fast`, in the calls so far. It runs and compiles nothing."""
    if not isinstance(fast, CompiledForward):
        raise UsageError(f"explain takes what orchestrator.compile returns, and this is a {type(fast).__name__}")
    split = fast._orchestrate_split
    order = {id(module): index for index, module in enumerate(split.root.engine.model.modules())}
    children = [part for identity, part in sorted(split.parts.items(), key=lambda item: order.get(item[0], 0))]
    root = _report(split.root)
    if any(part.fallbacks for part in (split.root, *children)):
        share = sum(part.seconds for part in (split.root, *children)) / split.seconds if split.seconds > 0 else 0.0
    else:  # Any children were called by one of the model's other methods.
        share = float(any(part.engine.has_bindings() for part in (split.root, *children)) and root.status != "pending")
    return Explanation(
        [root, *(each for each in map(_report, children) if each.status != "not called")], min(share, 1.0)
    )


def _report(part: Part) -> PartReport:
    bindings = part.engine.bindings()
    executables = {binding.executable.key: binding.executable for binding in bindings}
    notes = [f"traced in every process, since {binding.doubt}" for binding in bindings if binding.doubt]
    for details in (executable.details for executable in executables.values()):
        notes += [details.check] * bool(details.check)
        notes += [f"built with caution: {details.caution}"] * (details.caution not in ("", "none"))
    status: Literal["compiled", "pending", "plain", "not called"] = "plain" if part.fallbacks else "not called"
    if part.has_only_plain_hooks():
        notes.insert(0, "its hooks run plainly")
    if bindings and (not part.fallbacks or part.has_only_plain_hooks()):
        status = "pending" if any(each.is_promise for each in executables.values()) else "compiled"
    reasons = [*dict.fromkeys(fallback.reason for fallback in part.fallbacks.values())]
    return PartReport(
        part.name, type(part.engine.model).__name__, status, [*executables], reasons, [*dict.fromkeys(notes)]
    )
