"""What we know of torch's and transformers' insides: which of their code and natives a forward may use unseen."""

import contextlib
import gc
import zlib
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from .patches import unpatched

# Fake tensors, free sizes and operators run much Python of their own, none of which is the model's.
SKIPPED_FILES = ("_", "fx/", "utils/_", "jit/", "__init__.py", "overrides.py", "library.py", "compiler/")
# These switch modes that each recorded step names, and keep their state only for the length of a `with` block.
TRUSTED_FILES = (
    "amp/autocast_mode.py",
    "autograd/__init__.py",
    "autograd/forward_ad.py",
    "autograd/function.py",
    "autograd/grad_mode.py",
    "autograd/graph.py",
    "autograd/profiler.py",
    "backends/cuda/__init__.py",
    "nn/attention/__init__.py",
    "utils/checkpoint.py",
    "utils/hooks.py",
)
# The decorators, configs, output classes and usual attention of transformers write only to what they make. They run in
# each of its models, and following their lines would double the time of a hit.
TRUSTED_IN_TRANSFORMERS = (
    "/transformers/configuration_utils.py",
    "/transformers/integrations/heterogeneity/configuration_utils.py",
    "/transformers/integrations/sdpa_attention.py",
    "/transformers/modeling_layers.py",
    "/transformers/utils/deprecation.py",
    "/transformers/utils/generic.py",
    "/transformers/utils/import_utils.py",
    "/transformers/utils/output_capturing.py",
)
SET_ATTRIBUTE = nn.Module.__setattr__.__code__
REGISTER_BUFFER = nn.Module.register_buffer.__code__
FOLLOWED_CODE = (
    torch.autograd.graph.saved_tensors_hooks.__enter__.__code__,
    torch.utils.hooks.RemovableHandle.remove.__code__,
    *(each.__code__ for each in vars(torch.__future__).values() if hasattr(each, "__code__")),
)
"""Their files are trusted or skipped, but no step shows what these do."""
MAKES_A_MODULE = nn.Module.__init__.__code__
"""A slice of a ModuleList runs this, which has the names of all the tables as strings and reads none."""
ASKS_FOR_A_TYPE = torch.utils._pytree._get_node_type.__code__
"""Torch's pytree is not followed, but tells a container from anything else here."""
BUFFER_TABLE = "_buffers"
_CALL = nn.Module._call_impl.__code__
TRUSTED_CODE = (
    SET_ATTRIBUTE,
    REGISTER_BUFFER,
    nn.Module.__getattr__.__code__,
    nn.Module._wrapped_call_impl.__code__,
    _CALL,
    *(constant for constant in _CALL.co_consts if isinstance(constant, type(_CALL))),
)
NAMES_IN_A_CALL = {"training", *(name for code in TRUSTED_CODE[2:] for name in code.co_names)}
"""What each call of a module reads. Its other tables, such as that of its buffers' persistence, seldom count."""
# By the end of a file's name: functions that set something up once, or tell a fact that holds for the process's life.
SET_UP_FUNCTIONS = {
    "/einops/_backends.py": ("get_backend",),
    "/torch/cuda/__init__.py": ("is_available", "is_initialized", "device_count"),
    "/torch/cuda/graphs.py": ("is_current_stream_capturing",),
    "/torch/distributed/__init__.py": ("is_available",),
    "/transformers/utils/generic.py": ("_register_model_output_pytree_node",),
    "/transformers/utils/import_utils.py": ("__getattr__", "is_cuda_stream_capturing", "is_xpu_stream_capturing"),
    "/transformers/utils/output_capturing.py": ("maybe_install_capturing_hooks",),
}
DYNAMO_ENTRY = ("_dynamo/eval_frame.py", "compile_wrapper")
"""The function through which a call enters `torch.compile`."""

# How the pure ones among the Python functions in `torch/__init__.py` begin. The others read or change settings.
_PURE_IN_TORCH = (
    "_assert",
    "_check",
    "are_deterministic",
    "get_default_device",
    "is_storage",
    "is_tensor",
    "sym_",
    "typename",
)
_OPERATOR_MODULES = ("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special")
# Natives that no torch function mode sees, and whose answers either are constant or are guarded as modes.
_QUESTIONS = {
    *("_has_torch_function", "_has_torch_function_unary", "_has_torch_function_variadic", "_log_api_usage_once"),
    *("is_grad_enabled", "get_default_dtype", "_get_deterministic_algorithms"),
    *("is_autocast_enabled", "is_autocast_cpu_enabled", "get_autocast_dtype", "_is_any_autocast_enabled"),
    *("get_autocast_cpu_dtype", "get_autocast_gpu_dtype", "_is_autocast_available"),
    *("_get_tracing_state", "_is_tracing", "_infer_size", "_len_torch_dispatch_stack"),
    *("_are_functorch_transforms_active", "_get_dispatch_mode", "_get_dispatch_stack_at"),
}
MACHINERY = ("torch._", "torch.utils._", "torch.library.", "torch.fx.", "torch.jit._")
"""The modules whose objects, such as operators, change all the time and steer nothing."""
VALUE_TYPES = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo, torch.Size)
LEGACY_TYPE_NAMES = frozenset(kind.__name__ for kind in torch._tensor_classes)
"""Such as `FloatTensor`."""
ATTENTION_SWITCHES: tuple[Callable[[], bool], ...] = (
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_math_sdp_enabled,
    torch._C._get_cudnn_sdp_enabled,
)
"""They govern the CPU too."""


