"""The forms that `torch.compile` has: functions, methods and decorators, and a program under `orchestrate run`."""

import copy
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from support.models import Lambda, assert_same, check
from support.splitting import around, one_cache, one_cache_folder, parts, rows  # noqa: F401
from torch import nn

import orchestrator

shares_a_cache = pytest.mark.usefixtures("one_cache")


def body():
    return around(None).body


@shares_a_cache
def test_a_function_as_a_decorator_with_and_without_keywords(tmp_path):
    layers, factor = body(), 2

    def scaled(x):
        """Its own words."""
        return layers(x) * factor

    for fast in (orchestrator.compile(scaled), orchestrator.compile(fullgraph=True, mode="max-autotune")(scaled)):
        for factor in (2, 3):  # noqa: B007
            check(fast, scaled, rows())
        assert (len(fast.outcomes), fast.__doc__, inspect.signature(fast)) == (
            2,
            scaled.__doc__,
            inspect.signature(scaled),
        )
    fast.export(tmp_path)
    check(orchestrator.load(tmp_path), scaled, x=rows())
    outer = Lambda(lambda self, x: fast(x))
    check(whole := orchestrator.compile(outer), outer, rows())
    factor = 2
    check(whole, outer, rows())
    assert parts(whole) == {"": "compiled"}


@shares_a_cache
def test_a_function_that_branches_compiles_the_modules_that_it_calls():
    layers = body()
    fast = orchestrator.compile(lambda x: layers(x) * x.max().item())
    for _ in range(2):
        check(fast, fast.__wrapped__, rows())
    assert parts(fast) == {"": "plain", "<Sequential>": "compiled"}


@shares_a_cache
def test_a_method_in_place_and_in_a_class():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.factor = body(), 2

        @orchestrator.compile
        def forward(self, x):
            return self.body(x) * self.factor

    model = around(lambda self, x: self.body(x) * 2)
    expected = model(rows())
    model.forward = orchestrator.compile(model.forward)
    for each in (model, copy.deepcopy(model), decorated := Model()):
        assert_same(each(rows()), expected)
    decorated.factor = 3
    assert_same(decorated(rows()), expected * 1.5)
    assert (len(model.forward.outcomes), len(Model.forward.outcomes)) == (1, 2)


@shares_a_cache
def test_a_child_that_another_method_calls_is_compiled_and_the_class_keeps_its_forward():
    class Model(Lambda):
        def encode(self, x):
            return self.body(x)

    model = Model(None, body=body())
    fast = orchestrator.compile(model)
    check(fast.encode, model.encode, rows())
    assert (parts(fast), type(fast).forward) == ({"": "not called", "body": "compiled"}, Model.forward)
    Model.encode = lambda self, x: 7
    assert fast.encode(rows()) == 7


@shares_a_cache
def test_a_plain_child_of_another_method_is_told_of_once(caplog):
    class Model(Lambda):
        def encode(self, x):
            return self.inner(x)

    fast = orchestrator.compile(Model(None, inner=around(lambda self, x: self.body(x) * x.max().item())))
    for _ in range(2):
        fast.encode(rows())
    assert caplog.text.count("Lambda runs plainly") == 1
    assert 0 < orchestrator.explain(fast).share < 1


@shares_a_cache
def test_an_export_has_the_calls_made_under_inference_mode(tmp_path):
    fast = orchestrator.compile(model := body())
    with torch.inference_mode():
        fast(rows())
    fast.export(tmp_path)
    check(orchestrator.load(tmp_path), model, rows())


@orchestrator.compile
def decorated(x):
    return x


def test_a_decorated_function_is_pickled_by_its_name():
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_disable_and_what_is_refused():
    assert orchestrator.compile(len, disable=True) is orchestrator.compile(disable=True)(len) is len
    with pytest.raises(orchestrator.UsageError, match="mode is 'fastest'"):
        orchestrator.compile(len, mode="fastest")
    with pytest.raises(orchestrator.UsageError, match=r"is a str; expected a torch\.nn\.Module or a function"):
        orchestrator.compile("model.pt")


APP = """
import subprocess, sys, torch
from torch import nn

torch.set_grad_enabled(False)
model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(3, 4)
expected, fast = model(x), torch.compile(model, mode="reduce-overhead")
assert fast._orig_mod is model and [*fast.state_dict()] == ["_orig_mod.0.weight", "_orig_mod.0.bias"]
fast.note = 1
assert model.note == 1 and not fast.eval().training and not model.training
del fast.note
assert model.train() and fast.training and model.eval() and len(fast) == 2 and not hasattr(model, "note")
results = [fast(x), torch.compile(dynamic=False)(lambda x: model(x))(x)]
model.compile()
assert all(torch.allclose(result, expected, atol=1e-6) for result in (*results, model(x)))
if sys.argv[1:]:
    subprocess.run([sys.executable, __file__], check=True)
    print("Dynamo" if "torch._dynamo" in sys.modules else "no Dynamo")
    assert type(torch.compile(model, backend="eager")) is torch._dynamo.OptimizedModule
    assert isinstance(fast, torch._dynamo.OptimizedModule)
"""


def test_an_unchanged_program_is_compiled_ahead_of_time_and_run(orchestrate, tmp_path, monkeypatch):
    def command(*arguments):
        done = subprocess.run([*ours, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    ours = [sys.executable, "-m", "orchestrator"]
    (tmp_path / "app.py").write_text(APP)
    command("compile", "--", *ours, "run", "--", sys.executable, "app.py")
    assert orchestrate.events("compile")
    monkeypatch.setenv("ORCHESTRATE_ON_MISS", "error")
    assert command("run", "--", sys.executable, "app.py", "with a child") == "no Dynamo\n"
