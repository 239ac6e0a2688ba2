"""Tracing: each ATen call is run on fake tensors and written into a `Graph`.

Every real tensor that turns up has a fake twin. A weight's twin is an input of the graph, so the executable holds no
weights. Unlike torch's own tracers, this one patches no module class and swaps no weight, and so disturbs no thread.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat import private, recurrence, tracing
from ...compat.operators import DispatchMode
from ...compat.tracing import storage_of
from ...notation import name_of
from ..graph import Graph, Input, Operation, encode_constant, flatten
from ..symbols import Symbols
from . import checkpoints, operators, recurrent
from .picks import Picks
from .value_checks import ValueChecks
from .windows import Windows

aten = torch.ops.aten
_PLAIN = (type(None), bool, int, float, str)


class Untraceable(Exception):
    """The forward does something that no executable can. The message goes on from "cannot be traced: "."""


class Mark(NamedTuple):
    """How far a trace had come at some moment."""

    faults: Any
    draws: int
    writes: int


class Tracer(DispatchMode):
    def __init__(self, hints: Sequence[int], device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.symbols = Symbols(hints, device)
        self.faults = ValueChecks(self.emit)
        self.picks = Picks(self)
        self.windows = Windows(self)
        self.captured: list[Tensor] = []
        """The real tensors that are inputs of the graph, in order."""
        self.sources: list[Tensor] = []
        """The fake tensors that stand for the call's inputs and for those."""
        self.doubt: str | None = None
        """Why a replay could not vouch for this graph, so that every process must trace it."""
        self.checkpoint = 0
        """The number of the activation checkpoint in progress, or 0."""
        self.checkpoint_count = 0
        self._inputs: dict[str, list[Input]] = {"source": [], "state": [], "constant": [], "tangent": []}
        self._constants: list[str] = []
        self._operations: list[Operation] = []
        self._names: dict[int, str] = {}
        self._fakes: dict[str, Tensor] = {}
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}
        self._values: dict[int, Tensor] = {}  # The real tensor for each twin of a constant.
        self._writes: list[int] = []  # Storages written with what only the executable will know.
        self._strided: set[int] = set()  # Storages that `as_strided` may read past a tensor's own elements.
        self._draws = 0  # The operations so far that draw random numbers.
        self._default_dtype = torch.get_default_dtype()
        self._inside = self._recurs = False
        self._contexts: list[contextlib.ExitStack] = []

    def start(self) -> None:
        self._contexts.append(stack := contextlib.ExitStack())
        stack.enter_context(self.symbols.oblivious())
        stack.enter_context(self.symbols.inside(None))
        stack.enter_context(tracing.faking(self.symbols.fake_mode))
        stack.enter_context(checkpoints.inlined(self))
        # A GPU's backward would run on a thread of autograd's, where neither the tracker nor our patches follow.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(self)

    def stop(self) -> None:
        self._contexts.pop().close()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        """Calls in here are real."""
        return tracing.without_dispatch_modes()

    @contextlib.contextmanager
    def inside_a_call(self, name: str, follow: bool = False) -> Iterator[None]:
        """ATen calls in here are accounted for. The Python that torch runs for them is not the model's to follow."""
        was_inside, tracker = self._inside, sys.gettrace()
        self._inside = True
        if not follow:
            sys.settrace(None)
        try:
            with contextlib.nullcontext() if was_inside else self.symbols.inside(name):
                yield
        finally:
            self._inside = was_inside
            sys.settrace(tracker)

    def input(
        self, tensor: Tensor, shape: Sequence[int | str], exact: bool, strides: Sequence[int | str] | None = None
    ) -> Tensor:
        """A new source like `tensor`. Without `strides` it has `tensor`'s own if `exact`, and else is contiguous."""
        if strides is None and exact and not tensor.is_contiguous():
            strides = tensor.stride()
        fake = self.declare("source", shape, tensor.dtype, tensor.device, None if strides is None else [*strides])
        self.sources.append(fake.requires_grad_(tensor.requires_grad))
        return fake

    def declare(
        self, group: str, shape: Sequence[Any], dtype: torch.dtype, device: torch.device, strides: Any = None
    ) -> Tensor:
        """A new input of the graph."""
        self._require_own(device)
        kind = self.symbols.device.type if device.type == "meta" else device.type
        description = Input(f"{group}{len(self._inputs[group])}", [*shape], strides, name_of(dtype), kind)
        self._inputs[group].append(description)
        with self.paused(), private.without_function_modes(), torch.inference_mode(False):
            return self._bind(self.symbols.tensor(description), description.name)

    def twin(self, tensor: Tensor) -> Tensor:
        if self.is_fake(tensor):
            return tensor
        if id(tensor) not in self._twins:
            self.captured.append(tensor)
            self._twins[id(tensor)] = tensor, self.input(tensor, tensor.shape, exact=True)
        return self._twins[id(tensor)][1]

    def look_alike(self, tensor: Tensor) -> Tensor:
        """A tensor that answers questions about shape and device as the executable's will."""
        if id(tensor) in self._twins:
            return self.twin(tensor)
        if tensor.is_meta:
            with self.paused(), self.symbols.fake_mode:
                return torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self.symbols.device
                )
        return tensor

    def is_fake(self, tensor: Tensor) -> bool:
        return isinstance(tensor, tracing.FakeTensor)

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether `tensor` is real, was made in the forward, and holds what its twin will."""
        return id(tensor) in self._twins and self._has_value(self.twin(tensor))

    def is_computed(self, tensor: Tensor) -> bool:
        if id(tensor) in self._twins:
            return id(self.twin(tensor)) in self._values and not self.is_constant(tensor)
        return self.is_fake(tensor)

    def check_function_arguments(self, tensors: list[Tensor]) -> None:
        """`Function.apply` is no torch call, so it links its result to the real tensor, not to the twin."""
        for tensor in tensors:
            if not self.is_fake(tensor) and self.is_computed(tensor) and self.twin(tensor).requires_grad:
                raise Untraceable("an autograd.Function is given a constant that was changed in place; pass a clone")

    def check_labels(self, labels: Tensor, count: Any) -> None:
        with self.paused(), self.symbols.fake_mode:
            self.faults.index("one_hot", labels, count)

    def size_text(self, size: Any) -> str:
        return str(self.symbols.size(size))

    def layout_of(self, tensor: Tensor) -> tuple[list[Any], list[Any]]:
        fake = self.twin(tensor)
        return self.in_words(fake.shape, fake.stride())

    def in_words(self, shape: Sequence[Any], strides: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return [*map(self.symbols.size, shape)], [*map(self.symbols.size, strides)]

    def name_of(self, fake: Tensor) -> str:
        return self._names[id(fake)]

    def source_index(self, fake: Tensor) -> int | None:
        name = self.name_of(fake)
        return int(name.removeprefix("source")) if name.startswith("source") else None

    def mark(self) -> Mark:
        return Mark(self.faults.state(), self._draws, len(self._writes))

    def drew_since(self, mark: Mark) -> bool:
        return self._draws > mark.draws

    def pair_constants(self, reals: list[Tensor], fakes: list[Tensor], mark: Mark) -> None:
        """The calls since `mark` were really run too, and gave `reals`. Without `fakes`, the values are spelt out."""
        del self._writes[mark.writes :]
        self.faults.forget_since(mark.faults)
        for index, real in enumerate(reals):
            if id(real) not in self._twins:
                with self.paused(), self.symbols.fake_mode:
                    fake = fakes[index] if fakes else self.spell_out(real)
                self._twins[id(real)] = real, fake
                self._values[id(fake)] = real

    def catch_up(self, real: Tensor) -> None:
        """Give a constant's twin the values that the constant was given by a call which could not be traced."""
        with self.paused(), self.symbols.fake_mode:
            self.emit(aten.copy_.default, self.twin(real), self.spell_out(real))
        self._writes.pop()

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """One of the forward's torch calls, on fake tensors."""
        if recurrent.is_stack(function, args):
            return recurrent.layer_by_layer(function, args)
        return self.picks.call(function, args, kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_accounted_for = self._inside
        with private.without_function_modes():
            if func.namespace in ("prim", "profiler"):
                return func(*args, **kwargs)
            with self.inside_a_call(func.__name__):
                if not is_accounted_for:
                    if func is aten.lift_fresh.default or func.overloadpacket is aten.empty:
                        with self.paused():  # From torch.from_numpy or torch.FloatTensor. It will be captured.
                            return func(*args, **kwargs)
                    self.doubt = f"it calls {func} from outside torch's Python functions"
                return self._dispatch(func, args, kwargs)

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten.lift_fresh.default and not self.is_fake(args[0]):
            return self.spell_out(args[0])
        if torch.is_inference_mode_enabled():  # There, composite operators arrive whole.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        args, kwargs = tracing.tree_map_only(Tensor, self.twin, ([*args], kwargs))
        if func is aten._local_scalar_dense.default and self._has_value(args[0]):
            with self.paused():
                return self._values[id(args[0])].item()
        if func.overloadpacket in (aten.as_strided, aten.as_strided_, aten.as_strided_scatter):
            self._strided.add(storage_of(args[0]))
        if torch.Tag.inplace_view in func.tags and self.source_index(args[0]) is not None:
            raise Untraceable(f"it changes the shape of an input or a weight in place, with {func}")
        if torch.get_default_dtype() is not self._default_dtype:
            raise Untraceable("it changes the default dtype")
        return operators.emit_faithfully(self, func, args, kwargs)

    def emit(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        """Add one operation. The tracer itself must not be listening."""
        draws = torch.Tag.nondeterministic_seeded in operator.tags
        self._draws += draws
        encoded = self._encode([*args]), {key: self._encode(value) for key, value in kwargs.items()}
        result = operator(*args, **kwargs)
        self._writes += map(storage_of, operators.written(operator, args, kwargs))
        names: list[str | None] = []
        for item in flatten(result):
            is_new = isinstance(item, Tensor) and id(item) not in self._names
            if is_new:
                self._require_own(item.device)
            names.append(self.name_of(self._bind(item, f"t{len(self._fakes)}")) if is_new else None)
        declaration = ""
        self._recurs |= operator.namespace == recurrence.NAMESPACE
        if operator.namespace not in ("aten", recurrence.NAMESPACE):
            results = [(item.dtype, *self.layout_of(item)) for item in flatten(result) if isinstance(item, Tensor)]
            declaration = f"{tracing.schema_of(operator)} {operator.tags} {results}"
        self._operations.append(Operation(str(operator), *encoded, names, 0 if draws else self.checkpoint, declaration))
        return result

    def finish(self, returned: list[Tensor], extras: dict[str, Any]) -> Graph:
        inputs = [*self._inputs["source"], *self._inputs["state"], *self._inputs["constant"]]
        indices = {description.name: index for index, description in enumerate(inputs)}
        owners = {storage_of(self._fakes[name]): name for name in indices}
        written = {owners[storage] for storage in self._writes if storage in owners}
        names = [*map(self.name_of, returned)]
        outputs = [name for name in names if name not in indices]
        if self.faults.code is not None:
            outputs.append(self.name_of(self.faults.code))
        shared = dict(owners)
        storages = [shared.setdefault(storage_of(self._fakes[name]), name) for name in outputs]
        exposed = {*written, *names, *storages, *map(owners.get, self._strided)}
        views = [
            (position, indices[owner], *self._place_within(self._fakes[name], self._fakes[owner]))
            for position, (name, owner) in enumerate(zip(outputs, storages, strict=True))
            if owner in written
        ]
        extras = extras | ({"views": views} if views else {})
        extras = extras | ({"recurs": True} if self._recurs else {})
        extras = extras | ({"asserts_faults": True} if self.faults.can_wait() else {})
        return Graph(
            inputs=inputs,
            constants=self._constants,
            operations=self._operations,
            outputs=outputs,
            returns=[outputs.index(name) if name in outputs else len(outputs) + indices[name] for name in names],
            storages=storages,
            mutated=[index for name, index in indices.items() if name in written],
            exposed=[index for name, index in indices.items() if name in exposed],
            faults=self.faults.messages,
            conditions=self.symbols.conditions(),
            default_dtype=name_of(self._default_dtype),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            extras=extras | ({"tangents": self._inputs["tangent"]} if self._inputs["tangent"] else {}),
            rounds_products=private.onednn_rounds_products(),
        )

    def _require_own(self, device: torch.device) -> None:
        """The graph holds no device's index, so its executable would put the tensor on its own GPU."""
        if device.type == "cuda" and device != self.symbols.device:
            raise Untraceable(f"it uses {device}, and its inputs and weights are on {self.symbols.device}")

    def _place_within(self, view: Tensor, base: Tensor) -> tuple[list[Any], list[Any], Any]:
        if view.dtype != base.dtype or view.is_conj() or view.is_neg():
            raise Untraceable("it changes a tensor in place, and returns that memory as another type")
        return *self.layout_of(view), self.symbols.size(view.storage_offset())

    def _has_value(self, fake: Tensor) -> bool:
        return id(fake) in self._values and storage_of(fake) not in self._writes

    def _bind(self, fake: Tensor, name: str) -> Tensor:
        self._names[id(fake)] = name
        self._fakes[name] = fake
        return fake

    def spell_out(self, real: Tensor) -> Tensor:
        """A twin whose value is part of the graph."""
        with self.paused():
            content = real.item() if real.dim() == 0 else encode_constant(real) if real.numel() else 0
        if not isinstance(content, str):
            fake = self.emit(aten.full.default, [*real.shape], content, dtype=real.dtype, device=real.device)
        else:
            self._constants.append(content)
            fake = self.emit(aten.clone.default, self.declare("constant", real.shape, real.dtype, real.device))
        self._values[id(fake)] = real
        return fake  # type: ignore[no-any-return]

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self._names:
                raise Untraceable("it uses a tensor that was computed on another thread or in an earlier trace")
            return {"tensor": self.name_of(value)}
        if isinstance(value, (list, tuple)):
            return [*map(self._encode, value)]
        if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            return {"size": self.size_text(value)}
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
            return {"torch": name_of(value)}
        if isinstance(value, torch.device):
            return {"device": value.type}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if not isinstance(value, _PLAIN):
            raise Untraceable(f"it hands torch a {type(value).__name__}, which an executable cannot hold")
        return value
