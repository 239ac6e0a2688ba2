"""The operators for which Inductor may generate code. The library calls ATen's own kernel for all others.

Generated code is another implementation of an operator, and it often parts from eager at ties, NaN, tiny or huge
values, or in narrow integers. One sample does not show that. So an operator is listed only if real models gain by its
being fused with its neighbours, and `scripts/sweep` finds it right on awkward values.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...compat import tracing


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These only make, view or copy tensors. A library cannot do without them, since they decide its layouts.
STRUCTURE = _names("""
    _reshape_alias _unsafe_view as_strided_scatter clone copy detach diagonal_scatter empty empty_like empty_permuted
    empty_strided fill full full_like lift lift_fresh_copy new_empty new_empty_strided new_full new_ones new_zeros ones
    ones_like resize resize_as scalar_tensor select_scatter set slice_scatter unsafe_split unsafe_split_with_sizes zero
    zeros zeros_like
    alias_copy as_strided_copy detach_copy diagonal_copy expand_copy narrow_copy permute_copy select_copy slice_copy
    split_copy split_with_sizes_copy squeeze_copy t_copy transpose_copy unbind_copy unfold_copy unsqueeze_copy view_copy
    _assert_scalar _assert_tensor_metadata _local_scalar_dense sym_numel sym_size sym_storage_offset sym_stride
""")

# These move values and compute none, so any real dtype will do.
MOVES = _names("""
    _to_copy _unsafe_index _unsafe_masked_index cat constant_pad_nd embedding flip gather index index_copy index_put
    index_select masked_fill pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d repeat replication_pad1d
    replication_pad2d roll scatter select_backward slice_backward stack tril triu where
""")

# These have one right result, which IEEE 754 or two's complement fixes.
EXACT = _names("""
    abs add all amax amin any arange bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp clamp_max clamp_min eq
    floor ge gt hardtanh isinf isnan isneginf le logical_and logical_not logical_or lt maximum minimum
    mul ne neg relu rsub sub sum threshold_backward trunc
""")

# These are trusted on floating-point tensors only.
FLOATING = _names("""
    cos div exp log pow reciprocal rsqrt sigmoid sin sqrt tanh
    gelu hardsigmoid hardswish leaky_relu silu
    gelu_backward hardsigmoid_backward leaky_relu_backward sigmoid_backward silu_backward
    tanh_backward native_dropout_backward
    _log_softmax _safe_softmax _softmax _log_softmax_backward_data _softmax_backward_data
    _batch_norm_no_update _batch_norm_with_update_functional _fused_rms_norm _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training native_batch_norm native_group_norm
    native_layer_norm
    _fused_rms_norm_backward batch_norm_backward native_batch_norm_backward native_group_norm_backward
    native_layer_norm_backward
    linalg_vector_norm mean var_mean
    mse_loss mse_loss_backward nll_loss_backward nll_loss_forward
""")

# Inductor calls ATen for these as well, but into memory and layouts that it has planned.
PRODUCTS = _names("addmm baddbmm bmm convolution mkldnn_rnn_layer mm")
# These draw with ATen's kernels too.
DRAWS = _names("bernoulli native_dropout rand randn")

_FLOATS = {torch.float32, torch.float64, torch.bfloat16, torch.float16}
_WIDE = {*_FLOATS, torch.int64, torch.int32, torch.bool}


def name_of(operator: Any) -> str:
    """Without the overload, and without the underscore of an in-place form."""
    name: str = operator.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


def is_structure(operator: Any, args: Sequence[Any]) -> bool:
    if operator is torch.ops.aten.copy.default and isinstance(args[1], Tensor):
        return _is_safe_cast(args[1].dtype, args[0].dtype)
    return bool(operator.is_view) or name_of(operator) in STRUCTURE


def is_trusted(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether generated code is right for this call of an ATen operator, on fake tensors."""
    name = name_of(operator)
    dtypes = {value.dtype for value in tracing.tree_leaves((args, kwargs)) if isinstance(value, Tensor)}
    if is_structure(operator, args):
        return True
    if any(dtype.is_complex for dtype in dtypes) or any(isinstance(value, complex) for value in args):
        return False
    if name == "_to_copy":
        return _is_safe_cast(args[0].dtype, kwargs.get("dtype") or args[0].dtype)
    if name == "index_put" and named_arguments(operator, args, kwargs).get("accumulate"):
        return False
    if name == "scatter" and tracing.schema_of(operator).overload_name != "value":
        return False  # Where an index is repeated, the threads of generated code would race for its place.
    if name in MOVES:
        return True
    if not dtypes | {kwargs.get("dtype") or torch.bool} <= _WIDE:
        return False
    if kwargs.get("dtype") and not all(_is_safe_cast(dtype, kwargs["dtype"]) for dtype in dtypes):
        return False
    if name == "sum" and kwargs.get("dtype") == torch.bool:
        return False  # Its generated code does not compile.
    if name == "add" and dtypes == {torch.bool} and kwargs.get("alpha", 1) != 1:
        return False  # Its generated code stores integers, past the end of the result.
    if name == "threshold_backward":  # Generated code would round any other threshold to the tensor's dtype.
        return bool(args[2] == 0)
    if name == "div":
        return not kwargs.get("rounding_mode")
    if name == "pow":
        roots = () if torch.float16 in dtypes else (0.5,)  # There ATen takes no root, which shows at -inf.
        return dtypes <= _FLOATS and isinstance(args[1], (int, float)) and args[1] in (1, 2, 3, -1, -2, *roots)
    if name == "linalg_vector_norm":
        return named_arguments(operator, args, kwargs).get("ord") in (None, 2)
    if name == "var_mean":
        return kwargs.get("correction") == 0
    return name in EXACT or (name in FLOATING and bool(dtypes & _FLOATS))


def is_right_as_used(node: fx.Node) -> bool:
    """Whether generated code for a floating-point operator that is not listed is wrong only in what goes unused."""
    aten = torch.ops.aten
    if node.target is aten.max_pool2d_with_indices.default:  # Over a window of -inf, an index points into the padding.
        return not any(user.args[1] == 1 and user.users for user in node.users)
    if node.target is aten.erf.default:  # It is off by 1e-7, which ruins a tiny result but not GELU's `erf + 1`.
        return all(user.target is aten.add.Tensor and 1 in user.args for user in node.users)
    return False


def _is_safe_cast(source: torch.dtype, target: torch.dtype) -> bool:
    """Generated code wraps or saturates otherwise than ATen where a value does not fit into an integer."""
    if source == target or target in _FLOATS or target == torch.bool:
        return source in _WIDE or source in (target, torch.uint8, torch.int8)
    return target in _WIDE and source in (torch.bool, torch.int32, torch.int64)


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in tracing.schema_of(operator).arguments), args, strict=False)) | kwargs
