"""A repeated layer is compiled once: where a graph is cut, which needs no compile, and then one library of stages."""

import logging

import pytest
import torch
from support.models import Lambda, assert_same
from torch import nn

import orchestrator
from orchestrator.cache.store import Cache
from orchestrator.compiler import graph as graphs
from orchestrator.compiler.build import lean, stages
from orchestrator.compiler.build.inductor import Site
from orchestrator.compiler.passes import repeats
from orchestrator.compiler.symbols import Symbols
from orchestrator.compiler.trace.tracer import Tracer

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _small_graphs_are_cut_too(monkeypatch):
    monkeypatch.setattr(repeats, "_LEAST_SAVED", 8)


def traced(forward):
    """The graph of `forward(x, weights)`, and real inputs for it."""
    torch.manual_seed(0)
    tensors, tracer = [torch.randn(3, 4), *(torch.randn(4, 4) / 2 for _ in range(8))], Tracer([], CPU)
    x, *weights = (tracer.input(tensor, tensor.shape, exact=True) for tensor in tensors)
    with tracer.running(), tracer.inside_a_call("test"):
        return tracer.finish([forward(x, weights)], {}), tensors


def chain(layer):
    def forward(x, weights):
        x = x + 1
        for index, weight in enumerate(weights):
            x = layer(x, weight, index)
        return x.sum(0)

    return forward


def plan_of(graph):
    return stages._plan(graph, repeats.stages_of(graph), Symbols([], CPU), Site(Cache(), "native", CPU, {}))


def two_towers(x, weights):
    first = chain(lambda x, weight, index: (x @ weight).relu() + x)(x, weights[:4])
    return chain(lambda x, weight, index: (x @ weight.t()).tanh() * first)(x, weights[4:])


@pytest.mark.parametrize(
    ("forward", "pieces"),
    [
        (chain(lambda x, weight, index: (x @ weight).relu() + x), [0, 1, 1, 1, 1, 1, 1, 1, 1, 2]),
        (chain(lambda x, weight, index: (x @ weight).relu_().mul_(2)), [0, 1, 1, 1, 1, 1, 1, 1, 1, 2]),
        (chain(lambda x, weight, index: (x @ weight).relu() * (1 + index % 2)), [0, 1, 1, 1, 1, 2]),
        (two_towers, [0, 1, 1, 1, 1, 2, 3, 3, 3, 3, 4]),
    ],
)
def test_equal_layers_share_a_piece_and_the_stages_compute_the_graph(forward, pieces):
    graph, slots = traced(forward)
    expected = forward(slots[0], slots[1:])
    found, plan = plan_of(graph)
    assert [call.piece for call in plan.calls] == pieces
    for call in plan.calls:
        given = [slots[slot] for slot in call.inputs]
        slots += graphs.interpret(found[call.piece].graph, given, CPU, lambda _, call, args, more: call(*args, **more))
    assert_same([slots[slot] for slot in plan.outputs], [expected])


def test_a_layer_whose_weight_lies_otherwise_gets_a_piece_of_its_own():
    graph, _ = traced(chain(lambda x, weight, index: (x @ weight).relu() + x))
    graph.inputs[4] = graph.inputs[4]._replace(strides=[1, 4])
    assert [call.piece for call in plan_of(graph)[1].calls] == [0, 1, 1, 1, 2, 1, 1, 1, 1, 3]


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, weight, index: (x @ weight).relu() * (index + 2),
        lambda x, weight, index: (x + weight[0]).relu(),
        lambda x, weight, index: (x @ weight.mul_(2)).relu(),
        lambda x, weight, index: (x @ weight).as_strided((3, 4), (1, 3)).relu(),
    ],
    ids=["unequal", "no product", "a written input", "as_strided"],
)
def test_graphs_that_are_built_whole(layer):
    assert repeats.stages_of(traced(chain(layer))[0]) == []


def test_no_stage_writes_a_result_of_an_earlier_one():
    def forward(x, weights):
        total = x * 2
        return chain(lambda x, weight, index: (total.add_(x) @ weight).relu())(x, weights)

    graph, _ = traced(forward)
    with pytest.raises(stages._Unfit, match="writes a result of an earlier one"):
        plan_of(graph)


@pytest.mark.skipif(not lean.can_build("x86-64", CPU), reason="only the lean route has stages")
def test_one_library_calls_each_layer(inference, caplog):
    """Each piece calls ATen by name. The layers draw, check indices, read a view and return views, at any length."""

    def forward(self, x, rows):
        x, scale, returned = x.expm1(), (x * 2).t()[0, :, None], []
        for layer in self.layers:
            x = nn.functional.dropout(layer(x).atan(), 0.5)[rows] + scale
            returned.append(x[:, 1:])
        return x.sinh(), x, *returned

    model = Lambda(forward, layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(6)))
    fast = orchestrator.compile(model, dynamic={"args[0]": {0: "length"}, "args[1]": {0: "length"}})
    with caplog.at_level(logging.INFO, "orchestrator"):
        fast(torch.randn(5, 4), torch.arange(5))
    assert "built 7 stages, of which 3 are distinct" in caplog.text
    with pytest.raises(IndexError):
        fast(torch.randn(2, 4), torch.tensor([0, 2]))
    for length in (5, 2, 40):
        arguments = torch.randn(length, 4), torch.randperm(length)
        found, expected = ((torch.manual_seed(length), side(*arguments))[1] for side in (fast, model))
        assert_same(found, expected)
        assert found[1].untyped_storage().data_ptr() == found[-1].untyped_storage().data_ptr()
    (event,) = inference.events("compile")
    assert (event.details["caution"], event.details["route"]) == ("none", "lean")
