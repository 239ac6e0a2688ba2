"""A model's layers and sizes, as data and as a table. Without torch, so that the command can show stored ones."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..timing.tables import Table, counted

DEPTH = 3
"""Shows each block of a typical transformer, and not its insides."""
_WIDEST_SHAPES = 60

Shapes = Any
"""A tensor's sizes as a list, or lists and dicts of those. `{}` if there is no tensor, and None if unknown."""


class Weight(NamedTuple):
    """As entries and exports list them."""

    name: str
    dtype: str
    shape: Sequence[int]
    kind: Literal["trainable", "frozen", "buffer"]


@dataclass(frozen=True)
class Layer:
    """A module with all that is inside it. A tied weight counts once."""

    name: str
    type: str | None
    parameters: int
    trainable: int
    size_mb: float
    """Of the parameters, in millions of bytes."""
    buffers_mb: float
    inputs: Shapes
    outputs: Shapes


@dataclass(frozen=True, repr=False)
class Summary(Layer):
    """The whole model. It prints as a table."""

    layers: list[Layer]

    def __repr__(self) -> str:
        columns = ("layer", "type", "parameters", "trainable", "MB", "input", "output")
        names = [layer.name or "(model)" for layer in (self, *self.layers)]
        cells = [names, *zip(*map(_cells, (self, *self.layers)), strict=True)]
        for index in (2, 3, 4):
            width = max(map(len, (columns[index], *cells[index])))
            cells[index] = [cell.rjust(width) for cell in cells[index]]
        totals = f"{counted(self.parameters, 'parameter')}, {self.trainable:,} trainable, {self.size_mb:,.3f} MB"
        buffers = f", and {self.buffers_mb:,.3f} MB of buffers" if self.buffers_mb else ""
        return f"{Table('', columns, [*zip(*cells, strict=True)]).text()}\n\n{totals}{buffers}"


def measure(name: str, kind: str | None, weights: Iterable[Weight], inputs: Shapes, outputs: Shapes) -> Layer:
    counts, sizes = defaultdict[str, int](int), defaultdict[str, int](int)
    for weight in weights:
        counts[weight.kind] += (count := math.prod(weight.shape))
        sizes[weight.kind] += count * _bytes_of(weight.dtype)
    parameters, size = counts["trainable"] + counts["frozen"], sizes["trainable"] + sizes["frozen"]
    return Layer(name, kind, parameters, counts["trainable"], size / 1e6, sizes["buffer"] / 1e6, inputs, outputs)


def of_stored(model: str, weights: Iterable[Sequence[Any]], inputs: Iterable[Sequence[Any]], depth: int) -> Summary:
    """What the lists in an entry or an export tell: the layers that hold weights, without their types or shapes."""
    inside = defaultdict[str, list[Weight]](list, {"": []})
    for weight in map(Weight._make, weights):
        path = weight.name.split(".")[:-1][:depth]
        for length in range(len(path) + 1):
            inside[".".join(path[:length])].append(weight)
    whole = measure("", model, inside.pop(""), {name: shape for name, _, shape in inputs} or None, None)
    return Summary(**vars(whole), layers=[measure(name, None, held, None, None) for name, held in inside.items()])


def shapes_text(shapes: Shapes) -> str:
    if isinstance(shapes, dict):
        return "{" + ", ".join(f"{name}: {shapes_text(part)}" for name, part in shapes.items()) + "}" if shapes else "-"
    if isinstance(shapes, list):
        return f"[{', '.join(map(shapes_text, shapes))}]"
    return "?" if shapes is None else str(shapes)


def _cells(layer: Layer) -> tuple[str, ...]:
    texts = map(shapes_text, (layer.inputs, layer.outputs))
    shapes = (text if len(text) <= _WIDEST_SHAPES else f"{text[: _WIDEST_SHAPES - 3]}..." for text in texts)
    return layer.type or "?", f"{layer.parameters:,}", f"{layer.trainable:,}", f"{layer.size_mb:,.3f}", *shapes


def _bytes_of(dtype: str) -> int:
    """The first number in a dtype's name is its bits. Torch gives bool, and those of under 8 bits, a byte."""
    bits = re.search(r"\d+", dtype)
    return math.ceil(int(bits[0]) / 8) if bits else 1
