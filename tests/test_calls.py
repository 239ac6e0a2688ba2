"""A call gives what the plain model gives, or a clear error after which the next good call works."""

import collections
import copy
import dataclasses
import functools
import io
import logging
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Lambda, assert_same, check, checked, mlp, run, statuses
from torch import nn

import orchestrator

pytestmark = pytest.mark.usefixtures("inference")
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    values: torch.Tensor
    scale: float


def test_inputs_of_any_layout_share_one_executable():
    model = mlp()
    fast = checked(model, torch.randn(6, 4))
    for x in (
        torch.randn(4, 6).t(),
        torch.randn(12, 9)[::2, 3:7],
        torch.randn(4).expand(6, 4),
        torch.randn(25)[1:].view(6, 4),
    ):
        check(fast, model, x)
    assert statuses(fast) == ["compiled"]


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


def test_a_constant_that_is_filled_in_place_starts_afresh_on_each_call():
    def function(self, x):
        out = torch.zeros(3, 2)
        row = out[1]
        out[2].apply_(lambda value: value + 7)
        out[0] = x
        row += x * int(torch.arange(4).sum())
        return out, row.sum(), x[torch.tensor(1)]

    model = Lambda(function)
    fast = checked(model, torch.randn(2))
    check(fast, model, torch.randn(2))


def test_buffers_and_inputs_are_updated_in_place_and_prepare_advances_nothing():
    def function(self, x):
        self.calls += 1
        old, self.state = self.state, self.state * 0.5 + x.sum()
        return self.norm(x.mul_(2)) + torch.rand(()) * 0, old

    model = Lambda(function, norm=nn.BatchNorm1d(4), calls=nn.Buffer(torch.zeros(())), state=nn.Buffer(torch.ones(())))
    twin, fast = copy.deepcopy(model), orchestrator.compile(model)
    x, state = torch.randn(4, 5).t(), torch.get_rng_state()
    before = x.clone()
    fast.prepare(x)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same((x, model.state_dict()), (before, twin.state_dict()))
    for _ in range(3):
        assert_same(fast(x), twin(before))
    assert_same((x, model.state_dict()), (before, twin.state_dict()))


def test_one_tensor_passed_twice_and_overlapping_tensors():
    model = Lambda(lambda self, a, b: a.add_(1) * b)
    fast = orchestrator.compile(model)
    x = torch.ones(4)
    assert fast(x, x).tolist() == [4] * 4
    assert fast(x, torch.ones(4)).tolist() == [3] * 4
    whole = torch.ones(8)
    assert fast(whole[:4], whole[4:]).tolist() == [2] * 4
    with pytest.raises(orchestrator.UsageError, match="overlaps"):
        fast(whole[:4], whole[1:5])


def test_an_input_that_is_also_a_weight_is_not_mistaken_for_it():
    model = nn.Linear(3, 3)
    fast = checked(model, model.weight)
    check(fast, model, nn.Parameter(torch.randn(3, 3)))


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.length = None, 0

    def forward(self, x):
        if len(x) > self.length:
            self.table, self.length = torch.arange(len(x)).sin(), len(x)
        return x + self.table[: len(x)] + cached_ones(len(x))


@functools.cache
def cached_ones(count):
    return torch.ones(count)


def test_a_lazily_built_table_holds_no_placeholder(inference):
    model, x = Table(), torch.randn(5)
    found = orchestrator.compile(model)(x)
    assert (model.table, model.length) == (None, 0)
    assert type(cached_ones(5)) is torch.Tensor
    assert_same(found, model(x))
    cached_ones.cache_clear()
    traces = len(inference.events("trace"))
    assert statuses(checked(Table(), x)) == ["loaded"]
    assert len(inference.events("trace")) == traces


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


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda self, i: F.embedding(i, self.table), [50, -1]),
        (lambda self, i: self.table[i] * 2, [50, -51]),
        (lambda self, i: self.table.index_select(0, i) + self.table[:, 0].gather(0, i)[:, None], [50, -1]),
        (lambda self, i: F.cross_entropy(self.table.t().repeat(500, 1), i), [50, -1]),
        (lambda self, i: self.table.index_add(0, i, torch.ones(4000, 8)).scatter(0, i[:8, None], 1.0), [99]),
    ],
    ids=["embedding", "index", "gather", "label", "scatter"],
)
def test_an_index_out_of_range_is_an_error_and_no_crash(function, bad):
    model, good = Lambda(function, table=torch.randn(50, 8)), torch.randint(50, (4000,))
    fast = checked(model, good)
    for value in bad:
        indices = good.clone()
        indices[3456] = value
        with pytest.raises((IndexError, RuntimeError)):
            model(indices)
        with pytest.raises(orchestrator.IndexOutOfRange, match="out of range"):
            fast(indices)
    check(fast, model, good)


