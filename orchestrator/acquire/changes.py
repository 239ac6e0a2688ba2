"""Which arguments that are no tensors have changed from call to call, and so are worth leaving loose."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..arguments import tree
from ..arguments.call import Call
from ..arguments.loose import CARRIED, UNREAD, WATCHED
from ..guards import natives

# Each carried int is a free size, and many of those make a trace slow.
_MOST_CARRIED = 16
_NEVER_LOOSE = (bool, type(None))


class Changes:
    """The history of the calls that have one recipe. All paths are those of `Call.parts`."""

    def __init__(self, first: Call) -> None:
        self._first = dict(first.parts)
        self._changed: set[str] = set()
        self._read: set[str] = set()

    def note(self, call: Call) -> None:
        self._changed |= {path for path, part in call.parts if part != self._first.get(path)}

    def names(self, call: Call) -> list[str]:
        """The values that have changed, and that the forward uses."""
        found = (path for path, part in call.parts if type(part) is not int and part[0] in (tree.VALUE, tree.OPAQUE))
        unread = tuple(path for path, role in self._roles(call, True).items() if role == UNREAD)
        return [path for path in found if path in self._changed and not path.startswith(unread)]

    def numbers(self, call: Call, of_every_argument: bool) -> list[str]:
        """Those to carry in a new executable."""
        found = [path for path, role in self._roles(call, True).items() if role == WATCHED]
        if of_every_argument:
            found += [name for name, outline in call.arguments if _is_number(outline) and name not in found]
        return found if len(found) <= _MOST_CARRIED else []

    def calls(self, call: Call, carried: Sequence[str], watches: bool) -> Iterator[Call]:
        """`call` with these numbers carried, from its loosest form to its strictest. Stop at one whose dry run works.

        A dry run that reads an argument which was taken for unread says so, and the next form does without that one.
        Only replay `watches` numbers, so for a trace they are taken for unread.
        """
        tried = []
        for with_changes in (True, False):
            while True:
                roles = self._roles(call, with_changes)
                if not watches:
                    roles = dict.fromkeys(roles.keys() - self._read, UNREAD)
                roles |= dict.fromkeys(carried, CARRIED)
                if roles in tried:
                    break
                tried.append(roles)
                loosened = call.loosened(roles)
                yield loosened
                self._read |= loosened.found_read

    def _roles(self, call: Call, with_changes: bool) -> dict[str, str]:
        """An object in C is always taken for unread at first, since a forward that does read it cannot be skipped."""
        roles: dict[str, str] = {}
        pending = [*call.arguments]
        while pending:
            path, outline = pending.pop()
            if type(outline) is int or outline[0] == tree.AGAIN or outline[1] in _NEVER_LOOSE:
                continue
            has_changed = with_changes and path in self._changed
            if _is_number(outline):
                roles |= {path: WATCHED} if has_changed else {}
            elif path not in self._read and (_is_native(outline) or (has_changed and tree.stands_alone(outline))):
                roles[path] = UNREAD
            else:
                pending += tree.children(outline, path)
        return roles


def _is_number(outline: tree.Outline) -> bool:
    return type(outline) is not int and outline[0] == tree.VALUE and outline[1] in (int, float)


def _is_native(outline: tree.Outline) -> bool:
    if outline[0] == tree.OPAQUE and not callable(outline[1].value):
        kind: Any = type(outline[1].value)
        return not natives.has_only_visible_state(kind)
    return outline[0] == tree.BOX and not natives.has_only_visible_state(outline[1]) and tree.stands_alone(outline)