def is_pure_native(function: Any) -> bool:
    """Whether a built-in function of torch is a torch call, which is recorded, or a harmless question."""
    name = function.__name__
    is_operator = getattr(torch._C._VariableFunctions, name, None) is function
    return is_operator or name in _QUESTIONS or function.__module__ in _OPERATOR_MODULES


def depends_on_the_process(function: Any) -> bool:
    return bool(function.__module__ == "torch" and not function.__name__.startswith(_PURE_IN_TORCH))


def is_switch(value: Any) -> bool:
    """Whether a function or an object reads or sets a switch of a back end for good, and not for a `with` block."""
    owner = value if type(value) is type(is_switch) else type(value)
    return bool(owner.__module__ == "torch.backends.cuda" and owner.__name__ != "sdp_kernel")


def settings_in(library: Any) -> Collection[str]:
    """The names that a module such as `torch._dynamo.config` answers to, though they are not in its namespace."""
    return vars(library).get("_config", ()) if type(library).__name__.startswith("ConfigModule") else ()


def is_harmless_base(kind: type) -> bool:
    """Whether a native class of torch holds no state that could steer a model."""
    harmless = (torch._C.TensorBase, torch._C._FunctionBase, torch._C._LegacyVariableBase, *VALUE_TYPES)
    if kind is torch._C.DisableTorchFunctionSubclass:  # The interceptor still sees each call that is made under it.
        return True
    return kind in harmless or kind.__module__ == "torch.return_types" or type(kind).__name__ == "tensortype"


def is_pure_script(value: Any) -> bool | None:
    """Whether TorchScript only computes. None if `value` is no TorchScript."""
    if isinstance(value, (torch._C.ScriptFunction, torch._C.ScriptMethod)):
        graph = str(value.inlined_graph)  # type: ignore[union-attr]
        return not any(node in graph for node in ("prim::SetAttr", "prim::Print", "prim::PythonOp"))
    if type(value) is torch._C.ScriptModule:
        return all(is_pure_script(value._get_method(name)) for name in value._method_names())
    return None


def overloads_of(operator: Any) -> list[Any]:
    is_family = isinstance(operator, torch._ops.OpOverloadPacket)
    return [getattr(operator, name) for name in operator.overloads()] if is_family else [operator]


def declaration_of(operator: Any) -> str:
    """A custom operator's name, with a digest of what it says that it changes and returns."""
    declared = [f"{overload._schema} {overload.tags}" for overload in overloads_of(operator)]
    return f"{operator}<{zlib.crc32(str(declared).encode()):08x}>"


def attributes_put_on(tensor: torch.Tensor) -> list[str]:
    """A fake tensor has attributes of its own, so there the answer is left to replay."""
    return [] if type(tensor) not in (torch.Tensor, nn.Parameter) else [*vars(tensor)]


def definitions_of(operator: Any) -> Callable[[], tuple[Any, ...]]:
    """A function that gives what is registered for a custom operator, apart from its body."""
    name = operator._schema.name
    entry = torch._library.simple_registry.singleton.find(name)
    definition = torch._library.custom_ops.OPDEFS.get(name)
    fields = ("_abstract_fn", "_backward_fn", "_setup_context_fn")
    return lambda: (entry.fake_impl.kernel, *(getattr(definition, field, None) for field in fields))


def is_decomposed(operator: Any) -> bool:
    """Whether a trace sees the operator's insides in place of the operator."""
    return bool(operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def function_of(node: Any) -> Any:
    """The `autograd.Function` that has made a node of autograd's graph."""
    return node._forward_cls


def counts_hooks(namespace: Any, name: str) -> bool:
    """Whether it is torch's count of all hooks so far, which a trace may raise, and which steers nothing."""
    return name == "next_id" and namespace.get("__module__") == torch.utils.hooks.__name__


def is_patching(old: Any, new: Any) -> bool:
    """Whether the change from one to the other is only the coming or going of a patch of ours."""
    return unpatched(old) is unpatched(new)


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def cache_of(cached_function: Any) -> tuple[dict[Any, Any], list[Any]]:
    """The table inside a `functools.lru_cache`, and its keys and results, which it shows only to the collector."""
    held = gc.get_referents(cached_function)
    *_, table = (item for item in held if type(item) is dict and item is not vars(cached_function))
    is_bounded = cached_function.cache_parameters()["maxsize"] is not None
    return table, [item for item in held if type(item) is not type and item is not table] if is_bounded else [
        *table.values()
    ]


def as_eager_dispatches() -> contextlib.AbstractContextManager[Any]:
    """A trace swaps some of ATen's kernels for Python ones, which may return a copy where eager returns its input."""
    context: contextlib.AbstractContextManager[Any] = torch._C._DisablePythonDispatcher()
    return context
