"""The quick tests of bytecode agree with its full decoding, in each release of Python."""

import argparse
import dis
import functools
from types import FunctionType

import pytest
from torch import nn

from orchestrator.guards import bytecode, natives

NAMES = natives.LOOKUPS | natives.WRITERS
MANY_NAMES = eval(f"lambda a: ({''.join(f'a.x{index},{chr(10)}' for index in range(300))} a.append,\n getattr)")


def test_no_line_that_writes_or_has_a_name_is_missed_and_most_others_are_spared():
    owners = (argparse.ArgumentParser, argparse.HelpFormatter, functools, nn.Module)
    functions = [each for owner in owners for each in vars(owner).values() if type(each) is FunctionType]
    found_in_all = lines_in_all = 0
    for code in [function.__code__ for function in (*functions, MANY_NAMES)]:
        uses = bytecode.uses_by_line(code)
        writing = {line for line in uses if any(use.action in ("write", "update") for use in uses[line])}
        naming = {
            instruction.positions.lineno or 0
            for instruction in dis.get_instructions(code)
            if instruction.opcode in dis.hasname and instruction.argval in NAMES
        }
        found = bytecode.lines_with(code, NAMES)
        assert writing | naming <= found, code
        found_in_all, lines_in_all = found_in_all + len(found), lines_in_all + len(uses)
    assert 0 < found_in_all < lines_in_all / 2


@pytest.mark.parametrize(
    ("function", "compares"),
    [
        (lambda a: (a is None, a is not True, a is False), False),
        (lambda a, b: a is b, True),
        (lambda a, b: a is (b if a else None), True),
    ],
)
def test_an_identity_matters_unless_it_is_compared_with_a_singleton(function, compares):
    uses = [use for uses in bytecode.uses_by_line(function.__code__).values() for use in uses]
    assert bytecode.may_compare_identities(function.__code__) == compares
    assert any(use.action == "identify" for use in uses) == compares


@pytest.mark.parametrize(
    ("clause", "catches"), [("except", True), ("except OSError", True), ("except* OSError", True), ("finally", False)]
)
def test_each_kind_of_handler_may_catch_an_error(clause, catches):
    assert bytecode.may_catch(compile(f"try: a()\n{clause}: b()", "", "exec")) == catches
