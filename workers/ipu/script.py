"""Compiles one job for an IPU, under the Poplar SDK's interpreter. It has Python 3.8 and torch 2.0.1, and not us.

It talks to `tasks.py` in lines of JSON, over the socket that its argument names. Sent a job, it answers with a
description of the model. Then sent a path, it compiles that very model to it. An answer is `{"value": ...}`,
`{"refusal": a message}` or `{"error": a traceback}`.
"""

from __future__ import annotations

import ast
import contextlib
import ctypes
import faulthandler
import hashlib
import inspect
import json
import math
import multiprocessing
import os
import pickle
import random
import re
import socket
import sys
import traceback
import types
from importlib import import_module
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple

# Set by `import_sdk`, so that a missing one is an answer like any other.
torch: Any
poptorch: Any
pytree: Any

# Any variable of the SDK's may change the executable, but for those that are known to say only where and how it works.
_SDK_VARIABLE = re.compile(r"(POPTORCH|POPLAR|POPART|POPLIBS|GCL)_")
_HARMLESS_VARIABLE = re.compile(r"_(LOG_LEVEL|LOG_DEST|CACHE_DIR|SDK_ENABLED|ROOT|WAIT_FOR_IPU|IPU_MODEL\w*)$")


class Refusal(Exception):
    """The job or its interpreter is wrong, and a traceback would not help."""


class Built(NamedTuple):
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    optimizer: Any = None


def import_sdk() -> None:
    global torch, poptorch, pytree
    try:
        poptorch, torch, pytree = map(import_module, ("poptorch", "torch", "torch.utils._pytree"))
    except (ImportError, AssertionError) as error:  # PopTorch asserts the version of torch.
        raise Refusal(
            f"{sys.executable} cannot import poptorch ({' '.join(str(error).split())}); it comes with the Poplar SDK: "
            "enable the SDK, and set the job's python to the interpreter that has its poptorch wheel"
        ) from None


def build(job: dict[str, Any]) -> Built:
    """Call the factory. It is seeded, since ranks that drew different weights could not share a compile."""
    factory = getattr(_import(job["source"]), job["function"], None)
    if not callable(factory):
        raise Refusal(f"{job['source']} has no function {job['function']!r}")
    seed = job["calls"].get("randomSeed", 0)
    torch.manual_seed(seed)
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)
    returned = factory(**job["params"])
    if hasattr(returned, "optimizer"):  # An `Example`, or its like.
        returned = [getattr(returned, name) for name in Built._fields]
    parts = [*returned] if isinstance(returned, (tuple, list)) else []
    parts += [{}] * (len(parts) == 2)
    if len(parts) not in (3, 4) or not all(map(isinstance, parts, (torch.nn.Module, (tuple, list), dict))):
        raise Refusal(
            f"{job['source']}:{job['function']} must return (model, args), (model, args, kwargs) or "
            "(model, args, kwargs, optimizer), where args is a tuple such as (x,)"
        )
    model, args, kwargs, optimizer = Built(*parts)
    # PopTorch's own default, spelt out so that it can take a loss scale.
    optimizer = (optimizer or poptorch.optim.SGD(model.parameters(), lr=0.01)) if job["training"] else None
    if job["fp16"]:
        model.half()
        args, kwargs = _cast((args, kwargs), torch.float32, torch.float16)
        optimizer = optimizer and _scaled(optimizer, job["fp16"])
    return Built(model, tuple(args), kwargs, optimizer)


def _import(source: str) -> types.ModuleType:
    """Under the name that the IPU program would use, since the file's pickle refers to the model's class by it."""
    sys.path.insert(0, str(Path.cwd()))
    if not source.endswith(".py"):
        return import_module(source)
    path = Path(source).parent.resolve() / Path(source).name
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path.insert(0, str(root))
    return import_module(".".join(path.relative_to(root).with_suffix("").parts))


def _cast(values: Any, old: Any, new: Any) -> Any:
    return pytree.tree_map(
        lambda value: value.to(new) if torch.is_tensor(value) and value.dtype == old else value, values
    )


