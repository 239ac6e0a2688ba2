"""`orchestrator.summary` and `orchestrate inspect`."""

import copy
import dataclasses
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.models import Lambda, assert_same, mlp
from torch import nn

import orchestrator
from orchestrator import summary
from orchestrator.api import layers

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


def shapes(found):
    return {layer.name: (layer.inputs, layer.outputs) for layer in found.layers}


def test_layers_come_in_definition_order_and_an_unused_one_has_unknown_shapes():
    model = Lambda(lambda m, x: m.head(m.body(x)), head=nn.Linear(3, 1), spare=nn.Tanh(), body=mlp())
    model.body[0].requires_grad_(False)
    assert str(summary(model, torch.ones(2, 4))).splitlines() == [
        "layer    type        parameters  trainable  MB     input   output",
        "(model)  Lambda              71         31  0.000  [2, 4]  [2, 1]",
        "head     Linear               4          4  0.000  [2, 3]  [2, 1]",
        "spare    Tanh                 0          0  0.000  ?       ?",
        "body     Sequential          67         27  0.000  [2, 4]  [2, 3]",
        "body.0   Linear              40          0  0.000  [2, 4]  [2, 8]",
        "body.1   ReLU                 0          0  0.000  [2, 8]  [2, 8]",
        "body.2   Linear              27         27  0.000  [2, 8]  [2, 3]",
        "",
        "71 parameters, 31 trainable, 0.000 MB",
    ]


@pytest.mark.parametrize(("depth", "count"), [(0, 0), (1, 1), (2, 2), (None, 6)])
def test_depth_limits_the_layers_and_not_the_totals(depth, count):
    found = summary(nn.Sequential(nn.Sequential(nn.Sequential(mlp()))), depth=depth)
    assert (len(found.layers), found.parameters, found.outputs) == (count, 67, None)


def test_size_follows_the_dtypes_and_counts_tied_weights_once():
    model = nn.Sequential(*(nn.Linear(500, 500, bias=False) for _ in range(3)))
    model[1].weight = model[0].weight
    model[2].half().register_buffer("table", torch.zeros(1000, dtype=torch.int64))
    found = summary(model)
    assert [layer.size_mb for layer in found.layers] == [1.0, 1.0, 0.5]
    assert (found.parameters, found.size_mb, found.buffers_mb) == (500_000, 1.5, 0.008)


def test_every_dtype_has_its_real_size():
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        stored = layers.of_stored("Model", [["weight", str(dtype), [1000, 1000], "frozen"]], [], 1)
        assert stored.size_mb == dtype.itemsize, dtype


def test_an_empty_model():
    assert str(summary(nn.Module())).endswith("0 parameters, 0 trainable, 0.000 MB")


def test_nested_inputs_and_outputs():
    @dataclasses.dataclass
    class Result:
        last: torch.Tensor
        extras: dict

    def forward(m, x, note, *, model):
        return Result(m.lstm(x, model["state"])[0], {"sum": x.sum(), "note": note})

    state = torch.zeros(1, 2, 5), torch.zeros(1, 2, 5)
    found = summary(Lambda(forward, lstm=nn.LSTM(3, 5)), torch.ones(7, 2, 3), "text", model={"state": state})
    pair = [[1, 2, 5], [1, 2, 5]]
    assert shapes(found) == {"lstm": ([[7, 2, 3], pair], [[7, 2, 5], pair])}
    assert found.inputs == [[7, 2, 3], {"model": {"state": pair}}]
    assert found.outputs == {"last": [7, 2, 5], "extras": {"sum": []}}


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_model_on_the_meta_device(device):
    with torch.device("meta"):
        model = Lambda(lambda m, x: m.big(x + torch.ones(1)), big=nn.Linear(100_000, 100_000, bias=False))
    found = summary(model, torch.ones(2, 100_000, device=device))
    assert (found.size_mb, found.outputs) == (40_000, [2, 100_000])


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_scripted_layer_has_unknown_shapes_and_keeps_its_buffers(is_traced):
    layer = nn.BatchNorm1d(4)
    scripted = torch.jit.trace(layer, torch.randn(2, 4)) if is_traced else torch.jit.script(layer)
    model = nn.Sequential(scripted, nn.Linear(4, 1))
    before = copy.deepcopy(model.state_dict())
    found = summary(model, torch.randn(2, 4))
    assert shapes(found) == {"0": (None, None), "1": ([2, 4], [2, 1])}
    assert (found.layers[0].type, found.layers[0].parameters) == ("BatchNorm1d", 8)
    assert_same(model.state_dict(), before, tolerance=0)


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_left_changed(fails):
    closed = []

    class File:
        def __del__(self):
            closed.append(self)

    def forward(m, ids, seen):
        y = m.drop(m.norm(m.table(ids.add_(1))))
        y.sum().backward()
        seen.append(random.random() + np.random.rand())
        m.history.append(y)
        m.last = y
        m.eval().double()
        if fails:
            raise KeyError("the model's own")

    parts = {"table": nn.Embedding(9, 4, max_norm=0.1), "norm": nn.BatchNorm1d(4), "drop": nn.Dropout()}
    model, ids, seen = Lambda(forward, history=[], file=File(), **parts), torch.arange(3), []

    def state():
        tensors = [ids, *model.parameters(), *model.buffers()]
        return (
            [(id(t), t.data_ptr(), t._version, t.dtype, t.tolist(), t.grad) for t in tensors],
            [(m.training, [*vars(m)], len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
            (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]),
            (len(seen), len(model.history), len(closed), torch.compiler.is_compiling()),
        )

    before = state()
    if fails:
        with pytest.raises(KeyError, match="the model's own"):
            summary(model, ids, seen)
    else:
        assert shapes(summary(model, ids, seen))["drop"] == ([3, 4], [3, 4])
    assert state() == before


def test_a_transformer_with_a_cache_in_its_result():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=50)).eval()
    found = summary(model, input_ids=torch.ones(1, 5, dtype=torch.long))
    assert found.parameters == model.num_parameters()
    assert found.outputs["logits"] == shapes(found)["lm_head"][1] == [1, 5, 50]
    assert max(map(len, str(found).splitlines())) < 200


