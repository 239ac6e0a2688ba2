"""`compile_step`: forward, backward and update as one executable."""

import copy
import types

import pytest
import torch
from support.learners import batch_norm_net, data, linear, transformer
from support.models import Lambda, assert_same, statuses
from support.processes import run_each
from torch import nn, optim

import orchestrator

pytestmark = pytest.mark.usefixtures("training")


def eager_step(model, optimizer, accumulate=1):
    def step(*args):
        optimizer.zero_grad()
        for batch in zip(*(arg.chunk(accumulate) for arg in args), strict=True):
            loss = model(*batch)
            (loss / accumulate).backward()
        optimizer.step()
        return loss.detach()

    return step


def state(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


def grouped(kind, **settings):
    def make(model):
        first, *rest = model.parameters()
        return kind([{"params": [first], "lr": 0.02, "weight_decay": 0.0}, {"params": rest}], 0.01, **settings)

    return make


def follows_eager(make, make_optimizer, steps, between=lambda model, number: None, **keywords):
    results, original = [], make()
    for wrap in (eager_step, orchestrator.compile_step):
        model = copy.deepcopy(original)
        optimizer = make_optimizer(model)
        step = wrap(model, optimizer, **keywords)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 3, 0.9)
        torch.manual_seed(1)
        losses = []
        for number in range(steps):
            between(model, number)
            losses.append(step(*data(make, 6)))
            scheduler.step()
        results.append((losses, state(model, optimizer)))
    assert_same(*results, 1e-4)
    return step


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize(
    ("make", "make_optimizer"),
    [
        (batch_norm_net, grouped(optim.SGD, momentum=0.9, dampening=0.1, weight_decay=0.01)),
        (transformer, grouped(optim.AdamW, eps=1e-4)),
        (linear, grouped(optim.SGD)),
        (linear, grouped(optim.SGD, momentum=0.5, nesterov=True, maximize=True)),
        (linear, grouped(optim.Adam, amsgrad=True, weight_decay=0.1, betas=(0.8, 0.9))),
    ],
)
def test_50_steps_follow_eager_and_a_scheduler_compiles_nothing(make, make_optimizer):
    assert statuses(follows_eager(make, make_optimizer, 50)) == ["compiled"]


def test_accumulation_averages_and_one_executable_serves_any_count():
    steps = [
        follows_eager(batch_norm_net, grouped(optim.AdamW), 5, accumulate=3),
        follows_eager(batch_norm_net, grouped(optim.SGD, momentum=0.9), 5, accumulate=2),
    ]
    assert [statuses(step) for step in steps] == [["compiled"]] * 2
    model = batch_norm_net()
    other = orchestrator.compile_step(model, grouped(optim.AdamW)(model), accumulate=5, iterations=2)
    assert other.prepare(*data(batch_norm_net, 20)).status == "loaded"


def test_freezing_and_unfreezing_in_mid_run():
    step = follows_eager(batch_norm_net, grouped(optim.AdamW), 9, lambda model, n: model[0].requires_grad_(n // 3 == 1))
    assert statuses(step) == ["compiled"] * 2


def test_ten_iterations_equal_two_calls_of_five_and_ten_eager_steps():
    original, (x, target), results = linear(), data(linear, 40), []
    for iterations in (10, 5, None):
        model = copy.deepcopy(original)
        optimizer = optim.Adam(model.parameters(), 0.01)
        for batch in zip(x.split(4 * (iterations or 1)), target.split(4 * (iterations or 1)), strict=True):
            if iterations:
                with orchestrator.compile_step(model, optimizer, iterations=iterations) as step:
                    loss = step(*batch)
            else:
                loss = eager_step(model, optimizer)(*batch)
        results.append((loss, state(model, optimizer)))
    assert_same(results[0], results[1], 0)
    assert_same(results[0], results[2])


def test_a_run_resumed_in_a_new_process_equals_an_unbroken_one(tmp_path):
    script = """
        import sys, torch, orchestrator
        from support import learners
        torch.manual_seed(0)
        model = learners.batch_norm_net()
        optimizer = torch.optim.AdamW(model.parameters())
        step = orchestrator.compile_step(model, optimizer)
        first, last = map(int, sys.argv[1:])
        if first:
            weights, state = torch.load(f"0-{first}")
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        for number in range(first, last):
            torch.manual_seed(number)
            step(*learners.data(learners.batch_norm_net, 4))
        torch.save((model.state_dict(), optimizer.state_dict()), f"{first}-{last}")
    """
    run_each(script, (0, 10), (0, 4), (4, 10), cwd=tmp_path)
    unbroken, resumed = torch.load(tmp_path / "0-10"), torch.load(tmp_path / "4-10")
    assert_same((resumed[0], resumed[1]["state"]), (unbroken[0], unbroken[1]["state"]), 0)


def test_a_bad_token_or_label_and_prepare_leave_everything_as_it_was():
    model, (x, target) = transformer(), data(transformer, 400)
    optimizer = optim.AdamW(model.parameters())
    step = orchestrator.compile_step(model, optimizer, dynamic={"x": {0: "batch"}, "target": {0: "batch"}})
    for _ in range(2):
        before = state(model, optimizer)
        step.prepare(x, target)
        for bad in ((x.index_fill(0, torch.tensor(345), 20), target), (x, target.index_fill(0, torch.tensor(7), 3))):
            with pytest.raises(orchestrator.IndexOutOfRange):
                step(*bad)
        assert_same(state(model, optimizer), before, 0)
        step(x[:7], target[:7])
    assert statuses(step) == ["compiled"]


@pytest.mark.parametrize(
    "pack",
    [
        lambda y, loss: (y, loss),
        lambda y, loss: {"loss": loss, "y": y},
        lambda y, loss: types.SimpleNamespace(y=y, loss=loss),
    ],
)
def test_the_loss_is_found_and_unused_parameters_stay(pack):
    model = Lambda(lambda self, x: pack(self.side(x), self.layer(x).sum()), layer=nn.Linear(2, 2), side=nn.Linear(2, 2))
    twin, x = copy.deepcopy(model), torch.ones(2)
    optimizer = optim.AdamW(model.parameters())
    assert type(orchestrator.compile_step(model, optimizer)(x)) is type(twin(x))
    assert_same(model.side.state_dict(), twin.side.state_dict(), 0)
    assert {*optimizer.state} == {*model.layer.parameters()}


def test_what_cannot_be_a_step_is_named():
    model = nn.Linear(2, 2)
    sgd = optim.SGD(model.parameters())
    with pytest.raises(orchestrator.UsageError, match=r"not RMSprop; use orchestrator\.compile"):
        orchestrator.compile_step(model, optim.RMSprop(model.parameters()))
    with pytest.raises(orchestrator.UsageError, match="does not average over replicas"):
        orchestrator.compile_step(object.__new__(nn.parallel.DistributedDataParallel), sgd)
    with pytest.raises(orchestrator.UsageError, match="accumulate is 0"):
        orchestrator.compile_step(model, sgd, accumulate=0)
    with pytest.raises(orchestrator.UsageError, match=r"scalar loss.*shape \(2,\)"):
        orchestrator.compile_step(model, sgd)(torch.ones(2))
    with pytest.raises(orchestrator.UsageError, match="first axis is 5, not a multiple"):
        orchestrator.compile_step(model, sgd, iterations=2)(torch.ones(5, 2))
