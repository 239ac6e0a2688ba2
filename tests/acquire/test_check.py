"""No library is published unless it agrees with eager."""

import copy
import os
import re
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from support.caching import command
from support.models import Lambda, assert_same, check, statuses
from support.processes import wait_until
from torch import nn

import orchestrator
from orchestrator.acquire import build
from orchestrator.acquire import check as checking
from orchestrator.acquire.check import child, compare, noise, precision, runs
from orchestrator.acquire.check.samples import Sample
from orchestrator.cache.store import Cache, describe_entry
from orchestrator.compat.operators import DispatchMode
from orchestrator.compiler.build import entry
from orchestrator.compiler.cures.table import CAUTIONS
from orchestrator.compiler.graph import Input
from orchestrator.compiler.trace import operators
from orchestrator.details import SHARED_SETTINGS, Details
from orchestrator.errors import RunError
from scripts.sweep.library import Case, Trace

# Inductor's own switch for tests: each ReLU that it generates adds 1 instead.
WRONG_RELU = {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}


def rectifier():
    return Lambda(lambda self, x: (x * self.scale).relu() * 2, scale=nn.Parameter(torch.randn(19)))


def published(timeline):
    entries = [describe_entry(folder) for folder in Cache(timeline.cache_dir).entries.glob("*")]
    return [details for each in entries if (details := Details.read(each.details)).libraries]


def test_a_planted_fault_is_caught_and_only_a_cautious_build_is_published(inference):
    model = rectifier()
    fast = orchestrator.compile(model, options=WRONG_RELU)
    check(fast, model, torch.randn(3, 19))
    (details,), (event,) = published(inference), inference.events("compile")
    assert details.check == event.details["check"] == "agrees with the model on the call's inputs"
    assert details.caution == event.details["caution"]
    assert details.caution.startswith("ATen's kernels, since on the call's inputs, result 0 differs from eager's")
    shown = command("inspect", fast.outcomes[0].key).stdout
    assert f"check: {details.check}\ncaution: ATen's kernels" in shown


def test_a_build_that_fails_is_made_again_with_more_caution(inference, monkeypatch):
    def fail_at_first(graph, hints, site, folder, level, original=entry.build):
        if not level:
            (folder / "half-written.so").touch()
            raise orchestrator.CompileError("the C++ compiler failed:\nIn function f:\nkernels.cpp:3: error: no\nnote")
        return original(graph, hints, site, folder, level)

    monkeypatch.setattr(entry, "build", fail_at_first)
    model = rectifier()
    check(orchestrator.compile(model), model, torch.randn(3, 19))
    (details,) = published(inference)
    assert details.caution == "no rewrites, since the C++ compiler failed: kernels.cpp:3: error: no"
    assert not [*inference.cache_dir.rglob("half-written.so")]


@pytest.mark.parametrize("first_level", range(1, len(CAUTIONS)))
def test_each_caution_can_build_a_transformer(inference, monkeypatch, first_level):
    def fail_before(graph, hints, site, folder, level, original=entry.build):
        if level < first_level:
            raise orchestrator.CompileError("it is too early")
        return original(graph, hints, site, folder, level)

    monkeypatch.setattr(entry, "build", fail_before)
    model = nn.Sequential(nn.Embedding(9, 96), nn.TransformerEncoderLayer(96, 2, 32, activation="gelu")).eval()
    check(orchestrator.compile(model, fullgraph=True), model, torch.randint(9, (5, 2)))
    assert [details.caution for details in published(inference)] == [
        f"{CAUTIONS[first_level].name}, since it is too early"
    ]


def test_a_build_with_a_free_axis_that_has_failed_is_not_tried_again_for_the_next_size(inference, monkeypatch):
    free_builds = []

    def fail_if_free(graph, hints, site, folder, level, original=entry.build):
        if hints:
            free_builds.append(hints)
            raise orchestrator.CompileError("it cannot be built")
        return original(graph, hints, site, folder, level)

    monkeypatch.setattr(entry, "build", fail_if_free)
    model = rectifier()
    fast = orchestrator.compile(model, dynamic=True)
    for rows in (3, 4):
        check(fast, model, torch.randn(rows, 19))
    assert statuses(fast) == ["compiled"] * 2
    assert [hints[0] for hints in free_builds] == [3] * len(CAUTIONS)


