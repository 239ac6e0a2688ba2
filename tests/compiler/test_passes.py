"""Each pass beside ATen: on real tensors, which needs no compile, and then inside libraries."""

import functools
import random
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import orchestrator
from orchestrator.cache import targets
from orchestrator.cache.store import read_entry
from orchestrator.compat import private
from orchestrator.compiler.build import inductor
from orchestrator.compiler.passes import onednn, rewrite, tiles
from orchestrator.compiler.passes.setting import Setting

aten = torch.ops.aten
pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="the passes are for x86")
TARGET = "x86-64-v3" if "x86-64-v3" in targets.this_host().levels else "native"
AVX2 = Setting(has_16_bit_products=False, has_gradients=False, is_decoding=False)
AVX512 = AVX2._replace(has_16_bit_products=True, lanes=16)
TARGETS = [target for target in ("x86-64-v3", "x86-64-v4") if target in targets.this_host().levels] or ["native"]
ONEDNN = {
    onednn.LINEAR: lambda x, weight, bias, padded, *rest: torch.ops.mkldnn._linear_pointwise(x, weight, bias, *rest),
    onednn.CONVOLUTION: torch.ops.mkldnn._convolution_pointwise,
}


def run(routine, x, weight, lanes):
    panels = nn.functional.pad(x, [0, 0, 0, -len(x) % routine.panel]).split(routine.panel) if routine.panel else [x]
    return torch.cat([routine.compute(lanes, panel, weight) for panel in panels])[: len(x)]


class Calls(TorchDispatchMode):
    """Notes each operator. Of a tiled product it notes the ways, and runs the first that fits on all rows."""

    def __init__(self, lanes):
        super().__init__()
        self.operators, self.lanes = set(), lanes

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is tiles.OPERATOR:
            x, weight, text = args
            choices = tiles.choices_in(text)
            routine = next(routine for routine, most in choices if len(x) <= most)
            assert x.is_contiguous() and weight.is_contiguous() and len(weight) == routine.slices
            self.operators |= {(each.way, each.panel) for each, _ in choices}
            with Calls(self.lanes):
                return run(routine, x, weight, self.lanes)
        self.operators.add(operator)
        if operator in ONEDNN:
            return ONEDNN[operator](*args, "none", [], "")
        return operator(*args, **kwargs or {})


def agrees(operator, *args, setting=AVX2, tolerance=1e-4, **kwargs):
    """Assert that the rewritten operator gives ATen's result, and return the operators that it called."""
    with Calls(setting.lanes) as calls:
        found = rewrite.rewritten(setting, operator, [*args], kwargs)
    expected = operator(*args, **kwargs)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
    for one, other in zip(*(each if isinstance(each, tuple) else [each] for each in (found, expected)), strict=True):
        assert all(a == b for a, b, size in zip(one.stride(), other.stride(), one.shape, strict=True) if size > 1)
    return calls.operators


def matrix(rows, columns, dtype, choose):
    is_transposed = choose([False, True])
    values = torch.randn(columns, rows).t() if is_transposed else torch.randn(rows, columns)
    return (values / max(rows, 1) ** 0.5).to(dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2), (torch.float16, 2e-3)])
@pytest.mark.parametrize("setting", [AVX2, AVX512], ids=["AVX2", "AVX-512"])
def test_products_of_any_shape_and_layout(dtype, tolerance, setting):
    torch.manual_seed(0)
    choose, called = random.Random(0).choice, set()
    for _ in range(80):
        rows, inner, columns = choose([0, 1, 2, 5, 33]), choose([1, 130, 256]), choose([1, 95, 96, 211, 384, 1031])
        x, weight = matrix(rows, inner, dtype, choose), matrix(inner, columns, dtype, choose)
        bias = matrix(*choose([(1, columns), (rows, 1), (rows, columns)]), dtype, choose)
        called |= agrees(aten.mm.default, x, weight, setting=setting, tolerance=tolerance)
        alpha = choose([1, 1, 2])
        called |= agrees(aten.addmm.default, bias, x, weight, setting=setting, tolerance=tolerance, alpha=alpha)
    assert aten.cat.default in called
    assert (aten.bmm.default in called) == (setting is AVX2 or dtype is torch.float32)
    assert (onednn.LINEAR in called) == (setting is AVX512 and dtype is torch.float32)


