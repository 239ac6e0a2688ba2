"""The task behind `orchestrate compile`: build a job's model, and acquire its executable."""

import contextlib
import logging
from typing import Any

import torch

from orchestrator import settings
from orchestrator.api.compile import compile
from orchestrator.api.explanation import explain
from orchestrator.api.module import CompiledModule
from orchestrator.api.step import CompiledStep, compile_step
from orchestrator.errors import CompileError
from orchestrator.example import Example
from orchestrator.job import Job, Work
from orchestrator.timing.log import logger

from ..process.worker import Context
from .ends import at_ends, at_ones
from .factory import build

# The log has an event when a phase ends, which tells what begins.
_STAGE_AFTER = {"lookup": "waiting for the lock", "lock_wait": "tracing", "trace": "compiling", "compile": "loading"}


def acquire(work: Work, context: Context) -> dict[str, Any]:
    """The fields of the job's Outcome. It compiles on a miss, whatever ORCHESTRATE_ON_MISS says."""
    example = build(work.job)
    _tell_stages(context)
    with torch.set_grad_enabled(work.job.mode != "inference"):
        fast = compiled(example, work.job, on_miss="compile")
        outcome = fast.prepare(*example.args, **example.kwargs)
        variants = [*at_ones(example, work.job)] if work.job.dynamic else []
        if work.job.dynamic and is_split(fast):  # A child's axis becomes free only once its size has changed.
            variants += at_ends(example, work.job, [])
        for _, args, kwargs in variants:
            with contextlib.suppress(CompileError):  # The model may not work at these sizes.
                fast.prepare(*args, **kwargs)
    return outcome._asdict()


def compiled(example: Example, job: Job, on_miss: str) -> CompiledModule | CompiledStep:
    """What `compile` or `compile_step` makes of the example, with the job's settings."""
    keywords: dict[str, Any] = {
        "on_miss": on_miss,
        "dynamic": job.dynamic or None,
        "target": job.target,
        "options": job.options or None,
    }
    if job.mode == "step":
        assert example.optimizer
        return compile_step(
            example.model, example.optimizer, accumulate=job.accumulate, iterations=job.iterations, **keywords
        )
    return compile(example.model, **keywords)


def is_split(fast: CompiledModule | CompiledStep) -> bool:
    return isinstance(fast, CompiledModule) and explain(fast).parts[0].status == "plain"


def _tell_stages(context: Context) -> None:
    shown = logging.getLevelNamesMapping()[(settings.log_level() or "warning").upper()]
    ahead = list(_STAGE_AFTER)

    def tell(record: logging.LogRecord) -> bool:
        phase = event.phase if (event := getattr(record, "event", None)) else None
        if phase in ahead:
            ahead.remove(phase)  # The second lookup, under the lock, begins no wait.
            context.tell(_STAGE_AFTER[phase])
        return record.levelno >= shown

    logger.setLevel(logging.DEBUG)
    logger.addFilter(tell)
