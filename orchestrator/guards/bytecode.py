"""What each line of a function reads and writes, as far as its bytecode tells.

A trace function is told that a line is about to run, but not on which objects. So this follows the instructions as the
interpreter would, with expressions such as `self.history[key]` in place of values. `places` then finds the objects.
Decoding takes about a millisecond for a long function, so the quick tests come first and rule most functions out.
"""

import dis
import functools
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, dropwhile, pairwise
from types import CodeType
from typing import Any, Literal, NamedTuple

from ..compat import instructions
from ..compat.instructions import COMMON_CONSTANTS, WRITES


class Expression(NamedTuple):
    """How a value is reached. `kind` says what `name` and `of` mean."""

    kind: Literal["variable", "global", "constant", "attribute", "item", "call", "new", "unknown"]
    name: Any = None
    """The name of a variable, global or attribute, a constant's value, or an item's key as an expression."""
    of: Expression | None = None
    """What the attribute or item belongs to, or what is called."""
    arguments: tuple[Expression, ...] = ()


class Use(NamedTuple):
    """One thing that a line does. "update" is an operator such as `+=`, which may change its left side in place.

    "pass on" is a read of a global or an attribute that is not called there and then, and "identify" one side of `is`.
    """

    action: Literal["read", "call", "write", "update", "pass on", "identify"]
    target: Expression
    is_cumulative: bool = False
    """Whether a write stores the result of such an operator, and so differs each time."""


UNKNOWN = Expression("unknown")
_NEW = Expression("new")
_UPDATED = Expression("new", "updated")
_NULL = Expression("constant")

_SINGLETONS = (bool, type(None))


def _opcode(name: str) -> int:
    """A later release may lack the instruction. It runs no dry run, but must be able to import this file."""
    return dis.opmap.get(name, 255)


_IS, _LOAD_CONST, _LOAD_COMMON_CONSTANT = map(_opcode, ("IS_OP", "LOAD_CONST", "LOAD_COMMON_CONSTANT"))
_LOAD_ATTR, _FILLERS = _opcode("LOAD_ATTR"), bytes(map(_opcode, ("CACHE", "EXTENDED_ARG")))
# Each with the bits of its argument that are no part of the name's index.
_ON_GLOBALS = [
    (_opcode(name), int(name == "LOAD_GLOBAL"))
    for name in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
]
_LOADS = {*map(_opcode, ("LOAD_GLOBAL", "LOAD_ATTR"))}  # The lowest bit of their argument says that a call follows.
_ALWAYS_OF_NOTE = {*dis.hasname, *map(_opcode, (*WRITES, "STORE_DEREF", "DELETE_DEREF"))} - _LOADS


