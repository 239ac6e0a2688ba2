"""A Ray Serve application. Its first replica compiles, and those that join under load download the executable.

From this folder, with the bucket's AWS_* variables set on the nodes:

    serve run scorer:app --working-dir . --runtime-env-json '{"env_vars": {"ORCHESTRATE_REMOTE": "s3://bucket/prefix"}}'
    curl -d '[[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]]' localhost:8000
"""

import torch
from ray import serve
from torch import nn

import orchestrator


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 1))

    def forward(self, rows):
        return self.layers(rows).sigmoid()


def load_model():
    torch.manual_seed(0)  # A real application reads its weights here. They never go into the bucket.
    return Ranker().eval()


# A new replica is ready in seconds, so it pays to add one at the first sign of load.
@serve.deployment(
    autoscaling_config={
        "min_replicas": 1,
        "max_replicas": 3,
        "upscale_delay_s": 0,
        "metrics_interval_s": 1,
        "look_back_period_s": 2,
    }
)
class Scorer:
    def __init__(self):
        self.model = orchestrator.compile(load_model(), dynamic={"rows": {0: "batch"}})
        with torch.no_grad():  # Serve sends no request until this returns, so none waits for a compile.
            self.outcome = self.model.prepare(torch.zeros(2, 16))

    async def __call__(self, request):
        rows = torch.tensor(await request.json(), dtype=torch.float32)
        with torch.no_grad():
            scores = self.model(rows)
        replica = serve.get_replica_context().replica_id.unique_id
        return {"scores": scores.tolist(), "replica": replica, "executable": self.outcome.status}


app = Scorer.bind()
