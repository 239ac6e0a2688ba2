"""The task behind `orchestrate inspect`: build a job's model, and summarise it."""

from dataclasses import asdict
from typing import Any

import torch

from orchestrator.job import Work
from orchestrator.runtime.summary import summary

from .factory import build
from .worker import Context


def summarise(work: Work, context: Context) -> dict[str, Any]:
    """The fields of the job's Summary."""
    example = build(work.job)
    context.tell("calling the model")
    with torch.set_grad_enabled(work.job.mode != "inference"):
        return asdict(summary(example.model, *example.args, depth=work.arguments["depth"], **example.kwargs))
