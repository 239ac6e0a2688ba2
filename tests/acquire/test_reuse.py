"""No needless compile, and a hit costs about nothing."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from support.models import Lambda, checked, mlp, statuses
from support.processes import run
from torch import nn

import orchestrator
from orchestrator.cache import targets

PROGRAM = """
import os, sys, torch, orchestrator

class Model(torch.nn.Linear):
    def forward(self, x, note):
        return sum(super(Model, self).forward(x) * factor for factor in sorted({2.0, 3.0})).softmax(-1)

torch.set_grad_enabled(False)
model, x = Model(4, 40), torch.randn(2, 4)
model.started_at = os.urandom(8)
fast = orchestrator.compile(model, target=os.environ.get("TARGET", "native"))
fast.prepare(x, "")
if user := os.environ.get("BECOME"):
    fast = orchestrator.compile(model)
    os.setuid(int(user))
assert torch.allclose(fast(x, "a secret"), model(x, "a secret"), atol=1e-6)
print(fast.outcomes[0].status, *sorted({"torch._dynamo", "torch._inductor", "filelock", "sympy"} & sys.modules.keys()))
"""


@pytest.fixture(scope="module")
def filled(orchestrate_cache):
    """A folder with the program and a cache that it has filled. Unlike pytest's, another user can enter it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "program.py").write_text(PROGRAM)
        cache = orchestrate_cache(folder / "cache")
        assert run(folder / "program.py", ORCHESTRATE_CACHE_DIR=str(cache.root)).startswith("compiled")
        cache.toolchains.unlink()
        yield folder


def test_a_hit_imports_no_compiler_whatever_has_moved(filled, tmp_path):
    (tmp_path / "renamed.py").write_text(f"# A comment.\n\n{PROGRAM}")
    environment = {"HOME": str(tmp_path), "PYTHONHASHSEED": "7", "OMP_NUM_THREADS": "5", "RANK": "3", "PATH": ""}
    assert (
        run(tmp_path / "renamed.py", cwd=tmp_path, ORCHESTRATE_CACHE_DIR=f"{filled}/cache", **environment) == "loaded"
    )


def test_a_read_only_copy_serves_a_user_with_no_account(filled):
    copy = shutil.copytree(filled / "cache", filled / "a copy with spaces")
    subprocess.run(["chmod", "-R", "a-w", copy], check=True)
    before = sorted(copy.rglob("*.jsonl"))
    try:
        user = {"BECOME": "54321"} if os.geteuid() == 0 else {}
        assert run(filled / "program.py", ORCHESTRATE_CACHE_DIR=str(copy), PATH="", **user) == "loaded"
        assert len(sorted(copy.rglob("*.jsonl"))) == len(before) + len(user)  # Root writes anywhere.
    finally:
        subprocess.run(["chmod", "-R", "u+w", copy], check=True)


def test_the_cache_holds_no_path_and_no_string_argument(filled):
    stored = [
        path for part in ("entries", "buckets") for path in (filled / "cache/v1" / part).rglob("*") if path.is_file()
    ]
    assert stored
    assert not [path for path in stored for text in (b"a secret", bytes(filled)) if text in path.read_bytes()]


def test_a_missing_compiler_is_named(inference, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(orchestrator.CompileError, match=r"`g\+\+` is not on the PATH.*apt-get install g\+\+"):
        orchestrator.compile(mlp())(torch.ones(4))


def test_a_model_larger_than_memory_compiles_on_the_meta_device(inference):
    with torch.device("meta"):
        huge, x = nn.Linear(1 << 20, 1 << 20), torch.empty(1, 1 << 20)
        assert orchestrator.compile(huge).prepare(x).status == "compiled"


def test_what_was_compiled_on_the_meta_device_serves_real_weights(inference):
    def build():
        function = lambda self, x: self.layers(x) + torch.arange(3, device=self.layers[0].weight.device)  # noqa: E731
        return Lambda(function, layers=mlp()), torch.randn(2, 4)

    with torch.device("meta"):
        model, x = build()
    assert [orchestrator.compile(model).prepare(x).status for _ in range(2)] == ["compiled", "loaded"]
    assert statuses(checked(*build())) == ["loaded"]
    assert len(inference.events("trace")) == 1


def test_other_python_that_makes_the_same_graph_compiles_nothing(inference):
    x = torch.randn(3)
    checked(Lambda(lambda self, x: x.relu() + 1), x)
    for _ in range(2):
        assert statuses(checked(Lambda(lambda self, x: torch.add(torch.relu(x), 1)), x)) == ["loaded"]
    assert len(inference.events("trace")) == 2


@pytest.mark.skipif("x86-64-v3" not in targets.this_host().levels, reason="needs a CPU with AVX2")
def test_a_loader_takes_the_best_target_that_it_can_run(inference, monkeypatch):
    model, x = nn.Sequential(nn.Linear(4, 64), nn.GELU()), torch.randn(2, 4)
    levels = ("x86-64", "x86-64-v2", "x86-64-v3")

    def running(count):
        monkeypatch.setattr(targets, "this_host", lambda: targets.Host(levels[:count]))

    running(3)
    outcomes = {level: orchestrator.compile(model, target=f"x86-64-{level}").prepare(x) for level in ("v3", "v4", "v2")}
    assert [outcome.status for outcome in outcomes.values()] == ["compiled"] * 3
    for level, registers in {"v2": {"xmm"}, "v3": {"xmm", "ymm"}, "v4": {"xmm", "ymm", "zmm"}}.items():
        code = subprocess.run(["objdump", "-d", outcomes[level].path], capture_output=True, text=True).stdout
        assert max(name for name in ("xmm", "ymm", "zmm") if f"%{name}" in code) == max(registers)
    assert checked(model, x).outcomes[0].key == outcomes["v3"].key
    with pytest.raises(orchestrator.UsageError, match="cannot run target x86-64-v4"):
        orchestrator.compile(model, target="x86-64-v4")(x)
    running(2)
    assert checked(model, x).outcomes[0].key == outcomes["v2"].key
    running(1)
    with pytest.raises(orchestrator.CacheMiss, match=r"target: cached x86-64-v., but this machine runs x86-64$"):
        orchestrator.compile(model, on_miss="error")(x)