def test_other_bad_data_is_an_error_too():
    model = Lambda(lambda self, a, b: (a // b, torch.linalg.cholesky(torch.diag(a.float())), F.one_hot(a, 4)))
    ones = torch.ones(3).long()
    fast = checked(model, ones, ones.clone())
    with pytest.raises(orchestrator.RunError, match="ZeroDivisionError"):
        fast(ones, ones * 0)
    for bad in (ones * 0, ones * 4):
        with pytest.raises(orchestrator.RunError):
            fast(bad, ones)
    check(fast, model, ones, ones)


@pytest.mark.parametrize(("building", "running"), [(1, 16), (16, 1)])
def test_any_thread_count_runs_it(building, running):
    script = """
        import sys, torch, orchestrator, support
        torch.set_grad_enabled(False)
        torch.set_num_threads(int(sys.argv[1]))
        model = support.Lambda(lambda self, x: (x.sum(), x.sum(0), x.var()))
        print(*support.statuses(support.checked(model, torch.randint(4, (2000, 300)).double())))
    """
    assert (run(script, building), run(script, running)) == ("compiled", "loaded")


def test_threads_make_the_first_call_together(inference):
    model, barrier = mlp(), threading.Barrier(4)
    fast = orchestrator.compile(model)

    @torch.no_grad()
    def work(seed):
        barrier.wait()
        for _ in range(200):
            check(fast, model, torch.full((2, 4), float(seed)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    inference.assert_compiled_once()
    assert statuses(fast) == ["compiled"]


def test_other_threads_run_during_a_call():
    fast, x = orchestrator.compile(Lambda(lambda self, x: x @ x @ x @ x)), torch.randn(1500, 1500)
    fast.prepare(x)
    ticks, thread = 0, threading.Thread(target=torch.no_grad()(fast), args=(x,))
    thread.start()
    while thread.is_alive():
        ticks += 1
        time.sleep(0.001)
    assert ticks > 10


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_calls_it():
    model, x = Lambda(lambda self, x: (x * 2).sum(0)), torch.ones(500, 500)
    fast = checked(model, x)
    if (child := os.fork()) == 0:
        os._exit(int(fast(x)[0] != 1000))
    assert os.waitpid(child, 0)[1] == 0


def test_dropout_draws_what_eager_draws():
    model, x = nn.Sequential(nn.Dropout(0.5), Lambda(lambda self, x: x + torch.randn(64))), torch.ones(64)
    fast = orchestrator.compile(model)
    results = []
    for module in (fast, model):
        torch.manual_seed(1)
        results.append([module(x), module(x)])
    assert not torch.equal(*results[0])
    assert_same(*results)


CALLS = 0
COLLECTED = []


def count_globally(self, x):
    global CALLS
    CALLS += 1
    return x


def count_in_attribute(self, x):
    self.count += 1
    return x


def keep_in_attribute(self, x):
    self.last = x * 2
    return x


def behave_differently_at_first(self, x):
    first, self.count = self.count == 0, 1
    return x * 2 if first else x * 3


def swallow_the_error(self, x):
    try:
        return x * float(x.sum())
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, "needs the values"),
        (lambda self, x: x[x > 0], "needs the values"),
        (lambda self, x: torch.tensor(x.tolist()), "needs the values"),
        (lambda self, x: x.clone().apply_(abs), "needs the values"),
        (swallow_the_error, "needs the values"),
        (lambda self, x: x if random.random() < 2 else -x, "random generator"),
        (lambda self, x: x * np.random.rand(), "random generator"),
        (lambda self, x: x * time.time(), "something else on each call"),
        (lambda self, x: torch.manual_seed(0) and torch.rand(3), "seeds torch"),
        (lambda self, x: torch.rand(3, generator=self.generator), "Generator"),
        (lambda self, x: x if x.grad is None else x + 1, "reads a gradient"),
        (lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "cannot be traced"),
        (lambda self, x: x + ((zeros := torch.zeros(3)).numpy().fill(1) or zeros), "read-only"),
        (count_globally, "changes `CALLS`"),
        (count_in_attribute, "changes `count`"),
        (behave_differently_at_first, "changes `count`"),
        (keep_in_attribute, "keeps a computed tensor in `Lambda.last`"),
        (lambda self, x: COLLECTED.append(x * 2), "keeps a computed tensor in `COLLECTED`"),
        (lambda self, x: x @ torch.ones(7), "RuntimeError"),
    ],
)
def test_what_an_executable_cannot_repeat_is_an_error_at_the_users_code(function, message):
    model, state = Lambda(function, count=0, generator=torch.Generator()), random.getstate()
    with pytest.raises(orchestrator.CompileError, match=message) as raised:
        orchestrator.compile(model)(torch.ones(3))
    assert str(Path(__file__).parent) in str(raised.value)
    assert (model.count, CALLS, COLLECTED, hasattr(model, "last"), random.getstate()) == (0, 0, [], False, state)


def test_a_hook_that_collects_outputs_is_an_error_on_a_hit_too():
    model, x, outputs = mlp(), torch.randn(2, 4), []
    fast = checked(model, x)
    hook = model[0].register_forward_hook(lambda module, args, output: outputs.append(output))
    with pytest.raises(orchestrator.CompileError, match="keeps a computed tensor in `outputs`"):
        fast(x)
    assert outputs == []
    hook.remove()
    check(fast, model, x)


def test_logs_and_signal_handlers_are_not_the_models_side_effects(caplog):
    received = []

    def function(self, x):
        logging.getLogger("model").warning("hello")
        signal.raise_signal(signal.SIGUSR1)
        return x + 1

    before = signal.signal(signal.SIGUSR1, lambda *_: received.append(None))
    try:
        assert orchestrator.compile(Lambda(function))(torch.ones(1)) == 2
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(received) == caplog.text.count("hello") > 0


def test_two_buffers_that_start_as_one_tensor_part_ways():
    def function(self, x):
        self.a = self.a + x + self.b
        return self.a - self.b

    model = Lambda(function, a=nn.Buffer(torch.ones(2)))
    model.register_buffer("b", model.a)
    twin, fast = copy.deepcopy(model), orchestrator.compile(model)
    for _ in range(3):
        assert_same(fast(torch.ones(2)), twin(torch.ones(2)))


def test_a_cast_to_16_bits_rounds():
    checked(Lambda(lambda self, x: (x - x.bfloat16().float(), (x.half() * 3).long())), torch.randn(40) * 1000)


def test_a_distribution_validates_its_arguments(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # Any optimizer may have reset it.
    model = Lambda(lambda self, x, scale: torch.distributions.Normal(x, scale).log_prob(x * 2))
    fast = checked(model, torch.randn(3), torch.ones(3))
    with pytest.raises(orchestrator.RunError, match="not valid"):
        fast(torch.randn(3), -torch.ones(3))


def test_arguments_that_the_model_ignores_cost_no_trace(inference):
    model = Lambda(lambda self, batch: batch["x"] * batch["scale"])
    fast = orchestrator.compile(model)
    for number in range(3):
        check(fast, model, {"x": torch.ones(2), "scale": np.float32(2), "path": f"{number}.png", "id": number})
    assert len(inference.events("trace")) == 1


def test_forward_can_be_wrapped():
    model, x = mlp(), torch.randn(4)
    fast, expected = orchestrator.compile(model), model(x) + 1
    original = fast.forward
    fast.forward = lambda x: original(x) + 1
    assert_same(check(fast, model, x), expected)


def test_a_scripted_part():
    model = nn.Sequential(nn.Linear(4, 4), torch.jit.script(mlp()))
    fast = checked(model, torch.randn(4))
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()}, assign=True)
    check(fast, model, torch.randn(4))
    checked(model[1], torch.randn(4))


