"""Building one library from many cases, below the check, and comparing each case with eager on each kind of values."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator import compiler
from orchestrator.acquire.check import compare
from orchestrator.acquire.executable import Executable
from orchestrator.arguments import tree
from orchestrator.cache import targets
from orchestrator.cache.store import Cache, Entry
from orchestrator.compiler.build import entry
from orchestrator.compiler.build.inductor import Site
from orchestrator.compiler.trace import gradients, recurrent
from orchestrator.compiler.trace.tracer import Tracer
from orchestrator.notation import first_broken

CPU = torch.device("cpu")
Results = dict[str, Tensor]
_OTHER_SIZES = {"size 1": 1, "size 19": 19}


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    calls: dict[str, list[Tensor]]
    """Its arguments for each kind of values. Those under "plain" are traced, and eager accepts them."""
    is_free: bool = False
    """Whether the first axis is free, in each argument where it is as long as in the first."""


class Verdict(NamedTuple):
    status: str
    """One of "right", "passed over", "refused" (it cannot be traced), "unbuilt", "fails" (with an error that eager
    lacks), "wrong" and "signal"."""
    detail: str = ""


def judge(cases: Sequence[Case]) -> list[Verdict]:
    """It raises if the library cannot be built or called, since that does not say which case is to blame."""
    library = _Library(cases)
    verdicts: dict[int, Verdict] = {}
    plain = {index: case.calls["plain"] for index, case in enumerate(cases)}
    kinds = dict.fromkeys(kind for case in cases for kind in case.calls)
    for kind in [*kinds, *_OTHER_SIZES]:
        size = _OTHER_SIZES.get(kind)
        wanted = {index: library.at_size(index, size) if size else cases[index].calls.get(kind) for index in plain}
        if not any(wanted.values()):
            continue
        calls = {index: call for index, call in wanted.items() if call}
        refused = {index for index, call in calls.items() if _raises(_by_eager, cases[index], call)}
        for index in refused:
            if not _raises(library.run, plain | {index: calls[index]}):
                verdicts.setdefault(index, Verdict("wrong", f"{kind}: eager raises and the library does not"))
        calls = {index: call for index, call in calls.items() if index not in refused}
        if kind != "plain" and _raises(library.run, plain | calls):
            for index in [*calls]:
                if error := _raises(library.run, plain | {index: calls[index]}):
                    verdicts.setdefault(index, Verdict("fails", f"{kind}: {error}"))
                    del calls[index]
        found = library.run(plain | calls)
        torch.manual_seed(0)
        expected = {index: _by_eager(cases[index], call) for index, call in (plain | calls).items()}
        for index, call in calls.items():
            if kind == "infinity":  # Whether a sum of infinities ends as one or as NaN depends on the formula.
                found[index], expected[index] = map(_with_nan_for_infinity, (found[index], expected[index]))
            if difference := _difference(cases[index], call, found[index], expected[index]):
                verdicts.setdefault(index, Verdict("wrong", f"{kind}: {difference}"))
    return [verdicts.get(index, Verdict("right")) for index in range(len(cases))]


class _RecurrentLayers(torch.overrides.TorchFunctionMode):
    """Has them traced as a model's are, and not by torch's own formulas."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if recurrent.is_stack(function, args):
            return recurrent.layer_by_layer(function, args)
        return function(*args, **(kwargs or {}))


class Trace:
    """The cases, one after another, as one graph."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self.symbols = {index: at for at, index in enumerate(i for i, case in enumerate(cases) if case.is_free)}
        """The number of the free size of each case that has one."""
        self.hints = [len(cases[index].calls["plain"][0]) for index in self.symbols]
        self.shapes = [_shapes(case, self.symbols.get(index)) for index, case in enumerate(cases)]
        self.spans: list[slice] = []
        """Where each case's results lie among the graph's."""
        tracer = Tracer(self.hints, CPU)
        returned: list[Tensor] = []
        fakes = [
            [tracer.input(*pair, False) for pair in zip(case.calls["plain"], shapes, strict=True)]
            for case, shapes in zip(cases, self.shapes, strict=True)
        ]
        with compiler.exclusive(), tracer.running(), tracer.inside_a_call("sweep"):
            for case, arguments in zip(cases, fakes, strict=True):
                with _RecurrentLayers():
                    result = case.function(*arguments)
                tensors = [*map(tracer.twin, _tensors_in(result))]
                self.spans.append(slice(len(returned), len(returned) + len(tensors)))
                returned += tensors
            self.graph = tracer.finish(returned, gradients.trace_backward(tracer, returned))
        if {"gradients", "views"} <= self.graph.extras.keys():  # Autograd would follow a view of a written argument.
            gradients.require_no_views_of_inputs(self.graph)
        self.captured = tracer.captured


def _shapes(case: Case, symbol: int | None) -> list[list[Any]]:
    tensors = case.calls["plain"]
    free = case.is_free and tensors[0].shape[:1]
    return [[f"s{symbol}", *tensor.shape[1:]] if tensor.shape[:1] == free else [*tensor.shape] for tensor in tensors]


class _Library:
    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases, self._trace = cases, Trace(cases)
        cache = Cache()
        site = Site(cache, targets.resolve("native", targets.this_host()), CPU, {})
        with compiler.exclusive(), cache.scratch() as folder:
            details = entry.build(self._trace.graph, self._trace.hints, site, folder)
            details = details._replace(
                inputs=[(each.name, each.dtype, each.shape) for each in self._trace.graph.inputs]
            )
            built = Entry(os.urandom(16).hex(), folder, site.target, 0, {}, details._asdict())
            self._executable = Executable(built, CPU, targets.this_host())

    def at_size(self, index: int, size: int) -> list[Tensor] | None:
        """The case's arguments with the free axis cut or repeated to `size`, if the library claims to serve that."""
        symbol = self._trace.symbols.get(index)
        sizes = [size if at == symbol else hint for at, hint in enumerate(self._trace.hints)]
        if symbol is None or first_broken(self._executable.details.conditions, sizes):
            return None
        rows = torch.arange(size) % self._trace.hints[symbol]
        return [
            tensor.detach()[rows].requires_grad_(tensor.requires_grad) if shape[:1] == [f"s{symbol}"] else tensor
            for tensor, shape in zip(self._cases[index].calls["plain"], self._trace.shapes[index], strict=True)
        ]

    def run(self, calls: dict[int, list[Tensor]]) -> dict[int, Results]:
        arguments = [_copies(calls[index]) for index in range(len(self._cases))]
        torch.manual_seed(0)
        flat = [tensor for tensors in arguments for tensor in tensors]
        returned = self._executable([*flat, *self._trace.captured, *self._executable.constants])
        _backward(returned, self._trace.spans)
        return {index: _results(returned[span], arguments[index]) for index, span in enumerate(self._trace.spans)}


