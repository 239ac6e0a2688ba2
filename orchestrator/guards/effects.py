"""A dry run's answer to side effects: stop before they happen, or note the few that an executable can repeat.

Two kinds can be repeated. A buffer may be assigned a tensor like the one that it holds, which makes that tensor an
output. And an attribute, a global or an entry of a dict may be assigned a value that depends on no input, as a table
that is built on first use is. Anything else halts the dry run before it is done, so there is nothing to undo.
"""

import threading
import traceback
from collections.abc import Callable, Iterator, MutableMapping
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..compat import private, purity
from . import origins
from .bytecode import Expression
from .natives import ATOMS
from .reach import Reach
from .snapshot import ABSENT, Notes
from .tracker import Tracker


class Stop(BaseException):
    """Ends a forward early. It is no `Exception`, so that the model's own handlers let it pass."""


class Halt(Stop):
    """The forward is about to do what no executable can."""

    def __init__(self, place: str | None, cause: str, remedy: Callable[[], bool] = bool) -> None:
        self.place, self.cause = place, cause
        self.remedy = remedy
        """Call this once the dry run has ended. If it gives true, the cause is gone."""


class Write(NamedTuple):
    """An assignment that each call repeats. `ABSENT` stands for no entry."""

    namespace: dict[Any, Any]
    key: Any
    name: str
    """For messages."""
    old: Any
    new: Any = ABSENT

    def apply(self) -> None:
        _put(self.namespace, self.key, self.new)

    def undo(self) -> None:
        if self.namespace.get(self.key, ABSENT) is self.new:  # Otherwise another thread has written since.
            _put(self.namespace, self.key, self.old)

    def changes_anything(self) -> bool:
        return not _equal(self.old, self.new)


class AssignedBuffer(NamedTuple):
    table: dict[str, Any]
    name: str
    old: Tensor
    new: Any


