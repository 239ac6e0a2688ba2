"""One Python function of tensors to one AOTInductor library."""

import contextlib
import operator
import shutil
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._inductor import codecache, compile_fx, config, cpp_builder, cpu_vec_isa
from torch._inductor.codegen import cpp
from torch._inductor.graph import GraphLowering

from ...cache import targets
from ...cache.store import Cache
from ...compat.patches import patched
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
_VECTOR_UNITS = {"x86-64-v3": cpu_vec_isa.VecAVX2, "x86-64-v4": cpu_vec_isa.VecAVX512, "aarch64": cpu_vec_isa.VecNEON}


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


def build_library(
    function: Function, inputs: Sequence[Tensor], storages: Sequence[Hashable], site: Site, path: Path
) -> str:
    """Build `function` for fake `inputs` into `path`, and name the route taken: "lean" or "stock".

    `storages` labels the outputs: two may share memory only if their labels are equal, and one may share an input's
    only if its label is that input's index.
    """
    cpu = targets.split(site.target)[0]
    routes = ["stock"]
    with site.cache.scratch() as work, contextlib.ExitStack() as stack:

        def compile_cpp(stock: Any, graph: Any, wrapper: str, kernels: str, calls: str | None, **kwargs: Any) -> Any:
            if calls:  # Operators without a C shim are looked up here, by the runner.
                path.with_suffix(".json").write_text(calls)
            if not graph.constants:
                try:
                    library = lean.build(site.cache, cpu, wrapper, kernels, len(storages), work)
                except CompileError as error:
                    logger.info("taking the stock route, as the lean one failed: %s", error)
                else:
                    routes.append("lean")
                    return str(library)
            return stock(graph, wrapper, kernels, calls, **kwargs)

        def post_pass(graph: fx.Graph) -> None:
            for rewrite in site.post_passes:
                rewrite(graph)
            _separate_outputs(graph, storages)

        options = _OPTIONS | _checked(site.options) | dict(site.settings) | stack.enter_context(_built_for(cpu))
        options["aot_inductor.output_path"] = str(work / "stock.so")
        options["aot_inductor.embed_kernel_binary"] = site.device.type == "cuda"  # Otherwise they stay in `work`.
        options["post_grad_custom_post_pass"] = post_pass
        if lean.can_build(cpu, site.device):
            stack.enter_context(patched(codecache.AotCodeCompiler, "compile", compile_cpp))
            stack.enter_context(patched(cpp.CppKernel, "decide_parallel_depth", _small_loops_stay_serial))
            stack.enter_context(patched(GraphLowering, "decide_layout_opt", _channels_last_if_it_pays))
        stack.enter_context(warnings.catch_warnings(action="ignore", category=FutureWarning))
        built = compile_fx.compile_fx_aot(as_module(function, inputs, len(storages)), [*inputs], config_patches=options)
        shutil.move(str(built), path)
        for calls in work.glob("*.wrapper.json"):
            shutil.move(calls, path.with_suffix(".json"))
    return routes[-1]


def as_module(function: Function, inputs: Sequence[Tensor], output_count: int) -> fx.GraphModule:
    """Inductor traces its argument again, so one node that calls `function` will do, and saves a trace."""
    graph = fx.Graph()
    placeholders = [graph.placeholder(f"input{index}") for index in range(len(inputs))]
    for placeholder, tensor in zip(placeholders, inputs, strict=True):
        placeholder.meta["val"] = tensor
    outputs = graph.call_function(function, (*placeholders,))
    graph.output(tuple(graph.call_function(operator.getitem, (outputs, index)) for index in range(output_count)))
    return fx.GraphModule({}, graph)


def preload() -> None:
    """Inductor imports these as it goes."""
    import torch._inductor.codegen.cpp_wrapper_cpu
    import torch._inductor.fx_passes.mkldnn_fusion
    import torch.export._unlift  # noqa: F401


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
    known = config.get_config_copy() if options else {}
    for name in options:
        if name in _FIXED or name not in known:
            raise UsageError(f"options names {name!r}, which is {'fixed' if name in known else 'no Inductor option'}")
    return options


@contextlib.contextmanager
def _built_for(cpu: str) -> Iterator[dict[str, Any]]:
    """Options that aim at `cpu`. Left alone, Inductor spends seconds probing this machine, and aims at that."""
    unit = _VECTOR_UNITS.get(cpu)
    usable = [type(unit.__name__, (unit,), {"__bool__": lambda self: True})()] if unit else []

    def flags(original: Any, *args: Any, **kwargs: Any) -> Any:
        compiling, linking = original(*args, **kwargs)
        march = "march=armv8-a" if cpu == "aarch64" else f"march={cpu}"
        return [march if flag.startswith("march=") else flag for flag in compiling], linking

    with (
        patched(cpu_vec_isa, "valid_vec_isa_list", lambda probe: usable),
        patched(cpp_builder, "_get_optimization_cflags", flags),  # torch 2.11 has no option for this.
    ):
        yield {"cpp.cxx": (toolchain.compiler(),), "cpp.simdlen": usable[0].bit_width() if usable else 1}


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
