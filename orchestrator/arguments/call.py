"""One call's arguments, named and described."""

import hashlib
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import private
from ..errors import Unsupported, UnsupportedMode, UsageError
from . import layouts, loose, tree

Dynamic = Mapping[str, Mapping[int, str]]
Shape = list[int | str]
"""A size, or the expression of a free one, for each axis."""


def outline_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], places: loose.Places = ()
) -> tuple[tree.Outline, Any]:
    """The outline and the `tree.Leaves`, with the arguments at `places` left loose. This runs on every call."""
    leaves: Any = loose.LooseLeaves(places) if places else tree.Leaves()
    try:
        outline = (*map(leaves.outline, (*args, *kwargs.values())),), (*kwargs,)
    except RecursionError:
        raise Unsupported("an argument is nested too deeply for an executable to take it apart") from None
    if places:
        leaves.finish()
    return outline, leaves


def build_arguments(outline: tree.Outline, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any], list[Any]]:
    """Fresh arguments: positional, by keyword, and the boxes in both."""
    return build_with(tree.Builder(tensors), outline)


def build_with(builder: tree.Builder, outline: tree.Outline) -> tuple[list[Any], dict[str, Any], list[Any]]:
    outlines, keywords = outline
    values = [*map(builder.build, outlines)]
    count = len(values) - len(keywords)
    return values[:count], dict(zip(keywords, values[count:], strict=True)), builder.boxes


