"""Which nodes can build what. A decision is a pure function of the facts of a node and of the caller's machine."""

import os
import runpy
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ...cache.store import checksum, digest

_PACKAGE = Path(__file__).parents[2]


class Facts(NamedTuple):
    torch: str
    orchestrate: str
    """A hash of the source: two checkouts can have one version number, and make entries that the other never finds."""
    machine: str
    has_compiler: bool
    gpus: frozenset[str]
    """Compute capabilities, as `sm_90`."""


def facts(has_gpus: bool = False) -> Facts:
    """This machine's. It imports no torch, which would take seconds."""
    sources = (path for path in _PACKAGE.rglob("*.py") if not path.is_relative_to(_PACKAGE / "workers"))
    return Facts(
        torch=_torch_build(),
        orchestrate=digest([checksum(path) for path in sorted(sources)])[:6],
        machine=os.uname().machine,
        has_compiler=bool(shutil.which(os.environ.get("CXX") or "g++")),
        gpus=_gpus() if has_gpus else frozenset(),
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
    if gpu and node.gpus != {gpu}:  # Ray may give a task any of the node's GPUs.
        return f"has GPUs of kind {', '.join(sorted(node.gpus))}" if node.gpus else "has no GPU"
    return None


def _torch_build() -> str:
    spec = find_spec("torch")
    if not spec or not spec.origin:
        return "missing"
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return f"{version['__version__']} {version['git_version'][:10]}"


def _gpus() -> frozenset[str]:
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    listed = subprocess.check_output(query, text=True, timeout=60)
    return frozenset(f"sm_{capability.replace('.', '')}" for capability in listed.split())
