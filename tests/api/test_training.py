"""With gradients on, a compiled module is differentiable as the model is."""

import copy
import ctypes
import gc
import io
import os
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support.learners import batch_norm_net, data, transformer
from support.models import Lambda, assert_same, check, statuses
from support.processes import run
from torch import nn
from torch.utils.checkpoint import checkpoint

import orchestrator
from orchestrator.dispatch import engine

pytestmark = pytest.mark.usefixtures("training")


def gradients(module, model, *args, loss=lambda output: output.sum()):
    """Of the model's parameters and then the inputs, with `module` standing in for the model."""
    torch.manual_seed(1)
    args = [arg.detach().requires_grad_(arg.requires_grad) for arg in args]
    model.zero_grad()
    loss(module(*args)).backward()
    return [tensor.grad for tensor in (*model.parameters(), *args)]


def check_gradients(model, *args, fast=None, **keywords):
    fast = fast or orchestrator.compile(model)
    assert_same(gradients(fast, model, *args, **keywords), gradients(model, model, *args, **keywords))
    return fast


@pytest.mark.parametrize("make", [batch_norm_net, transformer])
def test_an_unchanged_loop_follows_eager_for_50_steps(make):
    def train(model, module):
        optimizer = torch.optim.RMSprop(model.parameters(), 1e-3, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.5)
        torch.manual_seed(1)
        losses = []
        for step in range(50):
            for size in (6, 3 + step % 3):
                losses.append(module(*data(make, size)))
                losses[-1].backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if step % 10 == 0:
                with torch.no_grad():
                    losses.append(module.eval()(*data(make, 4)))
                module.train()
        return losses, model.state_dict(), optimizer.state_dict()["state"]

    model = make()
    twin = copy.deepcopy(model)
    fast = orchestrator.compile(model, dynamic={"x": {0: "batch"}, "target": {0: "batch"}})
    assert_same(train(model, fast), train(twin, twin), 1e-4)
    assert statuses(fast) == ["compiled"] * 2


def test_a_new_process_trains_without_tracing(training):
    script = """
        import sys, orchestrator
        from support import learners, models
        fast = orchestrator.compile(learners.batch_norm_net())
        fast(*learners.data(learners.batch_norm_net, 4)).backward()
        print(*models.statuses(fast), "torch._inductor" in sys.modules)
    """
    assert (run(script), run(script)) == ("compiled True", "loaded False")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_a_gradient_scaler(dtype):
    def train(model, module):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**20)
        for _ in range(10):
            with torch.autocast("cpu", dtype):
                loss = module(x).float().square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict(), scaler.get_scale()

    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(5, 4)
    twin = copy.deepcopy(model)
    assert_same(train(model, orchestrator.compile(model)), train(twin, twin), 1e-2)


def test_frozen_and_unused_parameters_get_no_gradient():
    layers = {name: nn.Linear(4, 4) for name in ("first", "second", "side", "unused")}
    model = Lambda(lambda self, x: (self.second(self.first(x).tanh()), self.side(x), x.argmax()), **layers)
    x, keywords = torch.randn(2, 4, requires_grad=True), {"loss": lambda outputs: outputs[0].sum()}
    fast = check_gradients(model, x, **keywords)
    for trainable in (False, True):
        model.first.requires_grad_(trainable)
        check_gradients(model, x, fast=fast, **keywords)
    assert statuses(fast) == ["compiled"] * 2
    model.requires_grad_(False)
    assert not check(fast, model, x.detach())[0].requires_grad


def test_tied_weights_stopped_gradients_and_changed_outputs():
    def function(self, x):
        with torch.no_grad():
            scale = self.first.weight.norm()
        return (self.second(self.first(x) / scale + self.a + self.b) + self.first.bias.detach()).exp()

    vectors = {name: nn.Parameter(torch.randn(2, 4)) for name in "ab"}
    model = Lambda(function, first=nn.Linear(4, 4), second=nn.Linear(4, 4), **vectors)
    model.second.weight = model.first.weight
    fast, x = check_gradients(model, torch.randn(2, 4)), torch.randn(2, 4)
    expected = gradients(model, model, x, loss=lambda output: (output * 2).sum())
    assert_same(gradients(fast, model, x, loss=lambda output: output.mul_(2).sum()), expected)
    assert model.a.grad.data_ptr() != model.b.grad.data_ptr()


