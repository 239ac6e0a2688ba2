"""PopTorch jobs, with the double in sdk/ under a real second interpreter.

SDK_PYTHON names that interpreter, such as a Python 3.8 with torch 2.0.1. By default it is this one.
"""

import ast
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from orchestrator.workers.ipu.tasks import SCRIPT

import orchestrator
from orchestrator import ipu_options
from orchestrator.cache.store import Cache, describe_entry

PYTHON = os.environ.get("SDK_PYTHON", sys.executable)
SDK = Path(__file__).parents[1] / "support" / "sdk"
MODELS = """
import os, pathlib
import poptorch, torch
from torch import nn
import factory as helper  # The name of a file beside the script.

RANK = os.environ.get("RANK")
TABLE = torch.ones(5000)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
        self.tags = {"a", "b", "c"}
        self.stage = 1

    def forward(self, x, scale=1):
        if poptorch.isRunningOnIpu():
            x = helper.on_ipu(x) * self.stage
        factor = float(os.environ.get("FACTOR", 1)) * float(pathlib.Path("factor.txt").read_text())
        return self.last(self.norm(self.first(x))) * scale * factor * TABLE.sum()

def net():
    return Net().eval(), (torch.ones(16, 4),), {"scale": 2}

class Branches(nn.Module):
    def forward(self, x):
        return {"pair": (x.relu(), None), "width": 2}

class Learner(Net):
    def __init__(self):
        super().__init__()
        self.branches = Branches()

    def forward(self, x):
        y = self.branches(super().forward(x))["pair"][0]
        return nn.functional.mse_loss(y, torch.ones_like(y))

def learner():
    model = Learner()
    return model, (torch.randn(24, 4),), {}, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

def too_large():
    model, *rest = net()
    model.too_large = True
    return (model, *rest)
"""
FILES = {"models.py": MODELS, "factory.py": "def on_ipu(x): return x + 1", "factor.txt": "1"}


def write_files(folder):
    folder.mkdir(exist_ok=True)
    for name, text in FILES.items():
        (folder / name).write_text(text)


@pytest.fixture(autouse=True)
def folder(orchestrate, tmp_path, monkeypatch):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(SDK))  # As the SDK's `enable` script does.
    Cache().entries.mkdir()  # For a new cache the pool would import Inductor, which takes seconds.


def start(command, *jobs, flags=()):
    tables = (f'[[job]]\nbackend = "poptorch"\npython = "{PYTHON}"\n{job}\n' for job in jobs)
    Path("orchestrate.toml").write_text("".join(tables))
    line = [sys.executable, "-P", "-m", "orchestrator", command, "--json", "--procs", "6", *flags]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    output, log = process.communicate(timeout=300)
    assert output, log
    return json.loads(output)["jobs"], log


def in_sdk(script, *arguments):
    command = [PYTHON, "-B", "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def compiles():
    return [*map(int, Path("compiles").read_text().split())] if Path("compiles").exists() else []


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)


def test_six_ranks_compile_once_and_damage_is_rebuilt(orchestrate):
    job = 'factory = "models.py:net"\noptions = { replicationFactor = 2, Training.gradientAccumulation = 2 }'
    Path("hold").touch()
    process = start("compile", f"{job}\nranks = 6", flags=["-v"])
    wait_until(lambda: len(orchestrate.events("lookup")) == 6, process)
    Path("hold").unlink()
    jobs, log = finish(process)
    assert sorted(job["status"] for job in jobs) == ["compiled"] + ["loaded"] * 5
    assert len(compiles()) == len({job["path"] for job in jobs}) == 1
    orchestrate.assert_compiled_once()
    orchestrate.assert_loaded(5)
    orchestrate.assert_no_overlapping_holds()
    holds = re.findall(r"cache file locked by process (\d+)|process (\d+) released the cache lock", log)
    assert holds and [locked for locked, _ in holds[::2]] == [released for _, released in holds[1::2]]

    path = Path(jobs[0]["path"])
    entry = describe_entry(path.parent)
    assert (entry.private, entry.target, entry.details["inputs"]) == (True, "ipu2", [["x", "float32", [16, 4]]])
    path.write_bytes(b"torn")
    (again,), _ = finish(start("compile", job))
    assert (again["status"], again["path"]) == ("compiled", str(path))
    assert "fails its checksum" in again["reason"]
    in_sdk(
        """
        import sys, models, poptorch, torch
        run = poptorch.load(sys.argv[1])
        torch.manual_seed(0)
        model, args, kwargs = models.net()
        assert torch.equal(run(*args, **kwargs), model(*args, **kwargs))
        assert run.optimizer is None and run.options.values["replicationFactor"] == 1
        assert type(run.options.values["setExecutionStrategy"]) is poptorch.ShardedExecution
        """,
        path,
    )


