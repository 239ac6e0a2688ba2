"""The lean route: compile the kernels and the one function that AOTInductor generates, without its boilerplate.

It reads Inductor's generated source, so it runs only on the releases that it has been tested with.
"""

import re
from pathlib import Path

import torch

from ...cache.store import Cache
from ...errors import CompileError
from . import toolchain

RELEASES = ("2.11", "2.13", "2.14")

_DECLARATION = re.compile(r'^(?:CACHE_TORCH_\w+\(\w+\);|extern "C" +void +\w+\([^)]*\);)', re.MULTILINE)
_RUN = re.compile(r"^void AOTInductorModel::run_impl\(.*^} // AOTInductorModel::run_impl", re.MULTILINE | re.DOTALL)
# Our guards replace torch's checks of the inputs, and only a GPU has a table of kernels. The check of what a
# convolution returns stays, since its kernel is chosen when it runs.
_CHECKING = "if (_check_aoti_runtime_check_inputs_env())"
_NEEDLESS = re.compile(rf"^.*(?:__check_inputs_outputs|auto& kernels|{re.escape(_CHECKING)}(?!.*convolution)).*$", re.M)
_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>"


def can_build(cpu: str, device: torch.device) -> bool:
    release = ".".join(torch.__version__.split(".")[:2])
    return (
        release in RELEASES
        and device.type == "cpu"
        and cpu.startswith("x86")
        and toolchain.is_gcc(toolchain.compiler())
    )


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
    headers = toolchain.headers(cache, cpu)
    commands, objects = [], []
    for unit, text in sources.items():
        source = work / f"{unit}.cpp"
        source.write_text(f'#line 1 "{source.name}"\n{text}')  # Error messages hold the file's name.
        objects.append(source.with_suffix(".o"))
        commands.append(
            [*toolchain.command(unit, cpu), "-include", headers / f"{unit}.h", "-c", source, "-o", objects[-1]]
        )
    toolchain.run(*commands)
    library = work / "lean.so"
    libraries = [f"-L{toolchain.torch_folder() / 'lib'}", "-ltorch_cpu", "-lc10", "-fopenmp"]
    toolchain.run([toolchain.compiler(), "-shared", "-s", *objects, *libraries, "-o", library])
    return library
