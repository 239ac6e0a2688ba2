"""A double of PopTorch 3.4 for Python 3.8 and later. It has the calls that we make, and runs models on the CPU.

Its file is a pickle of the model, options and optimizer, as the real one's metadata is. Each compile adds a line to
`compiles` in the working directory, and waits while a file `hold` is there.
"""

import enum
import os
import pickle
import time
import types
from pathlib import Path

import torch

__version__ = os.environ.get("SDK_VERSION", "3.4.0")
checkpointed = []


class Error(Exception):
    pass


class AutoStage(enum.IntEnum):
    SameAsIpu = 0
    AutoIncrement = 1


class PipelinedExecution(types.SimpleNamespace):
    def __init__(self, *args):
        super().__init__(args=args)


class ShardedExecution(PipelinedExecution):
    pass


def _setter(name, kind):
    def set_(self, value):
        assert isinstance(value, kind), f"{name} takes {kind}, not {value!r}"
        self.values[name] = value
        return self

    return set_


class _Group:
    def __init__(self, values):
        self.values = values


class _Training(_Group):
    gradientAccumulation = _setter("gradientAccumulation", int)


class _Precision(_Group):
    setPartialsType = _setter("setPartialsType", torch.dtype)
    enableStochasticRounding = _setter("enableStochasticRounding", bool)


class _Distributed(_Group):
    def disable(self):
        self.values["distributed"] = False


class Options(_Group):
    def __init__(self):
        super().__init__({})
        self.Training = _Training(self.values)
        self.Precision = _Precision(self.values)
        self.Distributed = _Distributed(self.values)

    deviceIterations = _setter("deviceIterations", int)
    replicationFactor = _setter("replicationFactor", int)
    randomSeed = _setter("randomSeed", int)
    useOfflineIpuTarget = _setter("useOfflineIpuTarget", int)
    showCompilationProgressBar = _setter("showCompilationProgressBar", bool)
    setAvailableMemoryProportion = _setter("setAvailableMemoryProportion", dict)
    setExecutionStrategy = _setter("setExecutionStrategy", PipelinedExecution)


class SGD:
    def __init__(self, params, lr, momentum=None, loss_scaling=None):
        self.param_groups = list(params)
        self.defaults = {"lr": lr, "momentum": momentum}
        self.loss_scaling = loss_scaling or 1.0


optim = types.SimpleNamespace(SGD=SGD)


def BeginBlock(layer_to_call, user_id=None, ipu_id=None):
    assert not hasattr(layer_to_call, "block"), "already in a block"
    layer_to_call.block = user_id, ipu_id
    return layer_to_call


def recomputationCheckpoint(*tensors):
    checkpointed.extend(tensors)
    return tensors[0] if len(tensors) == 1 else tensors


def isRunningOnIpu():
    return False


class PoplarExecutor:
    def __init__(self, model, options, optimizer):
        self.model, self.options, self.optimizer = model, options, optimizer

    def __call__(self, *args, **kwargs):
        return self.model(*args, **kwargs)

    def compileAndExport(self, filename, *args, export_model=True, **kwargs):
        assert "useOfflineIpuTarget" in self.options.values, "there is no IPU to attach to"
        with Path("compiles").open("a") as compiles:
            print(os.getpid(), file=compiles)
        while Path("hold").exists():
            time.sleep(0.01)
        if getattr(self.model, "too_large", False):
            raise Error("out of memory on tile 0")
        self.inputs = args, kwargs
        Path(filename).write_bytes(pickle.dumps(self if export_model else None))


def inferenceModel(model, options=None):
    if options.values.get("gradientAccumulation", 1) != 1:
        raise Error("inference cannot accumulate gradients")
    return PoplarExecutor(model, options, None)


def trainingModel(model, options=None, optimizer=None):
    return PoplarExecutor(model, options, optimizer)


def load(filename, edit_opts_fn=None):
    return pickle.loads(Path(filename).read_bytes())