@pytest.mark.parametrize(
    ("model", "depth", "message"),
    [(len, 1, "expected a torch.nn.Module"), (mlp(), -1, "depth is -1"), (nn.LazyLinear(2), 1, "`weight` is lazy")],
)
def test_refusals(model, depth, message):
    with pytest.raises(orchestrator.UsageError, match=message):
        summary(model, torch.ones(4), depth=depth)


def test_compiled_modules_and_parts_compile_nothing(inference):
    model, x = mlp(), torch.ones(2, 4)
    fast = orchestrator.compile(model)
    assert summary(fast, x) == summary(model, x)
    assert summary(nn.Sequential(fast), x) == summary(nn.Sequential(model), x)
    if hasattr(torch.jit, "script"):
        assert summary(nn.Sequential(fast, torch.jit.script(nn.Tanh())), x).outputs == [2, 3]
    assert summary(Lambda(lambda m, x: fast(x)), x).outputs == [2, 3]
    assert not fast.outcomes


def inspect(*arguments, cwd=None):
    """Fails if the command's own process imports torch."""
    script = "import sys; sys.modules['torch'] = None; from orchestrator.cli import main; main()"
    command = [sys.executable, "-P", "-c", script, "inspect", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)


def test_inspecting_factories(orchestrate, tmp_path):
    (tmp_path / "models.py").write_text(
        "import torch\n"
        "def good(): return torch.nn.Sequential(torch.nn.Linear(4, 3)), (torch.ones(2, 4),)\n"
        "def bad(): return torch.nn.Linear(4, 3), (torch.ones(5),)\n"
    )
    expected = summary(nn.Sequential(nn.Linear(4, 3)), torch.ones(2, 4))
    done = inspect("models.py:good", "models.py:bad", "--json", cwd=tmp_path)
    good, bad = json.loads(done.stdout)["jobs"]
    assert good == {"name": "good", "rank": 0, "summary": dataclasses.asdict(expected)}
    assert (done.returncode, bad["status"]) == (1, "failed")
    assert "cannot be multiplied" in bad["error"]
    assert inspect("models.py:good", "--ranks", 2, cwd=tmp_path).stdout == f"good, rank 0, 1\n\n{expected}\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["abc123"], 2, "begins no key"),
        (["torn.zip"], 1, "torn.zip is no whole export"),
        (["torn.zip", "models.py:good"], 2, "not both"),
    ],
)
def test_inspecting_what_is_not_there(orchestrate, tmp_path, arguments, status, message):
    (tmp_path / "torn.zip").write_bytes(b"PK\3\4")
    done = inspect(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr


def test_inspecting_an_entry_and_its_export(inference, tmp_path):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.ReLU(), nn.Linear(4, 4)).eval()
    model[2].requires_grad_(False)
    model[0][1].num_batches_tracked = None  # An export lists only the weights that it uses.
    fast, x = orchestrator.compile(model, dynamic={"input": {0: "batch"}}), torch.ones(3, 4)
    outcome = fast.prepare(x)
    fast.export(tmp_path / "model.zip")
    (tmp_path / "folder").mkdir()
    fast.export(tmp_path / "folder")

    def sizes(found):
        fields = ("name", "parameters", "trainable", "size_mb", "buffers_mb")
        return [[layer[field] for field in fields] for layer in (found, *found["layers"]) if layer["parameters"]]

    live = summary(fast, x)
    assert shapes(live)["0.1"] == ([3, 4], [3, 4])  # The loaded executable would show no layer.
    assert_same(fast(x), model(x))
    assert fast.outcomes == [outcome]
    done = inspect(outcome.key[:6], outcome.path, tmp_path / "model.zip", tmp_path / "folder", "--json")
    by_key, by_path, export, folder = stored = json.loads(done.stdout)["stored"]
    assert by_key == by_path and export["programs"] == folder["programs"]
    assert by_key["key"] == export["programs"][0]["key"] == outcome.key
    assert [sizes(item["summary"]) for item in stored] == [sizes(dataclasses.asdict(live))] * 4
    text = inspect(outcome.key, tmp_path / "model.zip").stdout
    assert text.count("input float32 [s0, 4]") == text.count("48 parameters, 28 trainable") == 2
