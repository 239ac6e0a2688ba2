"""Run S3 and Ray with each node on a host of its own, and cut hosts off in mid-compile.

    sudo python -m scripts.hosts

The hosts are network namespaces that share no folder, but for the installed code. It needs root, `ip`, `unshare`,
`nsenter` and `weed`, and takes some minutes. It prints a line for each check, and stops at the first that fails.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from orchestrator.cache.store import Cache

from .. import loopback
from . import programs
from .network import Host, hosts

_PROGRAMS = programs.__name__
_LONGEST_RUN = 1800
_PATIENCE = 120


def share_through_s3(nodes: list[Host], outsider: Host, bucket: dict[str, str]) -> None:
    users = [node.start(_PROGRAMS, "user", 1, **bucket) for node in nodes]
    _check("S3: a cold fleet compiles once", _statuses(users), ["compiled", "loaded", "loaded"])

    victim, *others = nodes
    holder = victim.start(_PROGRAMS, "user", 2, "holder", **bucket)
    _read(holder, "compiling on")
    waiters = [node.start(_PROGRAMS, "user", 2, **bucket) for node in others]
    for waiter in waiters:
        _read(waiter, f"waiting for entry .*, held by {victim.name}")
    victim.cut()
    _check("S3: one waiter takes over from a holder that is cut off", _statuses(waiters), ["compiled", "loaded"])

    _press_enter(holder)
    _check("S3: the holder still answers its own call", _read(holder, r"status: (\w+)")[1], "compiled")
    outbox = victim.seen_from_outside(victim.folder / "cache/v1/outbox")
    _check("S3: its upload waits in the outbox", len([*outbox.iterdir()]), 1)
    victim.heal()
    _check("S3: and is sent once the cut heals", _eventually(lambda: not any(outbox.iterdir())), True)
    _press_enter(holder)
    reader = outsider.start(_PROGRAMS, "user", 2, "reader", **bucket)
    _check("S3: a new host then loads a right executable", _statuses([reader]), ["loaded"])


def compile_on_ray(head: Host, nodes: list[Host], outsider: Host) -> None:
    token = os.urandom(16).hex()
    for host in (head, *nodes, outsider):
        host.environment |= loopback.private_settings(host.seen_from_outside(host.folder))
        host.environment |= {"HOME": str(host.folder), "RAY_TMPDIR": str(host.folder), "RAY_AUTH_TOKEN": token}
    raylets = []  # Each ends with its input, so they are kept.
    for host in (head, *nodes):
        raylets.append(host.start(_PROGRAMS, "ray_node", host.address, head.address))
        _read(raylets[-1], "started")
    address, client = f"{head.address}:{programs.RAY_PORT}", f"ray://{head.address}:{programs.CLIENT_PORT}"

    advice = _read(_compile(outsider, address, width=3), "none of its nodes; use the address ([^,]+)")[1]
    _check("Ray: a caller that is no node is told what to do", advice, client)
    _check("Ray: with that address, a cold fleet compiles once", _tally(_compile(outsider, client, 3)), (1, 2))

    command = _compile(head, address, width=4, delay=5)
    name = _read(command, r"compiling on (\S+)")[1]
    victim = next(node for node in nodes if node.name == name)
    victim.cut()
    _check("Ray: another node takes over from one that is cut off", _tally(command), (1, 2))
    victim.heal()
    has_no_worker = _eventually(lambda: not any("workers.process" in line for line in victim.commands()))
    _check("Ray: once the cut heals, no worker is left on that node", has_no_worker, True)
    _check("Ray: a second run only loads", _tally(_compile(head, address, width=4)), (0, 3))
    _check(
        "Ray: the caller loads a right executable", _statuses([head.start(_PROGRAMS, "user", 4, "reader")]), ["loaded"]
    )


def _compile(host: Host, address: str, width: int, delay: int = 0) -> subprocess.Popen[str]:
    """Start the command for one job of three ranks."""
    folder = host.seen_from_outside(host.folder / "jobs")
    folder.mkdir(exist_ok=True)
    job = f'factory = "{_PROGRAMS}:factory"\nranks = 3\nparams = {{ width = {width}, delay = {delay} }}'
    (folder / "orchestrate.toml").write_text(f"[[job]]\n{job}")
    return host.start("orchestrator", "compile", "-f", "jobs/orchestrate.toml", "--ray", address)


def _tally(command: subprocess.Popen[str]) -> tuple[int, int]:
    """How many jobs the command compiled, and how many it loaded."""
    summary = _read(command, r"^(?:(\d+) compiled, )?(\d+) loaded in")
    command.communicate()
    return int(summary[1] or 0), int(summary[2])


def _statuses(users: list[subprocess.Popen[str]]) -> list[str]:
    statuses = sorted(_read(user, r"status: (\w+)")[1] for user in users)
    for user in users:
        user.communicate("\n")
    return statuses


def _read(process: subprocess.Popen[str], pattern: str) -> re.Match[str]:
    """The next line that `process` prints and that has `pattern` in it."""
    assert process.stdout
    passed = []
    for line in process.stdout:
        if match := re.search(pattern, line):
            return match
        passed.append(line)
    sys.exit(f"failed: a process ended without printing {pattern!r}:\n{''.join(passed[-40:])}")


def _press_enter(process: subprocess.Popen[str]) -> None:
    print(file=process.stdin, flush=True)


def _eventually(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.2)
    return condition()


def _check(claim: str, found: object, expected: object) -> None:
    if found != expected:
        sys.exit(f"failed: {claim}: expected {expected}, found {found}")
    print(f"{time.strftime('%T')} ok: {claim}", flush=True)


def main() -> None:
    if sys.argv[1:] != ["--inside"]:
        os.execvp("unshare", ["unshare", "--net", sys.executable, "-m", "scripts.hosts", "--inside"])
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"failed: not finished after {_LONGEST_RUN} s"))
    signal.alarm(_LONGEST_RUN)
    names = ["store", "head", "outsider", "node-1", "node-2", "node-3"]
    with (
        tempfile.TemporaryDirectory(prefix="host-", dir="/tmp") as folder,  # Short, since Ray keeps sockets in it.
        hosts(names, Path(folder)) as (store, head, outsider, *nodes),
    ):
        if (headers := Cache().toolchains).is_dir():  # A copy for each node spares it the time of building them.
            for node in nodes:
                shutil.copytree(headers, node.seen_from_outside(node.folder / "cache/v1/toolchain"))
        server = store.start(_PROGRAMS, "store", store.address)
        share_through_s3(nodes, outsider, json.loads(_read(server, r"^{.*}")[0]))
        compile_on_ray(head, nodes, outsider)


if __name__ == "__main__":
    main()
