"""Joining a Ray cluster, or saying at once why that cannot work. Ray itself would go on trying for minutes."""

import contextlib
import logging
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

import ray
from ray.exceptions import RayError

from ...errors import Error, UsageError

LOST: tuple[type[Exception], ...] = (ConnectionError,)
"""What a call raises when its connection to the cluster has gone."""
with contextlib.suppress(ImportError):  # The `ray://` client lets gRPC's own error through. A bare Ray has neither.
    import grpc

    LOST += (grpc.RpcError,)

_KNOCK = 10.0
"""Seconds for the cluster's address to accept a connection."""
_CLIENT_PORT = 10001


@contextlib.contextmanager
def joined(address: str) -> Iterator[None]:
    """Be connected to the cluster at `address`, unless this process has joined one already."""
    if not isinstance(address, str) or not address:
        raise UsageError(f"ray is {address!r}; expected a cluster's address, such as 'auto' or 'ray://host:10001'")
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _join(os.environ.get("RAY_ADDRESS") or address if address == "auto" else address)
        try:
            yield
        except RayError as error:
            raise Error(f"the Ray cluster at {address!r} failed: {error}") from error
        except LOST as error:
            raise Error(f"the connection to the Ray cluster at {address!r} was lost") from error


def check_connection() -> None:
    """Once any thread has found a `ray://` connection lost, the next call would start or join a cluster anew."""
    if not ray.is_initialized():
        raise ConnectionError


def _join(address: str) -> None:
    problem = f"cannot join the Ray cluster at {address!r}"
    place = re.fullmatch(r"(?:ray://)?(?P<host>[^/]+):(?P<port>\d{1,5})", address)
    try:
        if place:
            socket.create_connection((place["host"].strip("[]"), int(place["port"])), _KNOCK).close()
        if "://" not in address and address != "local" and not _is_on_a_node():
            raise Error(f"{problem}: {_how_to_join(place)}")
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, OverflowError, RayError, RuntimeError, ValueError) as error:
        is_another_clusters_node = "No node info found" in str(error)
        raise Error(f"{problem}: {_how_to_join(place) if is_another_clusters_node else error}") from error


def _is_on_a_node() -> bool:
    """A driver talks to its cluster through the socket of a local raylet, which Ray finds among the processes too."""
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            raylet = re.match(rb"[^\0]*raylet\0.*?--raylet_socket_name=([^\0]+)", path.read_bytes(), re.DOTALL)
            if raylet and Path(os.fsdecode(raylet[1])).exists():
                return True
    return False


def _how_to_join(place: re.Match[str] | None) -> str:
    host, port = (place["host"], place["port"]) if place else ("HEAD", "6379")
    return (
        f"this machine is none of its nodes; use the address ray://{host}:{_CLIENT_PORT}, "
        f"or first run `ray start --address={host}:{port} --num-cpus=0` here"
    )
