"""What a build for CUDA needs of its machine, beside the GPU. Loading an entry needs none of it."""

import functools
import os
import re
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

_USUAL_HOME = "/usr/local/cuda"
# The runtime's wheel, which torch brings, has all but the last of these.
_HEADERS = ("cuda.h", "cuda_runtime_api.h", "crt/host_defines.h")


def headers() -> Path | None:
    """The folder of the toolkit's headers.

    torch looks in the same homes, but stops at the first, even if its `nvcc` is only a link or a script.
    """
    nvcc = shutil.which("nvcc")
    homes = [*([Path(nvcc).parents[1]] if nvcc else []), Path(_USUAL_HOME)]
    if named := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        homes = [Path(named)]
    folders = (folder for home in homes for folder in (home / "include", *sorted(home.glob("targets/*/include"))))
    return next((folder for folder in folders if all((folder / name).is_file() for name in _HEADERS)), None)


def open_driver() -> Path | None:
    """The file of the GPU's driver, if this process has opened it."""
    found = re.search(rb" (/.*/libcuda\.so[.\d]*)$", Path("/proc/self/maps").read_bytes(), re.MULTILINE)
    return Path(os.fsdecode(found[1])) if found else None


def triton_version() -> str | None:
    """It is read from the source, since importing Triton would slow a warm start."""
    spec = find_spec("triton")
    return _version_in(spec.origin) if spec and spec.origin else None


@functools.cache
def _version_in(source: str) -> str | None:
    found = re.search(r"__version__ = ['\"](.+?)['\"]", Path(source).read_text())
    return found[1] if found else None


def lack() -> str | None:
    """What is missing, and how to get it. It goes on from "this machine has "."""
    if not headers():
        return "no CUDA toolkit; install one, or name its folder in CUDA_HOME"
    if not triton_version():
        return "no Triton; install the release that torch asks for"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "no Python.h, which Triton needs; install Python's development package"
    return None
