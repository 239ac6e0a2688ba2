"""The names that a function's code reads and writes. `dis` would be ten times slower."""

import opcode
from collections.abc import Iterator
from types import CodeType


def mentioned(code: CodeType) -> set[str]:
    """Every global and attribute that it names, and its strings, which `getattr` may be given."""
    return {*code.co_names, *(constant for constant in code.co_consts if type(constant) is str)}


def globals_used(code: CodeType) -> list[str]:
    loaded = [code.co_names[index >> 1] for index in _arguments(code, "LOAD_GLOBAL")]
    return [*dict.fromkeys(loaded + _names(code, "STORE_GLOBAL"))]


def imported(code: CodeType) -> list[str]:
    return _names(code, "IMPORT_NAME")


def may_write(code: CodeType, name: str) -> bool:
    """Whether it can assign or delete an attribute, a global or a closure's variable of that name."""
    if "setattr" in code.co_names or (name in code.co_freevars and [*_arguments(code, "STORE_DEREF")]):
        return True
    return any(name in _names(code, operation) for operation in ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL"))


def may_test_for_int(code: CodeType) -> bool:
    names = code.co_names
    return ("isinstance" in names or "type" in names) and ("int" in names or "Integral" in names or "Number" in names)


def _names(code: CodeType, operation: str) -> list[str]:
    return [code.co_names[index] for index in _arguments(code, operation)]


def _arguments(code: CodeType, operation: str) -> Iterator[int]:
    instructions = code.co_code
    operations, at = instructions[::2], -1
    while (at := operations.find(opcode.opmap[operation], at + 1)) >= 0:
        high = instructions[2 * at - 1] if operations[at - 1] == opcode.EXTENDED_ARG else 0
        yield high << 8 | instructions[2 * at + 1]
