"""One measurement in a fresh process: `python -m scripts.benchmark.trial FUNCTION JSON`.

The clock starts with torch imported and the model built, and covers any import that the way under test needs. Every
result is checked against eager, after the clock has stopped.
"""

import copy
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import libraries, models, turns
from .turns import timed

Result = dict[str, float]
Run = Callable[..., Any]


def infer(model: str, way: str, length: int | None = None, together: bool = False) -> Result:
    """`ready` is the time until it can be called, and `first` until its first result."""
    module, args, kwargs = getattr(models, model)(*[length] if length else [])
    torch.set_grad_enabled(False)
    if together:
        print("built", flush=True)
        sys.stdin.readline()
    start = time.perf_counter()
    run = _WAYS[way](module, args, kwargs, Path(f"{model}-{length}"))
    ready = time.perf_counter() - start
    output = run(*args, **kwargs)
    result = {"ready": ready, "first": time.perf_counter() - start, **_memory()}
    if way in ("torch.compile", "mega-cache"):  # These get ready inside their first call.
        result["ready"] = result["first"] - min(timed(lambda: run(*args, **kwargs)) for _ in range(2))
    models.check(output, module(*args, **kwargs))
    if way == "torch.compile" and (artifacts := torch.compiler.save_cache_artifacts()):
        Path(f"{model}-{length}.mega").write_bytes(artifacts[0])
    if way == "orchestrate" and not Path(f"{model}-{length}.export").exists() and not together:
        run.export(f"{model}-{length}.export")  # type: ignore[attr-defined]
    return result


def guards(model: str) -> Result:
    """Whole calls, and the time that those same calls spend inside the bare library."""
    import orchestrator

    module, args, kwargs = getattr(models, model)()
    torch.set_grad_enabled(False)
    fast = orchestrator.compile(module)
    models.check(fast(*args, **kwargs), module(*args, **kwargs))
    (binding,) = fast._engine.bindings()
    library, inside = binding.executable._libraries["forward"], []

    def timed_library(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        start = time.perf_counter()
        results: list[torch.Tensor] = library(tensors)
        inside.append(time.perf_counter() - start)
        return results

    binding.executable._libraries["forward"] = timed_library
    whole = [timed(lambda: fast(*args, **kwargs)) for _ in range(40)]
    around = statistics.median(outer - inner for outer, inner in zip(whole, inside, strict=True))
    return {"guarded": statistics.median(inside) + around, "bare": statistics.median(inside)}


def lookup() -> Result:
    """A hit by a new compiled module, in a process that has had one."""
    import orchestrator

    module, args, _ = models.tiny()
    torch.set_grad_enabled(False)
    models.check(orchestrator.compile(module)(*args), module(*args))
    return {"lookup": _median_time(lambda: orchestrator.compile(module, on_miss="error").prepare(*args))}


def first_call(model: str, way: str) -> Result:
    """For a split model, which cannot get ready without running."""
    module, _, inputs = getattr(models, model)()
    torch.set_grad_enabled(False)
    start = time.perf_counter()
    output = turns.compiled({"orchestrate": "ours"}.get(way, way), module)(**inputs)
    result = {"first": time.perf_counter() - start}
    models.check(output, module(**inputs))
    return result


def train(model: str, way: str) -> Result:
    """`first` is the time to the end of the first step."""
    module, args, kwargs = getattr(models, model)()
    twin, optimizer = copy.deepcopy(module), torch.optim.AdamW(module.parameters(), 1e-5)
    start = time.perf_counter()
    output = models.training_step(_WAYS[way](module, args, kwargs, Path()), optimizer)(*args, **kwargs)
    result = {"first": time.perf_counter() - start}
    models.check(output, twin(*args, **kwargs))
    return result


def generate(model: str, way: str) -> Result:
    """`first` is the time to the first token."""
    module: Any = models.pretrained("AutoModelForCausalLM", models.DECODERS[model])
    prompt = models.tokens(1, 16) | {"do_sample": False, "pad_token_id": 0, "max_new_tokens": 1}
    start = time.perf_counter()
    generator = module
    if way == "orchestrate":
        import orchestrator

        generator = orchestrator.compile(module)
    elif way == "torch.compile":
        module.forward = torch.compile(module.forward, dynamic=True)
    found = generator.generate(**prompt)
    result = {"first": time.perf_counter() - start}
    vars(module).pop("forward", None)
    assert found.tolist() == module.generate(**prompt).tolist()
    return result


def build_all(lengths: list[int], seeds: list[int]) -> Result:
    """What `orchestrate compile` cannot avoid."""
    return {"models": len([models.tiny(length, seed) for length in lengths for seed in seeds])}


def _orchestrate(module: nn.Module, args: Any, kwargs: Any, stem: Path) -> Run:
    import orchestrator

    fast = orchestrator.compile(module)
    fast.prepare(*args, **kwargs)
    return fast


def _export(module: nn.Module, args: Any, kwargs: Any, stem: Path) -> Run:
    import orchestrator

    return orchestrator.load(f"{stem}.export")


def _mega_cache(module: nn.Module, args: Any, kwargs: Any, stem: Path) -> Run:
    torch.compiler.load_cache_artifacts(Path(f"{stem}.mega").read_bytes())
    return torch.compile(module)


def _aoti(module: nn.Module, args: Any, kwargs: Any, stem: Path) -> Run:
    import torch._inductor

    if not Path(package := f"{stem}.pt2").exists():
        torch._inductor.aoti_compile_and_package(torch.export.export(module, args, kwargs), package_path=package)
    return torch._inductor.aoti_load_package(package)


def _precompile(module: nn.Module, args: Any, kwargs: Any, stem: Path) -> Run:
    precompile, code, cache = vars(torch.compiler)["precompile"], Path(f"{stem}.code"), Path(f"{stem}.cache")
    names = [name for name, value in kwargs.items() if isinstance(value, torch.Tensor)]
    if not code.exists():

        def call(module: nn.Module, *tensors: torch.Tensor) -> torch.Tensor:
            return models.first(
                module(*tensors[: len(args)], **kwargs | dict(zip(names, tensors[len(args) :], strict=True)))
            )

        text, content = precompile(call, module, *args, *map(kwargs.get, names))
        code.write_text(text)
        cache.write_bytes(content)
    loaded = precompile.load(code.read_text(), cache.read_bytes())
    return lambda *args, **kwargs: loaded(module, *args, *map(kwargs.get, names))


_WAYS: dict[str, Callable[[nn.Module, Any, Any, Path], Run]] = {
    "eager": lambda module, *_: module,
    "orchestrate": _orchestrate,
    "export": _export,
    "torch.compile": lambda module, *_: torch.compile(module),
    "mega-cache": _mega_cache,
    "aoti": _aoti,
    "precompile": _precompile,
}


def _memory() -> Result:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return {"memory": resident / 1e6, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6}


def _median_time(call: Callable[[], Any]) -> float:
    """Of at least ten calls, and a second's worth."""
    times, end = [], time.perf_counter() + 1
    while len(times) < 10 or time.perf_counter() < end:
        times.append(timed(call))
    return statistics.median(times)


if __name__ == "__main__":
    _trials = {"fetch": models.fetch} | vars(libraries) | vars(turns) | globals()
    print(json.dumps(_trials[sys.argv[1]](**json.loads(sys.argv[2]))))
