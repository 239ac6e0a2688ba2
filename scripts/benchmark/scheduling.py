"""What scheduling costs for each job, on local processes and on Ray, when every job is cached already.

It also times 200 cached jobs of BERT-tiny beside one process that only builds those 200 models.

python -m scripts.benchmark.scheduling
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from .. import loopback

SIZES = (100, 1000)
_WORKERS = 2
_FACTORY = """
import torch

def model(number):
    return torch.nn.Linear(8, 8).eval(), (torch.ones(2, 8),)
"""
_BERTS = 200
_BERT_FACTORY = """
import torch
from transformers import BertConfig, BertModel

def model(number):
    config = BertConfig(hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512)
    return BertModel(config).eval(), (torch.ones(1, 16, dtype=torch.long),)
"""


def measure() -> list[dict[str, Any]]:
    """A row for each scheduler and number of jobs, with times in seconds.

    `total` is the whole command, `startup` its time until the first job is done, and `per_job` the rest, divided among
    the other jobs. The model is one small layer, so that is overhead: the fork, the lookup and the reply.
    """
    with tempfile.TemporaryDirectory(prefix="orchestrate-benchmark-") as name:
        folder = Path(name)
        (folder / "models.py").write_text(_FACTORY)
        _timed(folder, 1, ["--procs", "1"], {}, expected="compiled")
        rows = [{"scheduler": "local", **_timed(folder, jobs, ["--procs", str(_WORKERS)], {})} for jobs in SIZES]
        with loopback.cluster(nodes=_WORKERS) as cluster:
            flags = ["--ray", cluster.address]
            return rows + [{"scheduler": "ray", **_timed(folder, jobs, flags, cluster.environment)} for jobs in SIZES]


def measure_berts() -> dict[str, float]:
    """Seconds from start to exit: of the command on cached `jobs`, and of one `process` that calls their factory."""
    with tempfile.TemporaryDirectory(prefix="orchestrate-benchmark-") as name:
        folder = Path(name)
        (folder / "models.py").write_text(_BERT_FACTORY)
        _timed(folder, 1, [], {}, expected="compiled")
        start = time.perf_counter()
        program = f"import models\nfor number in range({_BERTS}): models.model(number)"
        subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)
        process = time.perf_counter() - start
        return {"process": process, "jobs": _timed(folder, _BERTS, ["--procs", str(_WORKERS)], {})["total"]}


def _timed(
    folder: Path, jobs: int, flags: list[str], variables: dict[str, str], expected: str = "loaded"
) -> dict[str, Any]:
    manifest = f'[[job]]\nfactory = "models.py:model"\nmatrix = {{ number = {[*range(jobs)]} }}'
    (folder / "orchestrate.toml").write_text(manifest)
    command = [sys.executable, "-P", "-m", "orchestrator", "compile", "--json", "--cache-dir", "cache", *flags]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ORCHESTRATE_")} | variables
    start = time.perf_counter()
    with (
        (folder / "results.json").open("w") as results,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=results, stderr=subprocess.PIPE) as process,
    ):
        assert process.stderr
        lines = [(time.perf_counter() - start, line.decode()) for line in process.stderr]
    total = time.perf_counter() - start
    if process.returncode or any(
        job["status"] != expected for job in json.loads(Path(results.name).read_text())["jobs"]
    ):
        raise RuntimeError(f"not every job was {expected}:\n{''.join(line for _, line in lines[-20:])}")
    done = [seconds for seconds, line in lines if line.endswith(": done\n")]
    return {"jobs": jobs, "total": total, "startup": done[0], "per_job": (done[-1] - done[0]) / max(jobs - 1, 1)}


if __name__ == "__main__":
    for row in measure():
        print(
            f"{row['scheduler']:<5} {row['jobs']:>5} jobs: {row['total']:5.1f} s, "
            f"the first after {row['startup']:.1f} s, then {1000 * row['per_job']:.1f} ms each"
        )
    berts = measure_berts()
    print(f"{_BERTS} cached BERTs: {berts['jobs']:.1f} s; one process builds them in {berts['process']:.1f} s")
