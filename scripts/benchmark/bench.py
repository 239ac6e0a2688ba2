"""Running trials in fresh processes, and the rows that come of them."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

Result = dict[str, float]
_ROOT = Path(__file__).parents[2]


class Row(NamedTuple):
    work: str
    model: str
    unit: str
    ours: float
    peer: str
    theirs: float
    limit: float | None = None
    """The worst that ours may be to meet its target."""

    @property
    def ratio(self) -> float:
        """How many times better ours is."""
        return self.ours / self.theirs if self.unit == "tokens/s" else self.theirs / self.ours

    @property
    def is_met(self) -> bool:
        return self.limit is None or (self.ours >= self.limit if self.unit == "tokens/s" else self.ours <= self.limit)


class Settings(NamedTuple):
    folder: Path
    models: list[str]
    """Those whose starts are timed."""
    works: list[str]
    """Those whose calls are timed."""
    repeats: int
    cold_repeats: int
    rounds: int
    """How many turns each side gets within one process."""
    has_precompile: bool


class Machine:
    """Stands for a new machine: every cache starts empty, torch's precompiled headers and probes included."""

    def __init__(self, parent: Path, name: str | None = None) -> None:
        """With a `name`, it is the same machine as any earlier one of that name, and has its caches."""
        self.folder = parent / name if name else Path(tempfile.mkdtemp(dir=parent))
        self.folder.mkdir(exist_ok=True)
        self.cache = self.folder / "cache"
        # Installed packages come with their bytecode, and so must a checkout.
        dropped = ("ORCHESTRATE_", "TORCHINDUCTOR_", "PYTHONDONTWRITEBYTECODE")
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
        self.environment |= {
            "TMPDIR": str(self.folder),
            "ORCHESTRATE_CACHE_DIR": str(self.cache),
            "PYTHONPATH": str(_ROOT),
        }

    def trial(self, function: str, artifacts: Path | None = None, **arguments: Any) -> Result:
        """`artifacts` is the folder of the files that a way saves and loads, if it is not this machine's own."""
        return _result(self._start(function, arguments, artifacts))

    def trial_offline(self, function: str, **arguments: Any) -> Result:
        """With no network at all, so that no engine can send telemetry."""
        launcher = ["unshare", "--map-root-user", "--net", "env", "HF_HUB_OFFLINE=1"]
        return _result(self._python("scripts.benchmark.trial", function, json.dumps(arguments), launcher=launcher))

    def trial_under_run(self, function: str, **arguments: Any) -> Result:
        launcher = [sys.executable, "-m", "orchestrator", "run", "--"]
        return _result(self._python("scripts.benchmark.trial", function, json.dumps(arguments), launcher=launcher))

    def together(self, trials: Sequence[dict[str, Any]]) -> list[Result]:
        """Inference trials that start at one moment, once each has built its model."""
        processes = [self._start("infer", arguments | {"together": True}) for arguments in trials]
        for process in processes:
            assert process.stdout
            process.stdout.readline()
        for process in processes:
            assert process.stdin
            print(file=process.stdin, flush=True)
        return [*map(_result, processes)]

    def wall(self, function: str, trials: Sequence[dict[str, Any]]) -> float:
        """The time that whole processes take, side by side."""
        start = time.perf_counter()
        for process in [self._start(function, arguments) for arguments in trials]:
            _result(process)
        return time.perf_counter() - start

    def compile(self, factory: str, matrix: dict[str, list[int]], *flags: str) -> tuple[float, list[str]]:
        """The time that `orchestrate compile` takes, and each job's status."""
        table = ", ".join(f"{name} = {values}" for name, values in matrix.items())
        manifest = f'[[job]]\nfactory = "scripts.benchmark.models:{factory}"\nmatrix = {{ {table} }}\n'
        (self.folder / "orchestrate.toml").write_text(manifest)
        start = time.perf_counter()
        jobs: Any = _result(self._python("orchestrator", "compile", "--json", *flags), whole=True)["jobs"]
        return time.perf_counter() - start, [job["status"] for job in jobs]

    def _start(self, function: str, arguments: dict[str, Any], cwd: Path | None = None) -> subprocess.Popen[str]:
        return self._python("scripts.benchmark.trial", function, json.dumps(arguments), cwd=cwd)

    def _python(self, *arguments: str, cwd: Path | None = None, launcher: Sequence[str] = ()) -> subprocess.Popen[str]:
        pipe, line = subprocess.PIPE, [*launcher, sys.executable, "-m", *arguments]
        return subprocess.Popen(
            line, cwd=cwd or self.folder, env=self.environment, stdin=pipe, stdout=pipe, stderr=pipe, text=True
        )


class TrialFailed(Exception):
    pass


def medians(results: Sequence[Result]) -> Result:
    return {name: statistics.median(result[name] for result in results) for name in results[0]}


def _result(process: subprocess.Popen[str], whole: bool = False) -> Result:
    output, errors = process.communicate()
    if process.returncode:
        raise TrialFailed(f"{process.args!r} failed:\n{errors[-3000:]}")
    result: Result = json.loads(output if whole else output.splitlines()[-1])
    return result