def test_code_that_asks_which_layer_it_has_gets_the_real_one():
    layers = nn.ModuleList([nn.Tanh(), nn.Sigmoid()])
    skipped = {layers[0]}
    checked(
        Lambda(lambda self, x: [x if layer in skipped else layer(x) for layer in self.layers], layers=layers),
        torch.randn(3),
    )


def test_an_encoder_with_padding_equals_its_eager_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, norm=nn.LayerNorm(8)).eval()
    x, fast = torch.randn(2, 4, 8), orchestrator.compile(model)
    for rows in ([[0, 0, 0, 0], [0, 0, 1, 1]], [[0, 0, 0, 1], [1, 0, 0, 0]]):
        check(fast, model, x, src_key_padding_mask=torch.tensor(rows).bool())


def test_a_custom_operator_runs_its_present_body():
    offset = [1]

    @torch.library.custom_op("test_calls::shift", mutates_args=())
    def shift(x: torch.Tensor) -> torch.Tensor:
        return x + offset[0]

    shift.register_fake(torch.empty_like)
    model = Lambda(lambda self, x: shift(x * 2).relu())
    fast = checked(model, torch.randn(3))
    offset[0] = 5
    check(fast, model, torch.randn(3))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.ones(2, 2, dtype=torch.cfloat).conj(),
        lambda: torch.ones(2, 2, device="meta"),
    ],
)
def test_a_tensor_that_a_library_would_misread_is_refused(make):
    fast = checked(Lambda(lambda self, x: x * 2), torch.ones(2, 2))
    with pytest.raises(orchestrator.UsageError):
        fast(make())


def test_a_transform_is_refused():
    fast = checked(mlp(), torch.ones(4))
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


def test_equal_parts_of_an_untraceable_model_share_one_executable(inference):
    model = Lambda(
        lambda self, x: self.second(self.first(x) * int(x.argmax() + 1)), first=nn.Linear(4, 4), second=nn.Linear(4, 4)
    )
    plain, x = copy.deepcopy(model), torch.randn(4)
    with pytest.raises(orchestrator.CompileError, match=r"model\.block = orchestrator\.compile\(model\.block\)"):
        orchestrator.compile(model)(x)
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