def _scaled(optimizer: Any, fp16: dict[str, Any]) -> Any:
    if not hasattr(optimizer, "loss_scaling"):  # One of torch's would lose the scale when the file pickles it.
        kind = getattr(poptorch.optim, type(optimizer).__name__, None)
        if kind is None:
            raise Refusal(
                f"fp16_cfg needs an optimizer that poptorch.optim has, and {type(optimizer).__name__} is none"
            )
        known = inspect.signature(kind).parameters
        optimizer = kind(optimizer.param_groups, **{k: v for k, v in optimizer.defaults.items() if k in known})
    optimizer.loss_scaling = float(fp16["loss_scale"])
    for name in ("accum_type", "velocity_accum_type"):
        if name in fp16:
            setattr(optimizer, name, getattr(torch, fp16[name]))
    return optimizer


def describe(built: Built, job: dict[str, Any]) -> dict[str, Any]:
    """What an entry tells of the model, and the named `parts` of its key."""
    model, args, kwargs, optimizer = built
    weights = [(name, p, "trainable" if p.requires_grad else "frozen") for name, p in model.named_parameters()]
    weights += [(name, buffer, "buffer") for name, buffer in model.named_buffers()]
    inputs = []
    for name, value in inspect.signature(model.forward).bind(*args, **kwargs).arguments.items():
        tensors = [*filter(torch.is_tensor, pytree.tree_flatten(value)[0])]
        inputs += [(name if tensor is value else f"{name}[{at}]", tensor) for at, tensor in enumerate(tensors)]
    hasher = _Hasher()
    parts = {"sdk": [poptorch.__version__, torch.__version__, *sys.version_info[:2]]}
    parts.update(weights=hasher.digest(weights), inputs=hasher.digest((args, kwargs), values=False))
    # These two refer to the weights by number, so each part changes for its own reasons.
    parts.update(attributes=hasher.digest(model))
    # PopTorch reads attributes, such as `loss_scaling`, that one of torch's optimizers does not pickle.
    parts.update(optimizer=hasher.digest(optimizer and (type(optimizer), vars(optimizer))))
    parts.update(environment=hasher.digest(_environment()))
    code, calls = _in_child(lambda: _run_forward(built, job["calls"], hasher)) or (None, None)
    return {
        "model": type(model).__name__,
        "weights": [[name, *_layout(tensor), kind] for name, tensor, kind in weights],
        "inputs": [[name, *_layout(tensor)] for name, tensor in inputs],
        "parts": {**parts, "code": code, "calls": calls},
    }


def _environment() -> tuple[Any, ...]:
    """The SDK's variables, and the options that they lead to: POPTORCH_DEFAULT_OPTIONS can name a file of more."""
    names = (name for name in os.environ if _SDK_VARIABLE.match(name) and not _HARMLESS_VARIABLE.search(name))
    variables = sorted((name, os.environ[name]) for name in names)
    return variables, "POPTORCH_DEFAULT_OPTIONS" in os.environ and _options({})


def _layout(tensor: Any) -> list[Any]:
    return [str(tensor.dtype).rpartition(".")[2], [*tensor.shape]]


class _Hasher:
    """Hashes what a pickle would hold, without a pickle's accidents: addresses, interning and the order of sets."""

    def __init__(self) -> None:
        self._numbers: dict[int, tuple[int, Any]] = {}  # Keeps each tensor alive, so that no id is reused.

    def number(self, tensor: Any) -> int:
        """From now on, this stands for the tensor."""
        return self._numbers.setdefault(id(tensor), (len(self._numbers), tensor))[0]

    def digest(self, root: Any, values: bool = True) -> Any:
        """Without `values`, tensors count by their layout alone."""
        seen: dict[int, tuple[int, Any]] = {}

        def plain(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                if id(value) in self._numbers:
                    return self.number(value)
                return [self.number(value), *_layout(value), value.requires_grad, values and _content(value)]
            if isinstance(value, (type(None), int, float, complex, str, bytes)):
                return repr(value)
            if type(value) is tuple:
                return [*map(plain, value)]
            if isinstance(value, (type, types.ModuleType, types.BuiltinFunctionType)):
                return _name(value)
            if id(value) in seen:
                return {"again": seen[id(value)][0]}
            seen[id(value)] = len(seen), value
            if isinstance(value, (set, frozenset)):
                return sorted(map(self.digest, value))
            return {_name(type(value)): plain(_state(value))}

        return _sha256(json.dumps(plain(root)).encode())


def _state(value: Any) -> tuple[Any, ...]:
    if isinstance(value, types.FunctionType):
        return _name(value), value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())
    try:
        reduced = value.__reduce_ex__(4)
    except (TypeError, pickle.PicklingError):  # Such as a lock. What it does to the forward shows in the calls.
        return ()
    return (reduced,) if isinstance(reduced, str) else (*reduced[:3], *(tuple(items or ()) for items in reduced[3:5]))


