"""How long a new Ray Serve replica of MiniLM takes to give its first answer: plain, ours, and with `torch.compile`.

    python -m scripts.benchmark.serving

The cluster and the S3 server are on loopback. Each replica is a new process. It needs `weed` on the PATH.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from .. import loopback, seaweed

WAYS = {
    "eager": "the plain model",
    "ours": "Orchestrate, an empty cache and the bucket",
    "torch cold": "torch.compile, an empty cache",
    "torch warm": "torch.compile, an earlier replica's cache on the same disk",
}
_CHECKOUT = Path(__file__).parents[2]


class Replica:
    def __init__(self, way: str) -> None:
        import torch

        from scripts.benchmark import models

        self._model, _, self._inputs = models.minilm()
        self._loaded = time.perf_counter()
        if way == "ours":
            import orchestrator

            self._fast = orchestrator.compile(self._model)
        else:
            self._fast = self._model if way == "eager" else torch.compile(self._model)

    def answer(self) -> float:
        """Gives the seconds since the weights were loaded."""
        import torch

        with torch.no_grad():
            self._result = self._fast(**self._inputs).last_hidden_state
        return time.perf_counter() - self._loaded

    def check(self) -> list[str]:
        """Compare the answer with the plain model's. Gives how each of our executables came."""
        import torch

        with torch.no_grad():
            torch.testing.assert_close(self._result, self._model(**self._inputs).last_hidden_state, atol=1e-3, rtol=0)
        return [outcome.status for outcome in getattr(self._fast, "outcomes", [])]


def measure(repeats: int = 3) -> list[dict[str, Any]]:
    """A row for each way, with medians in seconds: `total` from `serve.run`, and `own` from the loaded weights."""
    from huggingface_hub import constants, snapshot_download

    from . import models

    snapshot_download(models.MINILM, allow_patterns=["config.json", "model.safetensors"])
    with (
        tempfile.TemporaryDirectory(prefix="orchestrate-benchmark-") as folder,
        seaweed.serving(Path(folder)) as server,
        loopback.cluster(nodes=1) as cluster,
    ):
        variables = server.environment("serving") | {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
        program = "import sys; from scripts.benchmark.serving import _drive; _drive(*sys.argv[1:])"
        command = [sys.executable, "-c", program, cluster.address, folder, json.dumps(variables), str(repeats)]
        subprocess.run(command, cwd=_CHECKOUT, env=os.environ | cluster.environment, stdout=sys.stderr, check=True)
        trials = json.loads(Path(folder, "trials.json").read_text())
    return [
        {"way": way, **{name: statistics.median(trial[name] for trial in trials[way]) for name in ("total", "own")}}
        for way in WAYS
    ]


def _drive(address: str, folder: str, variables: str, repeats: str) -> None:
    """This runs in a process of its own, since Ray reads its settings as it is imported."""
    import ray
    from ray import serve

    def trial(way: str, cache: str, expected: list[str]) -> dict[str, float]:
        caches = dict.fromkeys(("ORCHESTRATE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), f"{folder}/{cache}")
        Path(folder, cache).mkdir(exist_ok=True)
        runtime_env = {"env_vars": json.loads(variables) | caches | {"PYTHONPATH": str(_CHECKOUT)}}
        application = serve.deployment(Replica, ray_actor_options={"runtime_env": runtime_env}).bind(way)
        start = time.perf_counter()
        handle = serve.run(application, route_prefix=None)
        own = handle.answer.remote().result()
        total = time.perf_counter() - start
        if (statuses := handle.check.remote().result()) != expected:
            raise RuntimeError(f"{way}: expected {expected}, and got {statuses}")
        serve.delete("default")
        return {"total": total, "own": own}

    ray.init(address, log_to_driver=False)
    serve.start(proxy_location="Disabled")
    trial("ours", "first", ["compiled"])
    trials: dict[str, list[dict[str, float]]] = {way: [] for way in WAYS}
    for number in range(int(repeats)):
        for way in WAYS:  # The warm way follows the cold one, and shares its folder.
            trials[way].append(trial(way, f"{way.split()[0]}-{number}", ["loaded"] * (way == "ours")))
    Path(folder, "trials.json").write_text(json.dumps(trials))


if __name__ == "__main__":
    for row in measure(*map(int, sys.argv[1:])):
        print(f"{row['total']:6.1f} s, of which {row['own']:6.2f} s after the weights: {WAYS[row['way']]}")
