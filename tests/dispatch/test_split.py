"""A forward that no executable can stand for runs plainly, and its children are compiled."""

import dataclasses
import io
import math
import os
import pickle
import threading
import time

import numpy as np
import pytest
import torch
from support.models import Lambda, assert_same, check, statuses
from support.processes import wait_until
from support.splitting import around, assert_acts_alike, one_cache, one_cache_folder, parts, rows  # noqa: F401
from torch import nn

import orchestrator
from orchestrator.cache.store import Cache
from orchestrator.dispatch import part
from orchestrator.timing.read import read_events

SPLIT = {"": "plain", "body": "compiled"}
shares_a_cache = pytest.mark.usefixtures("one_cache")


def branching(self, x):
    return self.body(x) if x.sum() > 0 else -self.body(-x)


def loop_until_small(self, x):
    while x.norm() > 1:
        x = self.body(x) / 2
    return x


def retry_on_a_bad_index(self, x):
    try:
        return self.body(x)[(x[:, 0] * 3).long()]
    except IndexError:
        return x


def assert_positive(self, x):
    assert torch.isfinite(x).all(), "not finite"
    return self.body(x)


LINKS = torch.eye(3).to_sparse()


class Marked(torch.Tensor):
    pass


@shares_a_cache
@pytest.mark.parametrize(
    "function",
    [
        branching,
        loop_until_small,
        assert_positive,
        lambda self, x: self.body(x) * x.max().item(),
        lambda self, x: torch.sparse.mm(LINKS, self.body(x)),
        lambda self, x: self.body(x)[x > 0],
        lambda self, x: self.body(x).argmax(1).unique(),
        lambda self, x: self.body(x)[: int((x[:, 0] > 0).sum())],
        lambda self, x: [self.body(x)[index] for index in x[:, 0].argsort().tolist()],
        lambda self, x: self.body(x).repeat_interleave((x[:, 0] > 0) + 1, 0),
        lambda self, x: torch.from_numpy(np.sort(self.body(x).numpy())),
        lambda self, x: self.body(x) * len(f"{x.sum():.0f}"),
        lambda self, x: self.body(x) if torch.equal(x, x.abs()) else self.body(x).to_sparse().to_dense(),
        lambda self, x: self.body(x) * (1 + ("-" in str(x[0, 0]))),
        lambda self, x: nn.utils.rnn.pack_padded_sequence(self.body(x), (x[0] > 0) + 1, enforce_sorted=False).data,
    ],
)
def test_values_and_shapes_that_depend_on_data(function):
    def story(module, model, _):
        return [module(rows(seed=seed)) for seed in range(4)]

    assert parts(assert_acts_alike(lambda: (around(function), None), story)) == SPLIT
    logs = Cache().logs
    before = sum(event.phase == "trace" for event in read_events(logs))
    story(orchestrator.compile(around(function), on_miss="error"), None, None)
    assert sum(event.phase == "trace" for event in read_events(logs)) == before


@shares_a_cache
def test_a_forward_that_catches_an_error_of_an_executable():
    model = around(retry_on_a_bad_index)
    fast = orchestrator.compile(model)
    for x in (rows() * 0, rows().abs() + 1, rows() * 0):
        check(fast, model, x)
    assert parts(fast) == {"": "compiled"}


def marked(x, **attributes):
    vars(x).update(attributes)
    return x


@dataclasses.dataclass(eq=False)
class Mode:
    name: str = "first"


FIRST, SENTINEL = Mode(), rows()


@shares_a_cache
@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (lambda self, x: self.body(x) * (2 + (x.__class__ is torch.Tensor)), lambda: [(rows(),)]),
        (lambda self, x: self.body(x) * (2 + (type(x).__name__ == "Tensor")), lambda: [(rows(),)]),
        (lambda self, x: self.body(x) * getattr(x, "factor", 2), lambda: [(rows(),), (marked(rows(), factor=3),)]),
        (
            lambda self, x: self.body(x) * (2 + isinstance(x, nn.Parameter)),
            lambda: [(rows(),), (nn.Parameter(rows()),)],
        ),
        (lambda self, x: self.body(x) * {id(SENTINEL): 3}.get(id(x), 2), lambda: [(rows(),), (SENTINEL,)]),
        (lambda self, x: self.body(x) * (2 + (x is SENTINEL)), lambda: [(rows(),), (SENTINEL,)]),
        (lambda self, x, mode: self.body(x) * (2 + (mode is FIRST)), lambda: [(rows(), Mode()), (rows(), FIRST)]),
        (lambda self, x, mode: self.body(x) * {FIRST: 3}.get(mode, 2), lambda: [(rows(), FIRST), (rows(), Mode())]),
        (lambda self, x: self.body(x) * (2 + bool(x.storage_offset())), lambda: [(rows(),), (rows(4)[1:],)]),
        (lambda self, x: self.body(x) * (2 + (x._base is None)), lambda: [(rows(),), (rows(4)[1:],)]),
        (lambda self, x: self.body(x) * {torch.Tensor: 3}[type(x)], lambda: [(rows(),)]),
        (lambda self, x: self.body(x) * (2 + torch.compiler.is_compiling()), lambda: [(rows(),)]),
        (lambda self, x: self.body(x) * (2 + torch.compiler.is_exporting()), lambda: [(rows(),)]),
        (lambda self, x: self.body(x) * (2 + (x.device.type == "cpu")), lambda: [(rows(),)]),
        (lambda self, x, s: self.body(x) * (2 + (1 in s)), lambda: [(rows(), {0}), (rows(), {1})]),
        (lambda self, x, a: self.body(x) * int(a[0]), lambda: [(rows(), np.full(2, 2)), (rows(), np.full(2, 3))]),
        (lambda self, x, y: self.body(x) + y, lambda: [(rows(), rows().as_subclass(Marked))]),
    ],
)
def test_a_forward_cannot_tell_that_it_is_compiled(function, calls):
    def story(module, model, _):
        return [module(*arguments) for arguments in calls() * 2]

    assert_acts_alike(lambda: (around(function), None), story)


