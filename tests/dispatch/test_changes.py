"""A change is noticed: between two calls in a live process, and from a new one."""

import json
import shutil

import pytest
import torch
from support import steered
from support.models import Lambda, assert_same, check, checked, mlp, statuses
from support.processes import run, run_each
from torch import nn

import orchestrator
from orchestrator.dispatch import engine


@pytest.fixture(scope="module")
def filled(orchestrate_cache):
    """A cache that holds the unchanged model alone."""
    folder = orchestrate_cache().root
    model, x = steered.build()
    with torch.no_grad():
        orchestrator.compile(model, cache_dir=folder).prepare(x)
    return folder


@pytest.fixture
def warm(filled, inference, tmp_path, monkeypatch):
    """The model, its input and the compiled module, called once."""
    shutil.copytree(filled, inference.cache_dir, dirs_exist_ok=True, ignore=shutil.ignore_patterns("toolchain", "logs"))
    monkeypatch.chdir(tmp_path)
    model, x = steered.build()
    fast = checked(model, x)
    assert statuses(fast) == ["loaded"]
    yield model, x, fast
    steered.restore()


def test_an_unchanged_model_is_not_looked_up_again(warm, monkeypatch):
    model, x, fast = warm
    model.train().eval()
    monkeypatch.delattr(engine, "acquire")
    check(fast, model, x)


@pytest.mark.parametrize("change", steered.NEW_VALUES)
def test_new_values_take_effect_with_no_compile(warm, inference, monkeypatch, change):
    model, x, fast = warm
    before = fast(x)
    steered.NEW_VALUES[change](model, monkeypatch)
    assert not torch.allclose(check(fast, model, x), before)
    assert (statuses(fast), inference.events("trace")) == (["loaded"], [])


@pytest.mark.parametrize("change", steered.NEW_CODE)
def test_a_change_between_two_calls(warm, monkeypatch, change):
    model, x, fast = warm
    steered.NEW_CODE[change](model, monkeypatch)
    check(fast, model, x)
    assert statuses(fast) == ["loaded", "compiled"]


def test_a_new_process_hits_on_new_values_and_misses_on_all_else(filled, tmp_path):
    script = """
        import json, pytest, torch, orchestrator
        from support import models
        from support import steered
        torch.set_grad_enabled(False)
        found = {}
        for name, change in (steered.NEW_VALUES | steered.NEW_CODE | steered.NEW_SURROUNDINGS).items():
            with pytest.MonkeyPatch.context() as patch:
                model, x = steered.build()
                change(model, patch)
                try:
                    found[name] = models.statuses(models.checked(model, x))
                except orchestrator.CacheMiss as miss:
                    found[name] = miss.reason
                steered.restore()
        print(json.dumps(found))
    """
    found = json.loads(run(script, cwd=tmp_path, ORCHESTRATE_CACHE_DIR=str(filled), ORCHESTRATE_ON_MISS="error"))
    assert [name for name, result in found.items() if result == ["loaded"]] == [*steered.NEW_VALUES]
    assert "steered.py:" in found["attribute"]
    assert ", 2.0), got Tensor.mul(t" in found["attribute"]
    assert found["attribute"].endswith(", 3.0)")
    assert "steered_helper.py:7" in found["helper's global"]
    assert "weight `second.weight`: cached float32 cpu [4, 4], got tied to `first.weight`" in found["weights tied"]
    assert "modules in train(): cached none, got norm" in found["one submodule in train()"]


def test_arguments(warm):
    model, x, fast = warm
    mask = torch.rand(4)
    check(fast, model, x, mask, 2.0)
    check(fast, model, gain=2.0, x=x, mask=mask)
    check(fast, model, x, mask, gain=3.0)
    assert statuses(fast) == ["loaded", "compiled", "compiled"]


def test_keywords_in_another_order(inference):
    a, b = torch.randn(3), torch.randn(3)
    by_name, by_order = Lambda(lambda self, a, b: a - b), Lambda(lambda self, **named: torch.sub(*named.values()))
    for model, count in ((by_name, 1), (by_order, 2)):
        fast = checked(model, a=a, b=b)
        check(fast, model, b=b, a=a)
        assert len(fast.outcomes) == count


def test_modes(inference):
    model = Lambda(
        lambda self, x: self.layer(x) * (2 if torch.is_grad_enabled() else 1) + torch.ones(3) / 3, layer=mlp()
    )
    x = torch.randn(2, 4)
    fast = checked(model, x)
    with torch.inference_mode():
        check(fast, model, x.clone())
    assert statuses(fast) == ["compiled"]
    with torch.enable_grad():
        assert check(fast, model, x).requires_grad
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            assert_same(fast(x), model(x), 2e-2)
    torch.set_default_dtype(torch.float64)
    try:
        assert check(fast, model, x).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert statuses(fast) == ["compiled"] * 5


