"""The inputs that a library is checked on: those of a real call, and seeded ones where these would hide a fault."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...arguments.layouts import extent_of
from ...capture.dry_run import DryRun
from ...compiler.graph import Graph, Input, all_inputs, symbols_in
from ...details import SHARED_SETTINGS
from ...notation import evaluate, first_broken
from ..autograd import with_strides
from ..executable import Executable
from ..request import Request, named_weights
from . import compare

# A model on the meta device, or in another process, may be far too large to be made up here.
_MOST_MADE_UP_ELEMENTS = 2**26
_SIZE_WITHOUT_A_CALL = 11
_GRADIENT_SCALE = 256
"""A step shows a gradient only in its sum with the weight, in whose rounding it would otherwise be lost."""
_TINY, _HUGE = 1e-2, 1e4


class RealCall(NamedTuple):
    """A call whose tensors all hold values."""

    request: Request
    run: DryRun


class Sample(NamedTuple):
    """No run changes these tensors: each works on `copies`."""

    tensors: list[Tensor]
    """One for each of the graph's inputs and tangents."""
    names: list[str]
    """What the user calls the first of them."""
    copied: list[int]
    """Those that are written, and those of the call's that a wrong library might write."""
    device: torch.device

    def copies(self) -> list[Tensor]:
        copied = {*self.copied}
        return [copy_of(tensor) if index in copied else tensor for index, tensor in enumerate(self.tensors)]


def copy_of(tensor: Tensor) -> Tensor:
    """With the same strides, even where elements overlap."""
    memory = tensor.as_strided([extent_of(tensor)], [1])
    return memory.clone().as_strided(tensor.shape, tensor.stride())


def real(executable: Executable, graph: Graph, device: torch.device, call: RealCall) -> Sample:
    """The call's tensors and the model's. An optimizer's state and the gradients of the outputs are seeded."""
    request, captured = call.request, call.run.interceptor.captured
    given = [tensor.detach() for tensor in (*request.call.inputs, *captured)]
    maker = _Maker(executable, graph, device, symbols_in(graph.inputs, given))
    tensors = [maker.laid_out(index, tensor) for index, tensor in enumerate(given)]
    tensors += [maker.make(index) for index in range(len(given), len(maker.inputs))]
    weight_names = {id(weight): name for name, weight in named_weights(request.model).items()}
    names = [*request.call.names, *(weight_names.get(id(tensor), "") for tensor in captured)]
    arguments = {*range(len(request.call.inputs))} - {*graph.exposed}
    return Sample(tensors, names, sorted({*graph.mutated, *arguments}), device)


def seeded(
    executable: Executable, graph: Graph, device: torch.device, real: Sample | None, is_mild: bool = False
) -> Sample | None:
    """A sample that shows what `real` cannot: at other free sizes, and with varied values for tensors that are uniform.

    None if `real` shows all that this would, or if there is too much to make up. A mild sample is for a model that
    has raised or given NaN: its floating-point arguments lie between 0 and 1, and no weight is huge or NaN.
    """
    conditions, argument_count = executable.details.conditions, len(executable.details.inputs)
    if real is None:
        count = len({size for item in graph.inputs for size in item.shape if str(size).isidentifier()})
        firsts = range(_SIZE_WITHOUT_A_CALL, 4 * _SIZE_WITHOUT_A_CALL)
        choices = ([first + step * at for at in range(count)] for step in (2, 0) for first in firsts)
        if (sizes := next((sizes for sizes in choices if not first_broken(conditions, sizes)), None)) is None:
            return None
        maker = _Maker(executable, graph, device, sizes, is_mild)
        if sum(math.prod(maker.shape(index)) for index in range(len(maker.inputs))) > _MOST_MADE_UP_ELEMENTS:
            return None
        return Sample([*map(maker.make, range(len(maker.inputs)))], [], graph.mutated, device)
    sizes = real_sizes = symbols_in(graph.inputs, real.tensors)
    for position, size in enumerate(real_sizes):
        other = [*sizes[:position], _another_size(size, sizes[:position]), *sizes[position + 1 :]]
        sizes = sizes if first_broken(conditions, other) else other
    sources = real.tensors[: len(real.names)]
    replaced = {
        index
        for index, tensor in enumerate(sources)
        if (index < argument_count or tensor.is_floating_point()) and _is_uniform(tensor)
    }
    if is_mild:
        floats = {index: tensor for index, tensor in enumerate(sources) if tensor.is_floating_point()}
        replaced |= {index for index, tensor in floats.items() if index < argument_count or _is_wild(tensor)}
    elif sizes == real_sizes and all(
        index >= argument_count and index not in graph.mutated and _hides_little(real.names[index], sources[index])
        for index in replaced
    ):
        return None
    maker = _Maker(executable, graph, device, sizes, is_mild)
    tensors = [
        maker.make(index) if index in replaced or not tensor.numel() else maker.resized(index, tensor)
        for index, tensor in enumerate(real.tensors)
    ]
    return real._replace(tensors=tensors)


