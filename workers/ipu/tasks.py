"""The tasks for a PopTorch job. The Poplar SDK has a Python and a torch of its own, so `script.py` runs under those.

The script builds the model and describes it, then waits. This side makes the key, holds the lock and keeps the entry.
"""

import contextlib
import functools
import json
import os
import signal
import site
import socket
import subprocess
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from orchestrator import ipu_options
from orchestrator.api import layers
from orchestrator.cache import once, survey
from orchestrator.cache.store import ENTRY_FILE, Cache, Entry, describe_entry, digest
from orchestrator.details import Details
from orchestrator.errors import CacheError, CompileError, Damaged, UsageError
from orchestrator.job import Job, Work
from orchestrator.outcome import Outcome
from orchestrator.timing.log import Timer, logger

from ..process.worker import Context

SCRIPT = Path(__file__).with_name("script.py")
EXECUTABLE = "model.poptorch"

_Ask = Callable[[Any], Any]
"""Sends the script a message, and returns its answer."""


def acquire(work: Work, context: Context) -> dict[str, Any]:
    """The fields of the job's Outcome. To load is to check the file, since only an IPU program can open it."""
    cache = Cache()
    timer = Timer(cache)
    with timer.outcome() as facts, _script(work.job) as ask:
        with timer.phase("lookup"):
            details = _describe(work.job, ask)
            timer.key = key = digest(details.parts)

        def build(folder: Path) -> dict[str, Any]:
            context.tell("compiling")
            ask(str(folder / EXECUTABLE))
            return details._asdict()

        def find_or_build() -> Entry | None:
            """None means that another process has published it. Its checksum can wait until the lock is free."""
            seen = _stamp(cache, key)
            try:
                with timer.phase("load") if seen else contextlib.nullcontext():
                    if found := cache.entry(key):
                        return found
                facts["cause"], facts["reason"] = _explain(cache, details)
            except Damaged as damage:
                facts.update(cause="damaged", reason=str(damage))
            context.tell("waiting for the lock")
            publish = functools.partial(once.publish, cache, key, f"ipu{details.ipu}", timer, build)
            return once.in_turn(cache, None, key, timer, lambda: _stamp(cache, key) != seen, publish)

        while not (entry := find_or_build()):
            continue
        if not cache.holds(entry):
            raise CacheError(f"the cache {cache.root} cannot be written")
        timer.settle(facts, entry.compile_time)
    return Outcome.timed(timer.totals, facts, key, str(entry.folder / EXECUTABLE))._asdict()


def summarise(work: Work, context: Context) -> dict[str, Any]:
    """The fields of the job's Summary, as its entry would give them."""
    with _script(work.job) as ask:
        details = _describe(work.job, ask)
    return asdict(layers.of_stored(details.model, details.weights, details.inputs, work.arguments["depth"]))


def _describe(job: Job, ask: _Ask) -> Details:
    """The entry's details. Their `parts` make its key."""
    plan = ipu_options.resolve(job.options, training=job.mode != "inference")
    if plan["checkpoints"] and not ipu_options.makes_a_pipeline(plan):
        logger.warning(
            "%s: PopTorch recomputes only in a pipeline of two or more IPUs, and the options make none; "
            "unless the model does so itself, train_ckpt_nodes has no effect",
            job.name,
        )
    found: dict[str, Any] = ask({"source": job.source, "function": job.function, "params": job.params, **plan})
    found["parts"]["options"] = digest(plan)
    if found["parts"]["calls"] is None:
        logger.warning("the forward of %s fails on the CPU, so no cached file can be trusted to match it", job.name)
        found["parts"]["calls"] = os.urandom(16).hex()
    return Details.read(found)._replace(
        private=True,
        route="poptorch",
        mode="training" if plan["training"] else "inference",
        ipu=plan["calls"]["useOfflineIpuTarget"],
    )


def _stamp(cache: Cache, key: str) -> tuple[int, int] | None:
    """Changes when the entry is published or replaced."""
    with contextlib.suppress(OSError):
        status = (cache.entries / key / ENTRY_FILE).stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _explain(cache: Cache, details: Details) -> tuple[str, str]:
    """The cause of a miss in a word, and how the nearest entry for a model of this class differs."""
    differences = {}
    for item in survey.entries(cache):
        with contextlib.suppress(Damaged):
            other = Details.read(describe_entry(item.path).details)
            if (other.route, other.model) == ("poptorch", details.model):
                parts = [name for name, part in details.parts.items() if other.parts.get(name) != part]
                differences[item.path.name] = parts
    if nearest := min(filter(differences.get, differences), key=lambda key: len(differences[key]), default=None):
        return differences[nearest][0], f"entry {nearest[:6]} differs in its {', '.join(differences[nearest])}"
    return "empty", f"the cache has no PopTorch entry for {details.model}"


@contextlib.contextmanager
def _script(job: Job) -> Iterator[_Ask]:
    """Run the script. It stays in this worker's process group, and so ends with it."""
    python = os.path.expanduser(job.python)  # noqa: PTH111 - Path would drop the ./ that keeps it from the PATH.
    ours, theirs = socket.socketpair()
    with theirs:
        # Bytecode is reused while a file's size and second are the same, which could put old code under a new key.
        command = [python, "-B", "-u", str(SCRIPT), str(theirs.fileno())]
        try:
            process = subprocess.Popen(command, cwd=job.directory, env=_environment(), pass_fds=[theirs.fileno()])
        except OSError as error:
            raise UsageError(
                f"cannot run {job.python!r}: {error.strerror}; set the job's python to the Poplar SDK's interpreter"
            ) from None

    def ask(message: Any) -> Any:
        answer = {}
        with contextlib.suppress(ConnectionError):
            ours.sendall(msgspec.json.encode(message) + b"\n")
            answer = json.loads(answers.readline() or "{}")
        match answer:
            case {"value": value}:
                return value
            case {"refusal": text}:
                raise UsageError(text)
            case {"error": text}:
                raise CompileError(text)
        if (status := process.wait()) == -signal.SIGKILL:
            signal.raise_signal(signal.SIGKILL)  # As when memory runs out. The coordinator then tries again.
        ending = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        raise CompileError(f"{job.python} {ending} before it had finished; see what it printed")

    with process, ours, ours.makefile("rb") as answers:
        try:
            yield ask
        finally:
            process.kill()


def _environment() -> dict[str, str]:
    """Ours, less this interpreter's libraries. The SDK's own folders come through PYTHONPATH too, so the rest stays."""
    version = Path(sysconfig.get_path("stdlib")).name  # As in lib/python3.14/site-packages, whoever added that.
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    kept = [path for path in paths if version not in Path(path).parts and path not in site.getsitepackages()]
    return os.environ | {"PYTHONPATH": os.pathsep.join(kept), "PYTHONHASHSEED": "0"}
