"""What recording and replay share: how a torch call is put into words.

Both listen to the model's own Python forward through a `TorchFunctionMode`. Two runs that make the same steps compute
the same function, so a step's text must hold all that can change its result. Tensors are named by where they came from:

    ids, batch['x']   an input
    w0, w1, ...       captured: a weight, buffer, attribute or global, in order of first use
    c0, c1, ...       a constant: made in the forward from no input, weight or random number
    t0, t1, ...       computed
"""

import itertools
import re
import sys
import traceback
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arguments import tree
from ..arguments.call import Shape, fingerprint, require_plain
from ..arguments.layouts import dense_strides
from ..arguments.sizes import Assumptions
from ..compat import private, purity
from ..errors import Unsupported
from ..guards import origins
from ..guards.bodies import note_body
from ..guards.effects import Halt
from ..guards.reach import Reach
from . import interrupts
from .calls import (
    Function,
    computes_in_python,
    identify,
    modes_text,
    names_another_gpu,
    replace,
    tensors_in,
    written_by,
)
from .forward import Forward

SIZE_SLOT = "\0"
"""Stands for a free size in a step's text. `repr` escapes it, so no argument can look like one."""
RUN = "run"
"""The answer of a step whose result is constant. It is really run, so that a table built on first use is real."""

# A placeholder can answer these. They are no steps, since fake tensors hide some of them from the mode.
SIZE_READS = frozenset({"shape", "size", "numel", "nelement", "__len__"})
LAYOUT_READS = frozenset({"stride", "is_contiguous"})
_READS = {
    "dim",
    "ndim",
    "ndimension",
    "dtype",
    "device",
    "layout",
    "element_size",
    "itemsize",
    "get_device",
    "__hash__",
}
_READS |= {
    f"is_{what}" for what in ("cpu", "cuda", "meta", "mps", "xpu", "nested", "sparse", "floating_point", "complex")
}
_READS |= {
    "_set_grad_enabled",
    "_parse_to",
    "result_type",
    "promote_types",
    "sym_max",
    "sym_min",
    "sym_float",
    "sym_int",
}
_READS |= {"sym_not", "sym_ite", "_record_function_enter_new", "_record_function_exit", *SIZE_READS, *LAYOUT_READS}
_COPY_AN_ARRAY = ("tensor", "new_tensor", "__getitem__")
_BY_REPR = {type(None), bool, int, float, complex, range, type(...), torch.dtype, torch.layout, torch.memory_format}

# Python turns a comparison round if its right side is of a subclass, as a fake tensor is and a placeholder is not. So a
# step always names the stand-in first.
_MIRRORS = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
_MIRRORED = {
    f"Tensor.{form % name}": f"Tensor.{form % mirror}" for name, mirror in _MIRRORS.items() for form in ("%s", "__%s__")
}
_TENSOR_NAME = r"\b([ctw]\d+)\b(<[^>]*>)?"


class Step(NamedTuple):
    text: str
    sizes: list[str]
    """The expression in each `SIZE_SLOT`."""
    answer: Any
    """`RUN`, or an outline of the result from which replay makes placeholders."""


