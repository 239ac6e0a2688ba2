"""What the first release stored still opens. That release's own code, taken from the history, makes the files."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support.caching import command
from support.models import assert_same, checked, mlp
from support.processes import run

import orchestrator

RELEASE = "f38ff5b"
STORE = """
    import sys, torch, orchestrator
    from orchestrator.cache import bundle, store
    from orchestrator.runtime.request import REVISION
    from pathlib import Path
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).eval()
    fast = orchestrator.compile(model, dynamic={"input": {0: "batch"}})
    fast(torch.ones(2, 4)).sum().backward()
    with torch.no_grad():
        fast(torch.ones(2, 4))
        fast.export("model.orchestrate")
    bundle.pack(store.Cache(), Path("bundle.zip"))
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder with that release's source."""
    source = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "archive", RELEASE, "orchestrator"], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip("this copy of the source has no history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=source, check=True)
    return source


@pytest.fixture(scope="module")
def stored(released, tmp_path_factory):
    """A folder with that release's cache, bundle and export."""
    folder = tmp_path_factory.mktemp("stored")
    run(STORE, cwd=folder, PYTHONPATH=str(released), ORCHESTRATE_CACHE_DIR=str(folder / "cache"))
    shutil.rmtree(folder / "cache/v1/toolchain")
    return folder


@pytest.fixture
def upgraded(stored, inference):
    shutil.copytree(stored / "cache", inference.cache_dir, dirs_exist_ok=True)
    return inference


def output(*arguments):
    done = command(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def keys(*options):
    return sorted(entry["key"] for entry in json.loads(output("cache", "ls", "--json", *options))["entries"])


def test_its_export_runs(stored, inference):
    model, x = mlp(), torch.randn(5, 4)
    assert_same(orchestrator.load(stored / "model.orchestrate")(x), model(x))
    assert "Sequential" in output("inspect", stored / "model.orchestrate")


def test_its_cache_bundle_and_log_open_whole(stored, upgraded, tmp_path):
    built = sorted(event.key for event in upgraded.events("compile"))
    assert len(built) == 2
    assert keys() == built
    output("cache", "check")
    assert all("Sequential" in output("inspect", key) for key in built)
    assert "0 hits, 2 misses" in output("report")
    output("cache", "pack", tmp_path / "again.zip")
    for bundle in (stored / "bundle.zip", tmp_path / "again.zip"):
        output("cache", "unpack", bundle, "--cache-dir", tmp_path / bundle.stem)
        assert keys("--cache-dir", tmp_path / bundle.stem) == built
    output("cache", "prune")
    assert keys() == built
    output("cache", "prune", "--max-size", "1")
    assert keys() == []


def test_it_can_share_a_cache_with_this_release(released, upgraded, tmp_path):
    """As it must while a fleet is upgraded. It reads the newest recordings to explain its misses."""
    checked(mlp(5), torch.ones(2, 4))
    script = """
        import torch, orchestrator
        try:
            orchestrator.compile(torch.nn.Sequential(), on_miss="error")(torch.ones(1))
        except orchestrator.CacheMiss:
            print("missed")
    """
    assert run(script, cwd=tmp_path, PYTHONPATH=str(released)) == "missed"


def test_its_executables_are_rebuilt_and_not_served(upgraded):
    (outcome,) = checked(mlp(), torch.ones(2, 4)).outcomes
    assert outcome.status == "compiled"
    assert outcome.reason.endswith("an earlier release of Orchestrate built it")
