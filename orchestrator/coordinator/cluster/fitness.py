"""Which nodes can build what. A decision is a pure function of the facts of a node and of the caller's machine."""

import os
import runpy
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ... import cuda_toolkit
from ...cache.store import checksum, digest

_PACKAGE = Path(__file__).parents[2]
_NVIDIA_SMI_TIME = 20


class Facts(NamedTuple):
    torch: str
    orchestrate: str
    """A hash of the source: two checkouts can have one version number, and make entries that the other never finds."""
    machine: str
    has_compiler: bool
    gpus: frozenset[str]
    """Compute capabilities, as `sm_90`."""
    gpu_problem: str = ""
    """What keeps the machine from building for its GPUs. It can still build for a CPU."""


def facts(has_gpus: bool = False) -> Facts:
    """This machine's. It imports no torch, which would take seconds."""
    files = [*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.h")]
    # A checkout keeps the workers beside the package and a wheel inside it, so they are left out.
    sources = (path for path in files if not path.is_relative_to(_PACKAGE / "workers"))
    gpus, gpu_problem = _gpus() if has_gpus else (frozenset(), "")
    return Facts(
        torch=_torch_build(),
        orchestrate=digest([checksum(path) for path in sorted(sources)])[:6],
        machine=os.uname().machine,
        has_compiler=bool(shutil.which(os.environ.get("CXX") or "g++")),
        gpus=gpus,
        gpu_problem=gpu_problem,
    )


def objection(node: Facts, caller: Facts, target: str) -> str | None:
    """Why the node cannot build, for a resolved target, an entry that the caller finds. Any CPU level will do."""
    cpu, _, gpu = target.partition("+")
    if node.torch != caller.torch:
        return f"has torch {node.torch}, and this machine has {caller.torch}"
    if node.orchestrate != caller.orchestrate:
        return f"has another Orchestrate (source {node.orchestrate}, and here {caller.orchestrate})"
    if cpu.startswith("x86-64") != (node.machine == "x86_64"):
        return f"is an {node.machine} machine"
    if not node.has_compiler:
        return "has no C++ compiler"
    if gpu and node.gpu_problem:
        return node.gpu_problem
    if gpu and node.gpus != {gpu}:  # Ray may give a task any of the node's GPUs.
        return f"has GPUs of kind {', '.join(sorted(node.gpus))}" if node.gpus else "has no GPU"
    return None


def _torch_build() -> str:
    spec = find_spec("torch")
    if not spec or not spec.origin:
        return "missing"
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return f"{version['__version__']} {version['git_version'][:10]}"


def _gpus() -> tuple[frozenset[str], str]:
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listed = subprocess.check_output(query, text=True, errors="replace", timeout=_NVIDIA_SMI_TIME)
    except (OSError, subprocess.SubprocessError) as error:
        return frozenset(), f"cannot list its GPUs, since nvidia-smi fails ({type(error).__name__})"
    gpus = frozenset(f"sm_{capability.replace('.', '')}" for capability in listed.split())
    lack = cuda_toolkit.lack()
    return gpus, f"has {lack}" if lack else ""
