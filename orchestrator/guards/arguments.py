"""Arguments whose stand-ins would not do.

In a dry run the forward is given stand-ins for its tensors and copies of its other arguments. It could tell the
difference if it compared one with an object of its own, or read an attribute that was put on a tensor.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from ..arguments.tree import Leaves
from . import bytecode, origins
from .reach import Reach


class ArgumentGuard:
    """With no `reach`, as for an export, it lets all pass."""

    def __init__(self, reach: Reach | None = None, box_types: Sequence[type] = ()) -> None:
        self._names = reach.names if reach else set()
        kinds = {*box_types}
        codes = filter(origins.is_users, reach.entered.values()) if reach else ()
        compares = reach and (reach.has_tensors_as_keys or not self._names.isdisjoint(("is_", "is_not")))
        if compares or any(bytecode.has(code, "IS_OP") for code in codes):
            kinds |= {Tensor, nn.Parameter}
        self._held = {identity for identity, value in reach.seen.items() if type(value) in kinds} if reach else set()
        self._held |= reach.weak_keys if reach else set()
        own = [code for code in reach.entered.values() if not origins.is_installed(code)] if reach else []
        self._asks_for_classes = "Parameter" in self._names or any(map(bytecode.may_ask_for_a_class, own))
        self._opens_tensors = bool(reach and reach.opens_tensors)

    def objection(self, leaves: Leaves) -> str | None:
        """This runs on every call."""
        if self._held and not self._held.isdisjoint(map(id, (*leaves.tensors, *leaves.boxes))):
            return "it is given an object that it also holds, and could tell that from a copy"
        for tensor in leaves.tensors:
            if (own := tensor.__dict__) and (names := own if self._opens_tensors else self._names.intersection(own)):
                return f"it may read `{min(names)}`, which is an attribute of an input tensor"
            if type(tensor) is nn.Parameter and self._asks_for_classes:
                return "it may ask whether an input is a Parameter, and this one is"
        return None
