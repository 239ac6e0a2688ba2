"""An export runs without the model's code, and refuses what it cannot serve."""

import io
import json
import zipfile

import pytest
import safetensors.torch
import torch
from support.models import Lambda, assert_same, checked, mlp
from support.processes import run
from torch import nn

import orchestrator
from orchestrator.export import archive


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 4), nn.Linear(4, 10)
        self.head.weight = self.embed.weight
        self.register_buffer("offset", torch.randn(4).expand(2, 4), persistent=False)
        self.table = torch.randn(10).bfloat16()

    def forward(self, ids, scale=1.0):
        logits = self.head(self.embed(ids) + self.offset.sum(0)) * scale + self.table
        return {"logits": logits, "best": logits.max(-1), "count": [ids.shape[0], None]}


@pytest.fixture(scope="module")
def exported(tmp_path_factory, orchestrate_cache):
    """The model, its compiled module and an export's path."""
    folder, model = tmp_path_factory.mktemp("export"), Model().eval()
    fast = orchestrator.compile(model, cache_dir=orchestrate_cache().root, dynamic={"ids": {0: "n"}})
    with torch.no_grad():
        fast.prepare(torch.arange(3))
        fast.prepare(torch.arange(3), scale=2.0)
    fast.export(folder / "model.export")
    return model, fast, folder / "model.export"


def check_loaded(loaded, model, *args, **kwargs):
    found, expected = loaded(*args, **kwargs), model(*args, **kwargs)
    assert_same((found["logits"], found["best"].indices), (expected["logits"], expected["best"].indices))
    assert found["count"] == expected["count"]


def rewritten(path, change):
    with zipfile.ZipFile(path) as members:
        contents = {name: members.read(name) for name in members.namelist()}
    listing = json.loads(contents["export.json"])
    change(listing, contents)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as members:
        for name, content in (contents | {"export.json": json.dumps(listing)}).items():
            members.writestr(name, content)
    return buffer


def test_a_process_with_no_code_and_no_compiler_runs_it(exported):
    model, _, path = exported
    script = """
        import sys, torch, orchestrator
        print(orchestrator.load(sys.argv[1])(torch.arange(7))["logits"].tolist())
        assert not {"torch._dynamo", "torch._inductor", "test_export"} & sys.modules.keys()
    """
    assert_same(torch.tensor(json.loads(run(script, path, PATH=""))), model(torch.arange(7))["logits"])


def test_a_file_a_directory_and_a_buffer(exported, tmp_path):
    model, fast, path = exported
    buffer = io.BytesIO()
    fast.export(buffer)
    fast.export(tmp_path)
    assert len([*tmp_path.iterdir()]) == 1
    for source in (path, str(tmp_path), buffer):
        with orchestrator.load(source) as loaded:
            check_loaded(loaded, model, torch.arange(5))
            check_loaded(loaded, model, scale=2.0, ids=torch.arange(10)[::5])
    with pytest.raises(orchestrator.UsageError, match="closed"):
        loaded(torch.arange(5))


def test_a_call_that_was_not_prepared_is_refused(exported):
    loaded = orchestrator.load(exported[2])
    with pytest.raises(orchestrator.CacheMiss, match=r"scale: cached .*, got 3\.0"):
        loaded(torch.arange(3), 3.0)
    with pytest.raises(orchestrator.CacheMiss, match="ids: cached int64 cpu, 1 axes, got int32"):
        loaded(torch.arange(3).int())
    with pytest.raises(orchestrator.CacheMiss, match="s0 >= 1"):
        loaded(torch.arange(0))
    with pytest.raises(orchestrator.IndexOutOfRange):
        loaded(torch.arange(11))