@pytest.mark.parametrize(
    ("rows", "panels"),
    [
        (6, {0}),
        (7, {16}),
        (17, {32}),
        (48, {32, 16}),
        (49, {32}),
        (65, {32, 0}),
        (1000, {32, 16}),
    ],
)
def test_with_avx512_the_rows_choose_the_panels(rows, panels):
    x, weight, bias = torch.randn(rows, 160), torch.randn(131, 160).t() / 12, torch.randn(131)
    called = agrees(aten.addmm.default, bias, x, weight, setting=AVX512)
    assert {way[1] for way in called if isinstance(way, tuple)} == panels


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2), (torch.float16, 2e-3)])
def test_tiled_products_of_any_shape(dtype, tolerance, lanes):
    torch.manual_seed(0)
    choose, called, setting = random.Random(0).choice, set(), AVX2._replace(lanes=lanes, is_decoding=True)
    for _ in range(20):
        rows, inner, columns = choose([0, 1, 6, 7, 16, 17, 40]), choose([130, 192]), choose([128, 131, 144])
        x, weight = matrix(rows, inner, dtype, choose), torch.randn(columns, inner).to(dtype).t()
        called |= agrees(aten.addmm.default, weight[0], x, weight, setting=setting, tolerance=tolerance)
    assert {("by_dots", 0), ("by_panels", 16), aten.cat.default} <= called


@pytest.mark.parametrize("way", tiles.WAYS)
def test_each_way_keeps_nan_and_infinity_to_their_own_row_and_column(way):
    x, weight = torch.randn(19, 30), torch.randn(6, 5, 30)
    x[18, 5], weight[2, 4, 7], weight[0, 0, 9] = torch.nan, torch.inf, -torch.inf
    expected = x @ weight.view(30, 30).t()
    with Calls(8):
        found = run(tiles.Routine(way, 16 if way == "by_panels" else 0, 6, "float32"), x, weight, 8)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4, equal_nan=True)


def test_a_product_spreads_nan_and_infinity_as_aten_does():
    x, weight = torch.randn(3, 256), torch.randn(256, 200)
    x[0, 5], weight[7, 199], weight[9, 0] = torch.nan, torch.inf, -torch.inf
    assert aten.bmm.default in agrees(aten.mm.default, x, weight)


def test_products_that_torch_does_well_are_left_alone():
    weight = torch.randn(256, 256)
    assert agrees(aten.mm.default, torch.randn(512, 256), weight) == {aten.mm.default}
    assert agrees(aten.mm.default, torch.randn(2, 256).double(), weight.double()) == {aten.mm.default}
    halves = torch.randn(2, 256).bfloat16(), weight.bfloat16()
    assert agrees(aten.mm.default, *halves, setting=AVX2._replace(has_16_bit_products=True)) == {aten.mm.default}


def test_convolutions_of_any_geometry():
    torch.manual_seed(0)
    choose, rewritten = random.Random(0).choice, 0
    for _ in range(40):
        window, groups = choose([(1, 1), (3, 3), (2, 3)]), choose([1, 1, 1, 2])
        layout = choose([torch.contiguous_format, torch.channels_last])
        x = torch.randn(choose([1, 2]), 256, choose([5, 8]), 7).contiguous(memory_format=layout)
        weight, bias = torch.randn(260, 256 // groups, *window) / 50, choose([None, torch.randn(260)])
        geometry = choose([[1], [2, 1]]), choose([[0], [1, 2]]), choose([[1], [1, 1], [1, 2]])
        called = agrees(aten.convolution.default, x, weight, bias, *geometry, False, [0], groups)
        rewritten += aten.bmm.default in called
    assert 10 < rewritten < 40


def image_with_awkward_values(channels, choose):
    x = torch.randn(choose([1, 2]), channels, choose([1, 5, 8, 8]), 7)
    x.view(-1)[torch.randint(x.numel(), (2,))] = torch.tensor([choose([0.0, torch.nan]), choose([0.0, -torch.inf])])
    return x.contiguous(memory_format=choose([torch.contiguous_format, torch.channels_last]))


def test_convolutions_with_their_channels_last():
    torch.manual_seed(0)
    choose, called = random.Random(0).choice, set()
    for _ in range(150):
        channels, groups, made = choose([(6, 1, 5), (6, 1, 5), (6, 6, 6), (6, 6, 12), (6, 2, 4), (1, 1, 3)])
        x = image_with_awkward_values(channels, choose)
        window = choose([(1, 1), (3, 3), (2, 3), (5, 3)]) if x.shape[2] > 1 else (1, 1)
        weight, bias = torch.randn(made, channels // groups, *window), choose([None, torch.randn(made)])
        geometry = choose([[1], [2, 1]]), choose([[0], [1, 2]]), choose([[1], [1, 1], [1, 2]])
        called |= agrees(aten.convolution.default, x, weight, bias, *geometry, False, [0], groups, setting=AVX512)
    assert {onednn.LINEAR, onednn.CONVOLUTION, aten.mul.Tensor} <= called


def test_max_pools():
    torch.manual_seed(0)
    choose, rewritten = random.Random(0).choice, 0
    for _ in range(40):
        x = image_with_awkward_values(3, choose).repeat(1, 1, 5, 1)
        geometry = choose([[2], [3, 3], [3, 2], [4, 4]]), choose([[], [1], [2, 1]]), choose([[0], [1, 1]])
        arguments = *geometry, choose([[1], [1, 2]]), choose([False, False, True])
        rewritten += aten.maximum.default in agrees(aten.max_pool2d_with_indices.default, x, *arguments, setting=AVX512)
    assert 10 < rewritten < 40


@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 5, 3, 4), (1, 5, 2, 3, 4)])
@pytest.mark.parametrize("is_affine", [False, True])
def test_batch_norms(shape, is_affine):
    weight, bias = torch.randn(2, 5) if is_affine else (None, None)
    arguments = torch.randn(shape), weight, bias, torch.randn(5), torch.rand(5), 0.1, 1e-3
    assert aten.rsqrt.default in agrees(aten._native_batch_norm_legit_no_training.default, *arguments)


