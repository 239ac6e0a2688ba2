"""The task behind `orchestrate compile -- COMMAND`: build a graph that the user's program has traced."""

from pathlib import Path
from typing import Any

from orchestrator.acquire.background import fulfil_file
from orchestrator.cache.store import Cache
from orchestrator.errors import CompileError
from orchestrator.job import Work

from ..process.worker import Context


def build(work: Work, context: Context) -> dict[str, Any]:
    path = Path(work.arguments["path"])
    if path.suffix == ".failure":
        raise CompileError(path.read_text(encoding="utf-8"))
    return dict(fulfil_file(path, Cache())._asdict())
