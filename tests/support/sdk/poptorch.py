"""A double of PopTorch 3.4 for Python 3.8 and later. It has the calls that we make, and runs models on the CPU.

It refuses what the source of the real one refuses, as far as our calls can provoke that. Its file is a pickle of the
model, options, optimizer and example batch, as the real one's metadata is. Each compile adds a line to `compiles` in
the working directory, and waits while a file `hold` is there.
"""

import copy
import enum
import functools
import json
import os
import pickle
import time
import types
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

__version__ = os.environ.get("SDK_VERSION", "3.4.0")
checkpointed = []
_PRECISIONS = {torch.float16: "half", torch.float32: "float"}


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
        return self.set(name, value)

    return set_


class _Group:
    def __init__(self, values):
        self.values = values

    def set(self, name, value):
        self.values[name] = value
        return self


class _Training(_Group):
    gradientAccumulation = _setter("gradientAccumulation", int)
    setAutomaticLossScaling = _setter("setAutomaticLossScaling", bool)

    def setConvolutionDithering(self, enabled):
        return self.set("convolutionOptions", {"enableConvDithering": enabled})


class _Precision(_Group):
    enableStochasticRounding = _setter("enableStochasticRounding", bool)
    enableFloatingPointExceptions = _setter("enableFloatingPointExceptions", bool)

    def setPartialsType(self, dtype):
        if dtype not in _PRECISIONS:
            raise ValueError("partials are float or half")
        self.set("partialsTypeMatMuls", _PRECISIONS[dtype])
        return self.set("convolutionOptions", {"partialsType": _PRECISIONS[dtype]})


class _Distributed(_Group):
    def disable(self):
        return self.set("distributed", False)


class Options(_Group):
    def __init__(self):
        super().__init__({})
        self.Training = _Training(self.values)
        self.Precision = _Precision(self.values)
        self.Distributed = _Distributed(self.values)
        self._Popart = _Group(self.values)
        self._Popart.options = self.values
        for path, value in json.loads(os.environ.get("POPTORCH_DEFAULT_OPTIONS", "{}")).items():
            functools.reduce(getattr, path.split("."), self)(value)

    autoRoundNumIPUs = _setter("autoRoundNumIPUs", bool)
    broadcastBuffers = _setter("broadcastBuffers", bool)
    deviceIterations = _setter("deviceIterations", int)
    enableStableNorm = _setter("enableStableNorm", bool)
    replicationFactor = _setter("replicationFactor", int)
    randomSeed = _setter("randomSeed", int)
    useIpuModel = _setter("useIpuModel", bool)
    useOfflineIpuTarget = _setter("useOfflineIpuTarget", int)
    showCompilationProgressBar = _setter("showCompilationProgressBar", bool)
    setExecutionStrategy = _setter("setExecutionStrategy", PipelinedExecution)

    def setAvailableMemoryProportion(self, shares):
        assert all(key.startswith("IPU") and key[3:].isdecimal() for key in shares), "the keys are IPU0, IPU1, ..."
        return self.set("setAvailableMemoryProportion", shares)

    def loadFromFile(self, path):
        for line in Path(path).read_text().splitlines():
            eval(f"options.{line}", {"options": self})


class SGD:
    def __init__(self, params, lr, momentum=None, loss_scaling=None):
        params = list(params)
        self.param_groups = params if isinstance(params[0], dict) else [{"params": params}]
        self.defaults = {"lr": lr, "momentum": momentum}
        self.loss_scaling = loss_scaling or 1.0


optim = types.SimpleNamespace(SGD=SGD)


def BeginBlock(layer_to_call, user_id=None, ipu_id=None):
    if hasattr(layer_to_call, "block"):
        raise Error("the module is in a block already")
    layer_to_call.block = user_id, ipu_id
    return layer_to_call


def recomputationCheckpoint(*tensors):
    if len(tensors) == 1 and isinstance(tensors[0], (tuple, list)):
        return type(tensors[0])(recomputationCheckpoint(*tensors[0]))
    if not all(map(torch.is_tensor, tensors)):
        raise ValueError("only tensors can be checkpoints")
    checkpointed.extend(tensors)
    return tensors[0] if len(tensors) == 1 else tensors


def isRunningOnIpu():
    return False


class _CallNames(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        self.names.append(getattr(function, "__name__", ""))
        return function(*args, **kwargs or {})


class PoplarExecutor:
    def __init__(self, model, options, optimizer):
        self.model, self.options, self.optimizer = model, options, optimizer

    def __call__(self, *args, **kwargs):
        return self.model(*args, **kwargs)

    def compileAndExport(self, filename, *args, export_model=True, **kwargs):
        self._check_device()
        self._trace(*pytree.tree_map(self._micro_batch, (args, kwargs)))
        with Path("compiles").open("a") as compiles:
            print(os.getpid(), file=compiles)
        while Path("hold").exists():
            time.sleep(0.01)
        if getattr(self.model, "too_large", False):
            raise Error("out of memory on tile 0")
        self.inputs = args, kwargs
        Path(filename).write_bytes(pickle.dumps(self if export_model else None))

    def _count(self, name):
        return self.options.values.get(name, 1)

    def _check_device(self):
        assert "useOfflineIpuTarget" in self.options.values, "there is no IPU to attach to"
        asked = any(os.environ.get(f"POPTORCH_{name}", "0") != "0" for name in ("IPU_MODEL", "SMALL_IPU_MODEL"))
        if self.options.values.get("useIpuModel", asked):
            raise Error("the IPU model has no offline target")

    def _micro_batch(self, value):
        if not torch.is_tensor(value):
            return value
        count = self._count("deviceIterations") * self._count("replicationFactor") * self._count("gradientAccumulation")
        rows = len(value) if value.dim() else 1
        assert rows % count == 0, f"Invalid batch dimension: {rows} is no multiple of {count}"
        value = value[: rows // count] if value.dim() else value
        return value.float() if value.is_floating_point() else value

    def _trace(self, args, kwargs):
        """On a copy in float32, since the real trace changes no buffer and needs no CPU kernel for halves."""
        model, ipus = copy.deepcopy(self.model).float(), []
        for layer in model.modules():
            if hasattr(layer, "block"):
                layer.register_forward_pre_hook(lambda layer, _: ipus.append(layer.block[1]))
        with _CallNames() as calls:
            model(*args, **kwargs)
        if self.optimizer and not any(name.endswith(("_loss", "cross_entropy")) for name in calls.names):
            raise Error("Couldn't find a loss in graph!")
        if not isinstance(self.options.values.get("setExecutionStrategy"), ShardedExecution):
            stages = 1 + sum(ipus[at] != ipus[at - 1] for at in range(1, len(ipus)))
            name, least = ("gradientAccumulation", 2 * stages - 1) if self.optimizer else ("deviceIterations", stages)
            if self._count(name) < least:
                raise Error(f"{name} must be at least the number of pipeline stages ({least})")


def inferenceModel(model, options=None):
    if options.values.get("gradientAccumulation", 1) != 1:
        raise Error("inference cannot accumulate gradients")
    return PoplarExecutor(model, options, None)


def trainingModel(model, options=None, optimizer=None):
    return PoplarExecutor(model, options, optimizer or SGD(model.parameters(), lr=0.01))


def load(filename, edit_opts_fn=None):
    executor = pickle.loads(Path(filename).read_bytes())
    assert executor, "the file was made with export_model=False"
    return executor
