"""Replay accepts a recording only if a real trace gives the same graph. Nothing here is compiled."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from orchestrator.acquire.request import Config, Request
from orchestrator.arguments.call import Call
from orchestrator.capture.record import trace
from orchestrator.capture.replay import Mismatch, Recording, replay
from orchestrator.notation import first_broken


def in_place(a, b, k):
    out = torch.zeros(a.shape)
    out[:, int(k) % 4] = b[:, 0]
    return out


def under_autocast(a, b, k):
    with torch.autocast("cpu", enabled=k > 1):
        return (a @ torch.ones(4, 4)).float()


# Each takes two earlier values and a number.
OPERATIONS = [
    lambda a, b, k: a + b,
    lambda a, b, k: torch.add(a, b),
    lambda a, b, k: a - b,
    lambda a, b, k: a * k,
    lambda a, b, k: k - a,
    lambda a, b, k: torch.add(a, b, alpha=k),
    lambda a, b, k: a.clone().mul_(b),
    lambda a, b, k: a.to(torch.float32),
    lambda a, b, k: F.gelu(a, approximate="tanh" if k > 1 else "none"),
    lambda a, b, k: a + (a.max(1, keepdim=True).values if k > 1 else a.max(1, keepdim=True).indices),
    lambda a, b, k: (a.T if k > 1 else a.mT).T,
    lambda a, b, k: a[:, [0, 1, 2, int(k) % 4]],
    lambda a, b, k: a + torch.tensor([k, 0, 0, 0]),
    lambda a, b, k: a + torch.arange(4).roll(int(k)),
    lambda a, b, k: a * a.shape[0],
    lambda a, b, k: a if a.shape[0] > k + 2 else a * 2,
    lambda a, b, k: a if a.shape[0] % 2 else a + k,
    in_place,
    under_autocast,
]
NUMBERS = st.sampled_from([0.0, -0.0, 1, 1.0, 2, 3])
LINE = st.tuples(st.integers(0, len(OPERATIONS) - 1), st.integers(0, 9), st.integers(0, 9), NUMBERS)


class Program(nn.Module):
    def __init__(self, lines, returned):
        super().__init__()
        self.lines, self.returned = lines, returned
        self.first, self.second = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))

    def forward(self, x):
        values = [x, x * self.first, x * self.second]
        for operation, a, b, k in self.lines:
            values.append(OPERATIONS[operation](values[a % len(values)], values[b % len(values)], k))
        return values[-1 - self.returned % len(values)]


@st.composite
def edited_programs(draw):
    lines, returned = draw(st.lists(LINE, min_size=1, max_size=4)), draw(st.integers(0, 1))
    edited, at, other = [*lines], draw(st.integers(0, len(lines) - 1)), draw(LINE)
    edit = draw(st.sampled_from(["field", "field", "field", "insert", "delete", "return", "nothing"]))
    if edit == "field":
        field = draw(st.integers(0, 3))
        edited[at] = (*lines[at][:field], other[field], *lines[at][field + 1 :])
    elif edit in ("insert", "delete"):
        edited[at : at + (edit == "delete")] = [other] * (edit == "insert")
    return Program(lines, returned), Program(edited, returned + (edit == "return"))


def request(model, size, free):
    config = Config.checked(None, None, {"x": {0: "n"}} if free else None, "native", None)
    return Request(model, config, Call(["x"], [torch.ones(size, 4)], {}))


@pytest.mark.parametrize("free", [False, True], ids=["fixed", "free"])
@given(edited_programs(), st.integers(1, 7))
@torch.no_grad()
def test_replay_accepts_only_what_traces_to_the_same_graph(free, programs, size):
    original, edited = programs
    size, hints = (size, [4]) if free else (4, [])
    first, second = request(original, 4, free), request(edited, size, free)
    traced = trace(first, first.wanted, hints)
    recording = Recording(first.wanted, hints, traced.graph.conditions, traced.passes, None, first.wanted, {})
    assert traced.doubt is None
    replay(first, recording, hints)
    if first_broken(recording.conditions, [size] * free):
        return
    try:
        _, conditions = replay(second, recording, [size] * free)
    except Mismatch:
        return
    # It vouches for this size, and for every other that meets its conditions.
    for other in range(2, 8) if free else [4]:
        if not first_broken(recording.conditions + conditions, [other] * free):
            again = trace(request(edited, other, free), first.wanted, [other] * free).graph
            assert again._replace(conditions=[]) == traced.graph._replace(conditions=[])