@shares_a_cache
def test_results_are_the_callers_own_or_the_models_as_in_eager():
    def function(self, x):
        return marked(self.body(x), note=1) if self.marks else self.body(x), self.kept, {1} if self.makes else None

    model = around(function, kept=[1], marks=False, makes=False)
    fast = orchestrator.compile(model)
    assert fast(rows())[1] is model.kept
    model.makes = True
    assert fast(rows())[2] is not fast(rows())[2]
    model.makes, model.marks = False, True
    assert orchestrator.compile(model)(rows())[0].note == 1


@shares_a_cache
def test_it_warns_once_and_explains_each_part(caplog):
    model = around(lambda self, x: self.inner(x), inner=around(branching))
    fast = orchestrator.compile(model)
    assert parts(fast) == {"": "not called"}
    for seed in range(9):
        check(fast, model, rows(seed=seed))
    line = f"{__file__}:{branching.__code__.co_firstlineno + 1}"
    (warning,) = (record.getMessage() for record in caplog.records)
    assert line in warning
    assert "needs the values" in warning
    explanation = orchestrator.explain(fast)
    assert parts(fast) == {"": "plain", "inner": "plain", "inner.body": "compiled"}
    assert str(explanation).splitlines()[1].startswith(f"inner (Lambda): plain; {line}")
    assert 0 < explanation.share < 1
    with pytest.raises(orchestrator.UsageError, match="this is a Lambda"):
        orchestrator.explain(model)


@shares_a_cache
def test_what_needs_one_graph_names_the_line(tmp_path):
    model, line = around(branching), f"test_split.py:{branching.__code__.co_firstlineno + 1}"
    fast = orchestrator.compile(model)
    fast(rows())
    with pytest.raises(orchestrator.CompileError, match=line):
        orchestrator.compile(model, fullgraph=True)(rows())
    with pytest.raises(orchestrator.CompileError, match=line):
        fast.export(tmp_path)
    with pytest.raises(orchestrator.CompileError, match=line), torch.enable_grad():
        orchestrator.compile_step(model, torch.optim.SGD(model.parameters()))(rows())
    with pytest.raises(orchestrator.CompileError, match="None of its children"):
        orchestrator.compile(Lambda(lambda self, x: x.item())).prepare(torch.ones(1))


@shares_a_cache
def test_a_bad_call_raises_eagers_error_and_splits_nothing(caplog):
    model = around(lambda self, x: self.body(x))
    fast = orchestrator.compile(model)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as raised:
        fast(torch.ones(3, 5))
    assert (type(raised.value), raised.value.__context__) == (RuntimeError, None)
    check(fast, model, rows())
    assert (parts(fast), caplog.text) == ({"": "compiled"}, "")


@shares_a_cache
def test_the_model_itself_stays_plain_on_every_thread():
    def function(self, x):
        thread = threading.Thread(target=lambda: elsewhere.append(self.body(x).grad_fn.name()))
        thread.start()
        thread.join()
        return self.body(x).grad_fn.name()

    model, elsewhere = around(function), []
    before = [{*vars(module)} for module in model.modules()]
    with torch.enable_grad():
        assert ("Tanh" in orchestrator.compile(model)(rows()), "Tanh" in model(rows())) == (False, True)
    assert all("Tanh" in name for name in elsewhere)
    assert before == [{*vars(module)} for module in model.modules()]
    check(pickle.loads(pickle.dumps(model.body)), model.body, rows())


@shares_a_cache
def test_a_cause_that_passes_leaves_the_model_whole():
    model = around(lambda self, x: self.head(self.body(x)), head=nn.LazyLinear(2))
    fast = orchestrator.compile(model)
    check(fast, model, rows())
    assert parts(fast) == SPLIT
    check(fast, model, rows())
    assert parts(fast) == {"": "compiled"}