def test_nothing_is_published_where_the_graph_itself_differs_from_the_model(inference, monkeypatch):
    levels, mistaken = [], {torch.ops.aten.sin.default: torch.ops.aten.cos.default}
    monkeypatch.setattr(entry, "build", lambda *args, original=entry.build: levels.append(args[-1]) or original(*args))
    monkeypatch.setattr(
        operators,
        "emit_faithfully",
        lambda tracer, operator, args, kwargs: tracer.emit(mistaken.get(operator, operator), *args, **kwargs),
    )
    model = Lambda(lambda self, x: x.sin())
    with pytest.raises(orchestrator.CompileError, match="result 0 differs from eager's in 4 of 4 values"):
        orchestrator.compile(model, fullgraph=True)(torch.randn(4))
    check(orchestrator.compile(model), model, torch.randn(4))
    assert (levels, published(inference)) == ([0], [])


def test_an_entry_from_the_meta_device_is_checked_once_at_its_first_real_call(inference):
    model, x = rectifier(), torch.randn(3, 19)
    orchestrator.compile(copy.deepcopy(model).to("meta")).prepare(x.to("meta"))
    assert [details.check for details in published(inference)] == [
        "agrees with the graph on seeded inputs; awaits a real call"
    ]
    for _ in range(2):
        check(fast := orchestrator.compile(model), model, x)
        assert statuses(fast) == ["loaded"]
    checks = [event.details["check"] for event in inference.events("load") if "check" in event.details]
    assert (
        checks == [details.check for details in published(inference)] == ["agrees with the model on the call's inputs"]
    )


def test_an_entry_that_fails_its_first_real_call_is_replaced_and_not_exported(inference, monkeypatch, tmp_path, caplog):
    model, x = rectifier(), torch.randn(3, 19)
    monkeypatch.setattr(checking.samples, "_MOST_MADE_UP_ELEMENTS", 0)
    early = orchestrator.compile(copy.deepcopy(model).to("meta"), options=WRONG_RELU)
    early.prepare(x.to("meta"))
    early.export(file := tmp_path / "model.orchestrate", weights=False)
    assert "no real call has checked it" in caplog.text
    assert "  check: awaits a real call\n" in command("inspect", file).stdout
    for status in ("compiled", "loaded"):
        check(fast := orchestrator.compile(model, options=WRONG_RELU), model, x)
        assert statuses(fast) == [status]
    assert sorted((details.is_wrong, details.caution[:4]) for details in published(inference)) == [
        (False, "ATen"),
        (True, "none"),
    ]
    with pytest.raises(orchestrator.UsageError, match="nothing to export"):
        early.export(file, weights=False)


def test_a_background_build_is_checked_too(inference):
    model, x = rectifier(), torch.randn(3, 19)
    fast = orchestrator.compile(model, on_miss="eager", options=WRONG_RELU)
    check(fast, model, x)
    wait_until(lambda: time.sleep(0.2) or (check(fast, model, x) is not None and fast.outcomes))
    (details,) = published(inference)
    assert details.caution.startswith("ATen's kernels, since on seeded inputs")
    assert details.check == "agrees with the model on the call's inputs"


def test_rounding_and_undefined_memory_raise_no_alarm_and_an_error_has_no_backtrace(inference):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        partly_filled = x.new_empty(2, 999)
        partly_filled[0] = x[0]
        loss = nn.functional.binary_cross_entropy(x[0] / 200, x[1] / 200)
        return centred.sum(-1), centred.sum(-1) > 0, x.bfloat16().softmax(-1).argmax(-1), partly_filled, loss

    fast = orchestrator.compile(Lambda(forward))
    fast(torch.randn(64, 999) + 100)
    assert [details.caution for details in published(inference)] == ["none"]
    with pytest.raises(RunError, match="between 0 and 1") as raised:
        fast(torch.randn(64, 999) + 300)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("dtype", "mask"), [(torch.float32, -1e9), (torch.bfloat16, -1e4), (torch.float32, -torch.inf)]
)
def test_a_mask_hides_no_fault_in_the_values_beside_it(dtype, mask):
    live = torch.randn(8, 8, generator=torch.Generator().manual_seed(0)).tril(-3)
    expected, found = ((sign * live).masked_fill(live == 0, mask).to(dtype) for sign in (1, -1))
    assert compare.is_close(expected * 1.00001, expected)
    assert not compare.is_close(found, expected)


