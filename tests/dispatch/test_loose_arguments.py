"""Arguments that are no tensors: a number becomes free once it has changed, and what is never read costs nothing."""

import copy
import functools
import io
import math
import re
import threading

import numpy as np
import pytest
import torch
from support.models import assert_same, statuses
from torch import nn

import orchestrator
from orchestrator.dispatch import engine

pytestmark = pytest.mark.usefixtures("inference")
X = torch.linspace(-2, 2, 12).view(3, 4)


@pytest.fixture
def replays(monkeypatch):
    """One item for each call that has found no binding."""
    made, acquire = [], engine.acquire
    monkeypatch.setattr(engine, "acquire", lambda *args: made.append(1) or acquire(*args))
    return made


def agree(fast, function, *calls):
    for arguments in calls:
        assert_same(fast(*arguments), function(*arguments))


def denoise(x, step, scale):
    if not torch.is_tensor(step):
        step_tensor = torch.tensor([step], dtype=torch.float64 if isinstance(step, float) else torch.int64)
    guided = x + (scale - 1) * x.sin() if isinstance(scale, float) and scale > 0 else -x
    spread = (scale**2 + 1) ** 0.5
    return {
        "values": (guided / spread + step_tensor, x.long() * scale, x.bfloat16() * scale, 2**scale - x, x < scale),
        "bounded": (x.clamp(-1, scale), x.masked_fill(x > 0, -scale), torch.full((2,), scale / x.shape[0])),
        "sized": torch.arange(step + 2)[1:] * step,
        "numbers": (step + 1, scale / 2, scale),
    }


def test_twelve_shapes_and_timesteps_take_two_executables_and_a_restart_and_an_export_have_both(replays):
    calls = [(torch.randn(2 + index, 4), 110 - 10 * index, 1.5 + index / 7) for index in range(12)]
    fast = orchestrator.compile(denoise)
    agree(fast, denoise, *calls)
    assert (statuses(fast), len(replays)) == (["compiled"] * 2, 2)
    for first in (calls[5], calls[0]):
        restarted = orchestrator.compile(denoise, on_miss="error")
        agree(restarted, denoise, first, (X, 7, 0.25), (X, 8, 3.0))
    with pytest.raises(orchestrator.CacheMiss):
        restarted(X, 7, -1.0)
    fast.export(file := io.BytesIO())
    agree(orchestrator.load(file), denoise, *calls[:3], (X, 5, 0.5), (X, 5, 0.5))