def test_a_restart_traces_nothing_and_a_mended_forward_is_compiled_whole(inference):
    def function(self, x):
        x = self.second(self.first(x))
        return x[x[:, 0] > 0] if self.filters else x

    def make():
        return Lambda(function, first=around(branching), second=around(branching), filters=True)

    model = make()
    fast = orchestrator.compile(model)
    for count in (3, 5):
        check(fast, model, rows(count))
    assert statuses(fast) == ["compiled"] * 2  # Equal blocks share them: one for three rows, then one for any.
    traces = len(inference.events("trace"))
    restarted = orchestrator.compile(model, on_miss="error")
    for count in (7, 3, 1, 0, 9):
        check(restarted, model, rows(count))
    assert (len(inference.events("trace")), parts(restarted)) == (traces, parts(fast))
    model.filters, model.first, model.second = False, model.first.body, model.second.body
    check(mended := orchestrator.compile(model), model, rows())
    assert parts(mended) == {"": "compiled"}


@shares_a_cache
def test_a_child_that_needs_ever_more_executables_runs_plainly_past_the_bound(monkeypatch):
    monkeypatch.setattr(part, "MAX_EXECUTABLES_A_PART", 2)
    scaled = around(lambda self, x, factor: self.body(x) * math.sqrt(factor))
    model = Lambda(lambda self, x: self.scaled(x, float(x[0, 0])), scaled=scaled)
    fast = orchestrator.compile(model)
    for factor in (2, 3, 4, 5, 2, 6):
        check(fast, model, torch.full((3, 4), float(factor)))
    assert len(fast.outcomes) == 2
    assert "has needed 2 executables" in str(orchestrator.explain(fast))


def test_a_build_that_fails_runs_plainly_but_a_missing_compiler_is_an_error(inference, monkeypatch):
    model = around(branching)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(orchestrator.CompileError, match="no-such-compiler"):
        orchestrator.compile(model)(rows())
    monkeypatch.setenv("CXX", "false")
    check(fast := orchestrator.compile(model), model, rows())
    assert parts(fast) == {"": "plain", "body": "plain"}
    monkeypatch.delenv("CXX")  # The fault was this machine's, so no verdict keeps others from building.
    check(fast := orchestrator.compile(model), model, rows())
    assert parts(fast) == SPLIT


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_server_answers_while_its_parts_are_built_and_so_does_its_forked_child(inference):
    def is_compiled():
        time.sleep(0.1)  # The worker has a low priority, and a busy loop would starve it.
        check(fast, model, rows())
        return parts(fast) == SPLIT

    model = around(branching)
    fast = orchestrator.compile(model, on_miss="eager")
    assert fast.prepare(rows()).status == "pending"
    if (child := os.fork()) == 0:
        try:
            os._exit(not wait_until(is_compiled))
        finally:
            os._exit(1)
    wait_until(is_compiled)
    assert os.waitpid(child, 0)[1] == 0


@shares_a_cache
def test_transforms_and_arguments_nested_very_deep_run_plainly():
    model, nested = around(lambda self, x, extra=None: self.body(x)), []
    fast = orchestrator.compile(model)
    assert_same(torch.vmap(fast)(rows()), model(rows()))
    for depth in range(5000):
        nested = [nested]
        if depth in (150, 280, 4999):
            check(fast, model, rows(), nested)
    for _ in range(200_000):  # Python 3.14 writes JSON for as long as its stack lasts.
        nested = [nested]
    for refused in (
        lambda: fast.prepare(rows(), nested),
        lambda: orchestrator.summary(model, rows(), nested),
        lambda: orchestrator.compile(model, options={"a": nested}),
    ):
        with pytest.raises(orchestrator.Error, match=r"nested too deeply[^:]*$"):
            refused()


@shares_a_cache
def test_torch_compile_inside_or_outside():
    model = around(branching)
    check(orchestrator.compile(torch.compile(model, backend="eager")), model, rows())
    check(torch.compile(orchestrator.compile(model), backend="eager"), model, rows())


def test_hooks_that_must_run_go_around_a_compiled_forward_also_after_prepare_and_a_restart():
    model, seen = around(lambda self, x: self.body(x)), []
    model.register_forward_pre_hook(lambda module, args: seen.append(module) or (args[0] + 1,))
    model.register_forward_hook(lambda module, args, kwargs, y: seen.append(y) or -y, with_kwargs=True)
    orchestrator.compile(model).prepare(rows())
    fast = orchestrator.compile(model, on_miss="error")
    assert_same(fast(rows()), -model.body(rows() + 1))
    assert seen[0] is model
    assert_same(seen[1:], [model.body(rows() + 1)])
    assert parts(fast) == {"": "compiled"}
    with pytest.raises(orchestrator.CompileError, match="needs one graph"):
        fast.export(io.BytesIO())