def test_training_with_every_kind_of_option(monkeypatch):
    monkeypatch.setenv("POPTORCH_IPU_MODEL", "1")
    options = """
        factory = "models.py:learner"
        mode = "training"
        [job.options]
        randomSeed = 42
        deviceIterations = 8
        partialsType = "half"
        eval_cfg = { deviceIterations = 1 }
        train_split_edges = [{ layer_to_call = "first", ipu_id = 0 }, { layer_to_call = 3, ipu_id = 1, user_id = "b" }]
        train_ckpt_nodes = ["norm", "branches"]
        fp16_cfg = { loss_scale = 256, accum_type = "half", velocity_accum_type = "float" }
        [job.options.train_cfg]
        deviceIterations = 2
        replicationFactor = 2
        executionStrategy = "SameAsIpu"
        availableMemoryProportion = [0.3, 1]
        Training = { gradientAccumulation = 3, setConvolutionDithering = true }
    """
    (job,), log = finish(start("compile", options))
    assert job["status"] == "compiled", job
    assert "fails on the CPU" not in log and "has no effect" not in log
    in_sdk(
        """
        import sys, poptorch, torch
        run = poptorch.load(sys.argv[1])
        assert run.options.values == {
            "distributed": False,
            "showCompilationProgressBar": False,
            "useOfflineIpuTarget": 2,
            "randomSeed": 42,
            "deviceIterations": 2,
            "replicationFactor": 2,
            "useIpuModel": False,
            "gradientAccumulation": 3,
            "partialsTypeMatMuls": "half",
            "convolutionOptions": {"partialsType": "half", "enableConvDithering": True},
            "enableStochasticRounding": True,
            "setAvailableMemoryProportion": {"IPU0": 0.3, "IPU1": 1.0},
            "setExecutionStrategy": poptorch.PipelinedExecution(poptorch.AutoStage.SameAsIpu),
        }, run.options.values
        model, optimizer = run.model, run.optimizer
        assert (model.first.block, model.last.block) == (("first", 0), ("b", 1))
        assert model.first.weight.dtype == run.inputs[0][0].dtype == optimizer.accum_type == torch.half
        assert (optimizer.loss_scaling, optimizer.velocity_accum_type) == (256, torch.float)
        assert optimizer.defaults == {"lr": 0.1, "momentum": 0.9}
        assert optimizer.param_groups[0]["params"][0] is model.first.weight
        assert model.norm.num_batches_tracked == 0, "making the key changed the weights"
        model.float()(torch.ones(2, 4))
        assert [tensor.shape for tensor in poptorch.checkpointed] == [(2, 4), (2, 2)]
        assert run.inputs[0][0].shape == (24, 4) and not run.inputs[0][0].any(), "the file holds the job's data"
        """,
        job["path"],
    )


