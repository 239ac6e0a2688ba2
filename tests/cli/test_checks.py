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
        return super().forward(x) + ({drifts} and not torch.overrides.has_torch_function((x,)))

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
    def command(*arguments, drifts=False, factor=2, modes=("inference",)):
        (tmp_path / "models.py").write_text(MODELS.format(drifts=drifts, factor=factor))
        (tmp_path / "orchestrate.toml").write_text("".join(map(JOB.format, modes)))
        line = [sys.executable, "-B", "-m", "orchestrator", *arguments]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr * (
            done.stdout.endswith("failed\n") or " failed in " in done.stdout
        )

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
    project("compile")
    assert project("verify", "--modules", "last,first,act")[0] == 0
    status, output = project("verify", "--modules", "last,first,act", drifts=True)
    assert status == 1
    assert "inference: example: MISMATCH in output" in output
    assert "inference: layers: MISMATCH in layer act" in output
    assert "--modules names 'nope'" in project("verify", "--modules", "nope", drifts=True)[1]


SPLIT = """
import torch
from torch import nn

class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        return self.body(x) if x.sum() > 0 else x.item()

def net():
    return Gated(), (torch.ones(6, 4),)

def nothing_to_compile():
    return Gated(), (-torch.ones(1),)
"""


def test_a_split_model_is_compiled_explained_and_verified(project, tmp_path):
    (tmp_path / "split.py").write_text(SPLIT)
    (tmp_path / "split.toml").write_text(JOB.format("inference").replace("models.py", "split.py"))
    assert project("compile", "-f", "split.toml")[0] == 0
    status, output = project("explain", "-f", "split.toml")
    assert status == 0
    assert f"the model (Gated): plain; {tmp_path}/split.py:11" in output
    assert "body (Sequential): compiled" in output
    status, output = project("verify", "-f", "split.toml")
    assert (status, output.count("equal")) == (0, 3), output
    status, output = project("compile", "split.py:nothing_to_compile")
    assert (status, "None of its children can be compiled" in output) == (1, True)