@pytest.mark.parametrize("groups", [1, 3, 6])
@pytest.mark.parametrize("is_affine", [False, True])
def test_group_norms(groups, is_affine):
    torch.manual_seed(0)
    weight, bias = torch.randn(2, 6) if is_affine else (None, None)
    choose = random.Random(groups).choice
    for x in (image_with_awkward_values(6, choose) + torch.randn(6, 1, 1) for _ in range(6)):
        arguments = x, weight, bias, len(x), 6, x[0, 0].numel(), groups, 1e-5
        with Calls(AVX512.lanes) as calls:
            found = rewrite.rewritten(AVX512, aten.native_group_norm.default, [*arguments], {})
        assert aten.var_mean.correction in calls.operators
        expected = aten.native_group_norm(*arguments)
        torch.testing.assert_close(found[0], expected[0], atol=1e-4, rtol=1e-4, equal_nan=True)
        if x.isfinite().all():  # A mean over an infinity may be that or NaN.
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4, check_stride=x.shape[2] > 1)


def built_with_passes(fast):
    """Assert that there is one executable, which agreed with eager at once and has a product from a pass."""
    (outcome,) = fast.outcomes
    library = Path(outcome.path)
    details = read_entry(library.parent).details
    assert details["caution"] == "none"
    called = b"aoti_torch_cpu_bmm_out", b"torch_parallel_for", b"aoti_torch_cpu__linear_pointwise"
    assert any(name in library.read_bytes() for name in called)
    return details


