"""The private functions of Inductor that `compiler.cures` replaces, each as its owner and its name."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .patches import all_patched
from .releases import essential

with essential():
    from torch._export.serde import serialize
    from torch._inductor import config, graph, index_propagation, ir, lowering, sizevars
    from torch._inductor.codegen import cpp
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
    from torch._inductor.fx_passes import joint_graph, post_grad, reinplace
    from torch._inductor.virtualized import OpsWrapper, V, ops
    from torch.fx.experimental import proxy_tensor
    from torch.utils._sympy.functions import FloorDiv, ModularIndexing
    from torchgen.aoti.fallback_ops import inductor_fallback_ops  # type: ignore[import-untyped]

Hook = tuple[Any, str]

DECOMPOSE: Hook = proxy_tensor, "maybe_handle_decomp"
"""(mode, operator, args, kwargs) gives the result of the operator's decomposition, or NotImplemented to keep it."""
NEEDS_ATEN: Hook = graph, "fallback_node_due_to_unsupported_type"
"""(node) says whether the library calls ATen for this node, whatever lowering it has."""
WRITE_ATEN_CALL: Hook = ir.FallbackKernel, "codegen"
"""(call, wrapper) writes the C++ of one such call."""
WRITE_INDEX_PUT: Hook = CppWrapperCpu, "_generate_index_put_fallback"
WRITE_SCATTER: Hook = CppWrapperCpu, "_generate_scatter_fallback"
WRITE_CALL_BY_NAME: Hook = CppWrapperCpu, "generate_fallback_kernel_with_runtime_lookup_aot"
"""(wrapper, ...) write the C++ of these calls, through `wrapper.writeline`."""
LIST_ARGUMENTS: Hook = serialize.GraphModuleSerializer, "serialize_inputs"
"""(self, operator, args, kwargs) describes a call by name for the runner."""
LOAD_PATTERNS: Hook = joint_graph, "lazy_init"
DROP_COPIES: Hook = post_grad, "remove_noop_ops"
WRITE_IN_PLACE: Hook = reinplace, "reinplace_inplaceable_ops_core"
"""(graph) turns operators that return a changed copy into ones that change their first argument."""
LOWER_WRITE: Hook = lowering, "mutate_to"
"""(target, source, ...) makes the loop that copies a source, which may not have been computed yet, into a target."""
CHOOSE_VECTOR_AXES: Hook = cpp.TilingSelect, "_select_tiling_indices"
"""(self, bodies, sizes, width) gives the one or two axes of a loop nest that are tiled."""
SPLIT_LOOP: Hook = cpp.CppScheduling, "try_loop_split"
"""(self, nodes) gives them with a loop whose index is divided by a number, as in `i // 9`, split into two loops."""
SUMS_IN_CASCADES: Hook = cpp.CppKernel, "need_use_acc_helper"
"""(self, kind, dtype, ...) says whether a reduction adds up partial results, which rounds less and costs more."""
WRITE_KERNEL: Hook = cpp.KernelGroup, "codegen_group"
"""(self, ...) gives the C++ of a kernel, in which each such sum has a variable of the type `CASCADE_TYPE`."""
CASCADE_TYPE = "CascadeSumHelper"
LOWER: Hook = graph.GraphLowering, "call_function"
"""(self, operator, args, kwargs) turns one call into loops."""
LOWER_CAST: Hook = lowering, "to_dtype"
"""(tensor, dtype, copy) gives the loop of a cast. `copy` is set for one that the graph makes, and not a promotion."""
NOTE_UNROUNDED: Hook = cpp.CppKernel, "cache_dtype_convert"
"""(self, ...) notes the float32 that a 16-bit value was rounded from, which then stands for that value."""
CAST_FORMULA: Hook = index_propagation.SymPyOps, "to_dtype"
"""(formula, dtype) casts a value that is known as a formula of the loop's indices, or gives NotImplemented."""
COMBINE_FORMULAS: Hook = index_propagation.IndexPropagation, "propagate_sympy"
"""(self, name, args, kwargs) computes with such formulas, and with constants, while the code is generated."""
COMPUTE_IF: Hook = cpp.CppVecOverrides, "masked"
"""(condition, body, other) writes the C++ of a vector that is `body()` where the condition holds, as in padding."""
COUNT_IN_LANES: Hook = cpp.CppVecKernel, "arange"
"""(self, start, step) writes the C++ of a vector whose lanes count from `start` by `step`."""
SIMPLIFY_REMAINDER: Hook = ModularIndexing, "eval"
"""(dividend, divisor, modulus) gives a simpler formula for the index `dividend // divisor % modulus`, or None."""
SMALLER_SIZE: Hook = sizevars.SizeVarAllocator, "evaluate_min"
"""(self, first, second) gives whichever is smaller. It raises TypeError if that depends on a free size."""
ORDER_STRIDES: Hook = ir, "get_stride_order"
"""(strides, ...) gives the rank of each stride, from 0 for the smallest."""
VARIANCE_IN_TWO_PASSES: Hook = lowering, "use_two_step_variance"
"""(tensor, ...) says whether its mean is a plain sum divided by the count. Otherwise it is Welford's running mean."""
MAKE_CONSTANT: Hook = OpsWrapper, "constant"
"""(self, value, dtype) gives a number inside a loop."""
WARN_OF_COMPLEX: Hook = lowering, "_warn_complex_not_supported"
WARN_OF_CALL_BY_NAME: Hook = ir.log, "warning"

