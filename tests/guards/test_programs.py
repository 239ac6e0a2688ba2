"""Small programs with state, branches and side effects act as in eager, whatever is changed between their calls.

All that a program works out in Python ends in a factor of 2 or 3, so that a few executables serve every one of them.
"""

import contextvars
import threading
import types

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.models import assert_same
from support.splitting import around, one_cache, one_cache_folder, rows  # noqa: F401

import orchestrator

# How each place is read, and how it is given a value.
PLACES = {
    "self.number": "self.number = {}",
    "self.holder.number": "self.holder.number = {}",
    "self.numbers[-1]": "self.numbers.append({})",
    "self.numbers[0]": "self.numbers[0] = {}",
    "table['number']": "table['number'] = {}",
    "getattr(self, 'HOLDER'.lower()).other": "self.holder.other = {}",
    "NUMBER": "NUMBER = {}",
    "variable.get()": "variable.set({})",
    "getattr(local, 'number', 0)": "local.number = {}",
    "self.body[0].weight.number": "self.body[0].weight.number = {}",
}
READ, WRITE = st.sampled_from([*PLACES]), st.sampled_from([*PLACES.values()])
VALUE = st.one_of(READ, st.sampled_from(["0", "1", "k", "k + 1", "x.shape[1]"]))
SIMPLE = st.one_of(
    st.builds("k += {}".format, READ),
    st.builds("k += {}".format, READ),
    st.builds(str.format, WRITE, VALUE),
    st.sampled_from(["log.append(k)", "own = [k]; own.append(1); k = sum(own)", "self.number += 1"]),
)
CONDITION = st.one_of(st.builds("{} % 2".format, READ), st.sampled_from(["k > 1", "k > 1", "x.sum() > 0"]))
STATEMENT = st.one_of(SIMPLE, st.builds("if {}:\n        {}".format, CONDITION, SIMPLE))
EVENT = st.one_of(st.integers(0, 3), st.builds(str.format, WRITE, st.integers(0, 3)))
"""The seed of a call's input, or a change."""


def live(statements, events, wrap):
    names = {"NUMBER": 0, "table": {"number": 0}, "log": [], "local": threading.local()}
    names["variable"] = contextvars.ContextVar("number", default=0)
    lines = "\n    ".join(["global NUMBER", "k = 0", *statements, "return self.body(x) * (2 + k % 2), k"])
    exec(f"def forward(self, x):\n    {lines}", names)
    model = names["self"] = around(
        names["forward"], number=0, numbers=[0], holder=types.SimpleNamespace(number=0, other=0)
    )
    model.body[0].weight.number = 0
    module = wrap(model)
    for event in (0, *events, 1):
        if isinstance(event, str):
            exec(event, names)
        else:
            yield module(rows(seed=event)), [eval(place, names) for place in PLACES], [*model.numbers], [*names["log"]]


@pytest.mark.usefixtures("one_cache")
@settings(suppress_health_check=[*HealthCheck])
@given(st.lists(STATEMENT, min_size=1, max_size=4), st.lists(EVENT, min_size=2, max_size=8))
def test_a_program_acts_as_in_eager(statements, events):
    assert_same([*live(statements, events, orchestrator.compile)], [*live(statements, events, lambda model: model)])