def test_the_key_changes_with_whatever_changes_the_file(tmp_path):
    """Each case edits the built model or its surroundings, and names the parts of the key that must then differ."""
    cases = {
        "os.environ['RANK'] = models.RANK = '5'": [],
        "built.args[0].fill_(7)": [],
        "model.tags = {'c', 'b', 'a'}": [],
        "model.last.bias.data[1] += 1e-3": ["weights"],
        "model.norm.running_mean[0] = 1": ["weights"],
        "model.last.requires_grad_(False)": ["weights"],
        "model.stage = 2": ["attributes"],
        "model.norm.train()": ["attributes", "calls"],
        "model.last.register_forward_hook(lambda layer, x, y: -y)": ["attributes", "calls"],
        "models.TABLE[2500] = 2": ["calls"],
        "os.environ['FACTOR'] = '2'": ["calls"],
        "Path('factor.txt').write_text('2')": ["calls"],
        "Path('factory.py').write_text('def on_ipu(x):  # A comment.\\n    return x + 1')": [],
        "Path('factory.py').write_text('def on_ipu(x): return x + 2')": ["code"],
        "built.kwargs['scale'] = 3": ["inputs", "calls"],
        "built = built._replace(args=(torch.ones(8, 4),))": ["inputs"],
        "built = built._replace(optimizer=poptorch.optim.SGD(model.parameters(), 0.1))": ["optimizer"],
        "poptorch.__version__ = '3.3.0'": ["sdk"],
        "os.environ.update(POPTORCH_LOG_LEVEL='DEBUG', POPTORCH_IPU_MODEL='1', POPLAR_SDK_ENABLED='/x')": [],
        "os.environ['POPLAR_ENGINE_OPTIONS'] = json.dumps({'opt.useAutoloader': 'true'})": ["environment"],
        "os.environ['POPTORCH_DEFAULT_OPTIONS'] = json.dumps({'enableStableNorm': True})": ["environment"],
    }
    folders = [tmp_path / f"case {number}" for number in range(len(cases) + 1)]
    for folder in folders:
        write_files(folder)
    job = {"source": "models.py", "function": "net", "params": {}, **ipu_options.resolve({}, training=False)}
    driver = """
        import json, os, sys
        from pathlib import Path
        folder, job, cases = json.loads(sys.argv[1])
        sys.path[0] = folder
        import script, poptorch, torch
        script.import_sdk()

        def parts(folder, change):
            os.chdir(folder)
            built = script.build(job)
            names = dict(globals(), built=built, model=built.model, models=sys.modules["models"])
            exec(change, names)
            return script.describe(names["built"], job)["parts"]

        print(json.dumps([script._in_child(lambda: parts(*case)) for case in cases]))
    """
    request = [str(SCRIPT.parent), job, [*zip(map(str, folders), ["", *cases], strict=True)]]
    first, *others = json.loads(in_sdk(driver, json.dumps(request)))
    assert None not in first.values()
    differing = [[name for name in first if other[name] != first[name]] for other in others]
    assert dict(zip(cases, differing, strict=True)) == cases


def test_a_file_that_the_default_options_name_is_in_the_key(monkeypatch):
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", '{"loadFromFile": "options.conf"}')
    digests = in_sdk(
        """
        import pathlib, sys
        sys.path[0] = sys.argv[1]
        import script
        script.import_sdk()
        for count in (2, 2, 4):
            pathlib.Path("options.conf").write_text(f"deviceIterations({count})")
            print(script._Hasher().digest(script._environment()))
        """,
        SCRIPT.parent,
    ).split()
    assert digests[0] == digests[1] != digests[2]


def test_a_killed_compile_is_tried_again_and_other_options_miss(orchestrate):
    Path("hold").touch()
    process = start("compile", 'factory = "models.py:net"')
    wait_until(compiles, process)
    os.kill(compiles()[0], signal.SIGKILL)
    Path("hold").unlink()
    (first,), _ = finish(process)
    assert (first["status"], len(compiles())) == ("compiled", 2)
    (second,), _ = finish(start("compile", 'factory = "models.py:net"\noptions.deviceIterations = 2'))
    assert second["reason"] == f"entry {first['key'][:6]} differs in its options"


