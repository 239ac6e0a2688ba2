"""The task behind `orchestrate inspect`: build a job's model, and summarise it."""

from dataclasses import asdict
from typing import Any

import torch

from orchestrator.api.summary import summary
from orchestrator.job import Work

from ..process.worker import Context
from .factory import build


def summarise(work: Work, context: Context) -> dict[str, Any]:
    """The fields of the job's Summary."""
    example = build(work.job)
    context.tell("calling the model")
    with torch.set_grad_enabled(work.job.mode != "inference"):
        return asdict(summary(example.model, *example.args, depth=work.arguments["depth"], **example.kwargs))
