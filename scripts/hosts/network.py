"""Hosts on this machine, each with a network, a name, a list of processes and a folder of its own.

They meet on one bridge that has no route out. Nothing here has a name outside this process's own network namespace, so
the kernel removes all of it when the script ends, however that happens.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from ..processes import descendants

_SUBNET = "192.0.2"  # Reserved for documentation, so no real machine has one of these addresses.
_BRIDGE = "bridge0"
_CHECKOUT = Path(__file__).parents[2]
# The host lasts until its input ends, and then the kernel kills every process on it.
_BOOT = 'hostname "$1" && mount -t tmpfs none "$2" && mount -t tmpfs none /dev/shm && echo up && exec cat'


class Host:
    def __init__(self, name: str, number: int, folder: Path) -> None:
        """`folder` has the same path on every host, and on each an empty file system of its own."""
        self.name, self.address, self.folder = name, f"{_SUBNET}.{number}", folder
        self.environment = {"TMPDIR": str(folder), "ORCHESTRATE_CACHE_DIR": str(folder / "cache")}
        namespaces = ["--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc"]
        self._keeper = subprocess.Popen(
            ["unshare", *namespaces, "sh", "-c", _BOOT, "sh", name, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._keeper.stdout and self._keeper.stdout.readline() == b"up\n"
        [self._init] = descendants(self._keeper.pid)
        _ip("link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", str(self._init))
        _ip("link", "set", name, "master", _BRIDGE, "up")
        for words in (f"address add {self.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            subprocess.run([*self._enter(), "ip", *words.split()], check=True)

    def start(self, module: str, *arguments: object, **variables: str) -> subprocess.Popen[str]:
        """Run a Python module on this host, with pipes for its input and for all that it prints."""
        foreign = ("ORCHESTRATE_", "RAY_", "AWS_")
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(foreign) and not name.lower().endswith("_proxy")
        }
        return subprocess.Popen(
            [*self._enter(), sys.executable, "-m", module, *map(str, arguments)],
            env=inherited | self.environment | {"PYTHONPATH": str(_CHECKOUT), "PYTHONUNBUFFERED": "1"} | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def seen_from_outside(self, path: Path) -> Path:
        return Path(f"/proc/{self._init}/root{path}")

    def commands(self) -> list[str]:
        """The command line of each process on this host."""
        lines = []
        for path in self.seen_from_outside(Path("/proc")).glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                lines.append(path.read_text(errors="replace").replace("\0", " "))
        return lines

    def cut(self) -> None:
        """From now on its packets vanish, and neither side is told."""
        _ip("link", "set", self.name, "nomaster")

    def heal(self) -> None:
        _ip("link", "set", self.name, "master", _BRIDGE)

    def close(self) -> None:
        self._keeper.communicate()

    def _enter(self) -> list[str]:
        return ["nsenter", f"--target={self._init}", "--net", "--uts", "--mount", "--pid", f"--wdns={self.folder}"]


@contextlib.contextmanager
def hosts(names: list[str], folder: Path) -> Iterator[list[Host]]:
    """Call this only in a network namespace that was made for it."""
    _ip("link", "add", _BRIDGE, "up", "type", "bridge")
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Host(name, n, folder))) for n, name in enumerate(names, 1)]


def _ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)
