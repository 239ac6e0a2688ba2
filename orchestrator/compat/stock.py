"""What we change in AOTInductor's stock build, which every CUDA library takes."""

import contextlib
import importlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from .. import cuda_toolkit
from .patches import patched, patched_where_present

# The container lends its one instance of the model to one call at a time. The next call waits for it with the GIL held,
# which deadlocks if the first is inside an operator written in Python, and on a GPU it also waits for the first call's
# kernels. Our libraries change no state of their own, apart from loading kernels under the GIL, so none need wait.
_WAITING_RUN = "container->run("
# A thread that has yet to call CUDA's runtime has no current context, and its first launch of a kernel would fail.
_FREE_RUN = """
#ifdef USE_CUDA
int device = 0;
AOTI_RUNTIME_CHECK(!cudaGetDevice(&device) && !cudaSetDevice(device), "this thread cannot use the GPU");
#endif
container->run_single_threaded("""
# The library would print this on every call that gives it a slice of a batch, and the user need change nothing.
_ALIGNMENT_WARNING = re.compile(r'AOTI_TORCH_WARN\("Input \d+ was compiled as .*')
# An operator that is called by name finds its arguments in a list. With no index there, it takes the current GPU.
_LISTED_INDEX = re.compile(r'("type": ?"cuda", ?"index": ?)\d+')
_EXTENSIONS = "torch.utils.cpp_extension"


def adjusted() -> contextlib.AbstractContextManager[None]:
    # As it is imported, this module warns on a machine that has a CUDA toolkit and no GPU, even in a build for the CPU.
    with patched(logging.getLogger(_EXTENSIONS), "warning", lambda *message: None):
        importlib.import_module(_EXTENSIONS)
    return patched_where_present(_ADJUSTMENTS)


@contextlib.contextmanager
def plain_path(folder: Path) -> Iterator[Path]:
    """A path to `folder` that is fit for a build, whatever the cache around it is called.

    torch cuts its commands at spaces, and misnames a kernel's symbols if the path is not ASCII.
    """
    if re.fullmatch(r"[\w/.-]+", str(folder), re.ASCII):
        yield folder
        return
    parent = os.open(folder.parent, os.O_PATH)
    try:
        yield Path(f"/proc/{os.getpid()}/fd/{parent}", folder.name)
    finally:
        os.close(parent)


def _compile(stock: Any, graph: Any, wrapper: str, kernels: str, calls: str | None, **keywords: Any) -> Any:
    wrapper = _ALIGNMENT_WARNING.sub("", wrapper.replace(_WAITING_RUN, _FREE_RUN))
    return stock(graph, wrapper, kernels, calls and _LISTED_INDEX.sub(r"\1null", calls), **keywords)


def _own_device(write_device: Any, wrapper: Any, device: Any) -> str:
    """A call such as `randn` would name the builder's GPU, and every GPU of a kind shares the library."""
    text: str = write_device(wrapper, device)
    return f"{text.partition(',')[0]}, this->device_idx_" if device.type == "cuda" else text


def _with_toolkit(include_paths: Any, device_type: str = "cpu", *rest: Any, **keywords: Any) -> list[str]:
    headers = cuda_toolkit.headers() if device_type == "cuda" else None
    paths: list[str] = include_paths(device_type, *rest, **keywords)
    return [*paths, str(headers)] if headers and str(headers) != "/usr/include" else paths  # g++ trips over that one.


def _with_driver(device_options: Any, device_type: str, *rest: Any, **keywords: Any) -> Any:
    """torch links with `libcuda.so`, which a container seldom has where the linker looks. The open driver will do."""
    options = device_options(device_type, *rest, **keywords)
    *_, folders, libraries, _ = options
    if "cuda" in libraries and (driver := cuda_toolkit.open_driver()):
        folders.append(str(driver.parent))
        libraries[libraries.index("cuda")] = f":{driver.name}"
    return options


def _drawing_privately(make_example: Any, *args: Any, **keywords: Any) -> Any:
    """Triton's kernels are timed on random tensors, which must take no numbers from the program's generators."""

    def draw(randn: Any, *size: Any, device: Any = "cpu", **rest: Any) -> Any:
        return randn(*size, device=device, generator=torch.Generator(device), **rest)

    with patched(torch, "randn", draw):
        return make_example(*args, **keywords)


_ADJUSTMENTS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch._inductor.codecache:AotCodeCompiler", "compile"): _compile,
    ("torch._inductor.codegen.cpp_wrapper_cpu:CppWrapperCpu", "codegen_device"): _own_device,
    ("torch._inductor.cpp_builder", "get_cpp_torch_device_options"): _with_driver,
    ("torch._inductor.select_algorithm", "rand_strided"): _drawing_privately,
    (_EXTENSIONS, "include_paths"): _with_toolkit,
}