def is_blank(call: RealCall) -> bool:
    """Whether its data is uniform, and not merely a mask beside it, so that nearly any fault could hide."""
    inputs = call.request.call.inputs
    uniform = [tensor for tensor in inputs if _is_uniform(tensor)]
    return len(uniform) == len(inputs) or any(tensor.is_floating_point() for tensor in uniform)


class _Maker:
    """Makes the tensor for the graph's input or tangent at an index, where the free sizes are `sizes`."""

    def __init__(
        self, executable: Executable, graph: Graph, device: torch.device, sizes: Sequence[int], is_mild: bool = False
    ) -> None:
        self.inputs = all_inputs(graph)
        self._argument_count = len(executable.details.inputs)
        self._constants = dict(enumerate(executable.constants, len(graph.inputs) - len(executable.constants)))
        self._device, self._sizes, self._is_mild = device, sizes, is_mild
        self._generator = torch.Generator().manual_seed(0)

    def shape(self, index: int) -> list[int]:
        return [evaluate(size, self._sizes) for size in self.inputs[index].shape]

    def laid_out(self, index: int, tensor: Tensor) -> Tensor:
        strides = self.inputs[index].strides
        return with_strides(tensor, [evaluate(s, self._sizes) for s in strides]) if strides else tensor.contiguous()

    def resized(self, index: int, tensor: Tensor) -> Tensor:
        """Its values, cut off or repeated, so that indices and the like stay valid."""
        for axis, size in enumerate(self.shape(index)):
            if size != tensor.shape[axis]:
                tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
        return self.laid_out(index, tensor)

    def make(self, index: int) -> Tensor:
        if index in self._constants:
            return self._constants[index]
        description = self.inputs[index]
        dtype = getattr(torch, description.dtype)
        values = self._values(description, self.shape(index), dtype, index < self._argument_count)
        return self.laid_out(index, values.to(self._device if description.device != "cpu" else "cpu", dtype))

    def _values(self, description: Input, shape: list[int], dtype: torch.dtype, is_argument: bool) -> Tensor:
        """Values that most models accept, and that keep their activations of ordinary size."""
        is_tangent = description.name.startswith("tangent")
        values = torch.empty(shape, dtype=torch.complex64 if dtype.is_complex else torch.float32, device="cpu")
        if not (dtype.is_floating_point or dtype.is_complex):  # A tangent of flags says which gradients are given.
            return values.bernoulli_(1 if is_tangent else 0.7, generator=self._generator)
        if description.name == "state0":  # An optimizer's settings. At these, each term of its update counts.
            values.uniform_(0.3, 0.9, generator=self._generator)
            values[:, SHARED_SETTINGS.index("first")] = 0  # So that a sum of earlier gradients is read.
            values[:, SHARED_SETTINGS.index("sign")] = _GRADIENT_SCALE
            return values
        if description.name.startswith("state"):  # Its averages, small so that they do not drown the gradient.
            return values.uniform_(0, 1e-3, generator=self._generator)
        if is_argument and self._is_mild:
            return values.uniform_(0.05, 0.95, generator=self._generator)
        if is_argument or is_tangent:
            return values.normal_(generator=self._generator)
        if len(shape) < 2:  # It may be a variance.
            return values.uniform_(0.5, 1.5, generator=self._generator)
        return values.normal_(0, max(math.prod(shape[1:]), 1) ** -0.5, generator=self._generator)


def _another_size(size: int, taken: Sequence[int]) -> int:
    """Small, so that it is quick, but odd and past one vector, so that loops have tails. A batch of 1 grows to 3.

    It is none of the other axes' sizes, so that a library cannot take one axis for another.
    """
    first = 3 if size < 3 else 11 if size < 11 or size == 19 else 19
    return next(other for other in itertools.count(first, 2) if other not in (size, *taken))


def _is_uniform(tensor: Tensor) -> bool:
    """A single number counts only if it is 0.0."""
    if tensor.numel() == 1:
        return tensor.is_floating_point() and not tensor.item()
    return tensor.numel() > 1 and torch.equal(tensor, tensor[(0,) * tensor.dim()].expand_as(tensor))


def _hides_little(name: str, uniform: Tensor) -> bool:
    """A new layer's bias or scale is not worth a second run. A gate that starts near 0 hides a whole branch."""
    is_added = "bias" in name or name.endswith("mean")
    return uniform.dim() < 2 and (is_added or abs(uniform.flatten()[0].item()) > _TINY)


def _is_wild(tensor: Tensor) -> bool:
    """As the memory of `to_empty` is."""
    return not bool((compare.as_real(tensor).abs() < _HUGE).all())
