"""What runs on the hosts: `python -m scripts.hosts.programs NAME [ARGUMENT...]` calls the function of that name."""

import json
import logging
import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import loopback, seaweed

RAY_PORT, CLIENT_PORT = 6379, 10001
_AGENT_PORT = 6380


def store(address: str) -> None:
    """An S3 server. It prints the variables that its clients need."""
    with seaweed.serving(Path.cwd(), address) as server:
        print(json.dumps(server.environment("fleet")))
        input()


def ray_node(address: str, head: str) -> None:
    """`ray start` joins a cluster only with address discovery on, which asks for a route to a public address. So this
    starts the node as `ray.cluster_utils` does.
    """
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    settings: dict[str, Any] = loopback.NODE | {"node_ip_address": address, "object_store_memory": 100_000_000}
    if address == head:
        settings |= {"num_cpus": 0, "gcs_server_port": RAY_PORT, "ray_client_server_port": CLIENT_PORT}
        settings |= {
            "include_dashboard": False,
            "runtime_env_agent_port": _AGENT_PORT,
            "_system_config": loopback.HEALTH,
        }
    else:
        settings["gcs_address"] = f"{head}:{RAY_PORT}"
    Node(RayParams(**settings), head=address == head)
    print("started")
    input()


def user(width: str, role: str = "") -> None:
    """Call a compiled model, check its result, and print how the executable came. It then waits for a line of input.

    A `holder` also waits for one in mid-compile, and a `reader` may not compile.
    """
    import torch

    import orchestrator

    if role == "holder":
        _in_mid_compile(input)
    model, (x,) = factory(int(width))
    with torch.no_grad(), orchestrator.compile(model, on_miss="error" if role == "reader" else "compile") as fast:
        torch.testing.assert_close(fast(x), model(x))
    print("status:", fast.outcomes[0].status)
    input()


def factory(width: int, delay: float = 0) -> Any:
    import torch

    if delay:
        _in_mid_compile(lambda: time.sleep(delay))
    return torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Tanh()).eval(), (torch.randn(2, 4),)


def _in_mid_compile(wait: Callable[[], object]) -> None:
    """Once this process holds the lease and has traced, say on which host, and call `wait`."""

    def notice(record: logging.LogRecord) -> bool:
        if (event := getattr(record, "event", None)) and event.phase == "trace":
            print("compiling on", socket.gethostname())
            wait()
        return True

    logger = logging.getLogger("orchestrator")
    logger.setLevel(logging.DEBUG)
    logger.filters.insert(0, notice)


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    globals()[sys.argv[1]](*sys.argv[2:])