def test_a_free_int_can_be_a_position_of_either_sign_and_eagers_errors_stay():
    def window(x, start):
        return x[start].cumsum(0) * (12 // (start - 4))

    rows = torch.randn(9, 4)
    fast = orchestrator.compile(window, dynamic=True)
    agree(fast, window, *((rows, start) for start in (2, 0, 1, 8, 5, -1, -9, -3)))
    assert statuses(fast) == ["compiled"] * 2
    for start, error in ((9, IndexError), (4, ZeroDivisionError)):
        with pytest.raises(error):
            fast(rows, start)


def test_a_free_int_is_not_cut_to_16_or_64_bits():
    def scaled(x, count):
        return x.half() / count, x * (count**3 / 1e18)

    fast = orchestrator.compile(scaled, dynamic=True)
    agree(fast, scaled, (X, 7), (X, 70_000))
    assert statuses(fast) == ["compiled"]
    agree(fast, scaled, (X, 3_000_000))


def test_a_free_int_that_a_dtype_cannot_hold_acts_as_in_eager():
    fast = orchestrator.compile(lambda x, most: x.clamp(max=most), dynamic=True)
    assert fast(X.char(), 1).max() == 1
    try:
        expected = X.char().clamp(max=300)
    except RuntimeError:  # Newer releases of torch take such a bound.
        with pytest.raises(RuntimeError, match="overflow"):
            fast(X.char(), 300)
    else:
        assert_same(fast(X.char(), 300), expected)


def test_an_export_tells_free_numbers_apart_in_any_order_of_keywords():
    def pick(x, y, low, high):
        return x if low > 0 else y, low, high

    fast = orchestrator.compile(pick, dynamic=True)
    for low in (1.0, -1.0):
        fast(X, -X, low=low, high=2.0)
    fast.export(file := io.BytesIO())
    assert_same(orchestrator.load(file)(X, -X, high=5.0, low=-3.0), (-X, -3.0, 5.0))


def test_a_free_float_gives_gradients_and_trains_a_step():
    class Tempered(nn.Linear):
        def forward(self, x, temperature):
            return (super().forward(x) / temperature).square().mean()

    with torch.enable_grad():
        model = Tempered(4, 2)
        twin = Tempered(4, 2)
        twin.load_state_dict(model.state_dict())
        step, plain = (
            orchestrator.compile_step(each, torch.optim.SGD(each.parameters(), 0.1), accumulate=3, dynamic=True)
            for each in (model, twin)
        )
        for temperature in (2.0, 1.5, 3.25):
            assert_same(step(X, temperature), plain.plain(X, temperature))
    assert_same(model.state_dict(), twin.state_dict())
    assert statuses(step) == ["compiled"]


def test_what_is_never_read_costs_no_compile_and_one_replay(replays):
    def encode(features, request_id, attempt, lock):
        features["out"] = features["x"] + 1
        return features if attempt < 1000 else None

    fast = orchestrator.compile(encode, fullgraph=True)
    for index in range(6):
        notes = [threading.Lock() for _ in range(index + 1)]
        result = fast({"x": X, "notes": notes}, f"request {index}", index, threading.Lock())
        assert result["notes"] is notes
        assert_same(result["out"], X + 1)
    assert (statuses(fast), len(replays)) == (["compiled"], 2)


def test_an_unread_tensor_may_have_any_shape_and_a_look_at_that_shape_is_noticed(replays):
    def encode(extra, x):
        return x + 1

    fast = orchestrator.compile(encode)
    agree(fast, encode, *((torch.ones(size, 2), X) for size in (3, 5, 1, 0, 9)))
    agree(orchestrator.compile(encode, on_miss="error"), encode, (torch.ones(7, 2), X), (torch.ones(7, 3), X))
    assert (statuses(fast), len(replays)) == (["compiled"], 4)
    fast.export(file := io.BytesIO())
    agree(orchestrator.load(file), encode, (torch.ones(8, 2), X))

    for asks in (lambda extra: len(extra) > 4, lambda extra: extra.numel() == 6):

        def pick(extra, x, y):
            return x if asks(extra) else y, extra.shape[0]  # noqa: B023

        for dynamic in (None, {"x": {0: "rows"}, "y": {0: "rows"}}):
            fast = orchestrator.compile(pick, dynamic=dynamic)
            agree(fast, pick, *((torch.ones(size), X, -X) for size in (2, 4, 5, 6, 7, 3)))


def _parsed(text):
    try:
        return bool(re.fullmatch(r"\d+", text))
    except TypeError:
        return False


def _matching(value):
    match value:
        case [_, _] | {"mode": "c"}:
            return True
    return False


def _swallowing(text):
    try:
        return text == "c"
    except BaseException:
        return False


@pytest.mark.parametrize(
    ("asks", "values"),
    [
        (lambda value: value == "c", "abc"),
        (lambda value: value in ("c",), "abc"),
        (lambda value: type(value) is str and value == "c", "abc"),
        (lambda value: str in map(type, [value]) and value == "c", "abc"),
        (_parsed, "ab1"),
        (_swallowing, "abc"),
        (lambda value: "c" in str(value), [["a"], ["b"], ["c"]]),
        (lambda value: len(value) > 2, [[1], [1, 2], [1, 2, 3]]),
        (lambda value: value["mode"] == "c", [{"mode": mode, "id": mode} for mode in "abc"]),
        (_matching, [(1,), (1, 2, 3), (4, 5)]),
        (_matching, [{"mode": mode} for mode in "abc"]),
        (lambda value: len(torch.utils._pytree.tree_leaves(value)) > 2, [["a"], ["a", "b"], ["a", "b", "c"]]),
        (lambda value: value > 2, [1, 2, 3]),
        (lambda value: (value > 2) is True, [1, 2, 3]),
        (lambda value: copy.deepcopy([value])[0] > 2, [1, 2, 3]),
        (lambda value: copy.copy(value) > 2, [1.0, 2.0, 3.0]),
        (lambda value: hasattr(value, "real") and value > 2, [1, 2, 3]),
        (lambda value: np.asarray(value).dtype.kind == "f" and value > 2, [1.0, 2.0, 3.0]),
        (lambda value: value % 3 == 0, [1, 2, 3]),
        (lambda value: f"{value}" == "3", [1, 2, 3]),
        (lambda value: {3: True}.get(value), [1, 2, 3]),
        (lambda value: type(value) is int and value == 3, [1, 2, 3]),
        (lambda value: isinstance(value * 2, int) and value == 3, [1, 2, 3]),
        (lambda value: math.exp(value) > 10, [1.0, 2.0, 3.0]),
        (lambda value: math.copysign(1, value) < 0, [1.0, 0.0, -0.0]),
        (lambda value: value != value, [1.0, 2.0, math.nan]),
        (lambda value: isinstance(value**0.5, complex), [1.0, 2.0, -1.0]),
        (lambda value: value.is_integer(), [0.5, 1.5, 2.0]),
        (lambda value: round(value) == 3, [0.5, 1.5, 2.9]),
        (functools.cache(lambda value: value > 2), [0.5, 1.5, 2.9]),
    ],
)
def test_every_way_to_look_at_a_loose_argument_is_noticed(asks, values):
    """The first two values agree, so the second makes the argument loose. Neither branch needs a library."""

    def pick(x, y, value):
        return x if asks(value) else y

    fast = orchestrator.compile(pick, fullgraph=True)
    agree(fast, pick, *((X, -X, value) for value in (*values, *values)))


def test_a_number_whose_very_value_is_needed_is_named_with_the_callers_line(caplog):
    def pick(rows, which):
        return [rows[index] for index in range(which)][-1]

    rows = [*torch.randn(9, 2)]
    fast = orchestrator.compile(pick)
    for which in range(1, 10):
        assert fast(rows, which) is rows[which - 1]
    assert re.search(rf"{__file__}:\d+: pick has needed 8 executables; it needs the very value of `which`", caplog.text)