class Decoder(nn.Module):
    """Has each kind of weight: stored both ways round, of an odd width, and of 16 bits."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 128), nn.Linear(192, 211)
        self.row_by_row = nn.Parameter(torch.randn(128, 192) / 12)
        self.narrow = nn.Linear(128, 132, dtype=torch.bfloat16)

    def forward(self, ids):
        hidden = self.embedding(ids)
        return self.head((hidden @ self.row_by_row).relu()), self.narrow(hidden.bfloat16())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("axes", [{0: "batch"}, {0: "batch", 1: "length"}])
def test_one_library_serves_every_number_of_rows(inference, axes, target):
    model = Decoder()
    fast = orchestrator.compile(model, dynamic={"ids": axes}, target=target)
    for batch, length in [(1, 3), (1, 1), (2, 5), (17, 2), (20, 2), (61, 2), (75, 2), (500, 2)]:
        ids = torch.randint(50, (batch, length if 1 in axes else 1))
        for found, expected, tolerance in zip(fast(ids), model(ids), (1e-4, 2e-2), strict=True):
            torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    assert built_with_passes(fast)["conditions"] == [f"s{index} >= 1" for index in axes]
    assert not any("cascade" in source.kernels for source in inductor._routines.values())


def test_one_library_convolves_every_batch(inference):
    layers = nn.Conv2d(96, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU(), nn.Conv2d(128, 512, 1, stride=2)
    grouped = nn.Conv2d(512, 512, 3, padding=1, groups=512), nn.MaxPool2d(2, 1), nn.Conv2d(512, 6, 2, 1, 1, groups=2)
    model = nn.Sequential(*layers, *grouped, nn.GroupNorm(2, 6)).eval()
    model[1].running_mean.normal_(), model[1].running_var.uniform_(0.5, 2)
    fast = orchestrator.compile(model, dynamic={"input": {0: "batch"}})
    # Before 2.13, torch's choice of a kernel for any convolution bounds the batch.
    for batch in (2, 1, 20) if torch.__version__ >= "2.13" else (2, 9):
        x = torch.randn(batch, 96, 5, 6)
        torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4, check_stride=True)
    built_with_passes(fast)


class Shifted(nn.Sequential):
    """Leaves out the first row, as a loss on next tokens does, so that its products can have none."""

    def forward(self, x):
        return super().forward(x[1:])


def test_products_that_may_round_are_left_to_aten(inference, monkeypatch, request):
    monkeypatch.setattr(private, "_has_amx", lambda: True)
    model, x = nn.Conv2d(256, 256, 1), torch.randn(1, 256, 3, 3)
    fast = orchestrator.compile(model)
    fast(x)
    built_with_passes(fast)
    switches = torch.backends.mkldnn.matmul
    request.addfinalizer(functools.partial(setattr, switches, "fp32_precision", switches.fp32_precision))
    switches.fp32_precision = "bf16"
    torch.testing.assert_close(fast(x), model(x))
    assert "float32 products" in fast.outcomes[1].reason
    assert b"aoti_torch_cpu_convolution" in Path(fast.outcomes[1].path).read_bytes()


def test_gradients_over_any_number_of_rows(training, capfd):
    model = Shifted(nn.Linear(128, 192), nn.GELU(), nn.Linear(192, 132))
    fast = orchestrator.compile(model, dynamic={"x": {0: "rows"}})

    def gradients(run, x):
        return torch.autograd.grad(run(x).square().sum(), [x, *model.parameters()])

    for x in (torch.randn(1 + rows, 128, requires_grad=True) for rows in (5, 1, 0, 64, 70)):
        torch.testing.assert_close(gradients(fast, x), gradients(model, x), atol=1e-4, rtol=1e-4, check_stride=True)
    built_with_passes(fast)
    # oneDNN keeps code for each shape, so all of these must reach it as 72 rows.
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        for rows in range(65, 73):
            gradients(fast, torch.randn(1 + rows, 128, requires_grad=True))
    shapes = set(re.findall(r"mb\d+ic\d+oc\d+", capfd.readouterr().out))
    assert bool(shapes) == ("x86-64-v4" in TARGETS) and all("mb72" in shape or "ic72" in shape for shape in shapes)


def test_gradients_under_autocast(training):
    model = nn.Sequential(nn.Linear(128, 192), nn.GELU(), nn.Linear(192, 132))
    fast, x = orchestrator.compile(model, target=TARGET), torch.randn(32, 128, requires_grad=True)
    with torch.autocast("cpu"):
        outputs = fast(x), model(x)
    found, expected = ([y, *torch.autograd.grad(y.square().sum() / 8, [x, *model.parameters()])] for y in outputs)
    torch.testing.assert_close(found, expected, atol=2e-2, rtol=2e-2)
    built_with_passes(fast)


@pytest.mark.skipif(TARGET == "native", reason="tiles need AVX2")
def test_an_int8_weight_is_converted_in_registers(inference, monkeypatch):
    read, product = set(), tiles.product
    monkeypatch.setattr(tiles, "product", lambda x, weight, ways: read.add(weight.dtype) or product(x, weight, ways))
    codes = torch.randint(-127, 128, (200, 128), dtype=torch.int8)
    fast = orchestrator.compile(lambda x: x @ codes.t().to(x.dtype), dynamic={"x": {0: "rows"}}, target=TARGET)
    for x in (torch.randn(rows, 128) / 100 for rows in (5, 1, 40)):
        torch.testing.assert_close(fast(x), x @ codes.t().float(), atol=1e-4, rtol=1e-4)
    assert (read, built_with_passes(fast)["conditions"]) == ({torch.int8}, ["s0 >= 1"])
