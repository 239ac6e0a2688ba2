"""`orchestrate compile` and `compile_all`, from the outside, with real compiles."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import orchestrator
from orchestrator.cache.store import Cache

pytestmark = pytest.mark.usefixtures("orchestrate")

COMMAND = [sys.executable, "-P", "-m", "orchestrator"]
MODELS = """
import os, pathlib, sys, time
import torch
from helper import calls

RANK = int(os.environ["RANK"])

def linear(seed=0):
    calls.append(seed)
    assert len(calls) == 1, "another job's globals"
    print(f"rank {RANK} has the compiler: {'torch._dynamo' in sys.modules or 'torch._inductor' in sys.modules}")
    return torch.nn.Linear(4, 4).eval(), (torch.ones(2, 4),)

def slow():
    pathlib.Path("started").touch()
    while not os.path.exists("go"):
        time.sleep(0.01)
    return torch.nn.Tanh(), (torch.ones(2),)

def raises():
    print("\\x1b]0;title\\x07")
    raise ValueError("[bold]no[/nothing] \\x1b[2J")

def no_args(): return torch.nn.ReLU()
def bare_tensor(): return torch.nn.ReLU(), torch.ones(2)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "helper.py").write_text("calls = []")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def used_cache():
    """For a new cache the pool would import Inductor, which takes seconds."""
    Cache().entries.mkdir()


def compile_(*arguments):
    return subprocess.run([*COMMAND, "compile", *arguments], capture_output=True, text=True, timeout=600)


def write_manifest(*jobs):
    Path("orchestrate.toml").write_text("".join(f"[[job]]\n{job}\n" for job in jobs))


def test_the_demo_compiles_each_model_once_and_then_nothing(orchestrate):
    first = compile_("--demo", "--procs", "6", "--json", "-v")
    assert first.returncode == 0, first.stderr
    jobs = json.loads(first.stdout)["jobs"]
    assert all(job.keys() == {"name", "rank", *orchestrator.Outcome._fields} for job in jobs)
    assert all(Path(job["path"]).is_file() for job in jobs)
    for name in ("encoder", "classifier"):
        ranks = [job for job in jobs if job["name"] == name]
        assert [job["rank"] for job in ranks] == list(range(6))
        assert sorted(job["status"] for job in ranks) == ["compiled"] + 5 * ["loaded"]
    holds = {e.job.split()[0]: e for e in sorted(orchestrate.events("lock_held"), key=lambda e: e.duration)}.values()
    assert max(hold.start for hold in holds) < min(hold.end for hold in holds), "the three compiles run side by side"
    assert first.stderr.count("cache file locked by process") == len(orchestrate.events("lock_held"))
    models = len({job["name"] for job in jobs})
    orchestrate.assert_compiled(models)
    orchestrate.assert_no_overlapping_holds()
    assert len({event.run for event in orchestrate.events()} - {None}) == 1

    second = compile_("--demo", "--procs", "6")
    assert re.match(r"job +rank +status +lock wait +lock held +compile +load\nencoder +0 +loaded", second.stdout)
    assert f"\n{len(jobs)} loaded in " in second.stdout
    orchestrate.assert_compiled(models)


