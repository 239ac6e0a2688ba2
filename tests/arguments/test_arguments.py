"""Arguments and results of any layout and nesting."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from support.models import Lambda, assert_same, check, checked, statuses
from torch import nn

import orchestrator

pytestmark = pytest.mark.usefixtures("inference")
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    values: torch.Tensor
    scale: float


def test_inputs_with_gaps_share_one_executable_and_another_order_of_axes_gets_its_own():
    model = Lambda(lambda self, x: x.sin() + 1)
    fast = checked(model, torch.randn(6, 4))
    with_gaps = [torch.randn(12, 9)[::2, 3:7], torch.randn(4).expand(6, 4), torch.randn(25)[1:].view(6, 4)]
    for inputs, count in ((with_gaps, 1), ([torch.randn(4, 6).t(), torch.randn(8, 6)[::2].t()], 2)):
        for x in inputs:
            assert check(fast, model, x).stride() == model(x).stride()
        assert statuses(fast) == ["compiled"] * count


def test_other_shapes_ranks_and_dtypes_get_their_own():
    model = Lambda(lambda self, x: (x + 1).sum(-1))
    fast = orchestrator.compile(model)
    inputs = [torch.randn(2, 4), torch.randn(3, 4), torch.randn(4), torch.ones(2, 4).long(), torch.randn(0, 4)]
    for x in inputs * 2:
        check(fast, model, x)
    assert statuses(fast) == ["compiled"] * 5


def test_channels_last_and_transposed_weights():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2))
    x = torch.randn(2, 3, 4, 4)
    fast = checked(model, x.contiguous(memory_format=torch.channels_last))
    model.to(memory_format=torch.channels_last)
    model[2].weight.data = torch.randn(16, 2).t()
    check(fast, model, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x * (2 if x.is_contiguous() else 3),
        lambda self, x: x.t().view(-1) + 1,
        lambda self, x: x.as_strided((2, 2), (1, 2)) + 1,
    ],
    ids=["asks", "views", "as_strided"],
)
def test_a_model_that_can_tell_the_layout_gets_the_real_one(function):
    checked(Lambda(function), torch.randn(3, 4).t())


def test_nested_arguments_and_results():
    def function(self, batch, *, extra):
        total = batch.values * batch.scale + extra["rows"][1].first
        return {"total": total, "more": [Pair(total.sum(), None), "text", 3], "batch": Batch(total + 1, 0.5)}

    model = Lambda(function)
    fast = orchestrator.compile(model)
    for _ in range(2):
        arguments = Batch(torch.randn(3), 2.0), {"rows": [None, Pair(torch.randn(3), 1)]}
        found, expected = fast(arguments[0], extra=arguments[1]), model(arguments[0], extra=arguments[1])
        assert_same([found["total"], found["batch"].values], [expected["total"], expected["batch"].values])
        assert (type(found["more"][0]), found["more"][1:], found["batch"].scale) == (Pair, ["text", 3], 0.5)
    assert statuses(fast) == ["compiled"]


def test_no_input_and_no_computed_output():
    checked(Lambda(lambda self: self.layer.weight * 2, layer=nn.Linear(2, 2)))
    checked(Lambda(lambda self: torch.arange(12) * torch.tensor([float(n) for n in range(12)])))
    x = torch.randn(2)
    same, constant = orchestrator.compile(Lambda(lambda self, x: (x, 7)))(x)
    assert same is x
    assert constant == 7


def test_one_tensor_passed_twice_and_overlapping_tensors():
    model = Lambda(lambda self, a, b: a.add_(1) * b)
    fast = orchestrator.compile(model)
    x = torch.ones(4)
    assert fast(x, x).tolist() == [4] * 4
    assert fast(x, torch.ones(4)).tolist() == [3] * 4
    whole = torch.ones(8)
    assert fast(whole[:4], whole[4:]).tolist() == [2] * 4
    twin = whole.clone()
    assert_same(fast(whole[:4], whole[1:5]), model(twin[:4], twin[1:5]))
    with pytest.raises(orchestrator.UsageError, match="overlaps"):
        orchestrator.compile(model, fullgraph=True)(whole[:4], whole[1:5])


def test_an_input_that_is_also_a_weight_is_not_mistaken_for_it():
    model = nn.Linear(3, 3)
    fast = checked(model, model.weight)
    check(fast, model, nn.Parameter(torch.randn(3, 3)))


def test_a_cache_among_the_arguments_is_updated_as_the_model_does():
    class Cache:
        def __init__(self):
            self.keys, self.seen = [torch.zeros(1)], 0

    def function(self, x, cache):
        cache.keys[0] = torch.cat([cache.keys[0], x])
        cache.seen += 1
        return cache.keys[0].sum(), cache

    fast, cache = orchestrator.compile(Lambda(function)), Cache()
    fast.prepare(torch.ones(2), cache)
    assert (cache.keys[0].tolist(), cache.seen) == ([0], 0)
    for total in (2, 4):
        found, returned = fast(torch.ones(2), cache)
        assert (found, returned) == (total, cache)
    assert (cache.keys[0].tolist(), cache.seen) == ([0, 1, 1, 1, 1], 2)


def test_outputs_share_memory_only_where_eagers_do():
    def function(self, x):
        y = x + 1
        return x * 1, self.weight + 0, y, y * 1, x.clone(), x[1:], y[1:]

    model, x = Lambda(function, weight=nn.Parameter(torch.randn(3))), torch.randn(3)

    def sharing(outputs):
        addresses = [tensor.untyped_storage().data_ptr() for tensor in (x, model.weight, *outputs)]
        return [addresses.index(address) for address in addresses]

    assert sharing(check(orchestrator.compile(model), model, x)) == sharing(model(x))


def test_arguments_that_the_model_ignores_cost_no_trace(inference):
    model = Lambda(lambda self, batch: batch["x"] * batch["scale"])
    fast = orchestrator.compile(model)
    for number in range(3):
        check(fast, model, {"x": torch.ones(2), "scale": np.float32(2), "path": f"{number}.png", "id": number})
    assert len(inference.events("trace")) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.ones(2, 2, dtype=torch.cfloat).conj(),
        lambda: torch.ones(2, 2, device="meta"),
    ],
)
def test_a_tensor_that_a_library_would_misread_never_reaches_one(make):
    model = Lambda(lambda self, x: x * 2)
    found, expected = checked(model, torch.ones(2, 2))(make()), model(make())
    assert repr(found) == repr(expected)
    with pytest.raises(orchestrator.UsageError):
        orchestrator.compile(model, fullgraph=True)(make())
