"""The patches of Inductor's code generation that make the lean route. A build can do without all of them."""

import contextlib
import functools
import pkgutil
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from . import releases
from .patches import all_patched

with releases.essential():
    from torch._inductor import config, ir

_COMPILE = "torch._inductor.codecache:AotCodeCompiler.compile"
_PARALLEL_DEPTH = "torch._inductor.codegen.cpp:CppKernel.decide_parallel_depth"
_LAYOUT = "torch._inductor.graph:GraphLowering.decide_layout_opt"
_COMBINE = "torch._inductor.codegen.cpp:CppVecKernel.reduction_combine_vec"
_SIDE_BY_SIDE = "torch._inductor.codegen.cpp:CppScheduling.can_fuse_horizontal"
_CHECK_STRIDES = "torch._inductor.ir:ExternKernel.codegen_size_asserts"
_PRODUCT = re.compile(r"(tmp\d+) \* (tmp\d+)")


def obstacle() -> str | None:
    """Why this torch cannot take the lean route, if it cannot."""
    if not releases.is_known():
        return f"Orchestrate knows {releases.known_releases()}, and this is {releases.version()}"
    for name in (_COMPILE, _PARALLEL_DEPTH, _LAYOUT, _COMBINE, _SIDE_BY_SIDE):
        try:
            pkgutil.resolve_name(name)
        except ImportError, AttributeError:
            return f"torch {releases.version()} has no {name.replace(':', '.')}"
    return None


@contextlib.contextmanager
def lean_route() -> Iterator[list[Any]]:
    """A build in here compiles no C++. It fills the list with the wrapper's source, the kernels' source, any JSON that
    lists the operators without a C shim, and whether the library has constants of its own."""
    generated: list[Any] = []
    replacements: dict[str, Callable[..., Any]] = {
        _COMPILE: functools.partial(_keep_source, generated),
        _PARALLEL_DEPTH: _small_loops_stay_serial,
        _LAYOUT: _channels_last_if_it_pays,
        _COMBINE: _fused_multiply_add,
        _SIDE_BY_SIDE: _one_tile_to_a_loop,
    }
    if torch.__version__ < "2.13":
        replacements[_CHECK_STRIDES] = _lay_out_as_traced
    with all_patched({_owner_and_name(path): replacement for path, replacement in replacements.items()}):
        yield generated


def _owner_and_name(path: str) -> tuple[Any, str]:
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(owner), name


def _keep_source(
    generated: list[Any], stock: Any, graph: Any, wrapper: str, kernels: str, calls: str | None, **kwargs: Any
) -> str:
    generated += wrapper, kernels, calls, bool(graph.constants)
    return str(config.aot_inductor.output_path)


def _lay_out_as_traced(check: Any, result: Any, wrapper: Any) -> None:
    """Before torch 2.13 the C++ has no check of the strides of ATen's results, which is where tensors.h mends them."""
    if not isinstance(result, ir.MultiOutput) or not isinstance(result.inputs[0], ir.FallbackKernel):
        return
    operator: Any = result.inputs[0].op_overload
    if operator.namespace == "aten" and torch.Tag.inplace_view not in operator.tags:
        sizes, strides = map(wrapper.codegen_shape_tuple, (result.get_size(), result.get_stride()))
        wrapper.writeline(f"lay_out({result.get_name()}, {sizes}, {strides});")


def _small_loops_stay_serial(decide: Any, kernel: Any, *args: Any) -> Any:
    """`dynamic_threads` shares out every loop, which costs microseconds even where there is no work to share."""
    is_free = any(getattr(size, "free_symbols", None) for size in kernel.call_ranges)
    with config.patch({"cpp.dynamic_threads": is_free and config.cpp.dynamic_threads}):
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


def _fused_multiply_add(
    combine: Any, kernel: Any, kind: str, total: Any, next_value: Any, *args: Any, **more: Any
) -> Any:
    """A sum of products takes one instruction for each, as in a library's product. All else rounds as it is written."""
    plain = combine(kernel, kind, total, next_value, *args, **more)
    if plain == f"{total} + {next_value}" and getattr(next_value, "dtype", None) == torch.float32:
        for expression, result in kernel.cse._cache.items():
            if result is next_value and (factors := _PRODUCT.fullmatch(str(expression))):
                return f"at::vec::fmadd({factors[1]}, {factors[2]}, {total})"
    return plain


def _one_tile_to_a_loop(can_fuse: Any, scheduling: Any, first: Any, second: Any) -> bool:
    """The sums that one `cat` joins fill the registers, so those of two products must not share a loop."""
    joined = {_joined_into(node) for node in (*first.get_nodes(), *second.get_nodes())}
    return len(joined) == 1 and bool(can_fuse(scheduling, first, second))


def _joined_into(node: Any) -> str | None:
    layout = getattr(node.node, "layout", None)
    return layout.view.get_name() if node.is_reduction() and isinstance(layout, ir.NonOwningLayout) else None