def test_after_ctrl_c_a_rerun_does_only_the_rest(orchestrate, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_ON_MISS", "error")
    arguments = ["models.py:linear", "models.py:slow", "--procs", "1"]
    with subprocess.Popen([*COMMAND, "compile", *arguments], stderr=subprocess.PIPE, text=True) as interrupted:
        while not Path("started").exists():
            assert interrupted.poll() is None, interrupted.stderr.read()
            time.sleep(0.02)
        interrupted.send_signal(signal.SIGINT)
        assert interrupted.stderr.read().endswith("orchestrate: interrupted\n")
    assert interrupted.returncode == 130

    Path("go").touch()
    assert [result.status for result in orchestrator.compile_all(arguments[:2], procs=1)] == ["loaded", "compiled"]

    # With everything cached, each job still starts clean, and none has the compiler's imports.
    write_manifest('factory = "models.py:linear"\nmatrix = { seed = [1, 2] }')
    cached = compile_("--ranks", "2", "--json")
    assert [(job["name"], job["rank"], job["status"]) for job in json.loads(cached.stdout)["jobs"]] == [
        (f"linear[seed={seed}]", rank, "loaded") for seed in (1, 2) for rank in (0, 1)
    ]
    assert sorted(re.findall(r"rank (\d) has the compiler: False", cached.stderr)) == list("0011")
    orchestrate.assert_compiled(2)


def test_names_may_have_letters_that_the_locale_lacks(orchestrate):
    """The worker has that locale too, so this is also a miss of the library's in ASCII."""
    Path("réseau").mkdir()
    Path("réseau/modèle.py").write_text("import torch\ndef f(): return torch.nn.Tanh(), (torch.ones(1),)")
    write_manifest('factory = "modèle.py:f"\ndirectory = "réseau"\nname = "café 模型"')
    for command, encoding in (("compile", ""), ("report", ""), ("report", "latin-1")):
        environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": encoding}
        done = subprocess.run([*COMMAND, command], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr
        assert "café".encode(encoding or "utf-8") in done.stdout
    assert {event.job for event in orchestrate.events()} == {"café 模型"}


def test_each_failure_is_named_and_stays_text(used_cache):
    write_manifest(
        'factory = "models.py:raises"\nname = "[red]a\\u001b[31m"',
        *(
            f'factory = "{name}"'
            for name in ("models.py:absent", "absent:f", "models.py:no_args", "models:bare_tensor")
        ),
        'factory = "models.py:linear"\nparams = { sed = 1 }',
        'factory = "models.py:linear"\nname = "stepper"\nmode = "step"',
    )
    terminal, ours = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen([*COMMAND, "compile"], stdout=subprocess.PIPE, stderr=ours, env=environment) as process:
        os.close(ours)
        shown = b""
        with os.fdopen(terminal, "rb", buffering=0) as screen, pytest.raises(OSError):  # As the terminal closes.
            while True:
                shown += screen.read(4096)
        table = process.stdout.read().decode()
    assert process.returncode == 1
    assert r"[red]a\x1b[31m" in table and "7 failed" in table
    assert b"\x1b]0;" not in shown and b"\x1b[2J" not in shown
    for expected in (
        "7/7 done",
        r"orchestrate: [red]a\x1b[31m: ValueError: [bold]no[/nothing] \x1b[2J" "\r\nTraceback",
        "orchestrate: absent: models.py has no function 'absent'\r\norchestrate: f: there is no module 'absent'",
        "models.py:no_args returned an object of type ReLU; expected (model, args)",
        "models:bare_tensor returned an object of type Tensor for args; expected a tuple",
        "unexpected keyword argument 'sed'",
        "stepper: models.py:linear returned None for optimizer",
    ):
        assert expected in shown.decode()


def test_a_file_is_imported_as_its_program_would_import_it(used_cache):
    modules = {
        "src/plain.py": "plain",
        "src/app/nets/inner.py": "app.nets.inner",
        "src/model-v2.py": "__factory__",
        "src/random.py": "__factory__",
    }
    Path("src/app/nets").mkdir(parents=True)
    for name in ("src/app/__init__.py", "src/app/nets/__init__.py", "src/neighbour.py"):
        Path(name).touch()
    for name in modules:
        Path(name).write_text("import neighbour\ndef f(): raise LookupError(__name__)")
    results = orchestrator.compile_all([f"{name}:f" for name in modules])
    assert [result.error.splitlines()[0] for result in results] == [f"LookupError: {m}" for m in modules.values()]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ([], "try --demo"),
        (["--demo", "--procs", "0"], "--procs"),
        (["--demo", "models.py:linear"], "only one"),
        (["--demo", "--target", "z80"], "'z80'"),
        (["--demo", "--ranks", "99999999999"], "10,000"),
        (["gone.py:linear"], "gone.py"),
        (["-f", "gone.toml"], "gone.toml"),
    ],
)
def test_bad_usage_is_one_line(arguments, phrase):
    result = compile_(*arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert phrase in result.stderr


def test_the_command_and_the_coordinator_import_no_torch():
    program = "import sys, orchestrator.cli.commands.compile; from orchestrator import compile_all; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "orchestrator.coordinator.pool" in modules
    assert "torch" not in modules and "orchestrator.workers" not in modules
