"""Code that Inductor alone gets wrong. It is built below the check, which would otherwise hide a cure that is lost."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.processes import run

import orchestrator
from orchestrator.compiler.trace.tracer import Untraceable
from scripts.sweep import batches, programs
from scripts.sweep.library import Case, Trace, judge
from scripts.sweep.values import awkward

pytestmark = pytest.mark.usefixtures("training")


def faults(*functions_and_arguments, free=()):
    """Each case that is not right on ordinary and awkward values. They all share one library.

    The cases in `free` have a free first axis.
    """
    cases = [
        Case(f"case {number}", function, awkward(tensors, range(len(tensors))), number >= len(functions_and_arguments))
        for number, (function, *tensors) in enumerate([*functions_and_arguments, *free])
    ]
    return {case.name: verdict for case, verdict in zip(cases, judge(cases), strict=True) if verdict.status != "right"}


def floats(*shape, trainable=False):
    return torch.randn(shape, requires_grad=trainable)


def integers(dtype, *shape):
    return torch.randint(1, 100, shape).to(dtype)


def test_operators_whose_generated_code_is_wrong_on_some_values(capfd, recwarn):
    """The complex numbers and the calls by name would also make Inductor warn."""
    assert not faults(
        (lambda x: (x // 0.1, x % 0.3, 0.7 // x, x.expm1(), x.erf(), x.log1p(), x.round(decimals=1)), floats(37)),
        (lambda x: (x * 0, x * torch.zeros_like(x), x.sign(), x.argmax(0), x.max(1).indices), floats(5, 19)),
        (lambda x: (x.to(torch.uint8).float(), x.long(), *torch.std_mean(x[:1], 0)), floats(3, 19)),
        (lambda x: (x.min(), x.argmin(), (x + x).short(), x > -1, x.sum(())), integers(torch.uint8, 18)),
        (lambda x: (x * 6364136223846793005 + 1 > x, x // -3, x % -3, x**2), integers(torch.int64, 19)),
        (lambda x: (x.max(1).indices, x + x), integers(torch.int64, 3, 19) > 50),
        (torch.polar, floats(5, trainable=True), floats(5, trainable=True)),
        (lambda x, y: (torch.complex(x, y) - torch.complex(y, x), x * 2j), floats(2, 5), floats(2, 5)),
        (
            lambda x: (
                F.avg_pool2d(x, 4, 3, ceil_mode=True),
                F.avg_pool2d(x, 4, ceil_mode=True),
                F.hardswish(x),
                F.relu6(x),
                x.sgn(),
            ),
            floats(1, 2, 9, 9, trainable=True),
        ),
        (
            lambda x, w: F.pad(x, (3, 3), "reflect").unfold(1, 8, 2) * w,
            floats(3, 20, trainable=True),
            floats(8, trainable=True),
        ),
        (
            lambda x, w: x.sin()[:, 1::2] @ w + x.cos().diagonal() @ w[:3],
            floats(3, 10, trainable=True),
            floats(5, 3, trainable=True),
        ),
        (
            lambda x: F.max_pool2d(x.masked_fill(x < 1, -torch.inf), 3, 2, 1),
            floats(1, 2, 8, 8, trainable=True),
        ),
        (
            lambda x: (
                F.multi_margin_loss(x, torch.tensor([0, 2, 1])),
                F.multilabel_margin_loss(x, torch.tensor([[0, 2, -1, 1]] * 3)),
                F.interpolate(x[None, None], scale_factor=1.7, mode="bilinear"),
                F.interpolate(x[None], scale_factor=1.1),
            ),
            floats(3, 4, trainable=True),
        ),
    )
    assert capfd.readouterr() == ("", "")
    warned = [str(each.message) for each in recwarn if each.category is UserWarning]
    assert [message for message in warned if not message.startswith("std_mean")] == []  # Eager gives that one too.


def test_gradients_numbers_and_layouts_that_a_trace_or_a_library_would_take_otherwise():
    def in_16_bits(x, scale):
        return x - 1.7 == 0, 0.3 - x == 0, (x * scale).isfinite(), (x / scale).isfinite(), x**0.5 > 0

    def clamped_at_zero(x):
        results = x.clamp(min=0), x.clamp(max=0), x.clamp(-0.0, 1), F.relu6(x), F.relu6(x.bfloat16()), x[:1].clamp(0)
        return [each.nan_to_num().signbit() for each in results]

    def rounded_by_a_cast(x):
        """Each value is 1 in 16 bits, and none is in 32."""
        casts = [(x.sin() / 2**13 + 1).to(dtype) for dtype in (torch.bfloat16, torch.float16)]
        read = [(y.sum(0, dtype=torch.float32) / 4, y.float(), F.pad(y, (1, 1)).double(), y) for y in casts]
        return [each == 1 for results in read for each in results], casts

    def transposed(x):
        return F.relu6(x.t()), F.logsigmoid(x.t()) * 2, F.hardtanh(x, -torch.inf, 1)

    assert not faults(
        (lambda x: x.prod(), floats(4, 7, trainable=True)),
        (lambda x: (x.prod(-1), x.prod(0, True)), floats(4, 7, trainable=True)),
        (transposed, floats(9, 37, trainable=True)),
        (lambda x: (y := x * 2, y.unfold(0, 2, 3).mul_(3))[0].sin(), floats(7, 3, trainable=True)),
        (in_16_bits, floats(199).half(), torch.tensor(1e5)),
        (lambda x: (x.sum(1).signbit(), x[:, :1].mean(1).signbit()), floats(19, 2)),
        (clamped_at_zero, floats(37)),
        (rounded_by_a_cast, floats(4, 19)),
        (lambda x: F.batch_norm(x.mT, None, None, training=True).view(2, -1), floats(2, 5, 4, trainable=True)),
        (lambda x, mean: F.batch_norm(x.mT, mean, mean.abs() + 1).view(2, -1), floats(2, 5, 4), floats(4)),
        (lambda x: (x.add(x.flip(0), alpha=2), x.sum(0, dtype=torch.bool)), integers(torch.int64, 5, 37) > 50),
        (lambda x: (F.dropout(x, 1.0), torch.rand(3), F.dropout(x, training=False).relu_()), floats(3)),
    )


def test_an_error_in_a_call_by_name_is_raised_and_its_dtype_is_kept():
    def draw(weights):
        return torch.multinomial(weights.abs(), 1), weights.to(torch.uint8), weights.cumprod(0, dtype=torch.float64)

    assert not faults((draw, floats(5)))


def test_writes_in_place():
    def shift(x):
        x[:, 2:] = x[:, :-2].clone()

    def shift_a_product(x):
        y = x @ x
        y[1:] = y[:-1].clone()
        return y @ x

    def rotate(a, b, c):
        first = a.clone()
        a.copy_(b), b.copy_(c), c.copy_(first)

    def scatter_then_clear(x, row):
        y = torch.slice_scatter(x, row, 0, 1, 2)
        x.zero_()
        return y

    def scatter_and_keep(x, row):
        y = torch.slice_scatter(x, row, 0, 0, 1)
        x.copy_(y)
        return y

    def put_then_mirror(x):
        x[torch.arange(len(x))] = x * 2
        x += x.flip(0)

    def append(cache, row):
        cache[3:4] = row
        return cache.sum(0)

    def through_windows(x, y):
        x.unfold(0, 2, 3).unfold(1, 2, 2)[1:].mul_(2)
        y.expand(2, *y.shape)[1, 1:].fill_(0.1)
        signs = y > 0
        signs.unfold(0, 2, 2).logical_not_()
        return signs

    def from_itself(x, y):
        x.flatten().copy_(x.flatten().flip(0))
        y.copy_((y * 2).t())

    assert not faults(
        (through_windows, floats(9, 3), floats(5)),
        (from_itself, floats(16, 3), floats(19, 19)),
        (shift, floats(4, 19)),
        (shift_a_product, floats(9, 9)),
        (rotate, floats(19), floats(19), floats(19)),
        (scatter_then_clear, floats(4, 6), floats(1, 6)),
        (scatter_and_keep, floats(4, 6), floats(1, 6)),
        (put_then_mirror, floats(4, 8)),
        (append, floats(6, 8), floats(1, 8)),
        (lambda x: (x * 2)[3:].clone().as_strided((2, 2), (2, 1), 1) + 1, floats(12)),
        free=[(through_windows, floats(9, 3), floats(5))],
    )


@pytest.mark.parametrize("view", [lambda x: x.unfold(0, 3, 1), lambda x: x.expand(2, 5)])
def test_a_write_to_elements_that_share_their_memory_is_not_traced(view):
    with pytest.raises(Untraceable, match="expanded or unfolded"):
        Trace([Case("", lambda x: view(x).fill_(1), {"plain": [floats(5)]})])


def test_patterns_tiles_and_formulas():
    def over_queries(q, k, v):
        return (q @ k.mT / 2.0).softmax(-2) @ v

    def two_axis_reduction(x):
        return (x.permute(2, 0, 1).unsqueeze(1) * x.permute(1, 2, 0).unsqueeze(0).mT.mT).sum(-1)

    def positions(x):
        at = torch.arange(len(x))
        casts = x * at.bool().long() + (at + 300).bfloat16().float(), (at.int() * 2**30).long()
        return *casts, (at + 2**24).float() - 2**24, at * 1_500_000_000, torch.full_like(x, 1e8) + 1 - 1e8 == 0

    def every_other(x):
        spread = x.new_zeros(2 * x.shape[0] + 1, 3)
        spread[1::2] = x
        return spread

    assert not faults(
        (over_queries, *(floats(1, 2, 6, 4) for _ in range(3))),
        (two_axis_reduction, floats(19, 19, 19)),
        (lambda x, y: (x.mT + y).sum(-1), floats(3, 64, 32).bfloat16(), floats(3, 32, 64).bfloat16()),
        (positions, floats(19)),
        (lambda x: F.max_pool2d(x.masked_fill(x < 1, -torch.inf), 3, 2, 1), floats(1, 2, 9, 19)),
        (lambda x: F.layer_norm(x, (384,)), torch.full((2, 384), 1000.1)),
        (
            lambda x: (x.norm(torch.inf), x.renorm(torch.inf, 0, 1), (x * 1j).masked_fill(x > 0, torch.inf)),
            floats(3, 5),
        ),
        (lambda x: (x > 0).index_fill(1, x.argmin(1), True), floats(3, 5)),
        (lambda x, y: x.repeat_interleave(9)[:50] * y, floats(6), floats(3, 50)),
        (torch.nanquantile, floats(5), torch.tensor(0.5)),
        free=[
            (lambda x: (x.t() + 1).flatten().repeat_interleave(2).flip(0), floats(5, 3)),
            (lambda x: (x.diagonal() * 2, x.diag(-1)), floats(5, 7)),
            (every_other, floats(5, 3)),
            (lambda x: F.pad(((x > 0) > 0).any(2), (0, 0, 3, 9)), floats(19, 7, 1)),
            (lambda rows, x: x.index_put((torch.arange(5),), rows), floats(5, 3), floats(9, 3)),
            (lambda x, mask, row: x.index_put((mask,), row), floats(5, 5), torch.arange(5) % 2 == 0, floats(5)),
        ],
    )


def test_a_sum_over_a_free_axis_keeps_its_digits_when_the_axis_grows(inference):
    """It is so whether the number of sums is free or not, and whether the terms lie side by side or not."""
    axes = {"x": {0: "rows", 1: "columns"}}
    fast = orchestrator.compile(lambda x: (x.mean(0), x.mean(1), x[:, 0].mean()), dynamic=axes)
    for shape in ((5, 4), (1_100_003, 3), (3, 1_100_003)):
        for mean in fast(torch.full(shape, 0.1)):
            torch.testing.assert_close(mean, torch.full_like(mean, 0.1), rtol=1e-4, atol=0)
    inference.assert_compiled_once()


def test_a_slice_of_the_random_programs_which_a_journal_spares_a_second_build(tmp_path, monkeypatch):
    cases = [programs.generate(seed).as_case() for seed in range(6)]
    for _ in range(2):
        assert [verdict.status for _, verdict in batches.verdicts(cases, 6, tmp_path / "journal")] == ["right"] * 6
        monkeypatch.setattr(batches, "judged", None)


def test_a_slice_of_torchs_operators():
    """In a process of its own, since importing torch's table of operators changes torch's settings for good."""
    chosen = "remainder|cummax|softmax|clamp|index_add|nn.functional.elu"
    command = "from scripts.sweep.__main__ import main; main()"
    report = run(command, "operators", chosen, "--dtype", "float32", cwd=Path(__file__).parents[2])
    assert report == "float32: 6 cases of 6 kinds: {'right': 6}"


def test_shrinking_keeps_only_the_lines_that_a_fault_needs():
    program = next(each for each in map(programs.generate, range(99)) if str(each).count(".flip(") == 1)
    shrunk = programs.shrink(program, lambda candidates: [".flip(" in str(each) for each in candidates])
    assert len(program.lines) > len(shrunk.lines) == 1