def test_in_16_bits_a_wider_run_explains_rounding_and_no_fault(monkeypatch):
    def attend(x, weight):
        hidden = x @ weight.t() * 3
        return nn.functional.scaled_dot_product_attention(hidden, hidden.flip(2), hidden) @ weight

    monkeypatch.setattr(noise, "_DISTURBANCES", ())
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator).bfloat16() for shape in ((1, 2, 64, 8), (8, 8))]
    graph, sample = Trace([Case("", attend, {"plain": tensors})]).graph, Sample(tensors, [], [], torch.device("cpu"))
    ((place, expected),) = (plain := runs.by_aten(graph, sample)).items()
    exact = attend(*(tensor.double() for tensor in tensors)).bfloat16()
    assert not compare.is_close(exact, expected)
    assert noise.unexplained([place], {place: exact}, plain, plain, graph, sample) == []
    assert noise.unexplained([place], {place: exact.roll(1, 2)}, plain, plain, graph, sample) == [place]


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 0.003), (torch.bfloat16, 1)])
def test_the_rounding_of_many_values_does_not_explain_a_few_wrong_ones(dtype, error):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator).to(dtype) / 2 for shape in ((2048, 16), (16, 64))]
    graph, sample = Trace([Case("", torch.mm, {"plain": tensors})]).graph, Sample(tensors, [], [], torch.device("cpu"))
    ((place, expected),) = (plain := runs.by_aten(graph, sample)).items()
    found = expected.clone()
    found[-1, -5:] += error
    assert noise.unexplained([place], {place: found}, plain, plain, graph, sample) == [place]


class TestWhatASampleWouldHide:
    """One library is checked again on other calls and weights, with one fault after another in what it is given."""

    @pytest.fixture(scope="class")
    @classmethod
    def plant(cls, orchestrate_cache):
        class Gated(nn.Module):
            def forward(self, x):
                return x + self.gate * (x.log() * self.weight).sum(0), x * 1, x * 0

        model, given, seen = Gated(), torch.ones(5, 5), []
        model.gate, model.weight = nn.Parameter(torch.ones(())), nn.Parameter(torch.tensor([0.7]))
        with pytest.MonkeyPatch.context() as patch, torch.no_grad():
            patch.setattr(build, "check", lambda *args: seen.append(args) or checking.check(*args))
            cache = orchestrate_cache().root
            orchestrator.compile(model, cache_dir=cache, dynamic={"x": {0: "rows", 1: "columns"}}).prepare(given)
        ((executable, *rest),) = seen
        library = executable._libraries["forward"]

        def check_with(fault, x=1, gate=1):
            given.copy_(torch.rand(5, 5) * x)
            model.gate.data.fill_(gate)
            executable._libraries["forward"] = lambda tensors: fault(library, *tensors)
            return checking.check(executable, *rest).problem

        return check_with

    @pytest.mark.parametrize(("x", "gate"), [(torch.nan, 1), (-1, 1), (1, 0), (1, torch.nan)])
    def test_a_nan_or_a_closed_gate_hides_no_fault(self, plant, x, gate):
        assert plant(lambda run, *tensors: run([*tensors]), x, gate) == ""
        problem = plant(lambda run, x, *weights: run([x, *(each * 2 for each in weights)]), x, gate)
        assert problem.startswith("on seeded inputs, result 0 differs")

    def test_two_free_axes_of_one_size_are_told_apart(self, plant):
        problem = plant(lambda run, x, *weights: run([x, *(each * x.shape[0] / x.shape[1] for each in weights)]))
        assert problem.startswith("on seeded inputs, result 0 differs")

    def test_a_weight_that_is_overwritten_after_its_use_is_found(self, plant):
        problem = plant(lambda run, x, weight, gate: (run([x, weight, gate]), weight.neg_())[0])
        assert problem == "on the call's inputs, the library overwrites `weight`"

    def test_a_result_that_is_an_arguments_own_memory_is_found(self, plant):
        def hand_out(run, x, *weights):
            first, _, last = run([x, *weights])
            return [first, x, last]

        assert "returns memory that an input or another result has too" in plant(hand_out)

    def test_memory_that_is_never_written_is_not_right_by_luck(self, plant):
        def leave_unwritten(run, x, *weights):
            zeros = [torch.zeros(4096) for _ in range(9)]
            del zeros[1:-1]
            return [*run([x, *weights])[:2], torch.empty(4096)[1000 : 1000 + x.numel()].view(x.shape)]

        assert "result 2 differs from eager's in 25 of 25 values, such as nan for 0" in plant(leave_unwritten)


