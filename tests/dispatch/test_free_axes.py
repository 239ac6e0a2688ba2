"""`dynamic`: one executable for every size that the model treats alike."""

from pathlib import Path

import pytest
import torch
from support.models import Lambda, assert_same, check, checked, mlp, statuses
from torch import nn

import orchestrator
from orchestrator.dispatch import engine, holdings

pytestmark = pytest.mark.usefixtures("inference")
FREE = {"args": {0: "n"}}


def sweep(model, sizes, make=torch.randn, dynamic=FREE):
    fast = orchestrator.compile(model, dynamic=dynamic)
    for size in sizes:
        check(fast, model, make(size))
    return fast


def test_one_executable_serves_every_batch_and_length_and_one_replay_vouches_for_all(inference, monkeypatch):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Lambda(lambda self, x: (self.layer(x), self.layer.self_attn(x, x, x)), layer=layer).eval()
    orchestrator.compile(model, dynamic={"args": {0: "batch", 1: "seq"}}).prepare(torch.randn(1, 1, 8))
    consumer = checked(model, torch.randn(3, 5, 8))
    monkeypatch.delattr(engine, "acquire")
    for shape in ((1, 1), (1, 7), (7, 1), (2, 2), (33, 100)):
        check(consumer, model, torch.randn(*shape, 8))
    inference.assert_compiled_once()


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x[:, None].squeeze() + 1,
        lambda self, x: torch.squeeze_copy(x),
        lambda self, x: x * 2 if x.shape[0] == 1 else x * 3,
    ],
    ids=["squeeze", "squeeze_copy", "branch"],
)
def test_size_one_gets_a_second_executable_where_the_model_differs(function):
    assert statuses(sweep(Lambda(function), [4, 1, 9, 1])) == ["compiled"] * 2


def test_slices_are_right_at_sizes_below_their_bounds():
    sweep(Lambda(lambda self, x: (x[:3] * 2, x[1:].sum(), x[-2:] + 1)), [8, 3, 2, 1, 0, 5])


def test_an_index_past_a_short_axis_is_an_error():
    fast = sweep(Lambda(lambda self, x: x[2] + x.sum()), [5, 3])
    with pytest.raises(IndexError, match="out of"):
        fast(torch.randn(2))


def test_the_end_of_a_range_and_past_it():
    model = Lambda(lambda self, x: x + self.table[: x.shape[0]], table=torch.randn(16))
    fast = sweep(model, [4, 16, 1])
    with pytest.raises(RuntimeError, match="must match"):
        fast(torch.randn(17))
    check(fast, model, torch.randn(15))


def test_two_axes_that_must_agree():
    model = Lambda(lambda self, a, b: a + b)
    for labels in ("nn", "nm"):
        fast = orchestrator.compile(model, dynamic={"args[0]": {0: labels[0]}, "args[1]": {0: labels[1]}})
        for a, b in ((4, 4), (9, 9), (4, 1), (1, 1)):
            check(fast, model, torch.randn(a), torch.randn(b))
        with pytest.raises(RuntimeError, match="must match"):
            fast(torch.randn(4), torch.randn(5))


def test_an_axis_that_must_divide_by_six():
    fast = sweep(Lambda(lambda self, x: x.view(-1, 6).sum(0)), [12, 60, 18])
    assert statuses(fast) == ["compiled"]
    check(fast, fast._engine.model, torch.randn(6))
    with pytest.raises(RuntimeError, match="invalid"):
        fast(torch.randn(13))


@pytest.mark.parametrize("test", [lambda n, k: n > k, lambda n, k: n % k == 0], ids=["limit", "multiple"])
def test_a_changed_condition_is_noticed_at_the_sizes_where_it_matters(test):
    model = Lambda(lambda self, x: x * 2 if test(x.shape[0], self.k) else x - 1, k=4)
    fast = sweep(model, [12, 8])
    model.k = 6
    for other in (fast, orchestrator.compile(model)):
        for size in (12, 8, 6, 5):
            check(other, model, torch.randn(size))