class Barrier(Tracker):
    """`is_constant` tells whether a tensor is real and depends on no input or weight."""

    def __init__(self, reach: Reach, is_constant: Callable[[Tensor], bool], has_stand_ins: bool) -> None:
        super().__init__(reach, has_stand_ins)
        self.halt: Halt | None = None
        """The first, kept in case the model catches it and goes on."""
        self.is_in_backward = False
        """There only the user's code counts, and it may assign nothing: a call would repeat that with no backward."""
        self.read_in_backward = Notes()
        self._boxes: set[int] = set()
        self._is_constant = is_constant
        self._writes: dict[tuple[int, Any], Write] = {}
        self._private_tables: dict[int, tuple[nn.Module, _PrivateTable]] = {}

    def begin_backward(self, boxes: list[Any]) -> None:
        self.is_in_backward, self._boxes = True, {*map(id, boxes)}
        self.follow_every_line()

    def before_reading(self, frame: FrameType, expression: Expression) -> None:
        if self.is_in_backward and origins.is_users(frame.f_code):
            from .backward import BackwardReads

            if not BackwardReads(self.read_in_backward, self.reach, self._boxes).note(frame, expression):
                self._stop(frame, f"its backward reads `{expression.name}`, which may change after the forward")

    def before_opaque(self, frame: FrameType, name: str, found: Any) -> None:
        what = f"`{name}`" if _kind(found).endswith(name) else f"`{name}` ({_kind(found)})"
        self._stop(frame, f"it uses {what}, whose state or effects no guard can see")

    def before_importing(self, frame: FrameType, name: str, lazy: Any) -> None:
        """All that the run has noted so far lacks what the name will stand for, so it must begin again."""
        notes = self.reach.notes
        self._stop(frame, f"the lazy import of `{name}` fails", lambda: notes.make_import(lazy) is not ABSENT)

    def before_changing(self, frame: FrameType, target: Any, name: str) -> None:
        self._stop(frame, f"it changes `{name}`, which an executable cannot repeat")

    def before_telling(self, frame: FrameType) -> None:
        self._stop(frame, "it could tell an argument from its stand-in")

    def before_counting(self, frame: FrameType, namespace: dict[Any, Any], key: Any, name: str) -> None:
        self.before_changing(frame, namespace, name)

    def before_assigning(self, frame: FrameType, namespace: dict[Any, Any], key: Any, name: str) -> None:
        if self.is_in_backward:
            self.before_changing(frame, namespace, name)
        else:
            self._writes.setdefault((id(namespace), key), Write(namespace, key, name, namespace.get(key, ABSENT)))

    def before_setting(self, frame: FrameType, module: nn.Module, name: str, value: Any) -> None:
        table = vars(module)[purity.BUFFER_TABLE]
        old = table.get(name)
        if value is old and old is not None:
            return
        with private.without_function_modes():
            is_alike = (
                isinstance(value, Tensor) and old is not None and (old.shape, old.dtype) == (value.shape, value.dtype)
            )
        if is_alike:
            if id(module) not in self._private_tables:
                vars(module)[purity.BUFFER_TABLE] = private_table = _PrivateTable(table)
                self._private_tables[id(module)] = module, private_table
            return
        self._require_repeatable(frame, f"{type(module).__name__}.{name}", value)
        if name in table and type(table) is dict:
            self.before_assigning(frame, table, name, name)
        elif frame.f_code is purity.REGISTER_BUFFER or any(name in vars(module)[each] for each in private.OWNED_TABLES):
            self.before_changing(frame, module, name)
        else:
            self.before_assigning(frame, vars(module), name, name)

    def after_line(self, frame: FrameType) -> None:
        """Take a stand-in out again at once, so that no other thread comes across it."""
        for write in self._writes.values():
            if (value := write.namespace.get(write.key, ABSENT)) is not write.old and not self._is_repeatable(value):
                _put(write.namespace, write.key, write.old)
                self._require_repeatable(frame, write.name, value)

    def writes(self) -> list[Write]:
        """What the forward has assigned so far."""
        found = (write._replace(new=write.namespace.get(write.key, ABSENT)) for write in self._writes.values())
        return [write for write in found if write.new is not write.old]

    def places_written(self) -> list[tuple[dict[Any, Any], Any]]:
        """The dicts and keys that the forward has assigned or is about to."""
        places = [(write.namespace, write.key) for write in self._writes.values()]
        return places + [(vars(module), purity.BUFFER_TABLE) for module, _ in self._private_tables.values()]

    def release_buffers(self) -> list[AssignedBuffer]:
        """Give the modules their own tables back, and say which buffers the forward assigned."""
        assigned = []
        for module, table in self._private_tables.values():
            vars(module)[purity.BUFFER_TABLE] = table.shared
            assigned += [
                AssignedBuffer(table.shared, name, table.before[name], value)
                for name, value in table.own.items()
                if value is not table.before[name]
            ]
        self._private_tables = {}
        return assigned

    def _is_repeatable(self, value: Any) -> bool:
        if id(value) in self.copies:  # Each call would keep its own.
            return False
        if isinstance(value, tuple):
            return all(map(self._is_repeatable, value))
        if type(value) in ATOMS or value is ABSENT:
            return True
        if issubclass(type(value), (nn.Parameter, nn.Module)):
            return False
        with private.without_function_modes():
            return id(value) in self.reach.seen or (isinstance(value, Tensor) and self._is_constant(value))

    def _require_repeatable(self, frame: FrameType, name: str, value: Any) -> None:
        if not self._is_repeatable(value):
            if isinstance(value, Tensor):
                self._stop(frame, f"it keeps a computed tensor in `{name}`, which an executable cannot repeat")
            self.before_changing(frame, value, name)

    def _stop(self, frame: FrameType, cause: str, remedy: Callable[[], bool] = bool) -> None:
        if self.is_in_backward and not origins.has_users_caller(frame):
            return
        self.halt = self.halt or Halt(origins.users_line(traceback.walk_stack(frame)), cause, remedy)
        raise self.halt


class _PrivateTable(MutableMapping[str, Any]):
    """A module's buffers, of which this thread has a copy. Other threads go on using the module's own."""

    def __init__(self, shared: dict[str, Any]) -> None:
        self.shared, self.before, self.own = shared, dict(shared), dict(shared)
        self._thread = threading.get_ident()

    def _table(self) -> dict[str, Any]:
        return self.own if threading.get_ident() == self._thread else self.shared

    def __getitem__(self, name: str) -> Any:
        return self._table()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._table()[name] = value

    def __delitem__(self, name: str) -> None:
        del self._table()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table())

    def __len__(self) -> int:
        return len(self._table())


def _kind(found: Any) -> str:
    name = getattr(found, "__qualname__", None) if callable(found) else None
    return name if isinstance(name, str) else f"of type {type(found).__name__}"


def _equal(first: Any, second: Any) -> bool:
    if type(first) is type(second) is tuple:
        return len(first) == len(second) and all(map(_equal, first, second, strict=True))
    return first is second or (type(first) in ATOMS and repr(first) == repr(second))


def _put(namespace: dict[Any, Any], key: Any, value: Any) -> None:
    if value is ABSENT:
        namespace.pop(key, None)
    else:
        namespace[key] = value
