"""AOTInductor and the partitioner: how they are called, and the patches that no build can do without."""

import contextlib
import importlib
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from . import configs, shortcuts, stock
from .patches import patched
from .releases import essential

with essential():
    from torch._functorch.aot_autograd import aot_export_module
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor import config, cpp_builder, cpu_vec_isa, inductor_prims
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.compile_fx import compile_fx_aot
    from torch._inductor.decomposition import select_decomp_table

    _VECTOR_UNITS = {
        "x86-64-v3": cpu_vec_isa.VecAVX2,
        "x86-64-v4": cpu_vec_isa.VecAVX512,
        "aarch64": cpu_vec_isa.VecNEON,
    }
    _forget_kernels = PyCodeCache.cache_clear

_IMPORTED_LATE = (
    "torch._inductor.codegen.cpp_wrapper_cpu",
    "torch._inductor.fx_passes.mkldnn_fusion",
    "torch.export._unlift",
)


def preload() -> None:
    """Do ahead what the first build would. A module that has moved costs only that head start."""
    for name in _IMPORTED_LATE:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    with configs.shut_out():
        pass


def option_names() -> set[str]:
    with configs.shut_out():
        return set(config.get_config_copy())


def stored(tensor: Tensor) -> Tensor:
    """The tensor, which the library computes once into memory with these strides, not anew wherever it is read."""
    result: Tensor = inductor_prims.force_stride_order(tensor, tensor.stride())
    return result


def stored_contiguous(tensor: Tensor) -> Tensor:
    """The same with contiguous strides. Unlike a clone, it costs no copy where Inductor has laid the tensor out so."""
    result: Tensor = inductor_prims.force_stride_order(tensor, tensor.new_empty(tensor.shape).stride())
    return result


def picked(tensor: Tensor, axis: int, places: Tensor) -> Tensor:
    """`index_select` for places that are known to be in range. Inductor would test each one."""
    result: Tensor = torch.ops.aten._unsafe_index(tensor, [*[None] * axis, places])
    return result


def contiguous(tensor: Tensor) -> Tensor:
    """Like `tensor.contiguous()`, but it puts no condition on a free size."""
    is_so = statically_known_true(sym_eq(tensor.stride(), tensor.new_empty(tensor.shape).stride()))
    return tensor if is_so else tensor.clone(memory_format=torch.contiguous_format)


def is_known_contiguous(tensor: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
    """It puts no condition on a free size. An axis of size 1 may have any stride."""
    dense = torch.empty_like(tensor, memory_format=memory_format)
    axes = zip(tensor.shape, tensor.stride(), dense.stride(), strict=True)
    return all(statically_known_true(size == 1) or statically_known_true(own == usual) for size, own, usual in axes)


def compile_library(module: fx.GraphModule, inputs: Sequence[Tensor], options: dict[str, Any]) -> Path:
    """Build with torch's defaults and `options`, and with nothing else that this process has set."""
    # Otherwise a Triton kernel of an earlier build is reused, whose binary went with that build's scratch folder.
    _forget_kernels()
    with _building(options), stock.adjusted(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        return Path(str(compile_fx_aot(module, [*inputs], config_patches=options)))


def functional_graph(
    module: fx.GraphModule, inputs: Sequence[Tensor], options: Mapping[str, Any]
) -> tuple[fx.GraphModule, list[str]]:
    """`module` in the operators that Inductor lowers, and the names of the inputs whose new values it returns first."""
    with _building(options), fx.traceback.preserve_node_meta():
        traced, signature = aot_export_module(module, inputs, trace_joint=False, decompositions=select_decomp_table())
    return traced, [*signature.user_inputs_to_mutate.values()]  # type: ignore[return-value]


def min_cut(joint: fx.GraphModule, forward_outputs: int, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """The forward and the backward, between which the least is saved."""
    with _building(options):
        return min_cut_rematerialization_partition(joint, None, compiler="inductor", num_fwd_outputs=forward_outputs)


@contextlib.contextmanager
def aimed_at(cpu: str, compiler: str) -> Iterator[dict[str, Any]]:
    """Patches and options that aim at `cpu`. Left alone, Inductor spends seconds probing this machine."""
    unit = _VECTOR_UNITS.get(cpu)
    # The truth of a vector unit is a test compile.
    usable = [type(unit.__name__, (unit,), {"__bool__": lambda self: True})()] if unit else []

    def flags(original: Any, *args: Any, **kwargs: Any) -> Any:
        compiling, linking = original(*args, **kwargs)
        march = "march=armv8-a" if cpu == "aarch64" else f"march={cpu}"
        return [march if flag.startswith("march=") else flag for flag in compiling], linking

    with (
        patched(cpu_vec_isa, "valid_vec_isa_list", lambda probe: usable),
        patched(cpp_builder, "_get_optimization_cflags", flags),  # torch 2.11 has no option for this.
    ):
        yield {"cpp.cxx": (compiler,), "cpp.simdlen": usable[0].bit_width() if usable else 1}


@contextlib.contextmanager
def _building(options: Mapping[str, Any]) -> Iterator[None]:
    """Inductor has its defaults and `options`, and leaves the rest of the process alone."""
    with configs.shut_out(), shortcuts.taken(), contextlib.ExitStack() as stack:
        with essential():  # The user's options have been checked, so one that is gone is ours.
            stack.enter_context(config.patch(dict(options)))
        # torch ends a build by rewinding the generators, so that another thread would draw its numbers a second time.
        # Only a build that tunes its products may have drawn from them itself.
        if not (config.max_autotune or config.max_autotune_gemm):
            rewinds = [(owner, "set_rng_state") for owner in (torch, torch.random, torch.cuda)]
            for owner, name in (*rewinds, (random, "setstate")):
                stack.enter_context(patched(owner, name, lambda rewind, *state: None))
        yield
