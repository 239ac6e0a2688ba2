"""The compiled module stands in for the model."""

import copy
import io

import pytest
import torch
from support.models import Lambda, assert_same, check, checked, mlp, statuses
from torch import nn

import orchestrator
from orchestrator.compat import children

pytestmark = pytest.mark.usefixtures("inference")


def test_forward_can_be_wrapped():
    model, x = mlp(), torch.randn(4)
    fast, expected = orchestrator.compile(model), model(x) + 1
    original = fast.forward
    fast.forward = lambda x: original(x) + 1
    assert_same(check(fast, model, x), expected)


def test_with_fullgraph_a_transform_is_refused():
    fast = orchestrator.compile(mlp(), fullgraph=True)
    with pytest.raises(orchestrator.UsageError, match=r"torch\.func"):
        torch.vmap(fast)(torch.ones(2, 4))


def test_the_compiled_module_stands_in_for_the_model(inference):
    class Model(nn.Linear):
        def doubled(self, x):
            return self(x) * 2

        def close(self):
            raise AssertionError("our name wins")

    model, x = Model(4, 2), torch.randn(4)
    model.register_forward_hook(lambda module, args, output: output + 1)
    with orchestrator.compile(model) as fast:
        assert isinstance(fast, Model)
        assert (list(fast.state_dict()), fast.in_features, fast.eval().training, model.training) == (
            ["weight", "bias"],
            4,
            False,
            False,
        )
        assert_same(fast.doubled(x), model.doubled(x))
        assert statuses(fast) == ["compiled"]
        assert_same(fast.forward(x), model.forward(x))
    check(fast, model, x)
    assert statuses(fast) == ["compiled", "compiled", "loaded"]


def test_the_models_own_methods_get_its_own_names():
    class Model(nn.Module):
        export, _engine, is_open = False, "its own", False

        def prepare(self, x):
            self.export = x
            return self.export, self._engine, hasattr(self, "close")

        def run(self, x):
            return self.prepare(x)

        def __enter__(self):
            self.is_open = True
            return self

        def __exit__(self, *error):
            self.is_open = False

    with orchestrator.compile(model := Model()) as fast:
        assert (fast.run(1), model.export, model.is_open, fast.outcomes) == ((1, "its own", False), 1, True, [])


def test_a_hook_finds_its_module_among_those_of_the_compiled_one_and_a_shallow_copy_is_apart():
    fast = orchestrator.compile(Lambda(lambda self: self.size, size=1))
    other = copy.copy(fast)
    other.size = 2
    assert (fast(), other(), getattr(fast, children.REPLICATE)()()) == (1, 2, 1)
    names = {module: name for name, module in fast.named_modules(prefix="root")}
    fast.register_forward_hook(lambda module, args, output: names[module])
    assert fast() == "root"


def test_copies_are_compiled_modules_with_weights_of_their_own():
    model, x, file = mlp(), torch.randn(4), io.BytesIO()
    fast = checked(model, x)
    torch.save(fast, file)
    file.seek(0)
    for other in (copy.deepcopy(fast), torch.load(file, weights_only=False)):
        check(other, model, x)
        assert statuses(other) == ["loaded"]
        assert other[0].weight is not model[0].weight
    assert type(fast[:2]) is nn.Sequential


def test_equal_parts_that_are_compiled_by_hand_share_one_executable(inference):
    model = Lambda(
        lambda self, x: self.second(self.first(x) * int(x.argmax() + 1)), first=nn.Linear(4, 4), second=nn.Linear(4, 4)
    )
    plain, x = copy.deepcopy(model), torch.randn(4)
    model.first, model.second = orchestrator.compile(model.first), orchestrator.compile(model.second)
    check(model, plain, x)
    assert_same(model.state_dict(), plain.state_dict())
    inference.assert_compiled_once()
    checked(nn.Sequential(model.first, nn.Tanh()), x)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"on_miss": "sometimes"}, "on_miss is 'sometimes'"),
        ({"target": "pentium"}, "target 'pentium'"),
        ({"dynamic": {"input": [0]}}, "dynamic is"),
        ({"dynamic": {"x": {0: "n"}}}, "no argument of the model; it has input"),
        ({"dynamic": {"input": {5: "n"}}}, "axis 5 of `input`"),
        ({"options": {"no.such": 1}}, "no Inductor option"),
    ],
)
def test_a_bad_keyword_is_named(keywords, message):
    with pytest.raises(orchestrator.UsageError, match=message):
        orchestrator.compile(mlp(), **keywords)(torch.ones(4))
