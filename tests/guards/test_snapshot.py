"""The guard by itself, with no trace and no compile."""

import argparse
import functools
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from support.models import Lambda, mlp
from torch import nn

from orchestrator.compat import memory
from orchestrator.guards import bytecode
from orchestrator.guards.reach import Reach
from orchestrator.guards.snapshot import Notes, Snapshot
from orchestrator.guards.tracker import Tracker


def forward(self, x):
    return self.layers(x) * self.settings.factors[0] * float(self.array[0])


def watched():
    settings = argparse.Namespace(factors=[2], unread=[])
    model = Lambda(forward, layers=mlp(), settings=settings, array=np.ones(4), history=[])
    reach = Reach(model, ())
    with Tracker(reach).following():
        model(torch.ones(4))
    reach.finish()
    return model, Snapshot(reach.notes)


@pytest.mark.parametrize("python", ["this", "with another layout"])
@pytest.mark.parametrize(
    ("change", "holds"),
    [
        (lambda model: None, True),
        (lambda model: model.history.append(1), True),
        (lambda model: model.settings.unread.append(1), True),
        (lambda model: model.layers[0].weight.data.add_(1), True),
        (lambda model: model.layers.train().eval(), True),
        (lambda model: model.layers.train(), False),
        (lambda model: model.settings.factors.insert(0, 3), False),
        (lambda model: setattr(model.settings, "factors", [2]), False),
        (lambda model: delattr(model.settings, "factors"), False),
        (lambda model: model.array.fill(2), False),
        (lambda model: setattr(model.array, "shape", (2, 2)), False),
        (lambda model: model.layers.append(nn.Tanh()), False),
        (lambda model: model.layers[1].register_forward_hook(print), False),
        (lambda model: setattr(model.layers[1], "__class__", nn.Tanh), False),
        (lambda model: setattr(model.layers[0].bias, "mask", 1), False),
        (lambda model: setattr(model.layers[1], "__dict__", {**vars(model.layers[1])}), False),
        (lambda model: setattr(model.settings, "__dict__", {"factors": [3]}), False),
    ],
)
def test_it_holds_until_something_that_the_forward_reads_changes(change, holds, python, monkeypatch):
    if python == "with another layout":
        monkeypatch.setattr(memory, "is_as_expected", bool)
    model, snapshot = watched()
    assert snapshot.holds()
    assert snapshot.holds()  # From the second check on, it goes by the words of memory.
    assert (snapshot._words is None) == (python == "with another layout")
    change(model)
    assert snapshot.holds() == holds


@pytest.mark.parametrize("place", ["cell", "defaults", "class", "length"])
def test_a_change_that_is_undone_only_during_a_check_shows_in_the_next(place):
    """Another thread could do this: the change is there whenever the words are read, and gone in between."""
    cell, function, held, table, notes = types.CellType(2), lambda: None, nn.ReLU(), {}, Notes()
    notes.note_field(cell, "cell_contents")
    notes.note_field(held, "__class__")
    notes.note_alike([function], ("__name__", "__defaults__"))
    notes.containers.append((table, {}))
    put, old, new = {
        "cell": (functools.partial(setattr, cell, "cell_contents"), 2, 3),
        "defaults": (functools.partial(setattr, function, "__defaults__"), None, (3,)),
        "class": (functools.partial(setattr, held, "__class__"), nn.ReLU, nn.Tanh),
        "length": (lambda entries: (table.clear(), table.update(entries)), {}, {"hook": 1}),
    }[place]
    snapshot = Snapshot(notes)
    assert all(snapshot.holds() for _ in range(3))
    read = snapshot._read_words

    def read_while_changed():
        put(new)
        words = read()
        put(old)
        return words

    snapshot._read_words = read_while_changed
    assert snapshot.holds()
    snapshot._read_words = read
    put(new)
    assert not snapshot.holds()


def test_it_keeps_no_array_of_its_own():
    array = np.ones(4)
    reach = Reach(nn.Identity(), ())
    reach.notes.note_array(array)
    snapshot, reference = Snapshot(reach.notes), weakref.ref(array)
    del array
    gc.collect()
    assert (reference(), snapshot.holds()) == (None, False)


def spelt(expression):
    kind, name, of, _ = expression
    inner = {"attribute": lambda: f"{spelt(of)}.{name}", "item": lambda: f"{spelt(of)}[{spelt(name)}]"}
    return inner.get(kind, lambda: f"{spelt(of)}()" if kind == "call" else str(name) if name is not None else kind)()


@pytest.mark.parametrize(
    ("line", "written"),
    [
        ("a.b.c = x", ["a.b.c"]),
        ("a.b[k] = x", ["a.b[k]"]),
        ("a.b[k].c += f(x, y=1)", ["a.b[k].c"]),
        ("a.b += 1 if x else 2", ["a.b"]),
        ("a[1 if x else 2] = k", ["a[unknown]"]),
        ("(a if x else k).b = 1", ["unknown.b"]),
        ("a.b, k.c = x, x", ["a.b", "k.c"]),
        ("a.b = k.c = x", ["a.b", "k.c"]),
        ("del a.b, a[0]", ["a.b", "a[0]"]),
        ("f(x).b = 1", ["f().b"]),
        ("x = a.b; x.c = 1", ["a.b.c"]),
        ("for x in a.b: x.c = 1", ["a.b[unknown].c"]),
        ("x = [a, k]", []),
        ("a.b[-1].c = a.b[''].c = None", ["a.b[-1].c", "a.b[].c"]),
        ("a.f([i for i in k], x).c = 1", ["a.f().c"]),
        ("a.f(list(i for i in k), x).c = 1", ["a.f().c"]),
        ("a.f((yield from k), lambda i=1: i).c = 1", ["a.f().c"]),
        ("with a.b as x: x.c = 1", ["unknown().c"]),
        ("x, *k = a.b; x.c = k.c = 1", ["unknown.c", "unknown.c"]),
    ],
)
def test_the_targets_of_a_line_are_read_from_its_bytecode(line, written):
    names = {}
    exec(f"def function(a, k, x):\n    {line}\n    return f(a, k, x) + 1", names)  # Python would copy a shorter end.
    uses = bytecode.uses_by_line(names["function"].__code__)[2]
    assert sorted(spelt(use.target) for use in uses if use.action == "write") == written
