"""The tasks behind `orchestrate explain` and `orchestrate verify`."""

import contextvars
import copy
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

import orchestrator
from orchestrator.api.module import CompiledModule
from orchestrator.arguments import tree
from orchestrator.cache.store import Cache
from orchestrator.details import Details
from orchestrator.example import Example
from orchestrator.job import Job, Work

from ..process.worker import Context
from .acquire import compiled, is_split
from .ends import at_ends
from .factory import build

_TOLERANCES = {torch.float16: 3e-2, torch.bfloat16: 3e-2}
_DEFAULT_TOLERANCE = 1e-4
# An attribute would not do, since a forward that keeps tensors in one cannot be compiled.
_taps: contextvars.ContextVar[dict[str, Tensor]] = contextvars.ContextVar("taps")


def explain(work: Work, context: Context) -> dict[str, Any]:
    return _look_up(build(work.job), work.job)


def verify(work: Work, context: Context) -> dict[str, Any]:
    job, tolerance = work.job, work.arguments["tolerance"]
    example = build(job)
    for name in work.arguments["modules"]:
        if name not in dict(example.model.named_modules(remove_duplicate=False)):
            raise orchestrator.UsageError(f"--modules names {name!r}, which is no layer of the model")
    found = _look_up(example, job)
    if not found["ok"]:
        return {
            "ok": False,
            "checks": [{"at": "example", "difference": None, "problem": f"not cached: {found['reason']}"}],
        }
    checks = [{"at": "example", **_compare(example, job, tolerance)}]
    # No one entry says which sizes a split model takes, so there the plain model is asked.
    entry = None if found["split"] else Cache().entry(found["key"])
    for name, args, kwargs in at_ends(example, job, [*Details.read(entry.details).conditions] if entry else []):
        variant = dataclasses.replace(example, args=tuple(args), kwargs=kwargs)
        if entry or _works_plainly(variant):
            checks.append({"at": name, **_compare(variant, job, tolerance)})
    if names := work.arguments["modules"]:
        checks.append({"at": "layers", **_compare_layers(example, job, names, tolerance)})
    return {"ok": not any(check["problem"] for check in checks), "checks": checks}


def _look_up(example: Example, job: Job) -> dict[str, Any]:
    fast = compiled(example, job, "error")
    try:
        with torch.set_grad_enabled(job.mode != "inference"):
            key = fast.prepare(*example.args, **example.kwargs).key
    except orchestrator.CacheMiss as miss:
        return {"ok": False, "key": None, "reason": miss.reason}
    found = {"ok": True, "key": key, "reason": None, "split": is_split(fast)}
    if isinstance(fast, CompiledModule):
        explanation = orchestrator.explain(fast)
        found |= dataclasses.asdict(explanation) | {"lines": explanation.lines()}
    return found


def _works_plainly(example: Example) -> bool:
    twin = copy.deepcopy(example)
    try:
        twin.model(*twin.args, **twin.kwargs)
    except Exception:
        return False
    return True


def _compare(example: Example, job: Job, tolerance: float | None) -> dict[str, Any]:
    """Each side runs on a copy, with the same seed. All that a call can change is compared."""
    sides = []
    for is_plain in (True, False):
        twin = copy.deepcopy(example)
        torch.manual_seed(0)
        with torch.set_grad_enabled(job.mode != "inference"):
            if not is_plain:
                run: Any = compiled(twin, job, "error")
            elif job.mode == "step":
                run = compiled(twin, job, "error").plain
            else:
                run = twin.model
            try:
                values = _named("output", run(*twin.args, **twin.kwargs))
            except orchestrator.CacheMiss as miss:
                return {"difference": None, "problem": f"not cached: {miss.reason}"}
            if differentiable := [
                tensor for tensor in values.values() if job.mode == "training" and tensor.requires_grad
            ]:
                torch.autograd.backward(differentiable, [*map(torch.randn_like, differentiable)])
                values |= _named("gradient", {name: weight.grad for name, weight in twin.model.named_parameters()})
        sides.append(values | _named("weight", twin.model.state_dict()) | _named("argument", [twin.args, twin.kwargs]))
    return _first_difference(sides, tolerance)


class _Tapped(nn.Module):
    """Returns the outputs of some of a model's layers, in the order in which they run."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model = model
        for name in names:
            model.get_submodule(name).register_forward_hook(functools.partial(_tap, name))

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        taps: dict[str, Tensor] = {}
        token = _taps.set(taps)
        try:
            self.model(*args, **kwargs)
        finally:
            _taps.reset(token)
        return taps


def _tap(name: str, module: nn.Module, args: Any, output: Any) -> None:
    taps = _taps.get()
    while any(tap == name or tap.startswith((f"{name}[", f"{name}.")) for tap in taps):
        name += " again"
    taps.update({path: tensor.clone() for path, tensor in _named(name, output).items()})


def _compare_layers(example: Example, job: Job, names: list[str], tolerance: float | None) -> dict[str, Any]:
    """An executable keeps no layer's output, so this builds one that returns them."""
    sides = []
    for is_plain in (True, False):
        twin = copy.deepcopy(example)
        tapped = _Tapped(twin.model, names)
        run = (
            tapped
            if is_plain
            else orchestrator.compile(tapped, on_miss="compile", target=job.target, options=job.options)
        )
        torch.manual_seed(0)
        with torch.no_grad():
            sides.append({f"layer {name}": tensor for name, tensor in run(*twin.args, **twin.kwargs).items()})
    return _first_difference(sides, tolerance)


def _named(name: str, value: Any) -> dict[str, Tensor]:
    leaves = tree.Leaves()
    return {path: leaves.tensors[part] for path, part in tree.walk(leaves.outline(value), name) if type(part) is int}


def _first_difference(sides: list[dict[str, Tensor]], tolerance: float | None) -> dict[str, Any]:
    expected, found = sides
    largest = 0.0
    for name in expected | found:
        forms = [
            f"{side[name].dtype} {[*side[name].shape]}" if name in side else "nothing" for side in (expected, found)
        ]
        if forms[0] != forms[1]:
            return {
                "difference": None,
                "problem": f"MISMATCH in {name}: eager gives {forms[0]}, the executable {forms[1]}",
            }
        difference = _difference(expected[name].detach(), found[name].detach())
        largest = max(largest, difference)
        allowed = _TOLERANCES.get(found[name].dtype, _DEFAULT_TOLERANCE) if tolerance is None else tolerance
        if difference > allowed * (found[name].is_floating_point() or found[name].is_complex()):
            return {"difference": difference, "problem": f"MISMATCH in {name}: it differs by {difference:.1e}"}
    return {"difference": largest, "problem": None}


def _difference(expected: Tensor, found: Tensor) -> float:
    """As a share of the largest value, or absolute where all are small. A NaN or infinity on one side counts 1."""
    differs = (expected != found) & ~(expected.isnan() & found.isnan())
    if not differs.any():
        return 0.0
    wide = torch.complex128 if expected.is_complex() else torch.float64
    scale = max(1.0, float(expected.to(wide).abs().nan_to_num(0, 0, 0).max()))
    return float(((expected[differs].to(wide) - found[differs].to(wide)).abs() / scale).nan_to_num(1, 1, 1).max())