def test_what_autograd_refuses_is_refused():
    model, x = nn.Linear(4, 4), torch.randn(2, 4, requires_grad=True)
    fast = orchestrator.compile(model)
    output = fast(x)
    with torch.no_grad():
        model.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
    with pytest.raises(orchestrator.UsageError, match="differentiated again"):
        torch.autograd.grad(orchestrator.compile(nn.Dropout())(x).sum(), x, create_graph=True)


def test_a_change_to_only_a_backward_is_noticed():
    slope = [2.0]

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * slope[0]

    model = Lambda(lambda self, x: self.scale(self.weight).view_as(x) * x, weight=nn.Parameter(torch.ones(3)))
    model.scale, x = lambda weight: weight, torch.randn(3)
    fast = check_gradients(model, x)
    model.scale = Scale.apply
    check_gradients(model, x, fast=fast)
    assert statuses(check_gradients(model, x)) == ["loaded"]
    slope[0] = 3.0
    assert statuses(check_gradients(model, x)) == ["compiled"]
    check_gradients(model, x, fast=fast)


def test_a_change_to_only_a_custom_operators_backward_is_noticed():
    @torch.library.custom_op("test_training::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    model, x = Lambda(lambda self, x: double(x)), torch.randn(3, requires_grad=True)
    for slope in (2, 5):
        double.register_autograd(lambda ctx, gradient, slope=slope: gradient * slope)
        assert statuses(check_gradients(model, x)) == ["compiled"]


def test_hooks_on_gradients():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)
    fast = check_gradients(model, x)
    model[0].weight.register_hook(lambda gradient: gradient * 2)
    check_gradients(model, x, fast=fast)
    model[1].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 3,))
    check_gradients(model, x, fast=fast)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints_save_less_and_keep_dropouts_masks(reentrant):
    def saved_bytes(module):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            module(x)
        return sum(sizes)

    def block():
        return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8), nn.Dropout())

    blocks, x = {"first": block(), "second": block()}, torch.randn(512, 8, requires_grad=True)
    plain = Lambda(lambda self, x: self.second(self.first(x)), **blocks)
    model = Lambda(lambda self, x: self.second(checkpoint(self.first, x, use_reentrant=reentrant)), **blocks)
    fast = orchestrator.compile(model)
    assert_same(gradients(fast, model, x), gradients(plain, plain, x), 1e-4)
    assert saved_bytes(fast) < 0.7 * saved_bytes(orchestrator.compile(plain))


def test_a_checkpointed_model_is_traced_once(training):
    fast = orchestrator.compile(
        Lambda(lambda self, x: checkpoint(self.layer, x, use_reentrant=False), layer=nn.Linear(2, 2))
    )
    for _ in range(3):
        fast(torch.ones(2))
    assert len(training.events("trace")) == 1


def test_state_in_a_buffer_carries_gradients_through_time_and_can_be_reset(monkeypatch):
    def function(self, x):
        self.state = (self.layer(x) + self.state).tanh()
        return self.state * 2

    def unrolled(module):
        module.state = start
        return [module(x) for x in steps][-1]

    start, steps = torch.zeros(4), torch.randn(3, 4)
    model = Lambda(function, layer=nn.Linear(4, 4), state=nn.Buffer(torch.ones(4)))
    fast, expected = orchestrator.compile(model), gradients(lambda: unrolled(model), model)
    assert_same(gradients(lambda: unrolled(fast), model), expected)
    monkeypatch.delattr(engine, "acquire")
    assert_same((gradients(lambda: unrolled(fast), model), start), (expected, torch.zeros(4)))


def test_links_between_outputs_that_autograd_cannot_see_are_errors():
    model = Lambda(lambda self, x: ((hidden := self.layer(x)), hidden[0], hidden.sum()), layer=nn.Linear(2, 2))
    fast = orchestrator.compile(model)
    hidden, _, loss = fast(torch.ones(2))
    hidden.retain_grad()
    with pytest.raises(orchestrator.UsageError, match="retain_grad"):
        loss.backward()
    hidden, first, _ = fast(torch.ones(2))
    hidden.mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        first.backward()


def test_keys_appended_to_an_empty_cache():
    def function(self, x):
        keys = torch.cat([torch.tensor([]), self.layer(x).view(2, 6, 2, 8).transpose(1, 2)], -2)
        return keys @ keys.transpose(2, 3)

    check_gradients(Lambda(function, layer=nn.Linear(3, 16)), torch.randn(2, 6, 3))


