"""The lean route: compile the kernels and the one function that AOTInductor generates, without its boilerplate.

It reads Inductor's generated source, so it runs only on the releases that it has been tested with.
"""

import functools
import os
import re
from pathlib import Path

import torch

from ...cache.store import Cache
from ...compat import codegen
from ...errors import CompileError
from ...timing.log import logger
from . import toolchain

_DECLARATION = re.compile(r'^(?:CACHE_TORCH_\w+\(\w+\);|extern "C" +void +\w+\([^)]*\);)', re.MULTILINE)
_RUN = re.compile(r"^void AOTInductorModel::run_impl\(.*^} // AOTInductorModel::run_impl", re.MULTILINE | re.DOTALL)
# Our guards replace torch's checks of the inputs, and only a GPU has a table of kernels. The check of the sizes and
# strides of what ATen returns is always made: where they are not as traced, the kernels would read wrong numbers.
_CHECKING = "if (_check_aoti_runtime_check_inputs_env())"
_OTHER_CHECK = rf'{re.escape(_CHECKING)}(?!.*assert_size_stride\(.*"torch\.ops\.)'
_NEEDLESS = re.compile(rf"^.*(?:__check_inputs_outputs|auto& kernels|{_OTHER_CHECK}).*$", re.MULTILINE)
_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>"


def can_build(cpu: str, device: torch.device) -> bool:
    if device.type != "cpu" or not cpu.startswith("x86") or not toolchain.is_gcc(toolchain.compiler()):
        return False
    if obstacle := codegen.obstacle():
        _warn_once(obstacle)
    return not obstacle


@functools.cache
def _warn_once(obstacle: str) -> None:
    logger.warning("%s; compiles take AOTInductor's stock route, which is several times slower", obstacle)


def build(cache: Cache, cpu: str, wrapper: str, kernels: str, output_count: int, work: Path) -> Path:
    if not (run := _RUN.search(wrapper)):
        raise CompileError("AOTInductor's wrapper has no run_impl")
    declarations = _DECLARATION.findall(wrapper, 0, run.start())
    lean = [
        *declarations,
        f"const size_t output_count = {output_count};",
        _NEEDLESS.sub("", run[0]).replace(_CHECKING, ""),
    ]
    sources = {"wrapper": "\n".join(lean), "kernels": kernels.replace(_PREFIX, "")}
    for unit, text in sources.items():
        (work / f"{unit}.cpp").write_text(f'#line 1 "{unit}.cpp"\n{text}')  # The library must hold no path of ours.
    objects = toolchain.compile_units(cache, cpu, work)
    library, stub = work / "lean.so", work / "stub.so"
    # Reading libtorch_cpu's symbols would take most of the link's time, and the library needs only its name.
    named = ["-Wl,-soname,libtorch_cpu.so", "-xc++", os.devnull]
    toolchain.run([toolchain.compiler(), "-shared", "-nostdlib", *named, "-o", stub])
    libraries = ["-Wl,--push-state,--no-as-needed", stub, "-Wl,--pop-state"]
    libraries += [f"-L{toolchain.torch_folder() / 'lib'}", "-lc10", "-fopenmp"]
    toolchain.run([toolchain.compiler(), "-shared", "-s", *objects, *libraries, "-o", library])
    return library
