"""`orchestrate compile -- COMMAND`, and what `compile` adds for a job with free axes."""

import json
import subprocess
import sys

import torch
from support.processes import run

import orchestrator

APP = """
import sys, torch, orchestrator
from torch import nn

class Squeezer(nn.Module):
    def forward(self, x):
        return x[:, None].squeeze() + 1

def squeezer():
    return Squeezer(), (torch.ones(3),)

if __name__ == "__main__":
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    fast, free = orchestrator.compile(model), orchestrator.compile(Squeezer(), dynamic={"x": {0: "n"}})
    for model.step in range(3):
        fast(torch.ones(4)).sum().backward()
    with torch.no_grad():
        fast.eval()(torch.ones(4))
        for size in (5, 9, 1):
            free(torch.ones(size))
    print("outcomes:", len(fast.outcomes + free.outcomes))
"""


def command(*arguments, cwd):
    line = [sys.executable, "-m", "orchestrator", "compile", *arguments]
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True)


def test_a_program_waits_for_no_compile_and_then_has_no_miss(orchestrate, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    done = command("--procs", "6", "--json", "--", sys.executable, "app.py", cwd=tmp_path)
    assert (done.returncode, "outcomes: 0" in done.stderr) == (0, True), done.stderr
    jobs = [(job["name"], job["status"]) for job in json.loads(done.stdout)["jobs"]]
    assert jobs == [("Sequential", "compiled")] * 2 + [("Squeezer", "compiled")] * 2
    assert run(tmp_path / "app.py", ORCHESTRATE_ON_MISS="error", PATH="") == "outcomes: 4"
    assert command("--", sys.executable, "app.py", cwd=tmp_path).stdout.startswith("nothing to compile")


def test_what_fails_is_named(orchestrate, tmp_path):
    script = "import torch, orchestrator\nclass M(torch.nn.Module):\n def forward(s, x): return x.item()\n"
    done = command(
        "--", sys.executable, "-c", f"{script}orchestrator.compile(M())(torch.ones(1)); exit(3)", cwd=tmp_path
    )
    assert (done.returncode, "ended with status 3" in done.stderr, "1 failed" in done.stdout) == (1, True, True)
    for arguments, message in [(["--"], "takes a COMMAND"), (["--", "./absent"], "cannot run './absent'")]:
        done = command(*arguments, cwd=tmp_path)
        assert (done.returncode, message in done.stderr) == (2, True)


def test_a_job_with_free_axes_covers_size_one_too(inference, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    job = orchestrator.Job("app.py:squeezer", dynamic={"x": {0: "n"}}, directory=str(tmp_path))
    assert [result.status for result in orchestrator.compile_all([job])] == ["compiled"]
    namespace = {"__name__": "app"}
    exec(APP, namespace)
    consumer = orchestrator.compile(namespace["Squeezer"](), on_miss="error")
    assert [consumer(torch.ones(size)).shape for size in (1, 7)] == [(), (7,)]
