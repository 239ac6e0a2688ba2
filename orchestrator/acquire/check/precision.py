"""Computing a reference in wider floats: to see how much eager rounds, or because that is many times quicker."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...compat.operators import DispatchMode
from ...compiler.graph import Graph, all_inputs

aten = torch.ops.aten
TO_32_BITS = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
TO_64_BITS = {torch.float32: torch.float64, torch.complex64: torch.complex128}

# Each has the position of its activations. In inference mode the composite operators arrive whole.
_PRODUCTS = {aten.addmm: 1, aten.baddbmm: 1} | dict.fromkeys((aten.mm, aten.bmm, aten.linear, aten.matmul), 0)
_PRODUCTS |= dict.fromkeys((aten.convolution, aten.convolution_backward, aten.conv1d, aten.conv2d, aten.conv3d), 0)
_ROWS_TO_WIDEN = 8
"""With fewer rows, copying a weight takes longer than the slow product."""


def has_16_bits(graph: Graph) -> bool:
    dtypes = {item.dtype for item in all_inputs(graph)}
    dtypes |= {operation.kwargs["dtype"]["torch"] for operation in graph.operations if operation.kwargs.get("dtype")}
    return not dtypes.isdisjoint({"float16", "bfloat16"})


def converted(value: Any, dtypes: Mapping[torch.dtype, torch.dtype]) -> Any:
    """An operator's arguments or results, with each tensor and dtype replaced as `dtypes` says."""
    if isinstance(value, (list, tuple)):
        return (tuple if isinstance(value, tuple) else list)(converted(item, dtypes) for item in value)
    if isinstance(value, Tensor):
        return value.to(dtypes.get(value.dtype, value.dtype))
    return dtypes.get(value, value) if isinstance(value, torch.dtype) else value


def narrow_dtype_of_product(operator: Any, args: list[Any]) -> torch.dtype | None:
    """The dtype of a product's 16-bit operand. None if it has none, or if the operator is no product."""
    operands = args if operator.overloadpacket in _PRODUCTS else ()
    return next((item.dtype for item in operands if isinstance(item, Tensor) and item.dtype in TO_32_BITS), None)


def quick_products(graph: Graph, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Below AVX-512, torch multiplies 16-bit matrices in plain loops, which would make the check outlast the build."""
    is_slow = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() != "AVX512" and has_16_bits(graph)
    return _ProductsInFloat32() if is_slow else contextlib.nullcontext()  # type: ignore[no-untyped-call]


class _ProductsInFloat32(DispatchMode):
    """ATen's loops also sum in float32 and round once, so only the order of the terms differs."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _PRODUCTS and func is func.overloadpacket.default:
            activations = args[_PRODUCTS[func.overloadpacket]]
            dtype = activations.dtype
            is_uniform = all(item.dtype == dtype for item in args if isinstance(item, Tensor))
            if is_uniform and dtype in TO_32_BITS and activations.shape[:-1].numel() >= _ROWS_TO_WIDEN:
                return converted(func(*converted(args, TO_32_BITS), **(kwargs or {})), {torch.float32: dtype})
        return func(*args, **(kwargs or {}))