class Call:
    """The inputs are the distinct tensors among the arguments, sorted by name, and then the carriers of numbers.

    So an executable does not care whether they came by position or by keyword, or in which order. Unless `exact`, each
    is taken to be dense, with its axes in the order that they have, and is copied if it is not.
    """

    def __init__(
        self,
        parameters: list[str],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        exact: bool = False,
        places: loose.Places = (),
    ) -> None:
        self.outline, self.leaves = _, leaves = outline_arguments(args, kwargs, places)
        self.exact, self.places = exact, places
        self._given = args, kwargs
        outlines, keywords = self.outline
        self.parameters = parameters
        names = [*_positional_names(self.parameters, len(args)), *keywords]
        self.arguments = [*zip(names, outlines, strict=True)]
        self.parts = [
            part
            for name, outline in sorted(self.arguments, key=lambda named: named[0])
            for part in tree.walk(outline, name)
        ]
        found = sorted((part.position, path, part) for path, part in self.parts if type(part) is loose.Loose)
        self.roles = {path: part.role for _, path, part in found}
        """Of the loose arguments, in the order of the call."""
        symbolic = [
            path
            for _, path, part in found
            if part.role == loose.WATCHED or (part.role == loose.CARRIED and part.kind is float)
        ]
        self.number_order = sorted(range(len(symbolic)), key=symbolic.__getitem__)
        """The index of each among the leaves' numbers. Conditions name them sorted by path, as the inputs are."""
        self.numbers = {symbolic[index]: leaves.numbers[index] for index in self.number_order}
        self.found_read: set[str] = set()
        """Those that were taken for unread, until a dry run read them."""
        carried = [path for path, role in self.roles.items() if role == loose.CARRIED]
        self.carried = sorted(carried)
        self.carried_ints = [path for path in self.carried if path not in self.numbers]
        self.parts += sorted(zip(map(loose.carrier_name, carried), itertools.count(len(leaves.tensors) - len(carried))))
        paths: dict[int, str] = {}
        for path, part in self.parts:
            if type(part) is int:
                paths.setdefault(part, path)
        self.order = [*paths]
        """For each input, its index among the outline's tensors."""
        self.names = [*paths.values()]
        self.inputs = [leaves.tensors[index] for index in self.order]
        for name, tensor in zip(self.names, self.inputs, strict=True):
            require_plain(tensor, f"input `{name}`")
        self.orders = [None if exact else layouts.order_of(tensor) for tensor in self.inputs]
        """For each input, the order of its axes in memory."""

    def loosened(self, roles: loose.Roles) -> Call:
        """This plain call, with those arguments loose that are there and can take their roles."""
        places = loose.places_of(self.arguments, roles)
        return Call(self.parameters, *self._given, self.exact, places) if places else self

    def symbols(self, shapes: Sequence[Shape]) -> list[Any] | None:
        """The values of `s0`, `s1`, ...: the free sizes, and then the loose numbers. None if `shapes` do not fit."""
        sizes = sizes_in(shapes, self.inputs)
        return None if sizes is None else [*sizes, *self.numbers.values()]

    @property
    def shapes(self) -> list[Shape]:
        return [[*tensor.shape] for tensor in self.inputs]

    def is_dense(self, inputs: Sequence[Tensor]) -> bool:
        return all(map(layouts.is_dense, inputs, self.orders, strict=True))

    def laid_out(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The inputs as a library takes them."""
        return [*inputs] if self.exact else [*map(layouts.made_dense, inputs, self.orders, strict=True)]

    def signature(self, describe: Callable[[Tensor], str], values: bool = True) -> dict[str, str]:
        """What is at each path, but for sizes. A string appears as its fingerprint.

        Without `values`, a number, a string or a container with no tensors appears as its type.
        """
        found: dict[str, str] = {}
        passed_over: set[str] = set()
        inputs = dict(zip(self.order, zip(self.names, self.inputs, strict=True), strict=True))
        for path, part in self.parts:
            if path in passed_over:
                continue
            if type(part) is int:
                name, tensor = inputs[part]
                found[path] = f"{describe(tensor)}, {tensor.dim()} axes" if name == path else f"the same as `{name}`"
            elif part[0] == tree.LOOSE:
                found[path] = f"any {'negative ' * part.is_negative}{part.kind.__name__}"
            elif part[0] in (tree.TUPLE, tree.BOX) and not values and tree.stands_alone(part):
                found[path] = f"a {part[1].__name__}"
                passed_over |= dict(tree.walk(part, path)).keys()
            elif part[0] == tree.VALUE and not values and part[1] not in (bool, type(None)):
                found[path] = f"a {part[1].__name__}"
            elif part[0] == tree.VALUE:
                found[path] = fingerprint(part[2]) if issubclass(part[1], (str, bytes)) else str(part[2])
            elif part[0] == tree.OPAQUE:
                found[path] = "an object"
            else:
                found[path] = (
                    f"{len(part[2]) if part[0] == tree.TUPLE else len(part[3])} items"
                    if part[0] != tree.AGAIN
                    else "met before"
                )
        return found

    def values(self, tag: str) -> list[Any]:
        """The constants, or the opaque objects, among the arguments."""
        found = [part for _, part in self.parts if type(part) is not int and part[0] == tag]
        return [part[1].value if tag == tree.OPAQUE else part[2] for part in found]

    def box_types(self) -> list[type]:
        """An unread argument counts as a box."""
        return [*map(type, self.leaves.boxes)]

    def shared(self) -> list[Any]:
        """The forward gets copies of boxes and tuples, but their very classes and keys, and each opaque object."""
        copied = [part for _, part in self.parts if type(part) is not int and part[0] in (tree.BOX, tree.TUPLE)]
        keys = [key for part in copied if part[0] == tree.BOX for key in part[2]]
        return [*self.values(tree.OPAQUE), *{part[1] for part in copied}, *keys]

    def rebuild(self, inputs: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any], list[Any]]:
        """Fresh arguments around other inputs."""
        return build_with(self.builder(tree.Builder, inputs), self.outline)

    def builder[AnyBuilder: tree.Builder](
        self, kind: Callable[..., AnyBuilder], inputs: Sequence[Tensor], stand_ins: Sequence[Any] = ()
    ) -> AnyBuilder:
        """One of that kind for these arguments. The loose ones are as given, unless there are `stand_ins` for them."""

        def build_loose(builder: tree.Builder, outline: loose.Loose) -> Any:
            value = (stand_ins or self.leaves.loose)[outline.position]
            if outline.role == loose.UNREAD:
                builder.boxes.append(value)
            return value

        tensors = [tensor for _, tensor in sorted(zip(self.order, inputs, strict=True))]
        return kind(tensors, loose=build_loose)

    def free_shapes(self, *dynamic: Dynamic) -> list[Shape]:
        """The shapes, with a symbol for each label in `dynamic`. A name stands for every tensor inside it."""
        shapes = self.shapes
        labels: dict[tuple[int, int], str] = {}
        for name, axes in (item for each in dynamic for item in each.items()):
            inside = [part for path, part in self.parts if path == name or path.startswith((f"{name}[", f"{name}."))]
            if not inside and name not in self.parameters:
                known = ", ".join(dict.fromkeys([*self.names, *filter(str.isidentifier, self.parameters)]))
                raise UsageError(f"dynamic names {name!r}, which is no argument of the model; it has {known}")
            for index in (self.order.index(part) for part in inside if type(part) is int):
                rank = len(shapes[index])
                for axis, label in axes.items():
                    if -rank <= axis < rank:
                        labels[index, axis % rank] = label
                    elif self.names[index] == name:
                        raise UsageError(f"dynamic names axis {axis} of `{name}`, which has {rank} axes")
        symbols: dict[str, str] = {}
        for (index, axis), label in sorted(labels.items()):
            shapes[index][axis] = symbols.setdefault(label, f"s{len(symbols)}")
        return shapes


def sizes_in(shapes: Sequence[Shape], tensors: Sequence[Tensor]) -> list[int] | None:
    """The free sizes with which `tensors` have `shapes`, or None if there are none."""
    found: dict[str, int] = {}
    for shape, tensor in zip(shapes, tensors, strict=True):
        for expected, size in zip(shape, tensor.shape, strict=True):
            if size != (found.setdefault(expected, size) if type(expected) is str else expected):
                return None
    return _by_number(found)


def free_sizes(shapes: Sequence[Shape], tensors: Sequence[Tensor]) -> list[int]:
    """The same for tensors that are known to fit, but for the fixed sizes of any that the forward never reads."""
    pairs = (pair for shape, each in zip(shapes, tensors, strict=False) for pair in zip(shape, each.shape, strict=True))
    return _by_number({symbol: size for symbol, size in pairs if type(symbol) is str})


def _by_number(sizes: dict[str, int]) -> list[int]:
    return [sizes[symbol] for symbol in sorted(sorted(sizes), key=len)]


def check_dynamic(dynamic: Any) -> None:
    if not isinstance(dynamic, Mapping) or not all(
        isinstance(name, str)
        and isinstance(axes, Mapping)
        and all(type(axis) is int and isinstance(label, str) for axis, label in axes.items())
        for name, axes in dynamic.items()
    ):
        raise UsageError(
            f"dynamic is {dynamic!r}; expected True, False, or names with their axes, as {{'ids': {{0: 'batch'}}}}"
        )


def require_plain(tensor: Tensor, what: str) -> None:
    """A library reads memory as it lies, so anything that gives a tensor another meaning is refused."""
    if type(tensor) not in (Tensor, nn.Parameter):
        raise Unsupported(f"{what} is a {type(tensor).__name__}; tensor subclasses cannot be compiled")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Unsupported(f"{what} is sparse, nested or quantized; only dense tensors can be compiled")
    if tensor.is_conj() or tensor.is_neg():
        raise Unsupported(f"{what} is a lazy conjugate or negation; pass it through resolve_conj() and resolve_neg()")
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise Unsupported(f"{what} is on {tensor.device}; only the CPU and CUDA are supported")


def require_no_foreign_modes() -> None:
    if modes := private.foreign_modes():
        raise UnsupportedMode(f"an executable cannot run under {modes[0]}; use the plain model there")


def fingerprint(content: str | bytes) -> str:
    """Stands for content that must not be stored."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return f"#{hashlib.sha256(data).hexdigest()[:24]}"


def parameter_names(forward: Callable[..., Any]) -> list[str]:
    """With a star before the one that takes the remaining positional arguments."""
    try:
        parameters = inspect.signature(forward).parameters.values()
    except ValueError:  # A built-in function.
        return ["*args"]
    return ["*" * (parameter.kind is parameter.VAR_POSITIONAL) + parameter.name for parameter in parameters]


def _positional_names(parameters: list[str], count: int) -> list[str]:
    rest = next((index for index, name in enumerate(parameters) if name[0] == "*"), len(parameters))
    rest_name = parameters[rest][1:] if rest < len(parameters) else "args"
    return [parameters[index] if index < rest else f"{rest_name}[{index - rest}]" for index in range(count)]
