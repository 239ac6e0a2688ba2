"""The patches of Inductor's code generation that make the lean route. A build can do without all of them."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from . import releases
from .patches import patched

with releases.essential():
    from torch._inductor import config

CompileCpp = Callable[[str, str, str | None, bool], str | None]
"""Is given the wrapper's source, the kernels' source, the JSON that lists the operators without a C shim, and whether
the library has constants of its own. It returns a library's path, or None to let AOTInductor build one."""

_COMPILE = "torch._inductor.codecache:AotCodeCompiler.compile"
_PARALLEL_DEPTH = "torch._inductor.codegen.cpp:CppKernel.decide_parallel_depth"
_LAYOUT = "torch._inductor.graph:GraphLowering.decide_layout_opt"


def obstacle() -> str | None:
    """Why this torch cannot take the lean route, if it cannot."""
    if not releases.is_known():
        return f"Orchestrate knows {releases.known_releases()}, and this is {releases.version()}"
    for name in (_COMPILE, _PARALLEL_DEPTH, _LAYOUT):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return f"torch {releases.version()} has no {name.replace(':', '.')}"
    return None


@contextlib.contextmanager
def lean_route(compile_cpp: CompileCpp) -> Iterator[None]:
    replacements: dict[str, Callable[..., Any]] = {
        _COMPILE: functools.partial(_compile, compile_cpp),
        _PARALLEL_DEPTH: _small_loops_stay_serial,
        _LAYOUT: _channels_last_if_it_pays,
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            owner, _, method = name.rpartition(".")
            stack.enter_context(patched(pkgutil.resolve_name(owner), method, replacement))
        yield


def _compile(
    compile_cpp: CompileCpp, stock: Any, graph: Any, wrapper: str, kernels: str, calls: str | None, **kwargs: Any
) -> Any:
    return compile_cpp(wrapper, kernels, calls, bool(graph.constants)) or stock(
        graph, wrapper, kernels, calls, **kwargs
    )


def _small_loops_stay_serial(decide: Any, kernel: Any, *args: Any) -> Any:
    """`dynamic_threads` shares out every loop, which costs microseconds even where there is no work to share."""
    is_free = any(getattr(size, "free_symbols", None) for size in kernel.call_ranges)
    with config.patch({"cpp.dynamic_threads": is_free}):
        return decide(kernel, *args)


def _channels_last_if_it_pays(decide: Any, module: fx.GraphModule, **kwargs: Any) -> bool:
    """Weights are inputs, so each call reorders them. ResNet-50 loses 35% by that at batch 1, and gains 35% at 8."""
    reordered = produced = 0
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default):
        weight, size = node.args[1].meta["val"], node.meta["val"].numel()
        reordered += (
            0 if weight.dim() != 4 or weight.is_contiguous(memory_format=torch.channels_last) else weight.numel()
        )
        produced += size if isinstance(size, int) else size.node.hint
    return bool(produced >= 2 * reordered and decide(module, **kwargs))
