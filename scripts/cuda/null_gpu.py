"""A null GPU: a library that answers for CUDA's driver and runtime, cuBLAS and cuDNN, and computes nothing.

With it a CUDA build of torch sees two H100s. So all that happens on the CPU really runs: the guards on CUDA tensors,
torch's choice of kernels, autograd's threads, Triton, the build, and opening and calling the library. No kernel does,
so it shows nothing about results or speed.
"""

import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

from orchestrator import cuda_toolkit

_CALLERS = ("libc10_cuda.so", "libtorch_cuda.so", "libtorch_python.so", "libcaffe2_nvrtc.so")
# The real libraries can tell their versions with no GPU.
_REPLACED = r"\bU ((?:__cuda|cuda|cu|cublas|cudnn)[A-Z]\w*)(?<!GetVersion)(?<!GetErrorString)\b"


def install(folder: Path) -> dict[str, str]:
    """Build it in `folder`, and give the variables under which a new process uses it."""
    headers, torch = cuda_toolkit.headers(), find_spec("torch")
    assert headers and torch and torch.origin
    callers = [Path(torch.origin).with_name("lib") / name for name in _CALLERS]
    names = set(re.findall(_REPLACED, subprocess.check_output(["nm", "--dynamic", "-u", *callers], text=True)))
    # Triton and the libraries that we build call more of the driver, whose header adds a version to some names.
    for name in re.findall(r"CUDAAPI (cu\w+)", (headers / "cuda.h").read_text()):
        names |= {name, f"{name}_v2"}
    rest = folder / "rest.c"
    rest.write_text("".join(f"__attribute__((weak)) long {name}() {{ return 0; }}\n" for name in sorted(names)))
    library, source = folder / "libcuda.so.1", Path(__file__).with_suffix(".c")
    flags = ["-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{library.name}"]
    subprocess.run(["gcc", *flags, source, rest, "-o", library], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to(library)
    search_path = os.pathsep.join(filter(None, (str(folder), os.environ.get("LD_LIBRARY_PATH"))))
    return {"LD_PRELOAD": str(library), "LD_LIBRARY_PATH": search_path, "TRITON_LIBCUDA_PATH": str(folder)}