def test_arithmetic_on_sizes_and_sizes_in_the_result():
    def function(self, x):
        n = x.shape[0]
        return x * n**-0.5 + torch.arange(n) / (n + 1), x.repeat(2)[: n + n // 2], x.shape, n * 2

    model = Lambda(function)
    fast = sweep(model, [4, 9, 30])
    assert statuses(fast) == ["compiled"]
    consumer = checked(model, torch.randn(11))
    check(consumer, model, torch.randn(6))


def test_a_model_that_fixes_an_axis_is_right_and_says_so(caplog):
    fast = sweep(Lambda(lambda self, x: [item + 1 for item in x]), [2, 3, 2])
    assert statuses(fast) == ["compiled"] * 2
    assert "fixes a free axis" in caplog.text


def test_a_model_that_asks_whether_a_size_is_an_int_is_told_yes(caplog):
    sweep(Lambda(lambda self, x: x + 1), [3])
    fast = sweep(
        Lambda(lambda self, x: x * 2 if isinstance(x.shape[0] + 1, int) and x.shape[0] > 4 else x + 1), [3, 4, 5, 6]
    )
    assert statuses(fast) == ["loaded", "compiled"]
    sweep(Lambda(lambda self, x: x * 2 if type(x.shape[0]) is int else x + 1), [3, 4])
    assert "treats a free size otherwise than an int" in caplog.text


def test_an_entry_for_one_shape_does_not_stand_in_for_free_axes():
    model, x = mlp(), torch.randn(2, 4)
    checked(model, x)
    assert orchestrator.compile(model, dynamic={"input": {0: "batch"}}).prepare(x).status == "compiled"


def test_an_axis_becomes_free_once_it_has_changed_and_a_restart_takes_any_entry_that_fits(inference):
    model = Lambda(lambda self, x, mask: (x * mask[..., None]).sum(1))
    shapes = [(2, 5), (2, 7), (2, 3), (4, 9), (6, 2), (3, 3), (2, 5)]
    fast = orchestrator.compile(model)
    for shape in shapes:
        check(fast, model, torch.randn(*shape, 4), torch.rand(shape))
    assert statuses(fast) == ["compiled"] * 3
    restarted = orchestrator.compile(model, on_miss="error")
    for shape in reversed(shapes):
        check(restarted, model, torch.randn(*shape, 4), torch.rand(shape))


def test_true_frees_every_axis_from_the_first_call():
    assert statuses(sweep(Lambda(lambda self, x: x.sin()), [4, 9, 2], dynamic=True)) == ["compiled"]


def test_a_channels_last_input_keeps_its_layout_at_every_size():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
    fast = orchestrator.compile(model, dynamic={"input": {0: "batch", 3: "width"}})
    for batch, width in ((2, 6), (3, 9), (5, 7)):
        x = torch.randn(batch, 6, width, 3).permute(0, 3, 1, 2)
        assert check(fast, model, x).stride() == model(x).stride()
    assert statuses(fast) == ["compiled"]


def test_ever_new_shapes_bring_advice_and_bounded_memory(caplog, monkeypatch):
    monkeypatch.setattr(holdings, "MAX_EXECUTABLES", 3)
    fast = sweep(Lambda(lambda self, x: x.t()), range(1, 10), dynamic=False)
    assert caplog.text.count("the shape of `args[0]` keeps changing, and dynamic=False") == 1
    mapped = Path("/proc/self/maps").read_text()
    assert sum(f"/{outcome.path.split('/')[-1]}" in mapped for outcome in fast.outcomes) == 3


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_gru_and_an_rnn_take_any_length_and_restart_without_a_trace(inference, has_gradients):
    def forward(self, x):
        y, last = self.gru(x)
        return self.rnn(y.transpose(0, 1))[0], last

    gru = nn.GRU(4, 3, num_layers=2, bidirectional=True, batch_first=True, dropout=0.5)
    model = Lambda(forward, gru=gru, rnn=nn.RNN(6, 2, bias=False, nonlinearity="relu")).train(has_gradients)

    def results(module, x):
        torch.manual_seed(1)
        y, last = module(x)
        return (
            y,
            y.stride(),
            last,
            has_gradients and torch.autograd.grad(y.sum() + last.square().sum(), [*model.parameters()]),
        )

    with torch.set_grad_enabled(has_gradients):
        for lengths in ((5, 3 if has_gradients else 1), (2, 40)):
            fast = orchestrator.compile(model, dynamic={"args": {1: "length"}})
            for x in (torch.randn(2, length, 4) for length in lengths):
                assert_same(results(fast, x), results(model, x))
    assert (len(inference.events("compile")), len(inference.events("trace"))) == (1, 1)


def test_a_view_of_what_was_written_shares_its_memory():
    model = Lambda(lambda self, x: (x.add_(1)[1:].t(), self.state.mul_(2)[-1]), state=torch.ones(2, 2))
    fast = orchestrator.compile(model, dynamic=FREE, fullgraph=True)
    for count in (3, 5):
        x = torch.zeros(count + 1, 2)[1:]
        rest, last = fast(x)
        rest += 1
        last.zero_()
        assert (x.tolist(), model.state[1].tolist()) == ([[1, 1]] + [[2, 2]] * (count - 1), [0, 0])
    assert statuses(fast) == ["compiled"]


def test_a_write_to_a_slice_keeps_the_axis_free():
    def forward(self, x):
        y = x.clone()
        y[:4] = 0
        y[-5:] *= 2
        return y

    assert statuses(sweep(Lambda(forward), [9, 12, 6])) == ["compiled"]


def test_a_size_that_a_strided_view_or_a_mask_does_not_fit_is_eagers_error():
    mask = torch.tensor([True, False, True])
    fast = sweep(Lambda(lambda self, x: x.as_strided((2, 2), (2, 1))), [6, 4])
    with pytest.raises(RuntimeError, match="out of bounds"):
        fast(torch.randn(3))
    fast = sweep(Lambda(lambda self, x: x.index_put([mask], x.new_ones(()))), [3])
    with pytest.raises(IndexError, match="shape of the mask"):
        fast(torch.randn(19))


def test_padding_that_cuts_more_than_an_axis_has_is_eagers_error():
    fast = sweep(Lambda(lambda self, x: torch.nn.functional.pad(x, (16, -3))), [6, 3])
    with pytest.raises(RuntimeError, match="narrow"):
        fast(torch.randn(2))
