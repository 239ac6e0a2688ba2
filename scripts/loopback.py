"""A Ray cluster on this machine that contacts no other, for the tests and the benchmarks.

Ray reads its settings as it is imported. So the cluster lives in a process of its own, which runs this file, and a
driver is a new process with `Cluster.environment`.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .processes import descendants, send
from .seaweed import free_ports

# By default Ray contacts outside addresses, even with its usage statistics off. Nothing is sent to these two URLs.
_STAY_HERE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_PROMETHEUS_HOST": "http://127.0.0.1:9",
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # No discovery of this machine's address.
}
# A busy machine can take longer to start a process than Ray allows by default.
_PATIENT = {
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "300",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "300",
    "RAY_worker_register_timeout_seconds": "300",
}
NODE = {"num_cpus": 1, "resources": {"TPU": 0}, "dashboard_host": "127.0.0.1"}  # Counting TPUs asks a metadata server.
# Ray's defaults take a minute to give up on a frozen node, and these about 15 s.
HEALTH = {"health_check_period_ms": 500, "health_check_timeout_ms": 3000, "health_check_failure_threshold": 4}


def private_settings(folder: Path) -> dict[str, str]:
    """The variables under which Ray keeps its files in `folder`, and contacts nothing outside its cluster."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray probes the clouds' metadata servers.
    own = {"HOME": str(folder), "RAY_TMPDIR": str(folder), "RAY_AUTH_MODE": "token"}
    # The `ray://` server forks for each client, and gRPC's fork handlers can crash that child.
    return _STAY_HERE | _PATIENT | own | {"GRPC_ENABLE_FORK_SUPPORT": "0"}


class Node(NamedTuple):
    id: str
    cache_dir: Path
    roots: list[int]

    def processes(self) -> list[int]:
        return [*self.roots, *descendants(*self.roots)]


class Cluster:
    """Each node has one CPU and a cache folder of its own. The first is the head."""

    def __init__(self, folder: Path, dashboard: bool) -> None:
        self._folder = folder
        self.nodes: list[Node] = []
        self.address = self.dashboard = self.client_address = ""
        self.environment = private_settings(folder)
        ours = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "ORCHESTRATE_"))}
        self._keeper = subprocess.Popen(
            [sys.executable, "-m", __name__, *["--dashboard"] * dashboard],
            cwd=Path(__file__).parents[1],
            env=ours | self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def add_node(self, set_up: Callable[[Path], None] = lambda cache_dir: None, **variables: str) -> Node:
        """`set_up` is given the node's cache folder, before any task can run there."""
        assert self._keeper.stdin and self._keeper.stdout
        cache_dir = Path(tempfile.mkdtemp(prefix="cache-", dir=self._folder))
        set_up(cache_dir)
        print(json.dumps({"ORCHESTRATE_CACHE_DIR": str(cache_dir)} | variables), file=self._keeper.stdin, flush=True)
        id_, roots, self.address, self.dashboard, self.client_address = json.loads(self._keeper.stdout.readline())
        self.nodes.append(Node(id_, cache_dir, roots))
        return self.nodes[-1]

    def kill(self, node: Node) -> None:
        self.nodes.remove(node)
        send(signal.SIGKILL, node.processes())

    def close(self) -> None:
        self._keeper.communicate()


@contextlib.contextmanager
def cluster(nodes: int, dashboard: bool = False) -> Iterator[Cluster]:
    """`dashboard` adds the two ways in from outside: the dashboard, for `ray job submit`, and the `ray://` server."""
    with (
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder,  # Short, since Ray keeps sockets in it.
        contextlib.closing(Cluster(Path(folder), dashboard)) as started,
    ):
        for _ in range(nodes):
            started.add_node()
        yield started


def _keep(dashboard: bool) -> None:
    """Add a node for each line of input, and end them all when the input ends."""
    from unittest.mock import patch

    from ray import cluster_utils

    answers, sys.stdout = sys.stdout, sys.stderr
    nodes = cluster_utils.Cluster(shutdown_at_exit=False)
    head = {"include_dashboard": dashboard, "dashboard_port": 0, "_system_config": HEALTH}
    client_port, agent_port = free_ports(2)
    if dashboard:
        head |= {"ray_client_server_port": client_port, "runtime_env_agent_port": agent_port}

    def add_node(tries: int) -> Any:
        children = set(descendants(os.getpid(), generations=1))
        try:
            return nodes.add_node(**NODE, node_ip_address="127.0.0.1", **({} if nodes.head_node else head))
        except Exception as error:
            # Ray gives a node 30 s to start, with no setting to change that, and a busy machine can need more.
            if tries == 1 or "timed out" not in str(error):
                raise
        failed = set(descendants(os.getpid(), generations=1)) - children
        send(signal.SIGKILL, [*failed, *descendants(*failed)])
        return add_node(tries - 1)

    try:
        for line in sys.stdin:
            with patch.dict(os.environ, json.loads(line)):
                node = add_node(tries=3)
            roots = [info.process.pid for infos in node.all_processes.values() for info in infos]
            addresses = nodes.address, f"http://{nodes.webui_url}", f"ray://127.0.0.1:{client_port}"
            print(json.dumps([node.node_id, roots, *addresses]), file=answers, flush=True)
    finally:
        send(signal.SIGKILL, descendants(os.getpid()))


if __name__ == "__main__":
    _keep("--dashboard" in sys.argv)