_FIRST_DTYPES = "BYTE CHAR SHORT INT LONG HALF FLOAT DOUBLE COMPLEXHALF COMPLEXFLOAT COMPLEXDOUBLE BOOL"
_NUMBERS_IN_ATEN = {
    "as_scalar_type": {name: number for number, name in enumerate(_FIRST_DTYPES.split())} | {"BFLOAT16": 15},
    "as_layout": {"Strided": 0},
    "as_memory_format": {"ContiguousFormat": 0, "PreserveFormat": 1, "ChannelsLast": 2, "ChannelsLast3d": 3},
}


def may_have_negative_dividend(formula: Any) -> bool:
    return isinstance(formula, ModularIndexing) and not formula.args[0].is_nonnegative


def has_float_formula(operands: Sequence[Any]) -> bool:
    formulas = (each.value for each in operands if isinstance(each, index_propagation.IndexPropVar))
    return any(formula.dtype.is_floating_point for formula in formulas)


def divides_loops_evenly(nodes: Sequence[Any]) -> bool:
    """Whether each loop whose index is divided by a number has a multiple of that number as its length."""
    bodies = [node.node.get_default_sizes_body()[1] for node in nodes]
    return all(
        V.graph.sizevars.statically_known_multiple_of(body.var_ranges[quotient.args[0]], quotient.args[1])
        for body in bodies
        for index in body.indexing_exprs.values()
        for quotient in sympy.sympify(index).find(FloorDiv)
        if quotient.args[0] in body.iter_vars
    )


def has_free_number_of_terms(reduction: Any) -> bool:
    return bool(sympy.Mul(*reduction.call_ranges[reduction.reduction_depth :]).free_symbols)


def round_each_cast(original: Any, tensor: Any, dtype: torch.dtype, copy: bool = False, **keywords: Any) -> Any:
    """For `LOWER_CAST`. Torch 2.11 turns a cast to 16 bits into one to float32, unless its result is only stored."""
    cast = original(tensor, dtype, copy, **keywords)
    is_narrowed = copy and dtype in (torch.bfloat16, torch.float16) and tensor.get_dtype() != dtype
    if torch.__version__ >= "2.12" or not is_narrowed or not config.emulate_precision_casts:
        return cast
    rounding = lowering.make_pointwise(lambda x: ops.to_dtype(ops.to_dtype(x, dtype, use_compute_types=False), dtype))
    return rounding(cast)


def forget_unrounded(original: Any, *args: Any) -> None:
    """For `NOTE_UNROUNDED`, which heeds this option only from torch 2.13."""
    if not config.emulate_precision_casts:
        original(*args)


def as_usual_mask(value: Any) -> Any:
    """A vector of bools has a C++ type that depends on what was compared. This gives it the type that a load has."""
    if value.dtype != torch.bool or not value.is_vec:
        return value
    usual = V.kernel.cse.generate(V.kernel.compute, V.kernel._get_mask_cast(value, torch.float), dtype=torch.bool)
    usual.update_on_args("to_dtype", (value, torch.bool), {})
    return usual


def is_view_computed_from(source: Any, target: Any) -> bool:
    """For `LOWER_WRITE`."""
    is_view = isinstance(source, ir.TensorBox) and isinstance(source.data, ir.BaseView)
    return is_view and not {*target.get_read_names()}.isdisjoint(source.get_read_names())


def has_lowering(operator: Any) -> bool:
    return operator in lowering.lowerings


def has_c_function(operator: Any) -> bool:
    return str(operator) in inductor_fallback_ops


def always_calls_aten(operator: Any) -> bool:
    """Whether Inductor itself calls ATen for this operator. It then also knows which layouts the kernel needs."""
    return bool(getattr(lowering.lowerings.get(operator), "_is_fallback_handler", False))


def leave_to_aten(node: fx.Node) -> None:
    node.meta["should_fallback"] = True


def lay_out_as_in_eager(node: fx.Node) -> None:
    """Have the node's result stored, with its axes in eager's order, and not only computed where it is used."""
    node.meta["inductor_realize_to_strides"] = True


def is_known_to_be_dense(fake: Tensor) -> bool:
    """It puts no condition on a free size."""
    expected: Any = 1
    for axis in sorted(range(fake.dim()), key=lambda axis: _hint(fake.stride()[axis])):
        if not statically_known_true(fake.shape[axis] == 1):
            if not statically_known_true(fake.stride()[axis] == expected):
                return False
            expected *= fake.shape[axis]
    return True


def _hint(size: Any) -> Any:
    return size if isinstance(size, int) else size.node.hint or 0


def call_by_name(call: ir.FallbackKernel) -> None:
    """Have the runner look this operator up in the dispatcher, even though it has a function in the C interface."""
    call.use_runtime_dispatch = True


def as_the_runner_reads(described: list[Any]) -> list[Any]:
    """The arguments of a call by name. The runner of torch 2.11 would take a dtype for the one after it, and so on."""
    for item in described if torch.__version__ < "2.12" else ():
        if numbers := _NUMBERS_IN_ATEN.get(kind := str(item.arg.type)):
            item.arg = item.arg.create(**{kind: numbers[item.arg.value.name]})
    return described


def in_place_form(operator: Any) -> Any:
    """The operator that makes the same change to its first argument, or None."""
    found = reinplace.inplaceable_ops.get(operator)
    return found and found.inplace_op


def replaced(replacements: Mapping[Hook, Callable[..., Any]]) -> contextlib.AbstractContextManager[None]:
    """On this thread, each hook calls its replacement, with the original first."""
    return all_patched(replacements)