class Interceptor(torch.overrides.TorchFunctionMode):
    """The base of `Recorder` and `Replayer`. One listens to one pass."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward
        self.call = call = forward.call
        self.inputs: list[Tensor] = []
        """What the forward is given in place of the call's inputs."""
        self.stand_ins: list[Any] = []
        """And in place of its loose arguments."""
        self.captured: list[Tensor] = []
        self.consulted: dict[int, Tensor] = {}
        """The tensors from outside that the forward touched at all, if only for their shape."""
        self.reach: Reach
        """What the model and its code held before. The dry run sets it."""
        self.copies_arguments = False
        """Whether a call's lists and arrays are read once, as another thread may change them. The dry run sets it."""
        self.constants: list[Tensor] = []
        self.reads_layout = False
        self.doubt: str | None = None
        """Why equal steps might not mean an equal result."""
        self.failure: BaseException | None = None
        """Kept, in case the model catches it and goes on."""
        self._secrets = {value for value in call.values(tree.VALUE) if isinstance(value, str)}
        self._names: dict[int, str] = {}
        self._tensors: dict[str, Tensor] = {}
        self._counts = {"c": 0, "t": 0}
        self._sizes: list[Any] = []
        self._contents: dict[int, bytes] = {}  # By id, what the arrays in the last step's text held.
        self._attention_switches = [(read, read()) for read in purity.ATTENTION_SWITCHES]
        self._has_attended = False
        self._bodies: set[int] = set()
        self._computations: list[tuple[str, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        interrupts.deliver()
        if any(map(computes_in_python, types)) and private.subclasses_are_asked():
            return NotImplemented  # Torch then asks that class, whose own torch calls come here.
        function = identify(func)
        kwargs = kwargs or {}
        if self.copies_arguments:
            args, kwargs = replace((args, kwargs), np.ndarray, lambda array: self._for_torch(function, array))
        if self.stand_ins:
            from . import numbers

            if self.call.carried:
                result = numbers.call_with_tensors(self._make, function, func, args, kwargs)
                if result is not NotImplemented:
                    return result
            args, kwargs = numbers.fixed((args, kwargs))
        return self._answer_call(function, func, args, kwargs)

    def _for_torch(self, function: Function, array: np.ndarray) -> np.ndarray:
        """Torch would read the model's array without the GIL, so it gets a copy wherever that changes nothing."""
        if not self.reach.shares_memory_with(array):
            return array
        if function.short_name in _COPY_AN_ARRAY and type(array) is np.ndarray and array.flags.c_contiguous:
            return _array_like(array, array.tobytes())
        self.reach.has_lent_an_array = True
        return array

    def _make(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        from .numbers import fixed

        return self._answer_call(identify(func), func, *fixed((args, kwargs)))

    def _answer_call(self, function: Function, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function.is_torchs and function.short_name in _READS:
            self.reads_layout |= function.short_name in LAYOUT_READS
            if "input" in kwargs:  # As in `torch.numel(input=x)`.
                args = (kwargs.pop("input"), *args)
            for tensor in (*args, *kwargs.values()):
                if isinstance(tensor, Tensor) and id(tensor) not in self._names:
                    self.consulted[id(tensor)] = tensor
            return self._read(function.short_name, func, args, kwargs)
        if function.short_name == "requires_grad" and (source := self._source_of(args[0])) is not None:
            return source.requires_grad
        try:
            self._vet(function, func)
            if self.reach.arrays:
                self._require_arrays_unchanged(function, args, kwargs)
            name, named = function.name, args
            if (
                name in _MIRRORED
                and len(args) == 2
                and isinstance(args[1], Tensor)
                and self._is_stand_in(args[1]) > self._is_stand_in(args[0])
            ):
                name, named = _MIRRORED[name], args[::-1]
            return self._step(function, self._text(name, named, kwargs), func, args, kwargs)
        except BaseException as error:
            self.failure = self.failure or error
            raise

    def finish(self, outputs: list[Tensor], loss: Tensor | None) -> None:
        """The last step: which tensors the forward returned."""
        for tensor in (*self.inputs, *outputs):
            if id(tensor) not in self.reach.seen and (names := purity.attributes_put_on(tensor)):
                raise Halt(None, f"it puts the attribute `{min(names)}` on a tensor, which an executable cannot repeat")
        self._finish(self._text("return", outputs, {} if loss is None else {"loss": loss}), outputs, loss)

    def computation(self, constants: Sequence[Tensor] = ()) -> list[str]:
        """The steps that are not constant, as they would be had `constants` been made in this pass and not found."""
        found = {*map(id, constants)}
        names = {f"w{index}": "c" for index, tensor in enumerate(self.captured) if id(tensor) in found}
        numbers = itertools.count()
        texts, made = [], 0

        def rename(match: re.Match[str]) -> str:
            name = match[1]
            if name not in names:
                names[name] = "c" if name[0] == "c" else f"#{next(numbers)}"
            return names[name]

        for text, count in self._computations:
            renamed = re.sub(_TENSOR_NAME, rename, text)
            if renamed != text and not any(mark in renamed for mark in f"#`{SIZE_SLOT}") and count > made:
                names |= {f"t{index}": "c" for index in range(made, count)}
            else:
                texts.append(renamed)
            made = count
        return texts

    def size_text(self, size: Any) -> str:
        raise NotImplementedError

    def is_computed(self, tensor: Tensor) -> bool:
        """Whether `tensor` depends on an input or a weight, and so has no real value during this pass."""
        raise NotImplementedError

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether `tensor` was made in this pass from no input or weight, and so has its real value."""
        raise NotImplementedError

    def _vet(self, function: Function, func: Any) -> None:
        """A step's text stands for all that the call does, so what the text leaves out must be known or guarded."""
        notes = self.reach.notes
        if function.is_custom_operator:
            for overload in purity.overloads_of(func):
                notes.note_reading(purity.definitions_of(overload))
                if purity.is_decomposed(overload):
                    self.doubt = f"it calls {function.name}, whose body replay cannot see"
            if torch.is_grad_enabled():
                self.doubt = f"it calls {function.name}, whose backward replay cannot see"
        elif not function.is_torchs:
            raise Halt(self._place(), f"it calls {function.name}, which hands its work to a torch function mode")
        elif type(func) is FunctionType and (replaced := note_body(func, notes, self._bodies)):
            raise Halt(self._place(), f"it calls {function.name}, inside which `{replaced}` has been replaced")
        if "attention" in function.name and not self._has_attended:
            self._has_attended = True
            notes.settings += self._attention_switches

    def _require_arrays_unchanged(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """`torch.as_tensor` makes a constant in an array's own memory, so a write to it would be a side effect."""
        with private.without_function_modes():
            addresses = [each.data_ptr() for each in written_by(function, args, kwargs) if self.is_constant(each)]
        for array in self.reach.arrays if addresses else ():
            if any(0 <= address - array.ctypes.data < array.nbytes for address in addresses):
                raise Halt(self._place(), "it changes a NumPy array, which an executable cannot repeat")

    def _is_stand_in(self, tensor: Tensor) -> bool:
        return self._names.get(id(tensor), "w")[0] in "t`"

    def _place(self) -> str | None:
        return origins.users_line(traceback.walk_stack(sys._getframe()))

    def _read(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _step(self, function: Function, text: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _finish(self, text: str, outputs: list[Tensor], loss: Tensor | None) -> None:
        raise NotImplementedError

    def _stand_in_for_arguments(self, inputs: list[Tensor], assumptions: Assumptions) -> None:
        self.inputs = inputs
        for name, stand_in in zip(self.call.names, inputs, strict=True):
            self._bind(stand_in, f"`{name}`")
        if self.call.roles:
            from .stand_ins import StandIns

            maker = StandIns(self.call, assumptions, self.size_text)
            self.stand_ins = maker.make(inputs, lambda tensor: self._read("size", Tensor.size, (tensor, 0), {}))

    def _input_strides(self, shapes: list[Shape]) -> list[Any]:
        """For each stand-in. None means contiguous."""
        if self.call.exact:
            return [None if tensor.is_contiguous() else tensor.stride() for tensor in self.call.inputs]
        return [order and dense_strides(shape, order) for shape, order in zip(shapes, self.call.orders, strict=True)]

    def _bind(self, tensor: Tensor, name: str) -> str:
        self._names[id(tensor)] = name
        self._tensors[name] = tensor  # Alive, its id cannot be reused.
        return name

    def _name_new(self, tensor: Tensor, prefix: str) -> None:
        self._bind(tensor, f"{prefix}{self._counts[prefix]}")
        self._counts[prefix] += 1

    def _name_constants(self, result: Any) -> None:
        if isinstance(result, np.ndarray):  # It shares a constant's memory, and a write through it would go unseen.
            result.flags.writeable = False
        for tensor in tensors_in(result):
            if id(tensor) not in self._names:
                self._name_new(tensor, "c")
                self.constants.append(tensor)

    def _note_computation(self, text: str) -> None:
        self._computations.append((text, self._counts["t"]))

    def _source_of(self, tensor: Tensor) -> Tensor | None:
        """The caller's or the model's own tensor, where `tensor` is one or stands for one."""
        name = self._names.get(id(tensor), "w")
        if name[0] == "w":
            return self.consulted.setdefault(id(tensor), tensor)
        return self.call.inputs[self.call.names.index(name[1:-1])] if name[0] == "`" else None

    def _capture(self, tensor: Tensor) -> str:
        try:
            require_plain(tensor, "a tensor that it holds")
        except Unsupported as error:
            raise Halt(self._place(), str(error)) from None
        name = self._bind(tensor, f"w{len(self.captured)}")
        self.captured.append(tensor)
        self.consulted[id(tensor)] = tensor
        notes = [self.forward.describe(tensor), str([*tensor.shape])]
        if not tensor.is_contiguous():
            notes.append(f"strides {tensor.stride()}")
        if id(tensor) not in self.reach.seen:
            notes.append("unnamed")
        if self.forward.update:
            notes.append(str(self.forward.update.rule_of(tensor)))
        return f"{name}<{' '.join(notes)}>"

    def _text(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        self._sizes, self._contents = [], {}
        words = [*map(self._describe, args)]
        if kwargs:
            words += [f"{keyword}={self._describe(value)}" for keyword, value in kwargs.items()]
        if names_another_gpu(self.forward.device, name, args, kwargs, self.reach.notes):
            words.append("on another GPU")
        return f"{name}({', '.join(words)}){modes_text(name)}"

    def _as_described(self, array: np.ndarray) -> np.ndarray:
        """The graph must hold what the step's text says, even if another thread has written to the array since."""
        held = self._contents.get(id(array))
        return array if held is None or min(array.strides, default=0) < 0 else _array_like(array, held)

    def _describe(self, value: Any) -> str:
        kind = type(value)
        if kind in _BY_REPR:
            return repr(value)
        if isinstance(value, Tensor):
            return self._names.get(id(value)) or self._capture(value)
        if isinstance(value, (tuple, list)):
            return ("[%s]" if isinstance(value, list) else "(%s)") % ", ".join(map(self._describe, value))
        if kind is slice:
            return ":".join("" if end is None else self._describe(end) for end in (value.start, value.stop, value.step))
        if kind in tree.SYMBOLIC:
            self._sizes.append(value)
            return SIZE_SLOT
        if kind is torch.device:
            return str(value.type)
        if isinstance(value, str):
            return fingerprint(value) if any(secret in value for secret in self._secrets) else repr(value)
        if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            held = self._contents.setdefault(id(value), value.tobytes())
            content = fingerprint(held) if value.ndim else repr(value.item())
            return f"numpy<{value.dtype} {value.shape} {content}>"
        if isinstance(value, (int, float)) or value in (bool, int, float):
            return repr(value)
        self.doubt = f"it hands torch a {kind.__name__}, which replay cannot compare"
        return f"<{kind.__name__}>"


def _array_like(array: np.ndarray, content: bytes) -> np.ndarray:
    return np.ndarray(array.shape, array.dtype, bytearray(content))