def test_weights_are_read_saved_and_replaced(exported, tmp_path):
    model, _, path = exported
    loaded, other = orchestrator.load(path), Model()
    other.offset, other.table = model.offset, model.table
    assert_same(dict(loaded.weights), {"embed.weight": model.embed.weight, "head.bias": model.head.bias})
    loaded.save_weights(tmp_path / "saved")
    good = other.state_dict()
    for bad, message in [
        ({"head.weight": good["head.weight"]}, "`head.bias` is missing"),
        (good | {"head.bias": torch.ones(9)}, r"`head.bias` is float32 \[9\]; expected float32 \[10\]"),
        (tmp_path / "absent", "cannot read weights"),
    ]:
        with pytest.raises(orchestrator.UsageError, match=message):
            loaded.load_weights(bad)
        check_loaded(loaded, model, torch.arange(4))
    loaded.load_weights(io.BytesIO(safetensors.torch.save(other.head.state_dict(prefix="head."))))
    check_loaded(loaded, other, torch.arange(4))
    loaded.load_weights(tmp_path / "saved")
    check_loaded(loaded, model, torch.arange(4))


def test_weights_can_be_left_out(exported):
    (model, fast, _), buffer = exported, io.BytesIO()
    fast.export(buffer, weights=False)
    assert "weights.safetensors" not in zipfile.ZipFile(buffer).namelist()
    with pytest.raises(orchestrator.UsageError, match="weights=False"):
        orchestrator.load(buffer)
    check_loaded(orchestrator.load(buffer, weights=model.state_dict()), model, torch.arange(4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda listing, _: listing.update(torch="1.0.0 abc"), "is for torch 1.0.0"),
        (lambda listing, _: listing.update(format=3), "has format 3"),
        (lambda listing, _: listing["programs"][0].update(target="x86-64+sm_10"), r"is for target x86-64\+sm_10"),
        (lambda _, contents: contents.update({"../escaped": b""}), "no part of one"),
        (lambda _, contents: contents.update({next(n for n in contents if n.endswith(".so")): b""}), "checksum"),
    ],
)
def test_an_export_for_another_machine_or_with_strange_members_is_refused(exported, change, message):
    with pytest.raises(orchestrator.CacheError, match=message):
        orchestrator.load(rewritten(exported[2], change))


def test_damage_anywhere_is_refused_or_harmless(exported):
    model, _, path = exported
    content = path.read_bytes()
    for length in (0, 100, len(content) - 1):
        with pytest.raises(orchestrator.CacheError, match="truncated or damaged"):
            orchestrator.load(io.BytesIO(content[:length]))
    refused = 0
    for at in [*range(0, len(content), len(content) // 50), *range(len(content) - 1500, len(content), 3)]:
        try:
            loaded = orchestrator.load(io.BytesIO(content[:at] + bytes([content[at] ^ 255]) + content[at + 1 :]))
        except orchestrator.CacheError:
            refused += 1
        else:
            check_loaded(loaded, model, torch.arange(3))
    assert refused > 200


def test_only_what_fits_the_model_now_is_exported(inference, tmp_path):
    model = mlp()
    fast = checked(model, torch.ones(4))
    model[1] = nn.Tanh()
    with pytest.raises(orchestrator.UsageError, match="nothing to export"):
        fast.export(tmp_path / "file")
    fast = checked(Lambda(lambda self, x, then: then(x)), torch.ones(2), torch.neg)
    with pytest.raises(orchestrator.UsageError, match="arbitrary object"):
        fast.export(tmp_path / "file")
    assert [*tmp_path.iterdir()] == []


def test_weights_of_rare_dtypes_come_back(tmp_path):
    dtypes = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.uint16, torch.complex64]
    weights = {str(dtype): torch.arange(4.0).to(dtype) for dtype in dtypes}
    with zipfile.ZipFile(tmp_path / "export", "w") as members:
        members.writestr(archive.WEIGHTS, archive.pack_tensors(weights))
    with zipfile.ZipFile(tmp_path / "export") as members:
        found = archive.read_tensors(members, archive.WEIGHTS)
    assert {name: (t.dtype, t.tolist()) for name, t in found.items()} == {
        n: (t.dtype, t.tolist()) for n, t in weights.items()
    }