def test_a_steps_small_gradient_is_not_lost_in_the_rounding_of_its_weight(training, monkeypatch):
    model = Lambda(lambda self, x: (x * self.weight).sum() / 1000, weight=nn.Parameter(torch.randn(19))).bfloat16()
    seen = []
    monkeypatch.setattr(build, "check", lambda *args: seen.append(args) or checking.check(*args))
    orchestrator.compile_step(model, torch.optim.SGD(model.parameters())).prepare(torch.randn(19).bfloat16())
    ((executable, *rest),) = seen
    library = executable._libraries["forward"]

    def lose_the_gradient(tensors):
        tensors[-1] = tensors[-1].index_fill(1, torch.tensor(SHARED_SETTINGS.index("sign")), 0)
        return library(tensors)

    executable._libraries["forward"] = lose_the_gradient
    assert "`weight` after the call differs" in checking.check(executable, *rest).problem


def test_one_wrong_value_is_found_at_the_end_of_a_tensor_of_many_blocks():
    expected = torch.randn(701, 503).t()
    found = expected.contiguous()
    found[-1, -2] += 1
    assert compare.outliers(found, expected).nonzero().tolist() == [[502, 699]]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex_numbers_of_16_bits_can_be_compared():
    values = torch.randn(9, dtype=torch.complex64)
    assert compare.is_close(values.chalf(), values.chalf())
    assert not compare.is_close(values.chalf(), (values + 1).chalf())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_reference_multiplies_16_bit_floats_in_32_bits_and_gives_eagers_result(mode, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    graph = SimpleNamespace(inputs=[Input("source0", [], None, "bfloat16", "cpu")], extras={}, operations=[])
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.Linear(30, 9)).bfloat16()
    multiplied = []

    class Listing(DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            multiplied.extend([args[0].dtype] if re.search("conv|mm|linear", func.__name__) else [])
            return func(*args, **(kwargs or {}))

    with mode():
        expected = model(x := torch.randn(2, 4, 32).bfloat16())
        with Listing(), precision.quick_products(graph, x.device):
            assert compare.is_close(model(x), expected)
    assert multiplied == [torch.float32] * 2


class TestOneLibrary:
    """One trained model is compiled, and then checked again with one fault after another in its results."""

    @pytest.fixture(scope="class")
    @classmethod
    def arguments(cls, orchestrate_cache):
        """What the build gave `check`. The call's input is all zeros, as a factory's often is."""
        cache = orchestrate_cache()
        model = nn.Sequential(nn.Dropout(), nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5)).share_memory()
        seen = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(build, "check", lambda *args: seen.append(args) or checking.check(*args))
            orchestrator.compile(model, cache_dir=cache.root).prepare(torch.zeros(6, 4))
        (found,) = seen
        return found

    @pytest.fixture(params=["forked", "in process"])
    def plant(self, request, arguments, monkeypatch):
        """Checks the library with `fault(results)` applied to each of its runs."""

        def no_fork():
            raise OSError

        def check_with(fault):
            def by_library(executable, graph, sample, original=runs.by_library):
                results = original(executable, graph, sample)
                fault(results)
                return results

            monkeypatch.setattr(runs, "by_library", by_library)
            return checking.check(*arguments)

        if request.param == "in process":
            monkeypatch.setattr(os, "fork", no_fork)
        return check_with

    def test_the_check_changes_no_state(self, plant, arguments):
        model = arguments[3].request.model
        before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), [b._version for b in model.buffers()]
        finding = plant(lambda results: None)
        assert (finding.problem, finding.is_final) == ("", True)
        assert_same((model.state_dict(), torch.get_rng_state(), [b._version for b in model.buffers()]), before, 0)
        assert [weight.grad for weight in model.parameters()] == [None] * 3

    @pytest.mark.parametrize(
        ("kind", "change", "problem"),
        [
            ("result", lambda t: t * 1.01, "on seeded inputs, result 0 differs"),
            (
                "result",
                lambda t: t.double(),
                "on the call's inputs, result 0 is float64 [6, 5] where eager's is float32",
            ),
            ("result", lambda t: t.put(torch.tensor(29), torch.tensor(torch.nan)), "1 of 30 values, such as nan for 0"),
            ("gradient", lambda t: t.flip(0), "the gradient of `2.bias` differs"),
            (
                "after",
                lambda t: t + (t.shape == (5,)) if t.is_floating_point() else t,
                "`2.running_mean` after the call",
            ),
            ("after", lambda t: t + 1 if t.dim() == 2 else t, "`input` after the call differs"),
        ],
    )
    def test_a_fault_is_found_wherever_it_lies(self, plant, kind, change, problem):
        def fault(results):
            results.update({place: change(tensor) for place, tensor in results.items() if place[0] == kind})

        assert problem in plant(fault).problem

    def test_a_backward_that_overwrites_what_it_is_given_is_found(self, arguments, monkeypatch):
        libraries = arguments[0]._libraries
        backward = libraries["backward"]
        monkeypatch.setitem(libraries, "backward", lambda given: (backward([*given]), given[-1].zero_())[0])
        assert checking.check(*arguments).problem.endswith("overwrites what its backward is given")

    def test_a_shared_weight_that_another_process_trains_raises_no_alarm(self, arguments, monkeypatch):
        shared = arguments[3].request.model[1].weight.detach()
        libraries = arguments[0]._libraries
        forward = libraries["forward"]
        monkeypatch.setitem(libraries, "forward", lambda tensors: (shared.add_(0.01), forward(tensors))[1])
        assert checking.check(*arguments).problem == ""

    def test_gradients_that_have_no_reference_do_not_pass(self, arguments, monkeypatch):
        monkeypatch.setattr(runs, "interpret", lambda *args: 1 / 0)
        assert checking.check(*arguments).problem.endswith("its gradients cannot be checked: division by zero")

    def test_an_operator_whose_autograd_refuses_a_fork_is_checked_in_the_process(self, arguments, monkeypatch):
        def interpret(*args, original=runs.interpret, parent=os.getpid()):  # noqa: B008
            if os.getpid() != parent:
                raise RuntimeError("Unable to handle autograd's threading in combination with fork-based ...")
            return original(*args)

        monkeypatch.setattr(runs, "interpret", interpret)
        assert checking.check(*arguments).text.startswith("agrees with the graph on the call's inputs")

    @pytest.mark.parametrize("plant", ["forked"], indirect=True)
    def test_a_library_that_aborts_takes_only_the_child_with_it(self, plant):
        assert plant(lambda results: os.abort()).problem == "the library ends its process with SIGABRT"

    @pytest.mark.parametrize("plant", ["forked"], indirect=True)
    def test_a_library_that_never_ends_is_stopped(self, plant, monkeypatch):
        monkeypatch.setattr(child, "_LEAST_SECONDS", 0.2)
        monkeypatch.setattr(child, "_SLOWDOWN", 0)
        assert plant(lambda results: sum(iter(int, 1))).problem == "the library does not finish"

    @pytest.mark.parametrize("plant", ["forked"], indirect=True)
    def test_a_child_that_waits_for_a_lock_of_another_thread_is_given_up(self, plant, monkeypatch):
        monkeypatch.setattr(child, "_STALLED_SECONDS", 1)
        parent = os.getpid()
        finding = plant(lambda results: os.getpid() == parent or threading.Event().wait())
        assert finding.text == "agrees with the graph on the call's inputs, and with the graph on seeded inputs"