def _is_update(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")


def _spellings_of_updates() -> list[bytes]:
    """The bytes of the in-place operators that containers have, in this release of Python."""
    code = compile("a += b; a -= b; a *= b; a |= b; a &= b; a ^= b", "", "exec")
    return [code.co_code[each.offset : each.offset + 2] for each in dis.get_instructions(code) if _is_update(each)]


_UPDATE_BYTES = _spellings_of_updates()


def strings_in(code: CodeType) -> list[str]:
    constants = chain.from_iterable(each if type(each) is tuple else (each,) for each in code.co_consts)
    return [constant for constant in constants if type(constant) is str]


def mentioned(code: CodeType) -> set[str]:
    """Every global and attribute that it names, and its strings, which `getattr` may be given."""
    strings = strings_in(code)
    if "attrgetter" in code.co_names:
        strings += ".".join(strings).split(".")
    if "format" in code.co_names or "format_map" in code.co_names:
        strings += paths_in(" ".join(strings))
    return {*code.co_names, *strings}


def paths_in(template: str) -> list[str]:
    """The attributes that a format string reads, as `config` and `scale` in "{0.config.scale:.2f}"."""
    return [name for field in re.findall(r"\{([^{}:!]*)", template) for name in re.findall(r"\.(\w+)", field)]


def globals_used(code: CodeType) -> set[str]:
    """Those of its names that are globals, and not only attributes."""
    return {name for _, name in _uses_of_names(code, _ON_GLOBALS)}


def handed_on(code: CodeType, names: set[str]) -> set[str]:
    """Those of the `names` whose global, attribute or variable it uses otherwise than to take an attribute from it.

    That is done by a dot, or with `getattr` or `hasattr`.
    """
    operations, found = code.co_code[::2], set()
    global_at = dict(_uses_of_names(code, _ON_GLOBALS))
    for at, name in chain(global_at.items(), _uses_of_names(code, [(_LOAD_ATTR, 1)])):
        if name in names and operations[at + 1 :].lstrip(_FILLERS)[0] != _LOAD_ATTR:
            is_method = operations[at] == _LOAD_ATTR and code.co_code[2 * at + 1] & 1
            up_to_the_root = operations[: at + 1].rstrip(bytes([*_FILLERS, _LOAD_ATTR]))  # That is the `a` of `a.b.c`.
            callee = global_at.get(len(up_to_the_root[:-1].rstrip(_FILLERS)) - 1)
            if not is_method and callee not in ("getattr", "hasattr"):
                found.add(name)
    if has(code, "IMPORT_NAME") or not names.isdisjoint((*code.co_varnames, *code.co_cellvars, *code.co_freevars)):
        found |= names & _variables_handed_on(code)
    return found


def _variables_handed_on(code: CodeType) -> set[str]:
    """With the name of each module that one of them was imported from."""
    found, modules, cells = set(), set(), {*code.co_cellvars, *code.co_freevars}
    for each, following in pairwise(each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"):
        if each.opname == "IMPORT_NAME":
            modules.add((_variables_of(following)[0], each.argval))
        elif "LOAD_FAST" in each.opname or each.opname == "LOAD_DEREF":
            loaded = _variables_of(each)[each.opname.startswith("STORE") :]
            passed = {*loaded[:-1]} if following.opname == "LOAD_ATTR" else {*loaded}
            # Any other load of a cell only gives it to an inner function, whose own code tells what becomes of it.
            found |= passed if each.opname == "LOAD_DEREF" else passed - cells
    return found | {module for variable, module in modules if variable in found}


def _variables_of(instruction: dis.Instruction) -> tuple[Any, ...]:
    return instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)


def _uses_of_names(code: CodeType, kinds: Iterable[tuple[int, int]]) -> Iterator[tuple[int, str]]:
    """Each with the number of its instruction."""
    operations, arguments = code.co_code[::2], code.co_code[1::2]
    for operation, shift in kinds:
        at = operations.find(operation)
        while at >= 0:
            high = arguments[at - 1] << 8 if at and operations[at - 1] == dis.EXTENDED_ARG else 0
            yield at, code.co_names[(high | arguments[at]) >> shift]
            at = operations.find(operation, at + 1)


def modules_imported(code: CodeType) -> list[str]:
    if not has(code, "IMPORT_NAME"):
        return []
    return [each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"]


def has(code: CodeType, *operations: str) -> bool:
    present = code.co_code[::2]
    return any(_opcode(name) in present for name in operations)


def may_write(code: CodeType) -> bool:
    """False only if it assigns nothing but its own variables. It may still call something that writes."""
    if has(code, *WRITES) or (code.co_freevars and has(code, "STORE_DEREF", "DELETE_DEREF")):
        return True
    return any(map(code.co_code.__contains__, _UPDATE_BYTES))


def lines_with(code: CodeType, names: Collection[str]) -> set[int]:
    """All the lines that write or use one of `names`, and perhaps a few more. It decodes nothing."""
    spellings = [*_UPDATE_BYTES]
    for index in [index for index, name in enumerate(code.co_names) if name in names]:
        for operation in _LOADS:  # Of a long argument, only the lowest byte is compared.
            spellings += [bytes([operation, (index << 1 | flag) & 255]) for flag in (0, 1)]
    content = code.co_code
    spellings = [*filter(content.__contains__, spellings)]
    return {
        line or 0
        for start, end, line in code.co_lines()
        if not _ALWAYS_OF_NOTE.isdisjoint(content[start:end:2]) or any(map(content[start:end].count, spellings))
    }


def may_compare_identities(code: CodeType) -> bool:
    """Whether it has an `is` whose right side may be anything but None, True or False."""
    operations, arguments = code.co_code[::2], code.co_code[1::2]
    if _IS not in operations:
        return False
    places = [at for at, operation in enumerate(operations) if operation == _IS]
    tables = {_LOAD_CONST: code.co_consts, _LOAD_COMMON_CONSTANT: COMMON_CONSTANTS}
    for at in places:
        is_plain_constant = operations[at - 1] in tables and operations[at - 2] != dis.EXTENDED_ARG
        if not is_plain_constant or type(tables[operations[at - 1]][arguments[at - 1]]) not in _SINGLETONS:
            return True
    # A jump brings another right side, as in `a is (b if c else None)`.
    return not {2 * at for at in places}.isdisjoint(dis.findlabels(code.co_code))  # type: ignore[arg-type]


def may_ask_for_a_class(code: CodeType) -> bool:
    return "__class__" in mentioned(code) or ("type" in code.co_names and "type" in globals_used(code))


def may_tell_free_sizes(code: CodeType) -> bool:
    """Whether it may ask what a free size cannot answer as an int would. `isinstance(size, int)` it can."""
    names = code.co_names
    return "SymInt" in names or (
        "type" in names and ("int" in names or "float" in names) and "type" in globals_used(code)
    )


def may_catch(code: CodeType) -> bool:
    """Whether it has an `except` clause, or `contextlib.suppress`. A `finally` or a `with` lets an error pass."""
    operations = [instruction.opname for instruction in dis.get_instructions(code)]
    has_bare_except = ("PUSH_EXC_INFO", "POP_TOP") in pairwise(operations)
    return has_bare_except or has(code, "CHECK_EXC_MATCH", "CHECK_EG_MATCH") or "suppress" in code.co_names


def is_sure_to_read(code: CodeType, offset: int, name: str) -> bool:
    """Whether the instructions from `offset` on come to that global or attribute before they come to a branch."""
    for each in dropwhile(lambda each: each.offset < offset, dis.get_instructions(code)):
        if each.opcode in dis.hasjump or each.opname in instructions.NO_WAY_ON:
            break
        if each.opname.startswith(("LOAD_", "IMPORT_FROM")) and each.opcode in dis.hasname and each.argval == name:
            return True
    return False


def checksum(codes: Iterable[CodeType]) -> int:
    """It changes with what these functions do, and not with their comments, files or line numbers."""
    constants = (str, int, float, bool)
    parts = {(code.co_code, code.co_names, *(c for c in code.co_consts if type(c) in constants)) for code in codes}
    return zlib.crc32(repr(sorted(map(repr, parts))).encode(errors="backslashreplace"))


@functools.lru_cache(maxsize=4096)
def uses_by_line(code: CodeType) -> dict[int, list[Use]]:
    reader, found = _Reader(code), defaultdict(list)
    for instruction in dis.get_instructions(code):
        line = instruction.positions and instruction.positions.lineno
        for use in reader.step(instruction, line):
            found[line or 0].append(use)
    called = {id(use.target.of) for uses in found.values() for use in uses if use.action == "call"}
    for uses in found.values():
        reads = [use.target for use in uses if use.action == "read" and use.target.kind != "variable"]
        uses += [Use("pass on", target) for target in reads if id(target) not in called]
    return dict(found)


class _Reader:
    """The interpreter's stack, of expressions."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._stack: list[Expression] = []
        self._arrivals: dict[int, list[Expression]] = {}  # The stack with which a jump lands at each offset.
        self._falls_through = True
        self._line: int | None = None
        # A variable has the value that it had when its line began, unless that line has assigned it.
        self._assigned: dict[str, Expression] = {}

    def step(self, instruction: dis.Instruction, line: int | None) -> list[Use]:
        if line and line != self._line:
            self._line, self._assigned = line, {}
        self._arrive(instruction.offset)
        if instruction.opcode in dis.hasjump:
            effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=True)
            self._join(instruction.argval, self._stack[: len(self._stack) + effect] + [UNKNOWN] * effect)
        self._falls_through = instruction.opname not in instructions.NO_WAY_ON
        return [*self._run(instruction)]

    def _arrive(self, offset: int) -> None:
        if self._falls_through and offset in self._arrivals:
            self._join(offset, self._stack)
        self._stack = self._arrivals.pop(offset, self._stack if self._falls_through else [])

    def _join(self, offset: int, stack: list[Expression]) -> None:
        other = self._arrivals.get(offset, stack)
        pairs = zip(reversed(stack), reversed(other), strict=False)
        self._arrivals[offset] = [first if first == second else UNKNOWN for first, second in pairs][::-1]

    def _pop(self) -> Expression:
        """A handler of exceptions starts with a stack that is not known."""
        return self._stack.pop() if self._stack else UNKNOWN

    def _pop_many(self, count: int) -> list[Expression]:
        return [self._pop() for _ in range(count)][::-1]

    def _run(self, instruction: dis.Instruction) -> Iterator[Use]:
        name, argument, stack = instruction.opname, instruction.argval, self._stack
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if name in instructions.ON_VARIABLES:
            yield from self._move_variables(name, argument if type(argument) is tuple else (argument,))
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(Expression("constant", argument))
        elif name == "LOAD_COMMON_CONSTANT":
            stack.append(Expression("constant", COMMON_CONSTANTS[instruction.arg or 0]))
        elif name == "LOAD_GLOBAL":  # Before a call it pushes an empty slot too.
            stack += [Expression("global", argument)] + [_NULL] * (effect - 1)
            yield Use("read", stack[-effect])
        elif name in ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "LOAD_FROM_DICT_OR_DEREF"):
            self._pop_many(1 - effect)
            stack.append(UNKNOWN)  # The body of a class may have a name of its own that comes first.
            yield Use("read", Expression("variable" if name.endswith("DEREF") else "global", argument))
        elif name in ("LOAD_ATTR", "IMPORT_FROM"):
            owner = self._pop()
            stack += [Expression("attribute", argument, owner)] * (1 + effect)
            yield Use("read", stack[-1])
        elif name == "LOAD_SUPER_ATTR":
            owner = Expression("call", None, Expression("global", "super"))
            self._pop_many(3)
            stack += [Expression("attribute", argument, owner)] * (3 + effect)
            yield Use("read", stack[-1])
        elif name == "PUSH_NULL":
            stack.append(_NULL)
        elif name == "BINARY_OP" and instruction.argrepr == "[]":
            owner, key = self._pop_many(2)
            stack.append(Expression("item", key, owner))
        elif name == "BINARY_SLICE":
            stack.append(Expression("item", UNKNOWN, self._pop_many(3)[0]))
        elif name == "GET_ITER":  # What is iterated over stands for its iterator and, on Python 3.15, its position.
            stack += [self._pop()] * (1 + effect)
        elif name == "FOR_ITER":
            stack.append(Expression("item", UNKNOWN, stack[-1] if stack else UNKNOWN))
        elif name == "UNPACK_SEQUENCE":
            stack += [Expression("item", UNKNOWN, self._pop())] * argument
        elif name in ("CALL", "CALL_KW"):
            callee, _, *arguments = self._pop_many(argument + 2 + (name == "CALL_KW"))
            stack.append(Expression("call", None, callee, (*arguments,)))
            yield Use("call", stack[-1])
        elif name == "COPY":
            stack += (top := self._pop_many(argument)) + top[:1]
        elif name == "SWAP":
            lowest, *middle, highest = self._pop_many(argument)
            stack += [highest, *middle, lowest]
        elif name == "IS_OP":
            sides = self._pop_many(2)
            if not any(side.kind == "constant" and type(side.name) in _SINGLETONS for side in sides):
                yield from (Use("identify", side) for side in sides)
            stack.append(_NEW)
        elif name in WRITES:
            yield self._write(name, argument)
        elif _is_update(instruction):
            yield Use("update", self._pop_many(2)[0])
            stack.append(_UPDATED)
        elif name in instructions.ONLY_POP:
            self._pop_many(-effect)
        elif name in instructions.GIVE_SEVERAL:
            count = max(1 + effect, 2)
            self._pop_many(count - effect)
            stack += [UNKNOWN] * count
        else:
            self._pop_many(1 - effect)
            stack += [_NEW if name in instructions.MAKE_A_VALUE else UNKNOWN] * max(effect, 1)

    def _move_variables(self, operation: str, names: tuple[str, ...]) -> Iterator[Use]:
        """One instruction can move two, as `STORE_FAST_LOAD_FAST` does."""
        verbs = [word for word in operation.split("_") if word in ("LOAD", "STORE", "DELETE")]
        for verb, name in zip(verbs, names, strict=True):
            variable = Expression("variable", name)
            if verb == "LOAD":
                self._stack.append(self._assigned.get(name, variable))
                yield Use("read", variable)
                continue
            self._assigned[name] = self._pop() if verb == "STORE" else UNKNOWN
            if name in self._code.co_freevars:
                yield Use("write", variable)

    def _write(self, operation: str, name: str) -> Use:
        if operation.endswith("GLOBAL"):
            target = Expression("global", name)
        elif operation.endswith("ATTR"):
            target = Expression("attribute", name, self._pop())
        elif operation == "STORE_SLICE":
            target = Expression("item", UNKNOWN, self._pop_many(3)[0])
        else:
            owner, key = self._pop_many(2)
            target = Expression("item", key, owner)
        return Use("write", target, operation.startswith("STORE") and self._pop() == _UPDATED)
