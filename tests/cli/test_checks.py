"""`orchestrate explain` and `orchestrate verify`."""

import json
import subprocess
import sys

import pytest

MODELS = """
import torch, orchestrator
from torch import nn

class Drifting(nn.Tanh):
    def forward(self, x):
        return super().forward(x) + (x.shape[0] > {limit} and torch.overrides.has_torch_function((x,)))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.last = nn.Linear(4, 4), Drifting(), nn.Linear(4, 1)
        self.register_buffer("positions", torch.randn(12, 4))

    def forward(self, x):
        return self.last(self.act(self.first(x + self.positions[: x.shape[0]]))).sum() * {factor}

def net():
    model = Net()
    return orchestrator.Example(model, (torch.randn(6, 4),), optimizer=torch.optim.SGD(model.parameters()))
"""
JOB = '[[job]]\nname = "{0}"\nfactory = "models.py:net"\nmode = "{0}"\ndynamic.x.0 = "n"\n'


@pytest.fixture
def project(orchestrate, tmp_path):
    def command(*arguments, limit=99, factor=2, modes=("inference",)):
        (tmp_path / "models.py").write_text(MODELS.format(limit=limit, factor=factor))
        (tmp_path / "orchestrate.toml").write_text("".join(map(JOB.format, modes)))
        line = [sys.executable, "-B", "-m", "orchestrator", *arguments]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr * (done.stdout.endswith("failed\n"))

    return command


def test_explain_names_the_line_and_both_values_and_compiles_nothing(project, orchestrate, tmp_path):
    assert project("explain") == (1, "inference: miss: the cache has no entry for a Net\n")
    assert project("verify")[0] == 1
    project("compile")
    status, output = project("explain", "--json")
    assert (status, json.loads(output)["jobs"][0]["ok"]) == (0, True)
    status, output = project("explain", factor=3)
    assert status == 1
    assert f"{tmp_path}/models.py:16: cached Tensor.mul(t6, 2), got Tensor.mul(t6, 3)" in output
    orchestrate.assert_compiled_once()


def test_verify_passes_in_every_mode_at_the_example_and_both_ends(project):
    modes = ("inference", "training", "step")
    project("compile", modes=modes)
    status, output = project("verify", "--json", modes=modes)
    places = [[check["at"] for check in job["checks"]] for job in json.loads(output)["jobs"]]
    assert (status, places) == (0, [["example", "x (1, 4)", "x (12, 4)"]] * 3), output


def test_verify_fails_on_a_mismatch_and_names_the_first_layer_that_diverges(project):
    project("compile", limit=0)
    status, output = project("verify", "--modules", "last,first,act", limit=0)
    assert status == 1
    assert "inference: example: MISMATCH in output" in output
    assert "inference: layers: MISMATCH in layer act" in output
    assert "--modules names 'nope'" in project("verify", "--modules", "nope", limit=0)[1]