def test_failures_name_their_cause_and_leave_no_entry():
    edges = '[{ layer_to_call = "first", ipu_id = 0 }, { layer_to_call = "last", ipu_id = 1 }]'
    jobs, log = finish(
        start(
            "compile",
            'factory = "models.py:net"\noptions.train_split_edges = [{ layer_to_call = "frist", ipu_id = 1 }]',
            'factory = "models.py:too_large"',
            'factory = "models.py:net"\noptions.deviceIterations = 3',
            'factory = "models.py:net"\nmode = "training"\noptions.train_ckpt_nodes = ["norm"]',
            f'factory = "models.py:learner"\nmode = "training"\noptions.train_split_edges = {edges}',
        )
    )
    assert jobs[0]["error"] == "train_split_edges: the model has no layer 'frist'; its layers begin first, norm, last"
    assert jobs[1]["error"].startswith("Error: out of memory on tile 0\n")
    assert "in compileAndExport" in jobs[1]["error"]
    refusals = ["16 is no multiple of 3", "find a loss", "gradientAccumulation must be at least"]
    assert all(refusal in job["error"].splitlines()[0] for refusal, job in zip(refusals, jobs[2:], strict=True))
    assert log.count("train_ckpt_nodes has no effect") == 1
    assert not [*Cache().entries.glob("*")]


def test_without_the_sdk_a_job_says_what_is_missing():
    jobs = [orchestrator.Job("models.py:net", backend="poptorch", python=path) for path in (PYTHON, "sdk/python")]
    no_sdk, no_python = orchestrator.compile_all(jobs)  # The double is not on this process's `sys.path`.
    assert "No module named 'poptorch'" in no_sdk.error and "Poplar SDK" in no_sdk.error
    assert no_python.error.startswith("cannot run 'sdk/python': No such file")


def test_the_script_sees_the_sdks_folders_and_none_of_our_libraries(monkeypatch):
    Path("python").write_text('#!/bin/sh\necho "$PYTHONPATH" > seen\nexit 3')
    Path("python").chmod(0o755)
    monkeypatch.syspath_prepend(SDK)
    (result,) = orchestrator.compile_all([orchestrator.Job("models.py:net", backend="poptorch", python="./python")])
    assert result.error.startswith("./python exited with status 3")
    seen = Path("seen").read_text().strip().split(os.pathsep)
    assert str(SDK) in seen
    assert not [folder for folder in seen for name in ("torch", "os.py") if Path(folder, name).exists()]


def test_inspecting_a_job_compiles_nothing():
    (job,), _ = finish(start("inspect", 'factory = "models.py:net"'))
    layers = [(layer["name"], layer["parameters"]) for layer in job["summary"]["layers"]]
    assert (layers, compiles()) == ([("first", 20), ("norm", 8), ("last", 10)], [])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"python": ""}, "needs python"),
        ({"backend": "inductor"}, 'python needs backend = "poptorch"'),
        ({"backend": "ipu"}, "backend is 'ipu'; expected inductor or poptorch"),
        ({"dynamic": {"x": {0: "batch"}}}, "dynamic does not apply"),
        ({"mode": "step", "iterations": 2}, "iterations does not apply"),
        ({"options": {"deviceIteration": 2}}, "did you mean 'deviceIterations'"),
        ({"options": {"train_cfg": {"Training": {"x": 2}}}}, "options.train_cfg.Training: unknown key 'x'"),
        ({"options": {"eval_cfg": 1}}, "options.eval_cfg is 1; expected a table"),
        ({"options": {"executionStrategy": "Phased"}}, "is 'Phased'; expected SameAsIpu or ShardedExecution"),
        ({"options": {"replicationFactor": 0}}, "options.replicationFactor: Expected `int` >= 1"),
        ({"options": {"fp16_cfg": {}}}, "loss_scale"),
        ({"options": {"train_split_edges": [{"layer": "a", "ipu_id": 1}]}}, "train_split_edges.*unknown field `layer`"),
    ],
)
def test_a_wrong_job_is_refused_before_any_runs(fields, message):
    job = orchestrator.Job("models.py:net", **{"backend": "poptorch", "python": PYTHON} | fields)
    with pytest.raises(orchestrator.UsageError, match=message):
        orchestrator.compile_all([job])


def test_the_script_is_python_3_8_and_imports_only_its_standard_library():
    nodes = [*ast.walk(ast.parse(SCRIPT.read_text(), feature_version=(3, 8)))]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert imported <= sys.stdlib_module_names
