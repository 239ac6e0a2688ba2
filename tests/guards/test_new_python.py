"""What Python 3.15 has brought is followed, and a later Python runs plainly."""

import builtins
import dis
import importlib
import itertools
import sys

import pytest
import torch
from support.models import check
from support.splitting import around, one_cache, one_cache_folder, parts, rows  # noqa: F401
from torch import nn

import orchestrator
from orchestrator.capture import record
from orchestrator.compat import instructions

pytestmark = pytest.mark.usefixtures("one_cache")
on_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="Python 3.15 has brought this")
SPLIT = {"": "plain", "body": "compiled"}
_numbers = itertools.count()


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Makes a model from an import and its forward's last lines. The package `NAME` has yet to be imported."""
    name = f"lazy_settings_{next(_numbers)}"
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text("factor, calls = 2, []\n")
    (tmp_path / name / "inner.py").write_text("factor = 2\n")
    monkeypatch.syspath_prepend(tmp_path)

    def make(statement, *lines):
        names = {"__name__": "program", "debug": False}
        source = "\n    ".join([f"{statement}\ndef forward(self, x):", "y = self.body(x)", *lines])
        exec(compile(source.replace("NAME", name), "program.py", "exec"), names)
        return around(names["forward"]), name

    return make


def test_this_python_is_known():
    assert instructions.are_known()


@pytest.mark.parametrize("novelty", ["release", "instruction"])
def test_a_python_that_is_not_known_runs_plainly(novelty, monkeypatch):
    if novelty == "release":
        monkeypatch.setattr(instructions, "NEWEST_PYTHON", (3, 13))
    else:
        monkeypatch.setattr(dis, "opmap", dis.opmap | {"STORE_ANYWHERE": 200})
    model = around(lambda self, x: self.body(x))
    check(fast := orchestrator.compile(model), model, rows())
    assert {*parts(fast).values()} == {"plain"}


@on_3_15
@pytest.mark.parametrize(
    ("statement", "read", "module"),
    [
        ("lazy import NAME", "NAME.factor", ""),
        ("lazy import NAME.inner", "NAME.inner.factor", ".inner"),
        ("lazy from NAME import inner\nlazy import math", "math.gcd(inner.factor, 6)", ".inner"),
    ],
)
def test_a_lazy_import_leaves_the_forward_whole_and_guarded(program, statement, read, module):
    model, name = program(statement, f"return y, {read}")
    fast = orchestrator.compile(model, fullgraph=True)
    assert [fast(rows())[1] for _ in range(3)] == [2, 2, 2]
    importlib.import_module(name + module).factor = 3
    assert fast(rows())[1] == 3


@on_3_15
@pytest.mark.parametrize(
    "lines", [["if debug:", "    NAME.factor", "return y"], ["return NAME.factor if debug else y"]]
)
def test_a_lazy_import_that_is_never_read_is_never_made(program, lines):
    model, name = program("lazy import NAME", *lines)
    check(orchestrator.compile(model), model, rows())
    assert name not in sys.modules


@on_3_15
@pytest.mark.parametrize("line", ["NAME.calls.append(1)", "debug or NAME.calls.append(1)"])
def test_an_effect_through_a_lazy_import_happens_once(program, line):
    model, name = program("lazy import NAME", line, "return y")
    fast = orchestrator.compile(model)
    for _ in range(3):
        fast(rows())
    assert (sys.modules[name].calls, parts(fast)) == ([1, 1, 1], SPLIT)


@on_3_15
def test_prepare_undoes_an_effect_through_a_lazy_import(program):
    model, name = program("lazy import NAME", "y.tolist()", "NAME.calls.append(1)", "return y")
    orchestrator.compile(model).prepare(rows())
    assert sys.modules[name].calls == []


@on_3_15
def test_a_lazily_imported_clock_is_not_frozen(program):
    model, _ = program("lazy from time import perf_counter_ns", "return y, perf_counter_ns()")
    fast = orchestrator.compile(model)
    assert len({fast(rows())[1] for _ in range(3)}) == 3


@on_3_15
def test_a_lazy_import_that_fails_raises_as_in_eager(program):
    model, _ = program("lazy import NAME_is_missing", "return y, NAME_is_missing.factor")
    with pytest.raises(ModuleNotFoundError):
        orchestrator.compile(model)(rows())


def test_a_tracer_that_cannot_be_imported_shows_its_own_error(monkeypatch):
    """Sympy cannot be imported once all imports are lazy."""
    monkeypatch.setattr(record, "Recorder", lambda *given: importlib.import_module("a_missing_module"))
    with pytest.raises(ModuleNotFoundError):
        orchestrator.compile(nn.Softsign())(rows())


@on_3_15
def test_what_a_frozendict_holds_is_guarded():
    unset = builtins.sentinel("unset")
    table = builtins.frozendict(factors=[2], other=unset)
    fast = orchestrator.compile(around(lambda self, x: (self.body(x), table["factors"][0], table["other"] is unset)))
    assert [fast(rows())[1:] for _ in range(3)] == [(2, True)] * 3
    table["factors"][0] = 3
    assert (fast(rows())[1], parts(fast)) == (3, {"": "compiled"})


@on_3_15
def test_a_frozendict_as_an_argument():
    model = around(lambda self, x, table: (self.body(x), table["y"], table["factors"][0]))
    fast, factors = orchestrator.compile(model), [2]
    for seed in range(3):
        factors[0], y = seed, rows(seed=seed)
        _, returned, factor = fast(rows(), builtins.frozendict(y=y, factors=factors))
        assert (torch.equal(returned, y), factor) == (True, seed)


@on_3_15
@pytest.mark.parametrize("effect", [lambda table: table["all"].pop(), lambda table: table["all"].take_bytes(1)])
def test_a_change_to_what_a_frozendict_holds_is_repeated(effect):
    table = builtins.frozendict(all=bytearray(5))
    fast = orchestrator.compile(around(lambda self, x: (self.body(x), effect(table))))
    for _ in range(3):
        fast(rows())
    assert (len(table["all"]), parts(fast)) == (2, SPLIT)