def _name(value: Any) -> str:
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', value.__name__)}"


def _content(tensor: Any) -> str:
    if tensor.is_meta:
        raise Refusal("a tensor is on the meta device, and PopTorch's file needs the weights themselves")
    dense = tensor.detach().cpu().contiguous()
    return _sha256((ctypes.c_char * (dense.numel() * dense.element_size())).from_address(dense.data_ptr()))


def _sha256(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


def _in_child(function: Callable[[], Any]) -> Any:
    """What `function` returns in a forked process, where it can change nothing of ours. None if it fails."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(function()))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return None
    finally:
        child.join()


def _run_forward(built: Built, calls: dict[str, Any], hasher: _Hasher) -> tuple[str, str]:
    """Digests of the code that is imported after a forward on the CPU, and of the torch calls that the forward makes.

    Whatever steers the model, such as a global, an environment variable or a file, shows in the calls. The code
    covers what only an IPU would run.
    """
    record = []

    def on_call(self: Any, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        record.append(hasher.digest((torch.overrides.resolve_name(function) or function, args, kwargs or {})))
        try:
            result = function(*args, **kwargs or {})
        except RuntimeError:  # Few of torch 2.0's CPU kernels take halves.
            args, kwargs = _cast((args, kwargs or {}), torch.float16, torch.float32)
            result = _cast(function(*args, **kwargs), torch.float32, torch.float16)
        for tensor in filter(torch.is_tensor, pytree.tree_flatten(result)[0]):
            hasher.number(tensor)
        return result

    def micro_batch(value: Any) -> Any:
        """PopTorch traces one."""
        if torch.is_tensor(value):
            hasher.number(value := value[: len(value) // math.prod(factors)] if value.dim() else value)
        return value

    factors = [calls.get("deviceIterations", 1), calls.get("replicationFactor", 1)]
    factors.append(calls.get("Training", {}).get("gradientAccumulation", 1))
    args, kwargs = pytree.tree_map(micro_batch, (built.args, built.kwargs))
    with type("Recorder", (torch.overrides.TorchFunctionMode,), {"__torch_function__": on_call})():
        result = built.model(*args, **kwargs)
    return hasher.digest(sorted(_sources())), hasher.digest((record, result))


def _sources() -> Iterator[tuple[str, str]]:
    """Each module's name and digest. Comments and layout do not count in the user's own, which are few to parse."""
    for name, module in [*sys.modules.items()]:
        file = inspect.getattr_static(module, "__file__", None)  # A lazy module would import more.
        if isinstance(file, str) and Path(file).is_file():
            content = Path(file).read_bytes()
            if file.endswith(".py") and not {"lib", "lib64"} & {*Path(file).parts}:
                content = ast.dump(ast.parse(content)).encode()
            yield name, _sha256(content)


def annotate(model: Any, job: dict[str, Any]) -> None:
    """Mark where each IPU's block begins, and the outputs that are kept when the rest is recomputed."""
    layers = dict(model.named_modules())
    names = [*layers]

    def find(key: str, layer: str | int) -> str:
        name = names[layer] if isinstance(layer, int) and layer < len(names) else layer
        if not isinstance(name, str) or name not in layers:
            raise Refusal(f"{key}: the model has no layer {layer!r}; its layers begin {', '.join(names[1:13])}")
        return name

    edges: dict[str, dict[str, Any]] = {}
    for edge in job["edges"]:
        name = find("train_split_edges", edge["layer_to_call"])
        if edges.setdefault(name, edge) is not edge:
            raise Refusal(f"train_split_edges: layer {name!r} is named twice")
        poptorch.BeginBlock(layers[name], edge.get("user_id", name), edge["ipu_id"])
    for name in dict.fromkeys(job["checkpoints"]):
        layers[find("train_ckpt_nodes", name)].register_forward_hook(_Checkpoint())


class _Checkpoint:
    """A forward hook. The IPU program unpickles it without this script, so it is pickled as its source."""

    # PopTorch takes only tensors, and a layer may return a dict, or a tuple with None in it.
    _SOURCE = """lambda layer, inputs, outputs, torch=__import__("torch"): torch.utils._pytree.tree_map(
        lambda value: __import__("poptorch").recomputationCheckpoint(value) if torch.is_tensor(value) else value,
        outputs,
    )"""

    def __call__(self, *arguments: Any) -> Any:
        return eval(self._SOURCE)(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (self._SOURCE, {})


def export(built: Built, job: dict[str, Any], path: str) -> None:
    try:
        pickle.dumps(built.model)  # PopTorch would find this out only after the compile.
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Refusal(f"PopTorch's file holds the model as a pickle, and this model has none: {error}") from None
    options = _options(job["calls"])
    if job["training"]:
        executor = poptorch.trainingModel(built.model, options, built.optimizer)
    else:
        executor = poptorch.inferenceModel(built.model, options)
    # The file holds the batch, and serves every job with these shapes. So it gets none of this job's data.
    args, kwargs = pytree.tree_map(
        lambda value: torch.zeros_like(value) if torch.is_tensor(value) else value, (built.args, built.kwargs)
    )
    # Nothing is destroyed: that copies weights from a device, and this process is about to end.
    executor.compileAndExport(path, *args, export_model=True, **kwargs)


def _options(calls: dict[str, Any]) -> Any:
    options = poptorch.Options()
    options.Distributed.disable()  # Under mpirun it would build one part of a multi-host executable.
    options.showCompilationProgressBar(False)
    options.useIpuModel(False)  # POPTORCH_IPU_MODEL would choose the simulator, which has no offline target.
    _set(options, calls)
    dithering = calls.get("Training", {}).get("setConvolutionDithering")
    if dithering is not None and "partialsType" in calls:
        # Each of the two setters assigns this whole table, and so erases what the other put there.
        partials = options._Popart.options["partialsTypeMatMuls"]
        options._Popart.set("convolutionOptions", {"partialsType": partials, "enableConvDithering": dithering})
    return options


def _set(options: Any, calls: dict[str, Any]) -> None:
    for key, value in calls.items():
        if key == "availableMemoryProportion":
            options.setAvailableMemoryProportion({f"IPU{index}": float(share) for index, share in enumerate(value)})
        elif key == "partialsType":
            options.Precision.setPartialsType(getattr(torch, value))
        elif key == "executionStrategy" and value == "SameAsIpu":
            options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.SameAsIpu))
        elif key == "executionStrategy":
            options.setExecutionStrategy(poptorch.ShardedExecution())
        elif isinstance(value, dict):
            _set(getattr(options, key), value)
        else:
            getattr(options, key)(value)


def main(descriptor: str) -> None:
    faulthandler.enable()
    with contextlib.suppress(ValueError):
        sys.path.remove(str(Path(__file__).resolve().parent))  # Our files would hide the user's of the same names.
    with socket.socket(fileno=int(descriptor)) as channel, channel.makefile("rb") as messages:
        channel.set_inheritable(False)

        def answer(**fields: Any) -> None:
            channel.sendall(json.dumps(fields).encode() + b"\n")

        try:
            job = json.loads(messages.readline())
            import_sdk()
            built = build(job)
            description = describe(built, job)
            annotate(built.model, job)
            answer(value=description)
            export(built, job, json.loads(messages.readline()))
            answer(value=None)
        except Refusal as refusal:
            answer(refusal=str(refusal))
        except Exception as error:
            answer(error=f"{type(error).__name__}: {error}\n{traceback.format_exc()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
