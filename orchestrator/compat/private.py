"""Every private name of torch that the loading side relies on. It imports nothing that torch itself does not."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .releases import essential

with essential():
    # `torch.optim` deletes its attribute for this module.
    _optimizers = sys.modules["torch.optim.optimizer"]
    _guards: Any = torch._C._dynamo.guards
    autocast_is_on = torch._C._is_any_autocast_enabled
    without_function_modes = torch._C.DisableTorchFunction
    subclasses_are_asked = torch._C._is_torch_function_enabled
    without_autocast = torch._C._DisableAutocast
    forward_grad_is_on = torch._C._is_fwd_grad_enabled
    function_mode_count = torch._C._len_torch_function_stack
    Operator = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
    _aoti: Any = torch._C._aoti
    _TensorGuards = _guards.TensorGuards
    _CpuRunner = _aoti.AOTIModelContainerRunnerCpu
    _is_deterministic = torch._C._get_deterministic_algorithms
    _precision_of = torch._C._get_fp32_precision_getter
    _has_amx = torch.cpu._is_amx_tile_supported
    _dispatch_mode_count = torch._C._len_torch_dispatch_stack
    _dispatch_mode_at = torch._C._get_dispatch_stack_at
    _function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
    _is_in_transform = torch._C._are_functorch_transforms_active
    _is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", bool)  # It goes when TorchScript does.
    _no_torch_function = torch._C._disabled_torch_function_impl
    _make_wrapper = Tensor._make_wrapper_subclass
    _add_to_each = torch._foreach_add_
    _GLOBAL_STEP_HOOKS = (_optimizers._global_optimizer_pre_hooks, _optimizers._global_optimizer_post_hooks)
    # These are read anew each time. Asking for them here tells at once if one is gone.
    _ = forward_ad._current_level, Tensor._backward_hooks, Tensor._post_accumulate_grad_hooks  # type: ignore[misc]

BACKWARD_HOOK_TABLES = ("_backward_hooks", "_backward_pre_hooks")
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", *BACKWARD_HOOK_TABLES)
WEIGHT_TABLES = ("_parameters", "_buffers")
CHILD_TABLE = "_modules"
OWNED_TABLES = (*WEIGHT_TABLES, CHILD_TABLE)
DETECT_CAUSAL_MASK = (torch.nn.modules.transformer, "_detect_is_causal_mask")


def open_library(path: Path, device: torch.device) -> Callable[[list[Tensor]], list[Tensor]]:
    """The function in an AOTInductor library. It checks nothing: wrong inputs give wrong numbers or a signal."""
    if device.type == "cuda":
        runner = _aoti.AOTIModelContainerRunnerCuda(str(path), 1, str(device), str(path.parent))
    else:
        runner = _CpuRunner(bytes(path), 1)  # torch refuses a str that is not Unicode.
    run: Callable[[list[Tensor]], list[Tensor]] = runner.run  # On CUDA it takes the current stream at each call.
    return run


def is_about_the_compiler(error: BaseException) -> bool:
    """Whether this is Inductor's word that the C++ compiler does not work, or has failed."""
    errors = sys.modules.get("torch._inductor.exc")
    return bool(errors and isinstance(error, errors.InvalidCxxCompiler | errors.CppCompileError))


def is_autograds_refusal_to_fork(error: BaseException) -> bool:
    """Some builds of torch run no backward in a child whose parent has run one."""
    return isinstance(error, RuntimeError) and "autograd's threading" in str(error)


def tensor_guard(tensors: Sequence[Tensor], *, geometry: bool) -> Callable[..., bool]:
    """A check, in C++, that its arguments are like `tensors`, which must be distinct.

    It compares type, dtype, device, rank, `requires_grad` and dispatch keys, and with `geometry` sizes and strides.
    """
    free = [[None] * tensor.dim() for tensor in tensors]
    sizes = [list(tensor.shape) for tensor in tensors] if geometry else free
    strides = [list(tensor.stride()) for tensor in tensors] if geometry else free
    check: Callable[..., bool] = _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    return check


def modes() -> tuple[Any, ...]:
    """The settings of this thread that can change what a model computes. This runs on every call."""
    return (
        torch.is_grad_enabled(),
        autocast_is_on() and (torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")),
        torch.get_default_dtype(),
        _is_deterministic(),
        onednn_rounds_products(),
        function_mode_count() and (torch.get_default_device(), *foreign_modes()),
        _dispatch_mode_count(),
        _is_in_transform() or _is_jit_tracing(),
        forward_ad._current_level,
    )


def onednn_rounds_products() -> bool:
    """Whether oneDNN multiplies float32 in fewer bits, which it does on request and only on a CPU with AMX."""
    return _precision_of("mkldnn", "matmul") in ("bf16", "tf32") and _has_amx()


def foreign_modes() -> list[str]:
    """The active modes and transforms that change what torch calls do. `torch.device(...)` is not one."""
    stack = [*_function_modes()]
    stack += map(_dispatch_mode_at, range(_dispatch_mode_count()))
    names = [type(mode).__name__ for mode in stack if type(mode).__module__ != "torch.utils._device"]
    names += ["a torch.func transform"] * _is_in_transform()
    names += ["torch.jit.trace"] * _is_jit_tracing()
    return names + ["forward-mode differentiation"] * (forward_ad._current_level >= 0)


def has_step_hooks(optimizer: torch.optim.Optimizer, weights: Sequence[Tensor]) -> bool:
    on_weights = any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)
    return on_weights or any(
        (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks, *_GLOBAL_STEP_HOOKS)
    )


def awaits_gradient(tensor: Tensor) -> bool:
    return tensor.retains_grad or bool(tensor._backward_hooks)


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Otherwise a scheduler warns that the optimizer has not stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def add_one(counters: list[Tensor]) -> None:
    _add_to_each(counters, 1)


class Placeholder(Tensor):
    """A tensor with a shape and no data, which fails loudly if anything computes with it."""

    __torch_function__ = _no_torch_function  # type: ignore[assignment]

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return _make_wrapper(cls, shape, strides, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} was given one of Orchestrate's placeholders, which hold no data")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Placeholder({tuple(self.shape)})"