def test_where_inductor_cannot_build_free_axes_it_builds_the_shape():
    model = nn.Conv2d(3, 4, 3, 2, 1)
    fast = orchestrator.compile(model, dynamic={"input": {2: "height", 3: "width"}})
    check_gradients(model, torch.randn(2, 3, 2, 8, requires_grad=True), fast=fast)


def test_a_bad_label_changes_no_buffer():
    model = batch_norm_net()
    fast, (x, target) = orchestrator.compile(model), data(batch_norm_net, 4)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(orchestrator.IndexOutOfRange, match="the loss for size 3"):
        fast(x, target + 3)
    assert_same(model.state_dict(), before)


def test_loading_weights_into_a_wrapped_model_compiles_nothing(tmp_path):
    model, x = nn.Linear(4, 4), torch.randn(4)
    fast, buffer = orchestrator.compile(model), io.BytesIO()
    sources = [nn.Linear(4, 4) for _ in range(3)]
    torch.save(sources[0].state_dict(), buffer)
    torch.save(sources[1].state_dict(), tmp_path / "weights.pt")
    safetensors.torch.save_model(sources[2], tmp_path / "weights.safetensors")
    loaders = [
        lambda: fast.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()))),
        lambda: fast.load_state_dict(torch.load(tmp_path / "weights.pt"), assign=True),
        lambda: safetensors.torch.load_model(fast, tmp_path / "weights.safetensors"),
    ]
    for source, load in zip(sources, loaders, strict=True):
        load()
        check(fast, source, x)
    assert statuses(fast) == ["compiled"]


def resident_megabytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Freed weights may leave holes in the heap, which are no leak.
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def test_200_cycles_of_wrap_call_load_and_close_leak_nothing():
    model, x = nn.Sequential(nn.Linear(300, 300), nn.ReLU()), torch.randn(4, 300)

    def cycle():
        fast = orchestrator.compile(model)
        F.mse_loss(fast(x), x).backward()
        fast.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}, assign=True)
        fast(x)
        fast.close()
        fast.close()
        return fast

    cycle()
    before = resident_megabytes()
    closed = [cycle() for _ in range(200)]
    assert resident_megabytes() - before < 20
    assert statuses(closed[-1]) == ["loaded"]


def test_weights_are_freed_once_the_model_is_closed_and_dropped():
    for expected in ("compiled", "loaded"):
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(20)))
        weights = [weakref.ref(weight) for weight in model.parameters()]
        with orchestrator.compile(model) as fast:
            fast(torch.ones(2)).sum().backward()
        assert statuses(fast) == [expected]
        del model, fast
        gc.collect()
        assert not any(weight() is not None for weight in weights)


def test_replaced_weights_are_freed_without_the_collector(request):
    model, x = nn.Sequential(nn.Linear(300, 300), nn.ReLU()), torch.randn(4, 300)
    orchestrator.compile(model).prepare(x)
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    old = weakref.ref(model[0].weight)
    with orchestrator.compile(model) as fast:
        fast(x)
        model[0].weight = nn.Parameter(torch.randn(300, 300))
        fast(x)
        assert (old(), statuses(fast)) == (None, ["loaded"])


def test_dropout_between_the_layers_of_an_lstm_draws_eagers_masks():
    model, x = nn.LSTM(4, 3, num_layers=2, dropout=0.5, batch_first=True), torch.randn(2, 5, 4)
    found = []
    for module in (fast := orchestrator.compile(model, fullgraph=True, dynamic=True), model):
        torch.manual_seed(1)
        y, (last, cell) = module(x)
        loss = y.sum()
        with torch.inference_mode():
            found.append((y, last, cell, torch.autograd.grad(loss, [*model.parameters()])))
    assert_same(*found)
    fast(torch.randn(3, 7, 4))
    assert len(fast.outcomes) == 1


def test_a_detached_view_of_a_written_weight_needs_no_gradient(training):
    def forward(self, x):
        self.table.detach().add_(x)
        return self.table.detach()[1:]

    model = Lambda(forward, table=nn.Parameter(torch.zeros(3)))
    view = orchestrator.compile(model, fullgraph=True)(torch.ones(3))
    assert (view.requires_grad, view.tolist(), view.data_ptr()) == (False, [1, 1], model.table[1:].data_ptr())
