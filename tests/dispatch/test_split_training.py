"""Gradients are eager's where one executable could not give them, or the error says so."""

import contextlib
import dataclasses
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.models import Lambda
from support.splitting import around, assert_acts_alike, one_cache, one_cache_folder, rows  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint

import orchestrator


@pytest.fixture(autouse=True)
def _with_gradients(one_cache):  # noqa: F811
    with torch.enable_grad():
        yield


def accumulate_in_an_argument(self, x, total):
    total += self.body(x)
    return x * 2


def keep_in_a_buffer(self, x, total):
    self.memory.copy_(self.body(x))
    return x * 2


def keep_a_gradient(self, x, total):
    y = self.body(x)
    y.register_hook(lambda gradient: self.kept.append(gradient))
    return y * y


def retain_a_gradient(self, x, total):
    self.kept.append(y := self.body(x))
    y.retain_grad()
    return y * y


def clip_by_value(self, x, total):
    y = self.body(x)
    y.register_hook(lambda gradient: gradient / max(1, gradient.norm().item()))
    return y * y


def forces(self, x, total):
    x = x.requires_grad_() if total.requires_grad_().dim() else x
    return torch.autograd.grad(self.body(self.body(x)).sum(), x, create_graph=True)[0].square()


def with_weight_norm():
    with pytest.warns(FutureWarning):
        return nn.utils.weight_norm(nn.Linear(4, 4))


@pytest.mark.parametrize(
    "function",
    [
        accumulate_in_an_argument,
        keep_in_a_buffer,
        keep_a_gradient,
        retain_a_gradient,
        clip_by_value,
        forces,
        lambda self, x, total: self.body(x) * (2 if x.sum() > 0 else 3),
        lambda self, x, total: (self.body(x), total[1:])[1].add_(self.body(x)[1:]),
        lambda self, x, total: self.body(x) + checkpoint(self.body, x * x.sum().item(), use_reentrant=False),
        lambda self, x, total: self.body(x) + checkpoint(self.body, x * x.sum().item(), use_reentrant=True),
        lambda self, x, total: self.normed(self.body(x)),
        lambda self, x, total: (self.body(x).exp(), (self.body(x) * 0).sqrt())[: 1 + bool(x.dim())],
        lambda self, x, total: (self.body(x), (self.body(x) * 0).log(), x[0]),
    ],
)
def test_gradients_and_state_are_eagers(function):
    def make():
        torch.manual_seed(0)
        return around(function, memory=nn.Buffer(torch.zeros(3, 4)), kept=[], normed=with_weight_norm()), None

    def story(module, model, _):
        for seed in range(2):
            x, total, model.memory = rows(seed=seed).requires_grad_(), torch.zeros(3, 4), torch.zeros(3, 4)
            result = module(x, total)
            first = result[0] if isinstance(result, tuple) else result
            (first.sum() + total.pow(2).sum() + model.memory.pow(2).sum()).backward()
            kept = [tensor.grad if tensor.retains_grad else tensor for tensor in model.kept]
            yield (
                result,
                x.grad,
                kept,
                [None if each.grad is None else each.grad.clone() for each in model.parameters()],
            )

    assert_acts_alike(make, story)


@pytest.mark.parametrize(
    "ask",
    [
        lambda loss, hidden, model: torch.autograd.grad(loss, hidden),
        lambda loss, hidden, model: torch.autograd.grad(loss + hidden.sum(), [hidden, model.body[0].bias]),
        lambda loss, hidden, model: loss.backward(inputs=[hidden]),
        lambda loss, hidden, model: (hidden.register_hook(print), loss.backward()),
    ],
)
def test_the_gradient_of_an_inner_output_is_an_error_and_the_others_work(ask):
    model = around(lambda self, x: ((hidden := self.body(x)).sin().sum(), hidden))
    fast = orchestrator.compile(model)
    with pytest.raises(orchestrator.UsageError, match="stays inside the executable"):
        ask(*fast(rows()), model)
    gradients = []
    for module in (fast, model):
        loss, hidden = module(rows())
        loss /= 2
        gradients.append(torch.autograd.grad(loss + hidden.sum(), [*model.parameters()]))
    torch.testing.assert_close(*gradients)


def test_a_plain_forward_gets_the_gradient_of_its_childs_inner_output():
    def saliency(self, x):
        loss, hidden = self.inner(x * x.max().item())
        return torch.autograd.grad(loss, hidden)[0]

    inner = around(lambda self, x: ((hidden := self.body(x)).sin().sum(), hidden))
    assert_acts_alike(lambda: (around(saliency, inner=inner), None), lambda module, *_: [module(rows())])


def test_batched_gradients_are_an_error():
    fast = orchestrator.compile(around(lambda self, x: self.body(x)))
    with pytest.raises(orchestrator.UsageError, match="batched gradients"):
        torch.autograd.functional.jacobian(fast, rows(), vectorize=True)


def test_hooks_on_saved_tensors_inside_a_forward_run():
    def function(self, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor * 0):
            return self.body(x)

    model = around(function)
    orchestrator.compile(model)(rows()).sum().backward()
    assert not model.body[0].weight.grad.any()


def test_a_second_backward_through_one_call_says_what_it_needs():
    loss, hidden = orchestrator.compile(around(lambda self, x: ((hidden := self.body(x)).sin().sum(), hidden)))(rows())
    loss.backward()
    with pytest.raises(orchestrator.RunError, match=r"one operation to autograd.*retain_graph"):
        hidden.sum().backward()


def test_a_step_refuses_a_hook_on_every_optimizer():
    model = around(lambda self, x: F.mse_loss(self.body(x), x))
    step = orchestrator.compile_step(model, torch.optim.SGD(model.parameters()))
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    with register_optimizer_step_pre_hook(print), pytest.raises(orchestrator.UsageError, match="hooks"):
        step(rows())


@dataclasses.dataclass(slots=True)
class Slotted:
    strength: float = 2


@pytest.mark.parametrize(
    ("read", "change", "can_be_watched"),
    [
        (lambda owner: owner.strength, lambda owner: setattr(owner, "strength", 5), True),
        (lambda owner: owner.table["a"]["b"], lambda owner: owner.table["a"].update(b=5), True),
        (lambda owner: owner.view["b"], lambda owner: owner.table["a"].update(b=5), True),
        (lambda owner: owner.slotted.strength, lambda owner: setattr(owner.slotted, "strength", 5), True),
        (lambda owner: getattr(owner, "strength", 1), lambda owner: setattr(owner, "strength", 5), False),
        (lambda owner: float(owner.array[0]), lambda owner: owner.array.fill(5), False),
    ],
)
def test_state_that_a_hand_written_backward_reads_is_never_stale(read, change, can_be_watched):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, owner):
            ctx.owner = owner
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -read(ctx.owner) * gradient, None

    state = {"strength": 2.0, "table": {"a": {"b": 2.0}}, "slotted": Slotted(2.0), "array": np.full(1, 2.0)}
    state["view"] = types.MappingProxyType(state["table"]["a"])
    model, x = Lambda(lambda self, x: Reverse.apply(x, self), **state), torch.ones(1, requires_grad=True)
    loss = orchestrator.compile(model)(x).sum()
    model.eval().unrelated = 1
    assert torch.autograd.grad(loss, x, retain_graph=True)[0] == -2
    change(model)
    with pytest.raises(orchestrator.UsageError, match="changed since") if can_be_watched else contextlib.nullcontext():
        assert torch.autograd.grad(loss, x)[0] == -5
