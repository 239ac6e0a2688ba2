"""Cases from torch's own catalogues of operators (`op_db`) and of modules (`module_db`)."""

import random
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.testing._internal import common_methods_invocations as operators
from torch.testing._internal import common_utils
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo
from torch.utils import _pytree as pytree

from .library import Case, eager_accepts
from .values import awkward

_UNDEFINED = re.compile("empty|resize|sparse|jiterator|_unsafe_masked|_segment_reduce.offsets")
"""These return undefined memory or tensors that no executable takes, or leave it to their caller to check indices."""
_FRAGILE = re.compile("linalg|polynomial|svd|cholesky|^lu|qr|pinverse|pca|matrix_exp|polygamma|igamma|zeta|grid_sampl")
"""Eager itself can hang or crash in these on values that are huge or not finite."""
_TRUSTING = re.compile("lu_unpack|_segment_reduce")
"""Eager itself corrupts the heap in these if the sizes of their arguments do not match."""
_MOST_ELEMENTS = 3000

# The catalogue reseeds before each random operator, which no executable does. The sweep seeds both sides itself.
operators.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
# It also reseeds every kind of device before each of its samples, which takes longer than to make them.
common_utils.set_rng_seed = torch.default_generator.manual_seed


class Choice(NamedTuple):
    pattern: str
    dtype: torch.dtype
    samples: int
    """How many of each entry's samples to take."""
    seed: int
    gradients: bool
    is_free: bool
    is_strided: bool
    is_uneven: bool


def operator_cases(choice: Choice) -> Iterator[Case]:
    for entry in operators.op_db:
        name = f"{entry.name}.{entry.variant_test_name}".strip(".")
        if (
            re.fullmatch(choice.pattern, name)
            and not _UNDEFINED.search(name)
            and not (choice.is_uneven and _TRUSTING.search(name))
            and entry.supports_dtype(choice.dtype, "cpu")
        ):
            samples = entry.sample_inputs("cpu", choice.dtype, choice.gradients and entry.supports_autograd)
            calls = [(entry.op, (sample.input, *sample.args), sample.kwargs) for sample in samples]
            yield from _cases(name, calls, choice, is_binary=isinstance(entry, BinaryUfuncInfo))


def module_cases(choice: Choice) -> Iterator[Case]:
    """The catalogue lists no module for integers, and few for 16 bits, though eager runs most of them in those."""
    for entry in module_db if choice.dtype.is_floating_point else ():
        if not re.fullmatch(choice.pattern, entry.name) or entry.is_lazy:
            continue
        calls = []
        for sample in entry.module_inputs_func(entry, "cpu", choice.dtype, choice.gradients, choice.gradients):
            if sample.forward_input:
                made = sample.constructor_input
                module = entry.module_cls(*made.args, **made.kwargs).to(choice.dtype).train(choice.gradients)
                state = dict(module.requires_grad_(choice.gradients).state_dict(keep_vars=True))
                calls.append((_with_state(module), (sample.forward_input.args, state), sample.forward_input.kwargs))
        yield from _cases(entry.name, calls, choice)


def _with_state(module: torch.nn.Module) -> Callable[..., Any]:
    return lambda args, state, **kwargs: torch.func.functional_call(module, state, tuple(args), kwargs)


def _cases(name: str, calls: list[Any], choice: Choice, is_binary: bool = False) -> Iterator[Case]:
    """A seeded choice among the calls, another for each dtype. Those large enough to be vectorised come first."""
    numbered = [(number, call, _tensors(call)) for number, call in enumerate(calls)]
    random.Random(f"{name} {choice.dtype} {choice.is_free} {choice.seed}").shuffle(numbered)
    numbered.sort(key=lambda item: not item[2] or item[2][0].numel() < 9)
    taken = 0
    for number, (function, *arguments), tensors in numbered:
        if taken == choice.samples:
            return
        if any(t.layout != torch.strided or t.is_conj() or t.numel() > _MOST_ELEMENTS for t in tensors):
            continue
        is_free = choice.is_free and bool(tensors) and tensors[0].dim() > 0 and len(tensors[0]) > 1
        positions = [at for at, t in enumerate(tensors) if t.is_floating_point() or is_binary or not at]
        kinds = ["zeros", "ties", "tenths"] if _FRAGILE.search(name) else []
        call = _of_tensors(function, arguments)
        if choice.is_strided:
            if not tensors or tensors[0].dim() < 2:
                continue
            call, tensors = _with_axes_reordered(call, tensors)
        case = Case(f"{name}[{number}]", call, awkward(tensors, positions, kinds), is_free)
        if is_free == choice.is_free and eager_accepts(case):
            taken += 1
            yield from _with_one_argument_free(case) if choice.is_uneven else [case]


def _with_one_argument_free(case: Case) -> Iterator[Case]:
    """The free argument is moved to the front. Each other one gets a new first axis of size 1, and so stays fixed."""
    tensors = case.calls["plain"]
    for free, tensor in enumerate(tensors):
        if len(tensors) > 1 and tensor.dim() and len(tensor) > 1:

            def call(first: Tensor, *rest: Tensor, free: int = free) -> Any:
                others = [each[0] for each in rest]
                return case.function(*others[:free], first, *others[free:])

            fixed = [t.detach()[None].requires_grad_(t.requires_grad) for at, t in enumerate(tensors) if at != free]
            yield Case(f"{case.name} with argument {free} free", call, {"plain": [tensor, *fixed]}, True)


def _with_axes_reordered(call: Callable[..., Any], tensors: list[Tensor]) -> tuple[Callable[..., Any], list[Tensor]]:
    """The same call, where the first tensor is channels-last in memory, or transposed if it is a matrix."""
    axis = int(tensors[0].dim() > 2)
    stored = tensors[0].detach().movedim(axis, -1).contiguous().requires_grad_(tensors[0].requires_grad)
    return lambda first, *rest: call(first.movedim(-1, axis), *rest), [stored, *tensors[1:]]


def _tensors(call: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(call[1:]) if isinstance(leaf, Tensor)]


def _of_tensors(function: Callable[..., Any], arguments: Any) -> Callable[..., Any]:
    def call(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        args, kwargs = pytree.tree_map_only(Tensor, lambda _: next(remaining), arguments)
        return function(*args, **kwargs)

    return call
