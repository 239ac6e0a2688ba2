"""A real S3 server for the tests and the benchmarks: SeaweedFS, with dummy keys. It needs `weed` on the PATH."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

ACCESS_KEY, SECRET_KEY, READER_KEY = "orchestrate-test-key", "orchestrate-test-secret", "orchestrate-test-reader"
BUCKET = "cache"
# With these, no client reads the credentials of the person who runs it, or asks a cloud's metadata service for some.
NO_CLOUD = {
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_METADATA_ENDPOINT": "http://127.0.0.1:9",
    "AZURE_MSI_ENDPOINT": "http://127.0.0.1:9",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
}


class Server:
    def __init__(self, folder: Path, address: str) -> None:
        services = [f"{name}.port{grpc}" for name in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")]
        self._ports = dict(zip(services, free_ports(len(services)), strict=True))
        self.endpoint = f"http://{address}:{self._ports['s3.port']}"
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET_KEY}], "actions": actions}
            for key, actions in ((ACCESS_KEY, ["Admin", "Read", "Write", "List"]), (READER_KEY, ["Read", "List"]))
        ]
        # For requests that a test's proxy has stripped of another cloud's credentials.
        identities.append({"name": "anonymous", "actions": ["Read", "Write", "List"]})
        (folder / "identities.json").write_text(json.dumps({"identities": identities}))
        flags = {
            "dir": ".",
            "ip": address,
            "ip.bind": address,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 32,
            "volume.preStopSeconds": 0,
            "s3": "true",
            "s3.port.iceberg": 0,
            "s3.config": "identities.json",
            **self._ports,
        }
        self.log = folder / "log"
        with self.log.open("wb") as log:
            command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    def environment(self, prefix: str) -> dict[str, str]:
        """What a client needs to use `prefix` of the bucket as its remote."""
        return NO_CLOUD | {
            "ORCHESTRATE_REMOTE": f"s3://{BUCKET}/{prefix}",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        }

    def wait_until_ready(self) -> None:
        """SeaweedFS creates the bucket on an administrator's first write, and stalls the next until it is 15 s old."""
        from obstore.exceptions import BaseError
        from obstore.store import S3Store

        with patch.dict(os.environ, NO_CLOUD, clear=True):
            client = S3Store(
                BUCKET,
                endpoint=self.endpoint,
                access_key_id=ACCESS_KEY,
                secret_access_key=SECRET_KEY,
                client_options={"allow_http": True},
                retry_config={"max_retries": 0},
            )
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(BaseError, OSError):
                for name in ("first", "second"):
                    client.put(name, b"ready")
                return
            time.sleep(0.1)
        raise RuntimeError(f"SeaweedFS did not start:\n{self.log.read_text()[-2000:]}")

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        for port in self._ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def serving(folder: Path, address: str = "127.0.0.1") -> Iterator[Server]:
    """A server that keeps its data in `folder`, and listens on `address`, one of this machine's."""
    server = Server(folder, address)
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.kill()