def eager_accepts(case: Case) -> bool:
    return not _raises(_by_eager, case, case.calls["plain"])


def _by_eager(case: Case, call: list[Tensor]) -> Results:
    arguments = _copies(call)
    returned = _tensors_in(case.function(*arguments))
    _backward(returned, [slice(None)])
    return _results(returned, arguments)


def _tensors_in(result: Any) -> list[Tensor]:
    """With each repeat, since eager and a trace need not agree on which of them are one object."""
    leaves = tree.Leaves()
    return [leaves.tensors[part] for _, part in tree.walk(leaves.outline(result), "") if type(part) is int]


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    contiguous = torch.contiguous_format
    return [t.detach().clone(memory_format=contiguous).requires_grad_(t.requires_grad) for t in tensors]


def _backward(returned: Sequence[Tensor], spans: Sequence[slice]) -> None:
    if outputs := [tensor for span in spans for tensor in returned[span] if tensor.requires_grad]:
        tangents = [(torch.arange(t.numel()) % 7 * 0.25 - 0.625).view(t.shape).to(t.dtype) for t in outputs]
        torch.autograd.backward(outputs, tangents)


def _results(returned: Sequence[Tensor], arguments: Sequence[Tensor]) -> Results:
    results = {f"result {index}": tensor.detach() for index, tensor in enumerate(returned)}
    for index, tensor in enumerate(arguments):
        results[f"argument {index}"] = tensor.detach()
        if tensor.requires_grad:
            results[f"gradient {index}"] = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
    return results


def _difference(case: Case, call: list[Tensor], found: Results, expected: Results) -> str | None:
    for name in expected:
        if _aliases(found, name) - _aliases(expected, name):
            return f"{name} shares memory with an argument, and eager's does not"
        if compare.is_close(found[name], expected[name]) or _is_rounding(case, call, name, found, expected):
            continue
        if not _is_running_mean_of_terms_that_cancel(case, call, name, found[name], expected[name]):
            return f"{name} {compare.describe(found[name], expected[name])}"
    return None


def _with_nan_for_infinity(results: Results) -> Results:
    return {name: t.where(t.isfinite(), torch.nan) if t.is_floating_point() else t for name, t in results.items()}


def _aliases(results: Results, name: str) -> set[str]:
    address = results[name].numel() and name.startswith("result") and results[name].untyped_storage().data_ptr()
    return {n for n, t in results.items() if address and "argument" in n and t.untyped_storage().data_ptr() == address}


def _is_rounding(case: Case, call: list[Tensor], name: str, found: Results, expected: Results) -> bool:
    """Whether the library is about as near to a run in float64 as eager is."""
    if not compare.is_inexact(expected[name]) or not compare.has_same_form(found[name], expected[name]):
        return False
    wide = [t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in call]
    with contextlib.suppress(Exception):
        state = torch.get_rng_state()
        exact = compare.as_real(_by_eager(case, wide)[name]).double()
        if not torch.equal(state, torch.get_rng_state()):  # It has drawn other numbers, so it would excuse any result.
            return False
        ours, eagers = (compare.as_real(side[name]).double() for side in (found, expected))
        wrong = compare.outliers(found[name], expected[name]) & compare.outliers(ours.float(), exact.float())
        return bool((ours - exact)[wrong].norm() <= 4 * (eagers - exact).nan_to_num(0, 0, 0).norm())
    return False


def _is_running_mean_of_terms_that_cancel(
    case: Case, call: list[Tensor], name: str, ours: Tensor, eagers: Tensor
) -> bool:
    """Eager sums a batch in float64 and a library in float32, so the last bit of the largest term may remain."""
    if "batch_norm" not in case.name or not name.startswith("argument") or not compare.has_same_form(ours, eagers):
        return False
    return bool((ours - eagers).abs().max() <= torch.finfo(torch.float32).eps * call[0].abs().max() < torch.inf)


def _raises(function: Callable[..., Any], *args: Any) -> str | None:
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None