def test_a_region_without_autocast_stays_in_full_precision(inference):
    def function(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.conv(x)

    with torch.autocast("cpu"):
        checked(Lambda(function, conv=nn.Conv1d(2, 2, 3)), torch.randn(1, 2, 9))


def test_a_helper_imported_inside_the_forward(inference, monkeypatch):
    def function(self, x):
        from support.steered_helper import FACTOR

        return x * FACTOR

    model = Lambda(function)
    fast = checked(model, torch.ones(2))
    monkeypatch.setattr("support.steered_helper.FACTOR", 5.0)
    check(fast, model, torch.ones(2))


def test_an_item_moved_between_lists(inference):
    model = Lambda(lambda self, x: x * sum(self.lists[0]) + sum(self.lists[1]), lists=([1, 2], [3, 4]))
    fast = checked(model, torch.full((2,), 5.0))
    model.lists[0].append(model.lists[1].pop(0))
    check(fast, model, torch.full((2,), 5.0))


def test_an_attribute_that_changes_before_every_call_brings_one_warning(inference, caplog):
    model = mlp()
    fast = orchestrator.compile(model)
    for model.step in range(40):
        check(fast, model, torch.ones(4))
    assert (statuses(fast), caplog.text.count("keeps changing")) == (["compiled"], 1)


def test_a_hook_on_every_module(inference):
    model, x = mlp(), torch.randn(4)
    fast = checked(model, x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output * 2):
        check(fast, model, x)
    check(fast, model, x)


def test_a_custom_operators_declaration(inference):
    script = """
        import sys, torch, orchestrator
        from support import models
        torch.set_grad_enabled(False)
        dtype, mutates = getattr(torch, sys.argv[1]), sys.argv[2:]

        @torch.library.custom_op("changes::op", mutates_args=mutates)
        def op(x: torch.Tensor) -> torch.Tensor:
            return (x.add_(1) if mutates else x + 1).to(dtype, copy=True)

        op.register_fake(lambda x: torch.empty_like(x, dtype=dtype))
        model, x, y = models.Lambda(lambda self, x: op(x) * 2 + x), torch.ones(3), torch.ones(3)
        fast = orchestrator.compile(model)
        models.assert_same((fast(x), x), (model(y), y))
        print(*models.statuses(fast))
    """
    found = run_each(script, ["float32"], ["float32"], ["float64"], ["float32", "x"])
    assert found == ["compiled", "loaded", "compiled", "compiled"]


def test_other_builds_and_options_live_side_by_side(inference, monkeypatch):
    model, x = mlp(), torch.randn(4)

    def prepare_all():
        outcomes = [
            orchestrator.compile(model, options=options).prepare(x) for options in ({}, {"cpp.min_chunk_size": 8})
        ]
        with monkeypatch.context() as patch:
            patch.setattr(torch.version, "git_version", "0123456789")
            return [*outcomes, orchestrator.compile(model).prepare(x)]

    first, second = prepare_all(), prepare_all()
    assert [outcome.status for outcome in first + second] == ["compiled"] * 3 + ["loaded"] * 3
    assert 'options: cached {}, got {"cpp.min_chunk_size": 8}' in first[1].reason
    assert "torch build: cached" in first[2].reason


def test_a_miss_shows_both_shapes(inference):
    model = mlp()
    with pytest.raises(orchestrator.CacheMiss, match="the cache has no entry for a Sequential"):
        orchestrator.compile(model, on_miss="error")(torch.ones(1, 4))
    key = orchestrator.compile(model).prepare(torch.ones(1, 4)).key
    with pytest.raises(orchestrator.CacheMiss) as raised:
        orchestrator.compile(model, on_miss="error")(torch.ones(2, 4))
    assert raised.value.reason == f"entry {key[:6]}: input `input`: cached (1, 4), got (2, 4)"


class Quantized(torch.Tensor):
    """A weight that answers `linear` from tensors that it holds, as torchao's do."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is nn.functional.linear:
            x, weight = args
            return x @ weight.codes.t().to(weight.dtype) * weight.scale
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def test_a_weight_of_a_class_that_computes_in_python_is_compiled_and_guarded(monkeypatch):
    weight, x = torch.empty(3, 4).as_subclass(Quantized), torch.randn(2, 4)
    weight.codes, weight.scale = torch.randint(-127, 127, (3, 4), dtype=torch.int8), torch.rand(3) / 100
    model = Lambda(lambda self, x: nn.functional.linear(x, self.weight), weight=weight)
    fast = orchestrator.compile(model, fullgraph=True)
    check(fast, model, x)
    weight.scale = weight.scale * 2
    check(fast, model, x)
    assert statuses(fast) == ["compiled"]
    usual = Quantized.__torch_function__

    def skip_linear(cls, func, types, args=(), kwargs=None):
        return args[0] if func is nn.functional.linear else usual(func, types, args, kwargs)

    monkeypatch.setattr(Quantized, "__torch_function__", classmethod(skip_linear))
    assert fast(x) is x
