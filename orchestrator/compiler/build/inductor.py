"""One Python function of tensors to one AOTInductor library."""

import contextlib
import operator
import shutil
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...cache import targets
from ...cache.store import Cache
from ...compat import codegen, inductor
from ...errors import CompileError, UsageError
from ...timing.log import logger
from . import lean, toolchain

Function = Callable[..., Sequence[Tensor]]

# Draw what the plain model draws, and round to 16 bits where it does.
AS_IN_EAGER = {"fallback_random": True, "emulate_precision_casts": True}
_OPTIONS = {
    # Otherwise a reduction crashes with more threads than the builder had, and a builder with one makes serial code.
    "cpp.dynamic_threads": True,
    # This count only decides which loops are worth sharing out, so that the builder's own does not.
    "cpp.threads": 16,
    **AS_IN_EAGER,
    "compile_threads": 1,
    "freezing": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
}
# What an entry relies on cannot be an option.
_FIXED = (
    "cpp.dynamic_threads",
    "cpp.march",
    "cpp.simdlen",
    "freezing",
    "aot_inductor.output_path",
    "aot_inductor.package",
)


class Site(NamedTuple):
    """Where and for what to build."""

    cache: Cache
    target: str
    device: torch.device
    options: dict[str, Any]
    """The user's Inductor options."""
    settings: Mapping[str, Any] = {}
    """Inductor options that win over both our defaults and the user's."""
    post_passes: Sequence[Callable[[fx.Graph], None]] = ()
    """Each rewrites, in place, the functional graph that Inductor is about to lower."""
    headers_from: Cache | None = None
    """The user's cache, if `cache` is only a temporary one in its place. Precompiled headers outlive that."""


def build_library(
    function: Function, inputs: Sequence[Tensor], storages: Sequence[Hashable], site: Site, path: Path
) -> str:
    """Build `function` for fake `inputs` into `path`, and name the route taken: "lean" or "stock".

    `storages` labels the outputs: two may share memory only if their labels are equal, and one may share an input's
    only if its label is that input's index.
    """
    cpu = targets.split(site.target)[0]
    routes = ["stock"]
    with site.cache.scratch() as work:

        def compile_cpp(wrapper: str, kernels: str, calls: str | None, has_constants: bool) -> str | None:
            if calls:  # The runner looks up in this file the operators that have no C shim.
                path.with_suffix(".json").write_text(calls, encoding="utf-8")
            if has_constants:  # Only the stock interface can load them.
                return None
            try:
                source = lean.Source(wrapper, kernels, calls)
                library = lean.build(site.headers_from or site.cache, cpu, source, len(storages), work)
            except CompileError as error:
                logger.info("taking the stock route, as the lean one failed: %s", error)
                return None
            routes.append("lean")
            return str(library)

        shutil.move(_compile(function, inputs, storages, site, work, compile_cpp), path)
        for calls in work.glob("*.wrapper.json"):
            shutil.move(calls, path.with_suffix(".json"))
    return routes[-1]


def generate(function: Function, inputs: Sequence[Tensor], storages: Sequence[Hashable], site: Site) -> lean.Source:
    """The C++ that `build_library` would compile, at a site where it takes the lean route."""
    sources: list[lean.Source | None] = []
    with site.cache.scratch() as work:

        def keep(wrapper: str, kernels: str, calls: str | None, has_constants: bool) -> str:
            sources.append(None if has_constants else lean.Source(wrapper, kernels, calls))
            return str(work / "unbuilt.so")

        _compile(function, inputs, storages, site, work, keep)
    if not sources[0]:
        raise CompileError("the code holds constants, which only the stock route can load")
    return sources[0]


def _compile(
    function: Function,
    inputs: Sequence[Tensor],
    storages: Sequence[Hashable],
    site: Site,
    work: Path,
    compile_cpp: codegen.CompileCpp,
) -> Path:
    def post_pass(graph: fx.Graph) -> None:
        for rewrite in site.post_passes:
            rewrite(graph)
        _separate_outputs(graph, storages)

    cpu = targets.split(site.target)[0]
    with contextlib.ExitStack() as stack:
        options = _OPTIONS | _checked(site.options) | dict(site.settings)
        options |= stack.enter_context(inductor.aimed_at(cpu, toolchain.compiler()))
        options["aot_inductor.output_path"] = str(work / "stock.so")
        options["aot_inductor.embed_kernel_binary"] = site.device.type == "cuda"  # Otherwise they stay in `work`.
        options["post_grad_custom_post_pass"] = post_pass
        if lean.can_build(cpu, site.device):
            stack.enter_context(codegen.lean_route(compile_cpp))
        return inductor.compile_library(as_module(function, inputs, len(storages)), inputs, options)


def as_module(function: Function, inputs: Sequence[Tensor], output_count: int) -> fx.GraphModule:
    """Inductor traces its argument again, so one node that calls `function` will do, and saves a trace."""
    graph = fx.Graph()
    placeholders = [graph.placeholder(f"input{index}") for index in range(len(inputs))]
    for placeholder, tensor in zip(placeholders, inputs, strict=True):
        placeholder.meta["val"] = tensor
    outputs = graph.call_function(function, (*placeholders,))
    graph.output(tuple(graph.call_function(operator.getitem, (outputs, index)) for index in range(output_count)))
    return fx.GraphModule({}, graph)


def memory_root(node: fx.Node) -> fx.Node:
    """The node that owns the memory of which `node` is a view."""
    while node.op == "call_function":
        source: Any = node.args[0] if node.args else None
        viewer = source if node.target is operator.getitem else node
        if not getattr(viewer.target, "is_view", False) and viewer.target is not torch.ops.aten._unsafe_view.default:
            break
        node = source
    return node


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    known = inductor.option_names() if options else set()
    for name in options:
        if name in _FIXED or name not in known:
            raise UsageError(f"options names {name!r}, which is {'fixed' if name in known else 'no Inductor option'}")
    return options


def _separate_outputs(graph: fx.Graph, storages: Sequence[Hashable]) -> None:
    """Inductor drops `x * 1`, and would then hand out an input's or a weight's own memory."""
    labels: dict[fx.Node, Hashable] = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    output = graph.output_node()
    results: list[Any] = [*output.args[0]]  # type: ignore[misc]
    for position, (node, label) in enumerate(zip(results, storages, strict=True)):
        if labels.setdefault(memory_root(node), label) != label:
            with graph.inserting_before(output):
                results[position] = graph.call_function(torch.ops.aten.clone.default, (node,))
            with node.meta["val"].fake_mode:
                results[position].meta["val"] = node.meta["val"].clone()
    output.args = (tuple(results),)
