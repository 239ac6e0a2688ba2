"""Run the CUDA tests and a short benchmark beside `torch.compile`, within ten minutes and with no network.

The exit status is 0 if all has passed, 1 if anything has failed or run out of time, and 2 if this machine cannot run
it. A target that is missed is shown, and is no failure.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError, entry_points, version
from importlib.util import find_spec
from pathlib import Path

from orchestrator import cuda_toolkit

from ..processes import descendants, send
from . import null_gpu

ROOT = Path(__file__).parents[2]
MODELS = {"bert": "BERT-base, 8 x 128", "resnet": "ResNet-50, 8", "llama": "Llama 1B, bfloat16, 1 x 128"}
WAYS = ("ours", "torch")
# The start, the figure, its unit, and how many times sooner than `torch.compile` it should be.
ROWS = {
    "Warm start": ("warm", "first", "ms", 20),
    "Call": ("warm", "call", "ms", 1),
    "Cold compile": ("cold", "first", "s", 2),
}
_LARGEST_ERROR = 0.05
_CORES_A_BUILD = 2
_TEST_PACKAGES = ("pytest", "hypothesis", "transformers")
_LAST_WORDS = 10
"""Seconds that a process gets after Ctrl-C, in which pytest prints the failures so far."""

Figures = dict[tuple[str, str, str], dict[str, float]]
"""By model, way and start."""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.cuda", description=__doc__)
    parser.add_argument(
        "--device", choices=("cuda", "cpu", "null"), default="cuda", help="the last two get tiny models"
    )
    parser.add_argument("--only", choices=("tests", "benchmark"))
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="which tests to run, as in pytest")
    parser.add_argument("--seconds", type=float, default=560, help="the limit, of which the tests may take half")
    parser.add_argument("--procs", type=int, default=max(1, len(os.sched_getaffinity(0)) // _CORES_A_BUILD))
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    if lack := _lack(options.device):
        print(f"This machine has {lack}.", file=sys.stderr)
        return 2
    device, size = "cpu" if options.device == "cpu" else "cuda", "full" if options.device == "cuda" else "tiny"
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    os.environ.update(PYTHONPATH=path, PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1", CUDA_TESTS_DEVICE=device)
    for name in [name for name in os.environ if name.startswith("ORCHESTRATE_")]:
        del os.environ[name]
    passed = True
    with tempfile.TemporaryDirectory(prefix="orchestrate-cuda-") as folder:
        if options.device == "null":
            os.environ.update(null_gpu.install(Path(folder)))
        if options.only != "benchmark":
            passed &= _test(options.k, options.procs, deadline - (0 if options.only else options.seconds / 2))
        if options.only != "tests":
            passed &= _report(_measure(device, size, Path(folder), options.procs, deadline))
            if size == "tiny":
                print("\nThese were tiny versions of the models, and no real GPU. The figures say nothing of one.")
    return 0 if passed else 1


def _lack(device: str) -> str | None:
    import torch

    if device == "null" and not torch.version.cuda:
        return f"torch {torch.__version__}, and a null GPU needs a build for CUDA"
    if device == "cuda":
        if not torch.cuda.is_available():
            return f"no GPU that torch {torch.__version__} can use"
        print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}", flush=True)
    if missing := _missing_packages():
        return f"no {' and no '.join(missing)}; install orchestrate[test]"
    return None if device == "cpu" else cuda_toolkit.lack()


def _missing_packages() -> list[str]:
    """The checkout need not be installed, so nothing else has seen to its dependencies."""
    if missing := [name for name in _TEST_PACKAGES if not find_spec(name)]:
        return missing
    from packaging.requirements import Requirement  # pytest brings it.

    def is_met(requirement: Requirement) -> bool:
        try:
            return requirement.specifier.contains(version(requirement.name), prereleases=True)
        except PackageNotFoundError:
            return False

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [text for text in project["dependencies"] if not is_met(Requirement(text))]


def _python(arguments: list[str], deadline: float, captures: bool = False, **environment: str) -> str | None:
    """Its output, or None if it has failed."""
    command, output = [sys.executable, "-m", *arguments], subprocess.PIPE if captures else None
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, stdout=output, text=True) as process:
        try:
            printed = process.communicate(timeout=max(0, deadline - time.monotonic()))[0]
        except subprocess.TimeoutExpired:
            children = descendants(process.pid)
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_LAST_WORDS)
            send(signal.SIGKILL, children)
            process.kill()
            print(f"\nOut of time: {' '.join(arguments)}; see --seconds and --only", file=sys.stderr)
            return None
    return None if process.returncode else printed or ""


def _test(selection: str, procs: int, deadline: float) -> bool:
    arguments = ["pytest", "tests/api/test_cuda.py", "-k", selection, "--verbose", "--tb=short", "-ra"]
    if not entry_points(group="pytest11", name="orchestrate"):  # The checkout is not installed.
        arguments += ["-p", "orchestrator.pytest_plugin"]
    if procs > 1 and find_spec("xdist"):
        arguments += ["--numprocesses", str(procs), "--dist", "worksteal"]
    return _python(arguments, deadline) is not None


def _measure(device: str, size: str, folder: Path, procs: int, deadline: float) -> Figures:
    """The cold compiles run side by side if there are cores for that, and each warm start runs alone."""
    figures: Figures = {}

    def trial(model: str, way: str, start: str) -> None:
        names = ("ORCHESTRATE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        caches = {name: f"{folder}/{model}-{way}/{name}" for name in names}
        if printed := _python(["scripts.cuda.trial", model, way, start, device, size], deadline, True, **caches):
            figures[model, way, start] = json.loads(printed.splitlines()[-1])
            print(model, way, start, figures[model, way, start], flush=True)

    pairs = [(model, way) for model in MODELS for way in WAYS]
    with ThreadPoolExecutor(procs) as pool:
        [*pool.map(lambda pair: trial(*pair, "cold"), pairs)]
    for pair in pairs:
        if (*pair, "cold") in figures:
            trial(*pair, "warm")
    return figures


def _report(figures: Figures) -> bool:
    """Print the table, and say whether each trial has ended, and ours with eager's result."""
    print("\n| Work | Model | Ours | `torch.compile` | Eager | Times sooner | Target |\n|---|---|--:|--:|--:|--:|---|")
    for work, (start, figure, unit, target) in ROWS.items():
        scale = 1000 if unit == "ms" else 1
        for model, title in MODELS.items():
            ours, theirs = (figures.get((model, way, start), {}) for way in WAYS)
            times = ours.get(figure), theirs.get(figure), ours.get("eager") if figure == "call" else None
            cells = ["" if each is None else f"{each * scale:.2f} {unit}" for each in times]
            ratio = theirs[figure] / ours[figure] if ours and theirs else None
            verdict = f"{ratio:.2f} | {target}, {'met' if ratio >= target else 'missed'}" if ratio else " | no result"
            print(f"| {work} | {title} | {' | '.join(cells)} | {verdict} |")
    wrong = {key[0] for key, each in figures.items() if key[1] == "ours" and not each["error"] <= _LARGEST_ERROR}
    for model in wrong:
        print(f"{MODELS[model]}: our result is more than {_LARGEST_ERROR:.0%} from eager's", file=sys.stderr)
    return not wrong and len(figures) == len(MODELS) * len(WAYS) * 2


if __name__ == "__main__":
    sys.exit(main())
